"""A dense operand that a batch shares gets one gradient, and no copy for each element."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, collectives, compiled_text, dense_values, sparse_from

import ndsparse as nd

KEY = jax.random.key(0)


def attend(a, w):
    q = jnp.cos(jnp.arange(np.prod(a.shape[:-1]) * w.shape[1])).reshape(*a.shape[:-1], 1, -1)
    if nd.issparse(a):
        return nd.attention(q, w[:, None] / 4, w[:, None], a)[..., 0, :]
    weights = jax.nn.softmax(q[..., 0, :] @ w.T / 4 / w.shape[1] ** 0.5, where=a != 0)
    return jnp.where(a != 0, weights, 0) @ w


def sampled(a, w, flip):
    x = jnp.cos(jnp.arange(np.prod(a.shape[:-1]) * w.shape[1])).reshape(*a.shape[:-1], -1)
    left, right, a = (w, x.mT, a.mT) if flip else (x, w.T, a)
    return (
        nd.sampled_matmul(left, right, a).sum(-1 - flip).todense()
        if nd.issparse(a)
        else ((left @ right) * (a != 0)).sum(-1 - flip)
    )


def mean(a, w):
    return (
        nd.matmul(a, w, reduce="mean")
        if nd.issparse(a)
        else a @ w / jnp.maximum((a != 0).sum(-1, keepdims=True), 1)
    )


def einsum(subscripts, a, *dense):
    return (
        nd.einsum(subscripts, a, *dense, sparse_output=False)
        if nd.issparse(a)
        else jnp.einsum(subscripts, a, *dense)
    )


def with_channels(a, *sizes):
    scale = jnp.arange(1.0, 1 + np.prod(sizes)).reshape((1,) * a.ndim + sizes) / np.prod(sizes)
    if not nd.issparse(a):
        return a.reshape(a.shape + (1,) * len(sizes)) * scale
    data = a.data.reshape(a.data.shape + (1,) * len(sizes)) * scale[0]
    return a.with_data(data, n_dense=len(sizes))


# Of an array `(*batch, rows, columns)`, sparse or dense, and weights `(columns, 8)`.
PRODUCTS = {
    "matmul": lambda a, w: a @ w,
    "from the left": lambda a, w: w.T @ a.mT.copy(),
    "vmap": lambda a, w: jax.vmap(lambda a: a @ w)(a),
    "mean": mean,
    "sampled right": lambda a, w: sampled(a, w, False),
    "sampled left": lambda a, w: sampled(a, w, True),
    "attention": attend,
    "messages": lambda a, w: einsum("...ijc,jc->...ic", with_channels(a, 8), w),
    "blocks": lambda a, w: einsum(
        "...ijab,jbk->...iak", with_channels(a, 3, 2), w.reshape(-1, 2, 4)
    ),
}


def loss(product):
    return lambda w, a: jnp.sin(product(a, w) / 8).sum()


@pytest.mark.parametrize("name", PRODUCTS)
# The gradient is a scatter, one stacked product, or a sum of products.
@pytest.mark.parametrize(("columns", "density"), [(200, 0.01), (24, 0.1), (3, 0.9)])
def test_gradients_match_dense(name, columns, density, cls):
    m, w = dense_values((2, 3, 4, columns), density=density), dense_values((columns, 8), density=1)
    gradient = jax.jit(jax.grad(loss(PRODUCTS[name])))
    assert_same(gradient(w, sparse_from(m, 2, format=cls.format)), gradient(w, m), 1e-4, dense=True)


@pytest.mark.parametrize("name", ["matmul", "sampled left", "attention", "messages", "blocks"])
def test_second_derivatives_and_vmap_of_the_gradient(name, backend):
    m, w = dense_values((2, 3, 4, 24), density=0.1), dense_values((24, 8), density=1)

    def curvature(w, a):
        slopes = jax.vmap(jax.grad(loss(PRODUCTS[name])), (None, 0))(w, a)
        return (slopes**2).sum()

    gradient = jax.jit(jax.grad(curvature))
    assert_same(gradient(w, sparse_from(m, 2)), gradient(w, m), 1e-3, dense=True)


@pytest.mark.parametrize("density", [0.005, 0.1])
@pytest.mark.parametrize("shape", [(2, 1), (1, 3)])
def test_weights_shared_along_one_of_two_axes(shape, density):
    m, w = dense_values((2, 3, 4, 200), density=density), dense_values((*shape, 200, 8), density=1)
    gradient = jax.jit(jax.grad(loss(PRODUCTS["matmul"])))
    assert_same(gradient(w, sparse_from(m, 2)), gradient(w, m), 1e-4, dense=True)


def test_both_factors_of_a_sample_are_shared():
    m = dense_values((3, 20, 24), density=0.02)
    x, y = dense_values((20, 8), density=1), dense_values((8, 24), density=1)
    got = jax.grad(lambda x, y: (nd.sampled_matmul(x, y, sparse_from(m, 1)) ** 2).sum(), (0, 1))(
        x, y
    )
    want = jax.grad(lambda x, y: ((x @ y)[None] ** 2 * (m != 0)).sum(), (0, 1))(x, y)
    assert_same(got, want, dense=True)


@pytest.mark.parametrize("deterministic", [False, True])
def test_half_precision_sums_in_float32(deterministic):
    """In bfloat16, 256 + 1 is 256."""
    a = nd.from_coords((np.zeros((400, 1), int),), jnp.bfloat16(1), (400, 1000))
    with nd.backend(deterministic=deterministic):
        gradient = jax.jit(jax.grad(lambda w, a: (a @ w).sum()))(
            jnp.ones((1000, 2), jnp.bfloat16), a
        )
    assert (
        gradient.dtype == jnp.bfloat16
        and gradient[0].tolist() == [400, 400]
        and not gradient[1:].any()
    )


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("nse", [10, 200])
def test_no_copy_for_each_element(name, nse):
    a, w = nd.random(KEY, (64, 4, 5000), nse=nse, n_batch=1), jnp.ones((5000, 8))
    compiled = jax.jit(jax.grad(loss(PRODUCTS[name]))).lower(w, a).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 32 * w.nbytes


def test_a_loop_scatters_into_its_running_gradient():
    frames, w = nd.random(KEY, (6, 4, 5000), nse=10, n_batch=2), jnp.ones((5000, 8))
    total = lambda w, frames: jax.lax.map(lambda a: jnp.sin(a @ w).sum(), frames).sum()
    gradient = jax.grad(total)
    assert "f32[5000,8]{1,0} add(" not in compiled_text(gradient, w, frames)
    assert_same(jax.jit(gradient)(w, frames), gradient(w, frames.todense()), 1e-4, dense=True)


@pytest.mark.parametrize("name", ["matmul", "attention", "messages"])
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_shards_exchange_only_their_sums(name, kind, backend):
    mesh = jax.make_mesh(
        (4,), ("d",), (getattr(jax.sharding.AxisType, kind),), devices=jax.devices("cpu")[:4]
    )
    m, w = dense_values((8, 4, 24), density=0.1), dense_values((24, 8), density=1)
    gradient = jax.jit(jax.grad(loss(PRODUCTS[name])))
    want, a = gradient(w, m), nd.shard_batch(sparse_from(m, 1), mesh, "d")
    with jax.set_mesh(mesh):
        assert collectives(compiled_text(gradient, w, a)) == {"all-reduce"}
        assert_same(gradient(w, a), want, 1e-4, dense=True)
