"""The kernels that copy runs, against a loop in Python, and on runs that make no sense."""

import jax
import numpy as np
import pytest

from ndsparse._kernels.structure.runs import Runs
from ndsparse._kernels.structure.take_runs import renumber_runs, take_runs


def both(numbers, values, starts, offsets, shifts, *, length):
    runs = Runs(starts, offsets, offsets[-1])
    return renumber_runs(numbers, runs, length, shifts, -7), take_runs(values, runs, length)


def over_a_batch(length):
    """The sources are shared, as when `vmap` takes several mini-batches of one data set."""
    return jax.jit(jax.vmap(lambda *args: both(*args, length=length), (None, None, 0, 0, 0)))


def operands(rng, index, count, longest):
    n = 3 * longest
    lengths = rng.integers(0, longest, (3, count)) * (rng.random((3, count)) < 0.8)
    offsets = np.pad(lengths.cumsum(1), [(0, 0), (1, 0)]).astype(index)
    starts, shifts = rng.integers(0, n - longest, (2, 3, count), index)
    return rng.integers(0, 99, n, index), rng.random((n, 5), "f"), starts, offsets, shifts


# The portable rule searches few and many runs differently, and threads share the longest results.
@pytest.mark.parametrize("count, longest", [(1, 9), (300, 9), (9, 60_000)])
@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_runs_end_to_end(count, longest, index, backend, x64):
    numbers, values, *runs = operands(np.random.default_rng(0), index, count, longest)
    length = int(runs[1].max()) + 2
    got = over_a_batch(length)(numbers, values, *runs)
    for renumbered, taken, starts, offsets, shifts in zip(*got, *runs, strict=True):
        lengths, spare = np.diff(offsets), length - offsets[-1]
        positions = np.concatenate([s + np.arange(n) for s, n in zip(starts, lengths, strict=True)])
        shifted = numbers[positions] + np.repeat(shifts, lengths)
        np.testing.assert_array_equal(renumbered, np.append(shifted, [-7] * spare))
        np.testing.assert_array_equal(taken, np.pad(values[positions], [(0, spare), (0, 0)]))


@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_corrupt_runs_read_only_their_source(index, x64):
    rng, limits = np.random.default_rng(0), np.iinfo(index)
    numbers, values, *runs = operands(rng, index, 20, 9)
    run = over_a_batch(70)
    sound = run(numbers, values, *runs)
    for _ in range(200):
        starts, offsets = runs[0].copy(), runs[1].copy()
        for x in (starts[1], offsets[1]):
            junk = rng.choice([limits.min, -1, 0, 26, 27, 69, 71, limits.max], len(x))
            x[:] = np.where(rng.random(len(x)) < 0.3, junk, x)
        got = run(numbers, values, starts, offsets, runs[2])
        assert np.isin(got[1], np.append(values, 0)).all()
        for x, y in zip(got, sound, strict=True):
            np.testing.assert_array_equal(np.asarray(x)[::2], np.asarray(y)[::2])
