"""Softmax, aggregation and attention, against masked dense arrays."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from helpers import assert_same, sparse_from, to_numpy

import ndsparse
from ndsparse import BCOO, BCSR
from ndsparse._kernels import native
from ndsparse._kernels.layers import attention_native
from ndsparse._kernels.spmm import choose
from ndsparse._ops.products.aggregate import aggregate


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def holey(*shape, density=0.5):
    """Random values with an empty first row."""
    dense = normal(*shape) * (np.random.default_rng(1).random(shape) < density)
    dense[..., 0, :] = 0
    return dense


def padded(cls, dense, **split):
    return sparse_from(np.asarray(dense, np.float32), format=cls.format, **split)


def skewed(rows=300, columns=2500):
    """Rows of every length, one of which spans many tiles, blocks and threads."""
    density = np.r_[0, 1, np.geomspace(0.2, 1e-4, rows - 4), 0.5, 0][:, None]
    return normal(rows, columns) * (np.random.default_rng(2).random((rows, columns)) < density)


assert_close = functools.partial(assert_same, tolerance=1e-4)


def derivatives(function, *args):
    """The value, a tangent, the gradient, and a Hessian product in both orders of the modes."""
    loss = lambda args: jnp.sin(function(*args)).sum()
    along = jax.tree.map(lambda x: normal(*x.shape, seed=3), args)
    return (
        jax.jvp(function, args, along),
        jax.jvp(jax.grad(loss), (args,), (along,)),
        jax.grad(lambda args: jax.jvp(loss, (args,), (along,))[1])(args),
    )


def assert_same_derivatives(function, oracle, *args):
    assert_close(
        *(jax.jit(functools.partial(derivatives, f))(*args) for f in (function, oracle)), dense=True
    )


def dense_softmax(x, mask, axis=-1):
    weights = jnp.where(mask, jnp.exp(jnp.where(mask, x, 0)), 0)
    total = weights.sum(axis, keepdims=True)
    return weights / jnp.where(total > 0, total, 1)


def dense_aggregate(a, x, reduce, mask=None):
    terms = jnp.multiply(*jnp.broadcast_arrays(a[..., None], x[..., None, :, :]))
    mask = jnp.broadcast_to((a != 0 if mask is None else mask)[..., None], terms.shape)
    if reduce == "mean":
        return jnp.where(mask, terms, 0).sum(-2) / jnp.maximum(mask.sum(-2), 1)
    worst = -jnp.inf if reduce == "max" else jnp.inf
    return jnp.where(mask.any(-2), getattr(jnp.where(mask, terms, worst), reduce)(-2), 0)


def dense_attention(q, k, v, mask):
    scores = jnp.einsum("...ihd,...jhd->...hij", q, k) / np.sqrt(q.shape[-1])
    return jnp.einsum("...hij,...jhd->...ihd", dense_softmax(scores, mask[..., None, :, :]), v)


@hypothesis.settings(max_examples=hypothesis.settings().max_examples // 3)
@hypothesis.given(
    split=st.sampled_from([(0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (0, 2), (2, 1)]),
    axes=st.lists(st.integers(0, 3), min_size=1, max_size=3, unique=True),
    log=st.booleans(),
)
def test_softmax_over_any_axes_of_any_split(split, axes, log):
    cls = BCSR if sum(split) == 2 else BCOO
    a = padded(cls, holey(2, 3, 4, 2), n_batch=split[0], n_dense=split[1])
    function = ndsparse.log_softmax if log else ndsparse.softmax

    result = jax.jit(lambda a: function(a, axes))(a)
    assert (type(result), result.n_batch, result.n_dense) == (cls, *split)
    stored = to_numpy(a.with_data(np.ones(a.data.shape, np.float32))) > 0
    weights = np.exp(to_numpy(a)) * stored
    expected = weights / np.maximum(weights.sum(tuple(axes), keepdims=True), 1e-30)
    assert_close(result, np.log(np.where(stored, expected, 1)) if log else expected)


@pytest.mark.parametrize(("cls", "axis", "log"), [(BCSR, -1, False), (BCOO, 0, True)])
def test_softmax_derivatives(cls, axis, log):
    dense = holey(4, 5)
    a, mask = padded(cls, dense), dense != 0
    function = ndsparse.log_softmax if log else ndsparse.softmax

    def oracle(data):
        weights = dense_softmax(a.with_data(data).todense(), mask, axis)
        return jnp.log(jnp.where(mask, weights, 1)) if log else weights

    assert_same_derivatives(
        lambda data: function(a.with_data(data), axis).todense(), oracle, a.data
    )


def test_softmax_of_extreme_values(backend):
    a = padded(BCSR, np.array([[1e30, 1e30, 1], [-np.inf, 0, -np.inf], [-np.inf, -1e30, 0]]))
    assert_close(
        jax.jit(lambda a: ndsparse.softmax(a).todense())(a),
        np.array([[0.5, 0.5, 0], [0, 0, 0], [0, 1, 0]]),
        dense=True,
    )


def test_log_softmax_has_second_derivatives_beside_masked_entries(backend):
    dense = np.float32([[1, 2, -np.inf], [0, 0, 0], [3, 0, -1]])
    a, finite = padded(BCSR, dense), (dense != 0) & np.isfinite(dense)
    total = lambda logs: (jnp.where(finite, logs, 0) ** 2).sum()
    ours = lambda data: total(ndsparse.log_softmax(a.with_data(data)).todense())

    def oracle(data):
        return total(jax.nn.log_softmax(jnp.where(finite, a.with_data(data).todense(), -1e4)))

    got, want = (jax.jit(jax.hessian(f))(a.data) for f in (ours, oracle))
    np.testing.assert_allclose(got, want, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize("function", [ndsparse.softmax, ndsparse.log_softmax])
@pytest.mark.parametrize(("shape", "nse"), [((0, 3), 4), ((3, 0), 4), ((3, 3), 0)])
def test_softmax_without_entries(function, shape, nse):
    result = jax.jit(function)(BCOO.fromdense(np.zeros(shape, np.float32), nse=nse))
    assert result.shape == shape and not result.data.any()


def test_softmax_follows_the_entries_of_a_huge_shared_pattern():
    a = BCOO((np.ones(3), [[7, 0, 1], [7, 0, 2**30], [2**30, 5, 0]]), shape=(2**30 + 1,) * 3)
    values = normal(2, 3)
    result = ndsparse.softmax(a.with_data(values))
    assert result.indices.shape[0] == 1
    assert_close(
        result.data, np.c_[scipy.special.softmax(values[:, :2], 1), np.ones(2)], dense=True
    )


@pytest.mark.parametrize(("cls", "reduce"), [(BCSR, "max"), (BCOO, "min"), (BCOO, "mean")])
def test_aggregate_skewed_rows(cls, reduce, backend):
    dense, x = skewed(), normal(2500, 5)
    assert_close(
        aggregate(padded(cls, dense), x, reduce),
        jax.jit(dense_aggregate, static_argnums=2)(dense, x, reduce),
        dense=True,
    )


@pytest.mark.parametrize(
    ("shape", "x_shape", "split", "reduce"),
    [
        ((2, 4, 5), (5, 3), {"n_batch": 1}, "max"),
        ((4, 5), (2, 5, 3), {}, "mean"),
        ((2, 1, 4, 5), (2, 3, 5, 2), {}, "min"),
        ((2, 4, 5), (1, 5, 3), {}, "mean"),
    ],
)
def test_aggregate_broadcasts(shape, x_shape, split, reduce):
    dense, x = holey(*shape), normal(*x_shape)
    expected = jax.jit(dense_aggregate, static_argnums=2)(dense, x, reduce)
    assert_close(aggregate(padded(BCOO, dense, **split), x, reduce), expected, dense=True)


def test_aggregate_vectors_integers_and_a_sparse_right_operand():
    a = sparse_from(np.array([[0, -2, 3], [0, 0, 0], [-1, -4, 0]], np.int8))
    x = np.array([1, 2, 3], np.int8)
    assert aggregate(a, x, "max").tolist() == [9, 0, -1]
    assert aggregate(a, x, "mean").tolist() == [2.5, 0, -4.5]
    assert aggregate(x[None], a, "min").tolist() == [[-3, -12, 3]]


@pytest.mark.parametrize(("cls", "reduce"), [(BCSR, "max"), (BCOO, "mean")])
def test_aggregate_derivatives(cls, reduce):
    dense = holey(4, 5)
    a = padded(cls, dense)
    assert_same_derivatives(
        lambda data, x: aggregate(a.with_data(data), x, reduce),
        lambda data, x: dense_aggregate(a.with_data(data).todense(), x, reduce, dense != 0),
        a.data,
        normal(5, 3),
    )


def value_and_sum_gradient(function, x):
    both = lambda x: (function(x), jax.grad(lambda x: function(x).sum())(x))
    return jax.device_get(jax.jit(both)(x))


def test_maximum_with_ties_nan_and_infinity(backend):
    a = padded(BCSR, np.array([[0, 1, 1, 0], [1, 0, 0, 0], [0, 1, 1, 1]], np.float32))
    x = np.array([[-np.inf, 0], [2, 1], [2, 5], [np.nan, 5]], np.float32)
    y, gradient = value_and_sum_gradient(lambda x: aggregate(a, x, "max"), x)
    np.testing.assert_array_equal(y, [[2, 5], [-np.inf, 0], [np.nan, 5]])
    np.testing.assert_array_equal(gradient, [[1, 1], [1, 0], [0, 2], [1, 0]])


def value_and_gradients(function, *args):
    out, pull = jax.vjp(function, *args)
    return out, pull(normal(*out.shape))


@pytest.fixture
def transposing(request, monkeypatch):
    """Prepares a pattern so that a GPU's gradient goes the named way."""
    if request.param == "long tiles":
        monkeypatch.setattr(attention_native, "_ENOUGH_THREADS", 1)
    if request.param == "general sort":
        monkeypatch.setattr(choose, "can_order_by_column", lambda *_: False)
    return lambda a: a.prepare() if request.param == "prepared" else a


