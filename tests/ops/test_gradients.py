"""Gradients beside fill values, at stored zeros and in half precision are right, or raise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ndsparse as nd

X = np.float32([[1, 0, 2], [0, 0, 3], [4, 5, 0]])
V = np.float32([1, 2, 3])
BATCH = np.stack([X, X.T])
WEIGHTS = np.cos(np.arange(100, dtype=np.float32))
MODES = {"reverse": jax.grad, "forward": jax.jacfwd, "jit": lambda f: jax.jit(jax.grad(f))}
REFUSAL = (ValueError, jax.errors.JaxRuntimeError)


def weighted(result):
    flat = nd.todense(result).ravel()
    return flat @ WEIGHTS[: flat.size]


def assert_dense_gradient(function, at, x, mode=jax.grad, **layout):
    got = mode(lambda t: weighted(function(nd, t, nd.asarray(x, **layout))))(at)
    want = jax.grad(lambda t: weighted(function(jnp, t, jnp.asarray(x))))(at)
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "function",
    [
        lambda xp, w, a: w / a.sum(1),
        lambda xp, w, a: xp.log(w * w * a.sum(0)) * w,
        lambda xp, w, a: (a.max(1) + w - w) ** (-w),
        lambda xp, w, a: xp.sqrt(((a + w - w) ** 2).sum(1)),
    ],
)
def test_a_fill_value_that_no_cell_reads_stays_out(function, mode):
    assert_dense_gradient(function, 2.0, X, MODES[mode])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "function",
    [
        lambda xp, b, a: (a + b) @ V,
        lambda xp, b, a: X @ (a + b).mT,
        lambda xp, b, a: xp.einsum("bij,bk->ijk", a + b, X[:2]),
        lambda xp, b, a: xp.maximum(abs(a) - 2.5 - b, 0) @ X,
    ],
)
def test_a_product_with_a_dense_array_counts_the_absent_cells(function, mode):
    assert_dense_gradient(function, 0.0, BATCH, MODES[mode], n_batch=1)


def test_second_derivatives_count_them_too():
    loss = lambda b, a: (((a + b) @ V) ** 2).sum()
    np.testing.assert_allclose(jax.hessian(loss)(0.0, nd.asarray(X)), jax.hessian(loss)(0.0, X))
    mixed = jax.grad(lambda b, a: jax.grad(lambda v: ((a + b) @ v).sum())(V).sum())
    assert mixed(0.0, nd.asarray(X)) == 9


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "function",
    [
        lambda b, a: nd.tril(a + b),
        lambda b, a: (a + b) * X,
        lambda b, a: (a + b) @ a,
        lambda b, a: nd.ProductPlan(a, a)(a, a + b),
        lambda b, a: nd.cumsum(a + b, 1),
        lambda b, a: nd.pad(a, 1, constant_values=b),
        lambda b, a: nd.concatenate([a + b, a + 2 * b]),
        lambda b, a: nd.linalg.solve(a + b, V),
    ],
)
def test_a_derivative_that_a_sparse_result_cannot_hold_raises(function, mode):
    with pytest.raises(REFUSAL, match="derivative"):
        jax.block_until_ready(MODES[mode](lambda b: weighted(function(b, nd.asarray(X))))(0.0))


@pytest.mark.parametrize("mode", MODES)
def test_one_shift_of_a_whole_batch_passes(mode):
    function = lambda xp, b, a: xp.exp(a + b).reshape(-1)
    assert_dense_gradient(function, 0.5, BATCH, MODES[mode], n_batch=1)


@pytest.mark.parametrize("mode", MODES)
def test_a_sum_over_the_batch_keeps_each_fill_values_derivative(mode):
    function = lambda xp, b, a: xp.stack([a + b[0], a.T + b[1]]).mean(0)
    assert_dense_gradient(function, jnp.ones(2), np.triu(X), MODES[mode])


def test_forward_mode_sees_what_a_tangent_holds():
    assert_dense_gradient(lambda xp, w, a: xp.tril(a * a + 0 * w) * w, 2.0, X, jax.jacfwd)
    a = nd.asarray(X)
    with pytest.raises(REFUSAL, match="derivative"):
        jax.jacfwd(lambda b: weighted(nd.stack([a + b[0], a + b[1]]).ravel()))(
            jnp.ones(2)
        ).block_until_ready()


ORDERINGS = [
    lambda xp, a: xp.sort(a),
    lambda xp, a: xp.sort(a, 0, descending=True),
    lambda xp, a: (nd.top_k if xp is nd else jax.lax.top_k)(a, 3)[0],
]
sparse_gradients = jax.jit(
    lambda a: [nd.grad(lambda a, f=f: weighted(f(nd, a)))(a) for f in ORDERINGS]
)
dense_gradients = jax.jit(
    lambda x: [jax.grad(lambda x, f=f: weighted(f(jnp, x)))(x) for f in ORDERINGS]
)


@given(st.integers(0, 2**32))
def test_stored_zeros_keep_their_turn_in_an_ordering(seed):
    rng = np.random.default_rng(seed)
    stored = rng.random((4, 5)) < 0.6
    x = rng.integers(-1, 2, stored.shape).astype(np.float32) * stored + 0
    cells = np.pad(np.argwhere(stored), [(0, 20 - stored.sum()), (0, 0)], constant_values=5)
    a = nd.BCOO((np.pad(x[stored], (0, 20 - stored.sum())), cells), shape=x.shape)
    for got, want in zip(sparse_gradients(a), dense_gradients(x), strict=True):
        np.testing.assert_allclose(nd.asnumpy(got), want * stored, atol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    "function",
    [
        lambda a, s: a * s,
        lambda a, s: a * nd.asarray([[1], [1]]).with_data(s[:, 0]),
        lambda a, s: a.at[:, :].multiply(s),
        lambda a, s: nd.gather(jnp.broadcast_to(s.astype(jnp.float32), a.shape), a),
        lambda a, s: nd.asarray([1, 1]).with_data(s[:, 0])[np.zeros(a.nse, int)],
    ],
)
def test_half_precision_gradients_sum_in_single_precision(function, dtype):
    n = 4096
    a = nd.BCOO((np.ones(n, dtype), np.stack([np.zeros(n, int), np.arange(n)], 1)), shape=(2, n))
    loss = lambda s: function(a, s).astype(np.float32).sum()
    assert jax.grad(loss)(jnp.ones((2, 1), dtype)).tolist() == [[n], [0]]


@pytest.mark.parametrize("channels", [(), (3,), (2, 4), (40,)])
@pytest.mark.parametrize("spelling", ["ufunc", "map_values"])
def test_nan_in_long_padding_reaches_no_value_or_gradient(channels, spelling, cls):
    rng = np.random.default_rng(0)
    mask = rng.random((2, 60, 50)) < np.reshape([0.5, 0.1], (2, 1, 1))
    pattern = cls.fromdense(mask, n_batch=1, nse=2000)
    is_entry = (np.arange(2000) < mask.sum((1, 2))[:, None]).reshape(2, 2000, *[1] * len(channels))
    data = np.where(is_entry, rng.normal(size=(2, 2000, *channels)), np.nan).astype(np.float32)

    def loss(data, scale):
        a = pattern.with_data(data, n_dense=len(channels))
        if spelling == "ufunc":
            result = nd.tanh(a * scale)
        else:
            result = a.map_values(lambda values: jnp.tanh(values * scale))
        return result.data.sum(), result.data

    (by_data, by_scale), values = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(data, 0.5)
    clean = np.nan_to_num(data).astype(np.float64)
    slope = is_entry / np.cosh(clean / 2) ** 2
    np.testing.assert_allclose(values, np.tanh(clean / 2), atol=1e-6)
    np.testing.assert_allclose(by_data, slope / 2, atol=1e-6)
    np.testing.assert_allclose(by_scale, (slope * clean).sum(), atol=1e-2)
