"""A repeated eager call runs recorded programs, and gives what the operation itself would."""

import contextlib
import warnings
from unittest import mock

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same

import ndsparse as nd
from ndsparse._core.operation import operation
from ndsparse._run import replay, route, staged

SHAPE, NSE = (4, 5), 12
STEPS = {
    "scale": lambda xp, a, b, s, i: a * s,
    "shift": lambda xp, a, b, s, i: a + s,
    "add": lambda xp, a, b, s, i: a + b,
    "add to itself": lambda xp, a, b, s, i: a + a,
    "multiply": lambda xp, a, b, s, i: a * b,
    "product": lambda xp, a, b, s, i: a.T @ np.full(4, s, np.float32),
    "sparse product": lambda xp, a, b, s, i: a @ b.T,
    "transpose": lambda xp, a, b, s, i: a.T,
    "row sums": lambda xp, a, b, s, i: a.sum(1),
    "cell": lambda xp, a, b, s, i: a[i, -i],
    "row": lambda xp, a, b, s, i: a[i],
    "rows": lambda xp, a, b, s, i: a[np.int32([i, 0])],
    "window": lambda xp, a, b, s, i: a[i : i + 1, i : i + 2],
    "update": lambda xp, a, b, s, i: a.at[i, i].set(s),
}


@pytest.fixture(autouse=True)
def compiled():
    """Only compiled programs are recorded."""
    with route.forced("compiled"):
        yield


@contextlib.contextmanager
def programs_sought():
    """Counts the calls of `route.run`, which a replay does without."""
    with mock.patch.object(route, "run", wraps=route.run) as spy:
        yield spy


def dense_matrix(seed):
    rng = np.random.default_rng(seed)
    cells = np.zeros(np.prod(SHAPE), np.float32)
    count = rng.choice([2, NSE])
    cells[rng.permutation(cells.size)[:count]] = rng.integers(1, 9, count)
    return jnp.asarray(cells.reshape(SHAPE))


calls = st.tuples(
    st.integers(0, 3), st.integers(0, 3), st.sampled_from([0.0, 0.5, -2.0]), st.integers(0, 3)
)


@pytest.mark.parametrize("name", STEPS)
@hypothesis.settings(max_examples=3)
@hypothesis.given(st.lists(calls, min_size=4, max_size=6))
def test_calls_of_one_signature_give_their_own_results(cls, name, calls):
    for left, right, s, i in calls * 2:
        x, y = dense_matrix(left), dense_matrix(right)
        a, b = cls.fromdense(x, nse=NSE), cls.fromdense(y, nse=NSE)
        got = STEPS[name](nd, a, b, s, i)
        np.testing.assert_array_equal(nd.todense(got), STEPS[name](jnp, x, y, s, i))
        with mock.patch.object(replay, "_MOST_LEAVES", -1):
            plain = STEPS[name](nd, a, b, s, i)
        assert jax.tree.structure(got) == jax.tree.structure(plain)


@pytest.mark.parametrize("name", STEPS)
def test_a_warm_call_is_replayed(cls, name):
    def call():
        a, b = (cls.fromdense(dense_matrix(seed), nse=NSE) for seed in (0, 1))
        with programs_sought() as spy:
            STEPS[name](nd, a, b, 0.5, 1)
        return spy.call_count

    assert [call() for _ in range(4)][-1] == 0


def test_one_recording_serves_every_factor_and_every_cell(cls):
    x = dense_matrix(0)
    a = cls.fromdense(x)
    for i in range(3):
        _ = a * (i + 1.5), a[i, i]
    with programs_sought() as spy:
        results = a * 7.25, a[3, 4]
    assert spy.call_count == 0
    assert_same(results, (7.25 * x, x[3, 4]), dense=[1])


def test_a_replay_keeps_shared_patterns_and_fresh_objects(cls):
    a = cls.fromdense(dense_matrix(0))
    results = [2 * a for _ in range(4)]
    assert all(result.indices is a.indices for result in results)
    results[-1].data *= 0
    assert_same(2 * a, 2 * dense_matrix(0))


def test_a_replay_makes_the_checks(cls):
    full, two = (cls.fromdense(np.eye(4, k=k, dtype="f"), nse=4) for k in (0, 2))
    for _ in range(4):
        assert nd.add(two, 2 * two.compact(4).copy(), nse=4).nse == 4
        assert full[np.int32([0, 3])].shape == (2, 4)
    with pytest.raises(nd.CapacityError):
        nd.add(two, full, nse=4)
    with pytest.raises(IndexError, match="index 4"):
        full[np.int32([0, 4])]


def test_a_replay_follows_the_settings():
    a = nd.asarray(np.int32([[1, 2]]))
    assert {(a / 2).dtype for _ in range(4)} == {np.dtype(np.float32)}
    corrupt = a._replace(indices=a.indices[::-1])
    for _ in range(4):
        corrupt.todense()
    with nd.debug_checks(), pytest.raises(Exception, match="out of order"):
        corrupt.todense().block_until_ready()


def test_a_warning_comes_at_every_call():
    a = nd.eye(2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(5):
            a.astype("float64")
    assert len(caught) == 5


@pytest.mark.parametrize(
    "read",
    [
        bool,
        float,
        np.asarray,
        jnp.asarray,
        repr,
        lambda x: x.item(),
        lambda x: x + 0,
        lambda x: x == 0,
    ],
)
def test_an_operation_that_reads_its_operand_is_not_replayed(read):
    double = staged(lambda x, *, times: times * x)
    scale = operation(lambda x: double(x, times=len(str(read(x)))))
    for value in (1.0, 1.0, 1.0, 0.0, 123.0):
        x = jnp.float32(value)
        assert scale(x) == len(str(read(x))) * value


def test_a_file_is_read_and_written_at_every_call(tmp_path):
    for k in range(4):
        nd.save(str(tmp_path / "a.npz"), nd.eye(2) * (k + 1.0))
        assert_same(nd.load(str(tmp_path / "a.npz"), format="bcsr"), (k + 1) * np.eye(2, dtype="f"))
