"""Min-plus and max-plus products, and extrema in half precision, against dense arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse.csgraph
from helpers import assert_same, dense_values, sparse_from

import ndsparse as nd


def dense_product(a, stored, x, reduce, combine):
    terms = getattr(jnp, combine)(*jnp.broadcast_arrays(a[..., None], x))
    identity = np.inf if reduce == "min" else -np.inf
    best = getattr(jnp, reduce)(terms, -2, where=stored[..., None], initial=identity)
    return best if combine == "add" else jnp.where(stored.any(-1, keepdims=True), best, 0)


@pytest.mark.parametrize(("reduce", "format"), [("min", "bcsr"), ("max", "bcoo")])
def test_values_and_gradients(reduce, format, backend):
    rng = np.random.default_rng(0)
    dense = dense_values((2, 9, 70))
    dense[:, 3] = 0
    a, x = sparse_from(dense, 1, format=format), rng.normal(size=(70, 19)).astype(np.float32)
    ours = lambda a, x: nd.matmul(a, x, reduce=reduce, combine="add")
    oracle = lambda a, x: dense_product(a.todense(), dense != 0, x, reduce, "add")

    def run(function):
        y, pull = jax.vjp(lambda data, x: function(a.with_data(data), x), a.data, x)
        return y, pull(np.cos(np.arange(y.size, dtype=np.float32)).reshape(y.shape))

    assert_same(*(jax.jit(run, static_argnums=0)(f) for f in (ours, oracle)), dense=True)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_bellman_ford(dtype):
    lengths = np.abs(dense_values((30, 30), dtype, density=0.06))
    far = np.inf if dtype == np.float32 else np.iinfo(dtype).max
    start = np.full(30, far, dtype)
    start[1] = 0

    @jax.jit
    def distances(a):
        relax = lambda _, d: jnp.minimum(d, nd.matmul(d, a, reduce="min", combine="add"))
        return jax.lax.fori_loop(0, 29, relax, start)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        got = distances(sparse_from(lengths, format="bcsr"))
    want = scipy.sparse.csgraph.bellman_ford(lengths, indices=1)
    assert 5 < np.isfinite(want).sum() < 30
    np.testing.assert_array_equal(got, np.minimum(want, far))


def test_a_stored_zero_is_an_edge_and_nan_propagates(backend):
    a = nd.BCOO((np.float32([0, 5, 1]), [[0, 0], [0, 1], [1, 2]]), shape=(3, 3))
    y = nd.matmul(a, np.float32([2, np.inf, np.nan]), reduce="min", combine="add")
    np.testing.assert_array_equal(y, [2, np.nan, np.inf])


def test_integer_sums_stop_at_the_limits():
    a = sparse_from(np.diag(np.int8([100, -100, -5, 0])))
    y = nd.matmul(a, np.int8([100, -100, 127, 1]), reduce="min", combine="add")
    assert y.tolist() == [127, -128, 127, 127]


@pytest.mark.parametrize(("dtype", "combine"), [(jnp.bfloat16, "multiply"), (np.float16, "add")])
def test_half_precision_sums_its_gradient_in_float32(dtype, combine, backend):
    # Every row has the same winner, and half precision cannot count that far by ones.
    dense = np.ones((3000, 2), np.float32)
    dense[7] = 0
    x = np.float32([[1, 4, 2], [3, 2, 5]])
    a = sparse_from(dense.astype(dtype))

    @jax.jit
    def run(x):
        y, pull = jax.vjp(lambda x: nd.matmul(a, x, reduce="max", combine=combine), x)
        return y, *pull(jnp.ones_like(y))

    y, gradient = run(x.astype(dtype))
    assert y.dtype == gradient.dtype == dtype
    assert_same(y, dense_product(dense, dense != 0, x, "max", combine), dense=True, dtype=dtype)
    assert_same(gradient, np.float32(2999 * (x == x.max(0))).astype(dtype), dense=True)


def test_bad_arguments():
    a, x = nd.eye(2), jnp.ones(2)
    with pytest.raises(ValueError, match="needs reduce='min' or 'max'"):
        nd.matmul(a, x, combine="add")
    with pytest.raises(ValueError, match="unknown combine"):
        nd.matmul(a, x, reduce="min", combine="subtract")
