"""Nothing becomes dense inside: 10^15 cells, against dictionaries of Python integers."""

import collections
import math

import jax
import numpy as np
import pytest
from helpers import stored_cells

import ndsparse as nd

N = 100_000
_rng = np.random.default_rng(0)
# Few distinct coordinates, so that entries meet in sums and products.
_places = np.sort(_rng.choice(N, 30, replace=False))
CELLS = {tuple(_rng.choice(_places, 3).tolist()): float(_rng.integers(1, 9)) for _ in range(1000)}
P, Q = _places[3].item(), _places[20].item()


@pytest.fixture(scope="module")
def a():
    return nd.BCOO((list(CELLS.values()), list(CELLS)), shape=(N, N, N))


def as_dict(a):
    a = nd.asarray(a, n_batch=0, n_dense=0)
    pairs = zip(stored_cells(a)[()], np.asarray(a.data).tolist(), strict=False)
    return {cell: value for cell, value in pairs if value != a.fill_value}


def moved(*rules, combine=sum):
    """Each rule maps coordinates and a value to a new cell and value, or to nothing."""
    found = collections.defaultdict(list)
    for rule in rules:
        for cell, value in CELLS.items():
            if result := rule(*cell, value):
                found[tuple(result[:-1])].append(result[-1])
    return {cell: combine(values) for cell, values in found.items() if combine(values)}


same = lambda i, j, k, v: (i, j, k, v)
turned = lambda i, j, k, v: (k, j, i, v)
over_j = lambda i, j, k, v: (i, k, v)
RAMP = np.arange(N, dtype=np.float32) % 7

EXACT = {
    "add": (lambda a: a + a.T, moved(same, turned)),
    "multiply": (
        lambda a: a * a.T,
        moved(lambda i, j, k, v: (i, j, k, v * CELLS.get((k, j, i), 0))),
    ),
    "scale": (lambda a: a * RAMP, moved(lambda i, j, k, v: (i, j, k, v * (k % 7)))),
    "sum": (lambda a: a.sum(1), moved(over_j)),
    "max": (lambda a: a.max(1), moved(over_j, combine=max)),
    "reshape": (
        lambda a: a.reshape(10**6, 10**9),
        moved(lambda i, j, k, v: (*divmod((i * N + j) * N + k, 10**9), v)),
    ),
    "slice": (
        lambda a: a[P:Q, ::-1, P],
        moved(lambda i, j, k, v: P <= i < Q and k == P and (i - P, N - 1 - j, v)),
    ),
    "take": (
        lambda a: a[:, np.array([Q, P])],
        moved(lambda i, j, k, v: j in (P, Q) and (i, int(j == P), k, v)),
    ),
    "roll": (lambda a: nd.roll(a, -Q, 1), moved(lambda i, j, k, v: (i, (j - Q) % N, k, v))),
    "tile": (lambda a: nd.tile(a, (2, 1)), moved(same, lambda i, j, k, v: (i, j + N, k, v))),
    "diagonal": (lambda a: a.diagonal(0, 0, 2), moved(lambda i, j, k, v: i == k and (j, i, v))),
    "set": (
        lambda a: a.at[:, P].set(0).at[1, 2, 3].set(5),
        moved(lambda i, j, k, v: j != P and (i, j, k, v)) | {(1, 2, 3): 5},
    ),
    "tensordot": (
        lambda a: nd.tensordot(a, RAMP, (1, 0), sparse_output=True),
        moved(lambda i, j, k, v: (i, k, v * (j % 7))),
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_exact_entries(a, name):
    function, want = EXACT[name]
    assert as_dict(jax.jit(function)(a)) == want


def test_everything_else_runs_in_little_memory(a):
    def function(a):
        return [
            nd.exp(a),
            nd.where(a > 2, a, -a),
            (a + 1).prod(0),
            a.mean((0, 2)),
            a.var(2),
            a.argmax(1),
            a.all(),
            nd.nanmin(a, 0),
            nd.sort(a, 0),
            nd.top_k(a, 2)[0],
            nd.top_k(a, 2, stored_only=True),
            nd.linalg.norm(a),
            nd.triu(a),
            nd.pad(a, 1),
            nd.diff(a),
            nd.concatenate([a, a], 1),
            nd.stack([a, a], 2),
            a.trace(),
            nd.repeat(a, 2, 1),
            nd.nonzero(a, size=1000),
            nd.vecdot(a, RAMP),
            nd.kron(a, np.ones((2, 2))),
            nd.einsum("ijk,j,k->i", a, RAMP, RAMP),
            a * a.sum(1, keepdims=True),
            a.cumsum(2, nse=10**4),
        ]

    memory = jax.jit(function).lower(a).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 2**25


def test_absent_cells_are_counted_past_int32(a):
    assert math.isclose((a + 1).sum(), N**3, rel_tol=1e-6)
    assert math.isclose(a.mean(), sum(CELLS.values()) / N**3, rel_tol=1e-5)


def test_coordinates_stay_exact_past_64_bits():
    side = 2**31 - 2
    cells = [(0, 0, 1), (5, side - 1, 7), (side - 1, side - 2, side - 1)]
    a = nd.BCOO(([1.0, 2.0, 3.0], cells), shape=(side,) * 3)
    shape = (side // 2, side, 2, side // 3, 3)
    unravel = lambda p: tuple(p // math.prod(shape[i + 1 :]) % shape[i] for i in range(len(shape)))
    b = a.reshape(shape)
    assert stored_cells(b)[()] == [unravel((i * side + j) * side + k) for i, j, k in cells]
    assert stored_cells(b.reshape(a.shape))[()] == cells
    assert stored_cells((a + a.T).compact())[()] == sorted({*cells, *(c[::-1] for c in cells)})
    with pytest.raises(ValueError, match="does not fit"):
        a.ravel()


def test_millions_of_float32_values_sum_accurately(backend):
    count = 2**21
    values = np.full(count, 0.1, np.float32)

    def sums(values, places):
        promises = {"indices_sorted": True, "unique_indices": True}
        line = nd.BCOO((values, places[:, None]), shape=(count,), **promises)
        duplicates = nd.BCOO((values, 0 * places[:, None]), shape=(2,))
        return duplicates.data[0], line.sum(), line.mean() * count

    # Adding them one by one is off by 2%.
    np.testing.assert_allclose(jax.jit(sums)(values, np.arange(count)), count * 0.1, rtol=2e-5)


def test_a_bcsr_never_builds_a_huge_indptr():
    assert nd.BCSR(([1.0], [10**9 - 1], [0, 1]), shape=(1, 10**9)).T.nbytes < 100