def attention_by_hand(q, k, v, mask):
    """The result and the gradients of `attend_and_pull`, in NumPy."""
    g = normal(*q.shape[:-1], v.shape[-1])
    q, k, v, g = (x.swapaxes(-3, -2).astype(float) for x in (q, k, v, g))
    scale = q.shape[-1] ** -0.5
    weights = np.exp(scale * q @ k.mT) * mask[..., None, :, :]
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-30)
    out = weights @ v
    slopes = scale * weights * (g @ v.mT - (g * out).sum(-1, keepdims=True))
    results = out, slopes @ k, slopes.mT @ q, weights.mT @ g
    out, *gradients = (x.swapaxes(-3, -2).astype(np.float32) for x in results)
    return out, tuple(gradients)


def attend_and_pull(function, mask, *args):
    run = lambda mask, *args: value_and_gradients(lambda *x: function(*x, mask), *args)
    return jax.jit(run)(mask, *args)


@pytest.mark.parametrize(
    ("cls", "batch", "heads", "depth", "value_depth", "transposing"),
    [
        (BCSR, (), 4, 16, 16, "sorted"),
        (BCSR, (), 5, 16, 16, "long tiles"),
        (BCOO, (), 3, 8, 20, "prepared"),
        (BCSR, (), 1, 4, 3, "prepared"),
        (BCOO, (2,), 2, 19, 32, "long tiles"),
        (BCOO, (2,), 3, 4, 4, "sorted"),
        (BCSR, (2,), 3, 8, 8, "general sort"),
    ],
    indirect=["transposing"],
)
def test_attention_on_skewed_rows_and_columns(cls, batch, heads, depth, value_depth, transposing):
    dense = skewed(300, 1200)
    dense = np.stack([dense, dense[::-1] * (normal(300, 1200) > 0)]) if batch else dense
    dense = dense.mT if heads == 3 else dense
    a = transposing(padded(cls, dense, n_batch=len(batch)))
    rows, columns = dense.shape[-2:]
    q, k = normal(*batch, rows, heads, depth), normal(*batch, columns, heads, depth)
    args = q, k, normal(*batch, columns, heads, value_depth, seed=1)
    assert_close(
        attend_and_pull(ndsparse.attention, a, *args),
        attention_by_hand(*args, dense != 0),
        dense=True,
    )


