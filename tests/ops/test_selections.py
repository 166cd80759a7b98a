"""Small parts of large arrays, and indices outside them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, dense_values, layouts, sparse_from
from hypothesis import given, settings
from hypothesis import strategies as st

import ndsparse as nd

KEY = jax.random.key(0)
M = dense_values((4, 6, 5))


@st.composite
def keys(draw, beyond):
    """Integers, slices and outer products of vectors, as functions of their arrays."""
    kinds = [
        draw(st.sampled_from(["integer", "slice", "vector", "vector", "all"])) for _ in M.shape
    ]
    later, parts, arrays = kinds.count("vector"), [], []
    for kind, size in zip(kinds, M.shape, strict=True):
        index = st.integers(-size - beyond, size - 1 + beyond)
        if kind == "vector":
            later -= 1
            arrays.append(
                np.int32(draw(st.lists(index, min_size=1, max_size=4))).reshape(-1, *[1] * later)
            )
        elif kind == "integer":
            arrays.append(np.int32(draw(index)))
        parts.append({"slice": draw(st.slices(size)), "all": slice(None)}.get(kind))
    key = lambda arrays: tuple(next(arrays) if part is None else part for part in parts)
    return lambda arrays: key(iter(arrays)), arrays


@settings(max_examples=80)
@given(
    st.sampled_from([*layouts(3), *[(0, 0, "bcoo")] * 6]),
    keys(0),
    st.sampled_from([None, 70]),
    st.booleans(),
    st.sampled_from(["auto", "portable"]),
)
def test_selections_match_numpy(layout, key, nse, is_jitted, backend):
    (key, arrays), a = key, sparse_from(M, *layout) + 1
    want = (M + 1)[key(arrays)]
    nse = nse and max(nse, want.size)
    read = lambda a, arrays: a.at[key(arrays)].get(nse=nse)
    with nd.backend(backend):
        assert_same((jax.jit(read) if is_jitted else read)(a, arrays), want)


@settings(max_examples=80)
@given(
    st.sampled_from(layouts(3)),
    keys(2),
    st.sampled_from([None, 0, 7, "clip"]),
    st.booleans(),
    st.booleans(),
)
def test_modes_of_reading_match_jax(layout, key, fill, wraps, is_jitted):
    key, arrays = key
    options = {"mode": "clip"} if fill == "clip" else {"mode": "fill", "fill_value": fill}
    read = lambda a, arrays, **more: a.at[key(arrays)].get(
        wrap_negative_indices=wraps, **options | more
    )
    want = read(
        jnp.asarray(M),
        list(map(jnp.asarray, arrays)),
        **({"fill_value": 0} if fill is None else {}),
    )
    assert_same((jax.jit(read) if is_jitted else read)(sparse_from(M, *layout), arrays), want)


@pytest.mark.parametrize("mode", ["drop", "fill", "clip", jax.lax.GatherScatterMode.FILL_OR_DROP])
@pytest.mark.parametrize("wraps", [False, True])
def test_modes_of_writing_match_jax(mode, wraps):
    options = {"mode": mode, "wrap_negative_indices": wraps, "unique_indices": False}
    write = jax.jit(lambda a, i: a.at[i, 1].add(2.0, **options))
    i = np.int32([-1, 1, 9, -9])
    assert_same(write(sparse_from(M), i), write(jnp.asarray(M), i))


@pytest.mark.parametrize("mode", ["wrap", "clip"])
def test_take_has_the_modes_of_numpy(mode, cls):
    i, a = np.int32([-1, 2, 9, -9]), sparse_from(M[0], format=cls.format)
    take = lambda a, i: nd.take(a, i, 0, mode=mode)
    assert_same([take(a, i), jax.jit(take)(a, i)], [np.take(M[0], i, 0, mode=mode)] * 2)


def test_a_negative_index_raises_unless_it_wraps():
    read = lambda i: nd.eye(3).at[i].get(wrap_negative_indices=False).todense()
    with pytest.raises(IndexError, match="-1 is out of range"):
        read(np.int32([-1]))
    with pytest.raises(jax.errors.JaxRuntimeError, match="out of range"):
        jax.jit(read)(np.int32([-1])).block_until_ready()


def test_padded_ids_take_no_room(cls):
    m = np.tri(5, dtype=np.float32)
    ids = np.int32([0, 1, 5, 5])
    inside = jax.jit(lambda a, i: a.at[jnp.ix_(i, i)].get(mode="fill", nse=3))
    rows = jax.jit(lambda a, i: nd.take(a, i, 0, mode="fill", nse=3))
    padded = np.pad(m, (0, 1))
    assert_same(inside(cls.fromdense(m), ids), padded[np.ix_(ids, ids)])
    assert_same(rows(cls.fromdense(m), ids), padded[ids, :5])


def test_a_subgraph_under_vmap_and_grad(cls, backend):
    m, ids = dense_values((2, 7, 7)), np.int32([[5, 1, 1, 3], [0, 2, 4, 6]])
    a = sparse_from(m, 1, format=cls.format)
    ours = lambda a, i: a.at[jnp.ix_(i, i)].get(nse=16).todense()
    total = lambda f: lambda a: jnp.sin(jax.vmap(f)(a, ids)).sum()
    want = jax.grad(total(lambda m, i: m[jnp.ix_(i, i)]))(m)
    assert_same(jax.jit(nd.grad(total(ours)))(a), want * (m != 0))


def test_a_hub_and_many_repeats(backend):
    m = dense_values((3, 300), density=0.9)
    i, j = np.int32([2, 0, 2]), np.random.default_rng(0).integers(0, 300, 500, np.int32)
    assert_same(
        jax.jit(lambda a, i, j: a.at[jnp.ix_(i, j)].get(nse=1500))(sparse_from(m), i, j),
        m[np.ix_(i, j)],
    )


@given(
    st.sampled_from(layouts(3)),
    st.tuples(*[st.integers(-7, 7)] * 3),
    st.tuples(*(st.integers(1, n) for n in M.shape)),
)
def test_dynamic_slice_with_a_capacity(layout, starts, sizes):
    window = jax.jit(lambda a, starts: nd.dynamic_slice(a, starts, sizes, nse=int(np.prod(sizes))))
    assert_same(window(sparse_from(M, *layout), starts), jax.lax.dynamic_slice(M, starts, sizes))


SMALL_PARTS = {
    "subgraph": lambda a, i: a.at[jnp.ix_(i, i)].get(nse=100),
    "row": lambda a, i: a.at[i[0]].get(nse=100),
    "rows": lambda a, i: a.at[5:25].get(nse=100),
    "rows and a crop": lambda a, i: a.at[i, 3:40].get(nse=100),
    "window": lambda a, i: nd.dynamic_slice(a, (i[0], 0), (20, a.shape[1]), nse=100),
    "window and a crop": lambda a, i: nd.dynamic_slice(a, (i[0], i[1]), (20, 20), nse=100),
}


@pytest.mark.parametrize("name", SMALL_PARTS)
def test_memory_does_not_follow_the_array(name, cls):
    a, i = nd.random(KEY, (50_000, 50_000), nse=100_000, format=cls.format), jnp.arange(20) * 7
    compiled = jax.jit(SMALL_PARTS[name]).lower(a, i).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100_000


@pytest.mark.parametrize("name", SMALL_PARTS)
def test_too_little_room_raises(name, cls):
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"needs .* entries, but nse=100"):
        jax.block_until_ready(
            jax.jit(SMALL_PARTS[name])(cls.fromdense(np.ones((120, 120))), jnp.arange(20))
        )


def large_matrix(format):
    """And its first rows, which hold all its entries in eight columns."""
    m = np.zeros((200, 20_000), np.float32)
    m[:, :40:5] = dense_values((200, 8), density=0.9)
    rows, columns = m.nonzero()
    return nd.from_coords((rows, columns), m[rows, columns], (20_000, 20_000), format=format), m


@pytest.mark.parametrize("count", [0, 1, 8, 100])
def test_a_sparse_vector_times_a_large_matrix(count, cls):
    """Up to 10 terms fit the first room, and up to 80 the second."""
    a, m = large_matrix(cls.format)
    x = np.float32(np.arange(200) < count) * np.arange(1, 201, dtype=np.float32)
    v = nd.pad(sparse_from(x), (0, 19_800)).compact(120)
    for product in (lambda v, a: nd.matmul(v, a, nse=10), lambda v, a: nd.matmul(a.T, v, nse=10)):
        assert_same([product(v, a), jax.jit(product)(v, a), v @ a], [x @ m] * 3)
    total = lambda v, a: (nd.matmul(v, a, nse=10) ** 2).sum()
    for_v, for_a = jax.jit(nd.grad(total, (0, 1)))(v, a)
    assert_same(for_v[:200], 2 * m @ (x @ m) * (x != 0))
    assert_same(for_a[:200], 2 * np.outer(x, x @ m) * (m != 0))


def test_a_batch_of_frontiers(cls):
    a, m = large_matrix(cls.format)
    x = dense_values((3, 200), density=0.02)
    product = lambda v, a: nd.matmul(v, a, nse=24)
    for n_batch, function in ((0, product), (1, product), (1, jax.vmap(product, (0, None)))):
        v = nd.pad(sparse_from(x, n_batch), ((0, 0), (0, 19_800)))
        assert_same(jax.jit(function)(v, a), x @ m)
    with pytest.raises(jax.errors.JaxRuntimeError, match="needs 8 entries"):
        jax.block_until_ready(jax.jit(lambda v, a: nd.matmul(v, a, nse=7))(v, a))
