"""Computing at given sites alone, and keeping their capacity."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, dense_values, layouts, sparse_from, to_numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import ndsparse as nd

KEY = jax.random.key(0)


def stored(a):
    return to_numpy(a.with_fill(None).with_data(np.ones(a.data.shape, bool)))


@st.composite
def broadcasting(draw, shape, dtype=np.float32):
    """A sparse or dense operand of any split, and its cells."""
    own = [draw(st.sampled_from([size, size, 1])) for size in shape][draw(st.integers(0, 1)) :]
    x = dense_values(own, dtype, seed=draw(st.integers(0, 9)))
    return (
        sparse_from(x, *draw(st.sampled_from(layouts(x.ndim)))) if draw(st.integers(0, 2)) else x
    ), x


@settings(max_examples=40)
@given(st.data(), st.sampled_from(layouts(3)), st.booleans())
def test_elemwise_and_gather_at_a_pattern(data, layout, is_jitted):
    pattern = sparse_from(dense_values((3, 4, 5), density=0.2), *layout)
    (a, x), (b, y) = (data.draw(broadcasting(pattern.shape)) for _ in range(2))

    def both(a, b, pattern):
        result = nd.elemwise(lambda u, v, w: u * w - jnp.exp(v), a + 1, b, 2.0, pattern=pattern)
        assert result.indices is pattern.indices
        return result, nd.gather(
            nd.broadcast_to(a, pattern.shape)
            if nd.issparse(a)
            else jnp.broadcast_to(a, pattern.shape),
            pattern,
        )

    got = (jax.jit(both) if is_jitted else both)(a, b, pattern)
    assert_same(got, [np.where(stored(pattern), z, 0) for z in (2 * x + 2 - np.exp(y), x)])


def test_gradients_at_a_pattern_ignore_its_padding(cls):
    m, p = dense_values((2, 5, 5), density=0.3), np.float32([1, 3, 4, 8, 9])
    pattern = sparse_from(m * (1 - np.eye(5, dtype=np.float32)), 1, format=cls.format)
    ours = lambda p, s: nd.elemwise(lambda u, v: s / (u - v), p[:, None], p, pattern=pattern).sum()
    is_stored = stored(pattern)
    plain = lambda p, s: (is_stored * (s / (p[:, None] - p[None] + np.eye(5)))[None]).sum()
    assert_same(*(jax.jit(jax.grad(f, (0, 1)))(p, 2.0) for f in (ours, plain)), dense=True)


def test_operands_bring_their_own_channels_or_heads():
    graph, p = nd.eye(4, k=1), dense_values((4, 3), density=1)
    vectors = nd.elemwise(jnp.subtract, p[:, None], p, pattern=graph)
    assert vectors.n_dense == 1 and vectors.indices is graph.indices
    np.testing.assert_array_equal(vectors.data, p[:-1] - p[1:])
    heads = nd.elemwise(jnp.subtract, p.T[:, :, None], p.T[:, None], pattern=graph)
    np.testing.assert_array_equal(heads.data, vectors.data.T)
    for pattern in (graph, vectors, vectors[..., :2], nd.Pattern(graph.indices, shape=(4, 4))):
        np.testing.assert_array_equal(nd.gather(vectors.todense(), pattern).data, vectors.data)


def test_three_points_in_space_are_ambiguous():
    graph, p = nd.eye(3, k=1), dense_values((3, 3), density=1)
    with pytest.raises(ValueError, match="before or after"):
        nd.elemwise(jnp.subtract, p[:, None], p, pattern=graph)
    vectors = nd.elemwise(jnp.subtract, p[:, None], p, pattern=graph[..., None])
    np.testing.assert_array_equal(vectors.data, p[:-1] - p[1:])
    with pytest.raises(ValueError, match="does not fit"):
        nd.elemwise(jnp.negative, p[:2], pattern=graph)


def test_a_statistic_is_never_repeated():
    x = nd.random(KEY, (2, 10**5, 10**5, 4), nse=50, n_batch=1, n_dense=1)

    def centred(x):
        mean = nd.broadcast_to(x.mean((1, 2), stored_only=True, keepdims=True), x.shape)
        return x - nd.gather(mean, x), nd.elemwise(jnp.subtract, x, mean, pattern=x)

    for result in (*centred(x), *jax.jit(centred)(x)):
        assert_same(result.data, x.data - x.data.mean(1, keepdims=True), dense=True)


@pytest.mark.parametrize("layout", layouts(3))
@pytest.mark.parametrize("own", [(1, 4, 1), (3, 1, 5), (1, 1, 1)])
def test_a_pending_broadcast_knows_what_it_will_be(layout, own):
    x = dense_values(own)
    result = nd.broadcast_to(sparse_from(x, *layout), (2, 3, 4, 5))
    rebuilt = result._wrap(result._buffers, result._sparse_shape)
    assert (type(rebuilt), rebuilt._static, rebuilt.dtype) == (
        type(result),
        result._static,
        result.dtype,
    )
    assert_same(result, np.broadcast_to(x, (2, 3, 4, 5)))


CHANNEL_PRODUCTS = {
    "right": (lambda xp, x, w: xp.matmul(x, w, **options(xp)), (3, 6)),
    "vector": (lambda xp, x, w: xp.matmul(x, w, **options(xp)), (3,)),
    "left": (lambda xp, x, w: xp.matmul(w, x, **options(xp)), (6, 2)),
    "for each element": (lambda xp, x, w: xp.matmul(x, w, **options(xp)), (2, 1, 1, 3, 6)),
    "heads": (lambda xp, x, w: xp.einsum("bxyhc,hcd->bxydh", x, w, **options(xp)), (2, 3, 6)),
    "two factors": (
        lambda xp, x, w: xp.einsum("bxyhc,cd,ce->bxyhde", x, w, w, **options(xp)),
        (3, 2),
    ),
    "tensordot": (lambda xp, x, w: xp.tensordot(x, w, 2, **options(xp)), (2, 3, 6)),
}


def options(xp):
    return {"sparse_output": True} if xp is nd else {}


@pytest.mark.parametrize("name", CHANNEL_PRODUCTS)
def test_a_product_along_dense_axes_keeps_the_sites(name, cls):
    product, shape = CHANNEL_PRODUCTS[name]
    m, w = dense_values((2, 4, 5, 2, 3), density=0.1), dense_values(shape, density=1, seed=1)
    a = sparse_from(m, 1, 2, cls.format)

    def ours(w, data):
        result = product(nd, a.with_data(data), w)
        assert result.indices is a.indices
        return jnp.sin(result.todense()).sum(), result

    (for_w, for_data), result = jax.jit(jax.grad(ours, (0, 1), has_aux=True))(w, a.data)
    want = jax.grad(lambda w, m: jnp.sin(product(jnp, m, w)).sum(), (0, 1))(w, m)
    assert_same(result, product(jnp, m, w))
    assert_same([for_w, for_data], [want[0], nd.gather(want[1], a).data], 1e-4, dense=True)


def test_a_product_along_dense_axes_under_vmap_and_twice_differentiated():
    m, w = dense_values((2, 4, 5, 3), density=0.1), dense_values((3, 6), density=1) / 8
    ours = lambda w, a: jnp.sin(nd.matmul(a, w, sparse_output=True).todense()).sum()
    curved = lambda f: jax.grad(lambda w, a: (jax.vmap(jax.grad(f), (None, 0))(w, a) ** 2).sum())
    want = curved(lambda w, m: jnp.sin(m @ w).sum())(w, m)
    assert_same(jax.jit(curved(ours))(w, sparse_from(m, 1, 1)), want, 1e-4, dense=True)


def test_an_integer_product_along_dense_axes_does_not_wrap():
    a = nd.asarray(np.int32([[2**20, 1], [0, 0]]), n_dense=1)
    assert_same(
        nd.matmul(a, np.int32([[2], [3]]), sparse_output=True), np.int32([[2**21 + 3], [0]])
    )
    with pytest.raises(ValueError, match="does not fit int32"):
        nd.matmul(a, np.int32([[2**20], [3]]), sparse_output=True)


def smooth(x):
    return nd.conv(x, jnp.ones((3, 3, 2, 2)) / 8, submanifold=True)


BLOCKS = {
    "jit": jax.jit(smooth),
    "checkpoint": jax.checkpoint(smooth),
    "stop_gradient": lambda x: jax.lax.stop_gradient(smooth(x)),
    "nested": jax.checkpoint(jax.jit(lambda x: jax.lax.stop_gradient(smooth(x)))),
    "gate": lambda x: x * x.mean(-2, stored_only=True, keepdims=True),
    "gate of a copy": lambda x: jax.jit(smooth)(x) * x.sum(-2, keepdims=True),
}
OUTERS = {
    "jit": jax.jit,
    "vmap": jax.vmap,
    "jit of vmap": lambda f: jax.jit(jax.vmap(f)),
    "jvp": lambda f: jax.jit(
        lambda x: jax.jvp(lambda v: f(x.with_data(v)), (x.data,), (x.data,))[0]
    ),
}


@pytest.mark.jax_facing
@pytest.mark.parametrize("outer", OUTERS)
@pytest.mark.parametrize("block", BLOCKS)
def test_residual_blocks_keep_their_capacity(block, outer):

    def network(x):
        for _ in range(2):
            x = x + BLOCKS[block](x)
        return x

    x = nd.random(
        KEY, (2, 8, 8, 2), nse=10, n_batch=1, n_dense=1, format="bcsr" if block == "jit" else "bcoo"
    )
    result = OUTERS[outer](network)(x)
    assert result.nse == 10
    assert_same(result, network(x))


@pytest.mark.jax_facing
def test_a_block_that_moves_entries_is_not_taken_for_a_copy():
    m, other = dense_values((2, 4, 4)), dense_values((2, 4, 4), seed=1)
    a, b = (nd.asarray(x, n_batch=1, nse=16) for x in (m, other))
    swap = jax.checkpoint(jax.jit(lambda a, b: (b, a)))
    assert_same(jax.jit(lambda a, b: a + swap(a, b)[0])(a, b), m + other)
    crossed = lambda x: jax.vmap(lambda a: jax.vmap(lambda b: a + jax.jit(lambda b: b)(b))(x))(x)
    assert_same(jax.jit(crossed)(a), m[:, None] + m[None])


@given(st.data(), st.sampled_from([x for x in layouts(3) if x[0] + x[1] < 3]), st.booleans())
def test_drop_takes_masks_that_broadcast(data, layout, is_jitted):
    m = dense_values((3, 4, 5))
    a, (mask, cells) = sparse_from(m, *layout), data.draw(broadcasting(m.shape, bool))
    mask = mask if nd.issparse(mask) else mask.reshape((1,) * (3 - mask.ndim) + mask.shape)
    if layout[:2] == (2, 0):
        mask = nd.asarray(mask)
    result = (jax.jit(nd.drop) if is_jitted else nd.drop)(a, mask)
    assert_same(result, np.where(cells, 0, m))
    assert not (stored(result) & cells).any() and result.n_batch == a.n_batch
    assert result.n_dense == a.n_dense or max(cells.shape[-a.n_dense :]) > 1