def test_attention_is_repeatable():
    a, q, k = padded(BCOO, skewed(300, 1200).T), normal(1200, 4, 16), normal(300, 4, 16)
    run = jax.jit(lambda a, *args: value_and_gradients(lambda *x: ndsparse.attention(*x, a), *args))
    runs = {b"".join(x.tobytes() for x in jax.tree.leaves(run(a, q, k, k))) for _ in range(4)}
    assert len(runs) == 1


def test_stacked_attention_layers_in_a_loop():
    """Enough calls for XLA to record them as a CUDA graph."""
    dense = holey(40, 40)

    def network(function, x, mask):
        layer = lambda x, _: (function(x, x, function(x, x, x, mask), mask) + x / 2, None)
        return jax.lax.scan(layer, x, length=3)[0]

    run = lambda f, mask: attend_and_pull(functools.partial(network, f), mask, normal(40, 2, 4))
    assert_close(
        run(ndsparse.attention, padded(BCSR, dense)), run(dense_attention, dense != 0), dense=True
    )


@pytest.mark.parametrize(
    ("shape", "n_batch", "q_batch", "k_batch"),
    [((2, 6, 7), 1, (3, 1), (2,)), ((2, 1, 6, 7), 0, (), (3,))],
)
def test_attention_broadcasts(shape, n_batch, q_batch, k_batch):
    dense = holey(*shape)
    a = padded(BCOO, dense, n_batch=n_batch)
    args = normal(*q_batch, 6, 5, 4), normal(*k_batch, 7, 5, 4), normal(7, 5, 65)
    assert_close(
        attend_and_pull(ndsparse.attention, a, *args),
        attend_and_pull(dense_attention, dense != 0, *args),
        dense=True,
    )


