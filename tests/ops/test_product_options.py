"""Products with a fill value, and those that keep the largest entries alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from padded_samples import SPLITS, assert_close, sample, splits

import ndsparse as nd

SIZES = {"i": 3, "j": 7, "k": 4, "r": 2}
SPELLINGS = ["ijk,kr->ijr", "ijk,ij->k", "ijk,ijr->ikr", "ijk,jk->ik", "ijk,jr,kr->ir"]


@splits
@settings(max_examples=6)
@given(
    seed=st.integers(0, 2**31),
    spelling=st.sampled_from(SPELLINGS),
    fill=st.sampled_from([0.5, -2.0, np.inf, np.nan]),
    odd=st.sampled_from([1.0, 1e12, np.inf]),
    is_jitted=st.booleans(),
)
def test_a_product_takes_any_fill_value(split, seed, spelling, fill, odd, is_jitted):
    rng = np.random.default_rng(seed)
    a, cells, _ = sample(rng, split, fill)
    labels = spelling.split("->")[0].split(",")[1:]
    dense = [np.float32(rng.integers(1, 9, [SIZES[i] for i in own])) for own in labels]
    dense[0].flat[rng.integers(dense[0].size)] = odd
    call = lambda *operands: nd.einsum(spelling, *operands)
    with np.errstate(invalid="ignore"):
        want = np.einsum(spelling, np.float64(cells), *dense)
    np.testing.assert_allclose((jax.jit(call) if is_jitted else call)(a, *dense), want, 1e-5, 1e-4)


def test_absent_cells_are_summed_without_cancellation():
    rng, n = np.random.default_rng(0), 1001
    is_near = rng.random((40, n)) < np.linspace(0, 1, 40)[:, None]
    is_near[1:, 17] = True
    scores = np.float32(rng.random((n, 2)))
    scores[17] = 1e20, np.inf
    is_far = nd.asarray(is_near, format="bcsr") == 0
    want = np.where(~is_near[..., None], np.float64(scores), 0).sum(1)
    np.testing.assert_allclose((is_far @ scores)[:, 0], want[:, 0], 1e-5)
    # The stored zeros of `is_far` meet inf, as in NumPy; a fill value of zero does not.
    assert (is_far @ scores)[0, 1] == np.inf
    assert jax.jit(nd.matmul)(nd.asarray(is_near).with_fill(0), scores)[0, 1] == 0


def test_centring_by_rows_of_a_batch_axis_and_its_derivatives():
    a, cells, stored = sample(np.random.default_rng(0), SPLITS[1])
    x, shifts = np.float32(np.arange(21).reshape(3, 7) % 5), np.float32([0.5, -1, 0])
    loss = lambda a, shifts, x: (nd.einsum("ijk,ij->k", a - shifts[:, None, None], x) ** 2).sum()
    shifted = lambda a, s: a.with_data(a.data - s[:, None]).with_fill(-s)
    ours = lambda a, shifts, x: (nd.einsum("ijk,ij->k", shifted(a, shifts), x) ** 2).sum()
    for scale in (1, 1e4):
        x[0, 0] = scale
        got = jax.jit(nd.grad(ours, (0, 1, 2)))(a, shifts, x)
        want = jax.grad(loss, (0, 1, 2))(jnp.asarray(cells), shifts, x)
        for mine, theirs in zip(got, (want[0] * stored, *want[1:]), strict=True):
            np.testing.assert_allclose(nd.todense(mine), theirs, 1e-4, 1e-4)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, jnp.bfloat16, np.complex64])
def test_fill_values_of_other_dtypes(dtype):
    cells = np.array([[1, 1, 0, 1], [0, 0, 0, 0], [1, 1, 1, 1]]).astype(dtype)
    a, x = nd.from_numpy(cells, 1), np.array([[0, 2], [0, 0], [3, 0], [0, 1]]).astype(dtype)
    for got, want in ((a @ x, jnp.matmul(cells, x)), (x.T @ a.T, jnp.matmul(cells, x).T)):
        assert got.dtype == want.dtype
        np.testing.assert_array_equal(got, want)


def test_a_fill_value_counts_even_without_capacity(cls):
    multiply, empty = jax.jit(nd.matmul), nd.zeros((3, 4), format=cls.format)
    assert multiply(empty.with_fill(2), np.float32([1, 2, 3, 4])).tolist() == [20] * 3
    assert multiply(empty.with_fill(2), np.float32([1, 2, 3, np.inf])).tolist() == [np.inf] * 3
    assert multiply(empty.with_fill(0), np.float32([1, 2, 3, np.inf])).tolist() == [0] * 3


def test_absent_cells_count_towards_an_overflow():
    x = np.full(4096, 1024, np.int32)
    for a in (nd.zeros((2, 4096), np.int32), nd.eye(2, 4096, dtype=np.int32)):
        for multiply in (nd.matmul, nd.dot):
            with pytest.raises(ValueError, match="integer product"):
                multiply(a + 1024, x)


def best_of_rows(a, b, k):
    """The product, and which of its cells stay. Stored cells that sum to zero compete too."""
    with np.errstate(invalid="ignore"):
        terms = np.where(
            (a != 0)[..., None] & (b != 0)[..., None, :, :], a[..., None] * b[..., None, :, :], 0
        )
    product, stored = terms.sum(-2), (a != 0) @ (b != 0)
    keys = np.where(np.isnan(product), -np.inf, -np.float64(product))
    ranks = np.argsort(np.lexsort((keys, ~stored)), -1)
    return product, stored & (ranks < k)


def assert_is_top(got, a, b, k):
    product, kept = best_of_rows(a, b, k)
    assert_close(got, np.where(kept, product, 0))
    assert_close(got.with_data(jnp.ones(got.data.shape, bool)), kept)


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint32])
def test_the_largest_entries_of_a_product(backend, dtype):
    rng = np.random.default_rng(0)
    low = 1 if dtype == np.uint32 else -3
    draw = lambda *shape: (rng.integers(low, 4, shape) * (rng.random(shape) < 0.3)).astype(dtype)
    # Its terms fill several chunks of the portable rule.
    a, b = draw(60, 40), draw(40, 90)
    a[3] = 0
    if dtype == np.float32:
        b[5, 7] = np.nan
    if dtype == np.uint32:
        a[9], a[9, 0], b[0, 50] = 0, 1, 2**31 + 1
        a[:9, 0] = a[10:, 0] = 0
    left, right = nd.asarray(a, format="bcsr"), nd.asarray(b)
    for k in (0, 4, 200):
        assert_is_top(nd.matmul(left, right, top_k=k), a, b, k)
    assert_is_top(jax.jit(lambda x: nd.matmul(x, x.T, top_k=3))(left), a, a.T, 3)


@splits
def test_the_largest_entries_in_other_splits(split):
    rng = np.random.default_rng(0)
    x, y = (np.float32(rng.integers(1, 9, (3, 7, 4))) for _ in range(2))
    options = {"n_batch": split[0], "n_dense": split[1], "format": split[2]}
    a, b = nd.asarray(x, **options), nd.asarray(y, **options).mT
    assert_is_top(nd.matmul(a, b, top_k=2), x, y.mT, 2)
    assert_is_top(nd.matmul(a[0], b, top_k=2), x[0], y.mT, 2)
    assert_is_top(nd.matmul(a, y[0].T, top_k=2), x, y[0].T, 2)
    assert_is_top(nd.matmul(a[0, 0], b[0], top_k=2)[None], x[0, :1], y[0].T, 2)


def test_neighbours_have_derivatives_and_need_no_room_for_all_pairs():
    x = np.float32(np.random.default_rng(0).random((9, 5)))
    kept = best_of_rows(x, x.T, 2)[1]
    got = nd.grad(lambda a: (nd.matmul(a, a.T, top_k=2) ** 2).sum())(nd.asarray(x))
    assert_close(got, jax.grad(lambda x: ((x @ x.T * kept) ** 2).sum())(x))
    column = nd.asarray(scipy.sparse.csr_array(np.float32(np.arange(1, 3001))[:, None]))
    best = jax.jit(lambda a: nd.matmul(a, a.T, top_k=1))(column)
    assert best.nse == 3000 and (best.indices == 2999).all()
    with pytest.raises(ValueError, match="real matrix"):
        nd.matmul(column * 1j, column.T, top_k=1)