def test_attention_derivatives():
    dense = holey(4, 5)
    a = padded(BCSR, dense)
    assert_same_derivatives(
        lambda q, kv: ndsparse.attention(q, kv, kv, a),
        lambda q, kv: dense_attention(q, kv, kv, dense != 0),
        normal(4, 2, 4),
        normal(5, 2, 4),
    )


def test_attention_gradient_can_be_mapped_differentiated_and_transposed():
    dense, k = holey(3, 4), normal(4, 1, 4)

    @functools.partial(jax.jit, static_argnums=0)
    def run(function, mask, q):
        own = lambda q: function(q, k, k, mask)
        pull = jax.vjp(own, q)[1]
        squared_gradient = lambda q: (jax.vjp(own, q)[1](q)[0] ** 2).sum()
        return (
            jax.jacrev(own)(q),
            jax.grad(squared_gradient)(q),
            jax.linear_transpose(pull, q)((q,)),
        )

    q = normal(3, 1, 4)
    assert_close(
        run(ndsparse.attention, padded(BCOO, dense), q),
        run(dense_attention, dense != 0, q),
        dense=True,
    )


def test_attention_with_huge_scores_and_nan_in_unseen_keys(backend):
    a = padded(BCSR, np.array([[1, 1, 0, 1], [0, 0, 0, 0]]))
    k = np.array([1e10, 1e10, np.nan, -1e10], np.float32)[:, None, None] * np.ones(4, np.float32)
    v = np.array([1, 3, np.nan, 9], np.float32)[:, None, None] * np.ones(4, np.float32)
    out, gradient = value_and_sum_gradient(
        lambda v: ndsparse.attention(k[:2], k, v, a, scale=0.3), v
    )
    assert out[:, 0, 0].tolist() == [2, 0]
    assert gradient[:, 0, 0].tolist() == [0.5, 0.5, 0, 0]


def test_attention_with_infinite_and_nan_scores_in_long_rows(backend):
    keys = np.arange(900)
    a = padded(BCSR, np.array([keys < 600, keys < 300, keys > 100, keys == 899]))
    k = np.zeros((900, 1, 4), np.float32)
    k[:300, 0, 0], k[700, 0, 0] = -np.inf, np.nan
    q, v = np.ones((4, 1, 4), np.float32), np.repeat(keys, 4).reshape(k.shape).astype(np.float32)
    out, gradient = value_and_sum_gradient(lambda v: ndsparse.attention(q, k, v, a), v)
    np.testing.assert_allclose(out[:, 0, 0], [449.5, 0, np.nan, 899], rtol=1e-5)
    np.testing.assert_array_equal(gradient[[0, 700], 0, 0], [0, np.nan])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_attention_is_fused_unless_the_portable_back_end_is_chosen(backend, dtype):
    platform = "cpu" if jax.default_backend() == "cpu" else "cuda"
    a, q = padded(BCSR, holey(4, 4)), normal(4, 2, 4).astype(dtype)
    text = jax.jit(jax.grad(lambda q: ndsparse.attention(q, q, q, a).sum())).lower(q).as_text()
    is_native = backend == "auto" and native.has_handler(platform, "attention")
    assert ("@ndsparse_attention_backward" in text) == ("custom_call @nds" in text) == is_native


@pytest.mark.parametrize(
    ("cls", "transposing"), [(BCOO, "sorted"), (BCSR, "long tiles")], indirect=["transposing"]
)
def test_corrupt_indices_are_survived(cls, transposing):
    a, x, rng = padded(cls, skewed(40, 900)), normal(900, 2, 4), np.random.default_rng(0)
    wild = lambda z: rng.choice([-(2**31), -1, 0, 3, 39, 40, 899, 900, 2**31 - 1], z.shape)
    mixed = lambda z: np.where(rng.random(z.shape) < 0.3, wild(z), z).astype(z.dtype)
    a = jax.tree.map(lambda z: mixed(z) if z.dtype == np.int32 else z, a)

    @jax.jit
    def run(a):
        attend = lambda q, x: ndsparse.attention(q, x, x, a)
        return aggregate(a, x[:, 0], "max"), value_and_gradients(attend, x[:40], x)

    assert jax.block_until_ready(run(a))[0].shape == (40, 4)


def test_no_entries():
    a, x = sparse_from(np.zeros((2, 3), np.float32), spare=0), normal(3, 1, 4)
    assert not ndsparse.attention(x[:2], x, x, a).any()
    assert not aggregate(a, x[:, 0], "max").any()
    assert ndsparse.softmax(a).nse == 0


def test_bad_arguments():
    a, x = BCOO.fromdense(np.eye(3)), normal(3, 2, 4)
    with pytest.raises(ValueError, match="do not fit a pattern"):
        ndsparse.attention(x, x[:2], x[:2], a)
    with pytest.raises(ValueError, match="unknown reduce='prod'"):
        aggregate(a, x[:, 0], "prod")
    with pytest.raises(TypeError, match="ordered values"):
        aggregate(a, x[:, 0] * 1j, "max")
    with pytest.raises(TypeError, match=r"jax\.nn\.softmax"):
        ndsparse.softmax(x)
