"""Moving, building, deleting and ranking entries, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, dense_values, layouts, sparse_from
from hypothesis import given, settings
from hypothesis import strategies as st

import ndsparse as nd

COMBINE = {"add": sum, "mean": np.mean, "max": max, "min": min, "last": lambda x: x[-1]}
MAPS = {
    "shift": (lambda i, j: (i - 1, j + 2), (5, 6)),
    "rotate": (lambda i, j: (5 - j, i), (6, 5)),
    "coarsen": (lambda i, j: (i // 2, j // 3), (3, 2)),
    "relabel": (lambda i, j: (jnp.array([1, 0, -1, 1, 7])[i], j), (2, 6)),
    "flatten": (lambda i, j: i + j, (7,)),
    "unfold": (lambda i, j: (i, j % 2, 1), (5, 2, 2)),
}


def assembled(cells, values, shape, reduce):
    found, result = {}, np.zeros(shape + np.shape(values)[1:], np.float32)
    for cell, value in zip(cells, values, strict=True):
        if all(0 <= i < n for i, n in zip(cell, shape, strict=True)):
            found.setdefault(tuple(map(int, cell)), []).append(value)
    for cell, listed in found.items():
        result[cell] = np.apply_along_axis(lambda x: COMBINE[reduce](list(x)), 0, listed)
    return result


@settings(max_examples=40)
@given(
    *map(
        st.sampled_from,
        (list(MAPS), list(COMBINE), ["bcoo", "bcsr"], [0, 1], ["eager", "jit", "vmap"]),
    )
)
def test_map_indices(name, reduce, format, n_dense, how):
    f, extents = MAPS[name]
    m = dense_values((2, 5, 6, 3)[: 3 + n_dense], density=0.3)
    a, want = sparse_from(m, 1, n_dense, format), []
    for x in m:
        cells = np.argwhere(x.any(-1) if n_dense else x)
        moved = f(*cells.T)
        moved = np.stack(np.broadcast_arrays(*(moved if isinstance(moved, tuple) else [moved])), -1)
        want.append(assembled(moved, x[*cells.T], extents, reduce))
    move = lambda a: nd.map_indices(a, f, extents, reduce=reduce)
    result = {"eager": move, "jit": jax.jit(move), "vmap": jax.vmap(move)}[how](a)
    assert_same(result, np.stack(want))
    assert result.nse == a.nse and (result.format == format or len(extents) != 2)


def test_map_indices_with_a_draw_for_each_element_and_its_gradient():
    one = sparse_from(np.float32([1, 0, 2, 3]))
    shifts, weights = np.int32([[-1], [1]]), np.float32([[1, 2, 3, 4]])
    moved = lambda v: nd.map_indices(one.with_data(v), lambda i: i + shifts, (2, 4))
    values = jnp.stack([one.data, 2 * one.data])
    assert_same(jax.jit(moved)(values), np.float32([[0, 2, 3, 0], [0, 2, 0, 4]]))
    gradient = jax.grad(lambda v: (moved(v) * weights).sum())(values)
    assert gradient.tolist() == [[0, 2, 3, 0, 0], [2, 4, 0, 0, 0]]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda a: nd.map_indices(a, lambda i, j: (i / 2, j)), TypeError, "must be integers"),
        (lambda a: nd.map_indices(a, lambda i, j: i), ValueError, "does not fit the 1 coordinates"),
        (lambda a: nd.map_indices(a, lambda i, j: (i[:2], j)), ValueError, "one for each slot"),
        (lambda a: nd.map_indices(a + 1, lambda i, j: (i, j)), ValueError, "fill value of zero"),
        (lambda a: nd.map_indices(a, lambda i, j: (j, i), nse=2), nd.CapacityError, "needs 3"),
        (lambda a: nd.keep_top_k(a, 1.5), TypeError, "integers"),
        (lambda a: nd.keep_top_k(a, [1, 2]), ValueError, "batch shape"),
        (lambda a: nd.delete(a, 3, 0), IndexError, "out of range"),
        (lambda a: nd.delete(a, [True], 0), ValueError, "does not fit"),
        (lambda a: nd.from_coords(([0],), 1.0, (2,), mode="wrap"), ValueError, "unknown mode"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call(nd.eye(3))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("place", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("mode", ["drop", "fill", "clip"])
@pytest.mark.parametrize("reduce", ["add", "mean"])
def test_from_coords_outside_the_shape(wrap, place, mode, reduce):
    cells, values = (
        np.int32([[0, 1], [-1, 1], [2, 9], [0, 1], [2, 3]]),
        np.float32([1, 2, 4, 8, 16]),
    )
    build = wrap(
        lambda cells, values: nd.from_coords(cells, values, (3, 4), mode=mode, reduce=reduce)
    )
    inside = cells.clip(0, [2, 3]) if mode == "clip" else cells
    assert_same(build(place(cells), place(values)), assembled(inside, values, (3, 4), reduce))


def test_from_coords_drops_what_is_past_32_bits_and_averages_integers():
    got = nd.from_coords(([2**40, 1, 1],), [5, 1, 2], (2,), mode="drop", reduce="mean")
    assert_same(got, np.float32([0, 1.5]))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_from_coords_takes_a_table(wrap):
    rows, table = np.arange(3)[:, None], np.array([[1, 2], [0, 2], [0, 1]])
    values, keep = dense_values((3, 2, 4), density=1), table > 0
    want = np.zeros((3, 3, 4), np.float32)
    want[rows, table] = values * keep[..., None]
    edges = wrap(lambda table: nd.from_coords((rows, table), values, (3, 3, 4), mask=keep))(table)
    assert_same(edges, want)
    batch = wrap(lambda tables: nd.from_coords((rows, tables), 1.0, (2, 3, 3)))(
        np.stack([table] * 2)
    )
    assert_same(batch, np.stack([1 - np.eye(3, dtype=np.float32)] * 2))
    ones = nd.from_coords((rows, table), 1.0, (3, 3, 4), n_batch=0)
    assert (batch.n_batch, edges.n_dense, ones.n_dense) == (1, 1, 1)


@settings(max_examples=40)
@given(st.sampled_from(layouts(3)), st.integers(0, 2), st.booleans(), st.data())
def test_delete(layout, axis, is_jitted, data):
    m = dense_values((4, 6, 5))
    size = m.shape[axis]
    index = st.integers(-size, size - 1)
    gone = data.draw(
        index
        | st.slices(size)
        | st.lists(index, max_size=4)
        | st.lists(st.booleans(), min_size=size, max_size=size)
    )
    delete = lambda a: nd.delete(a, gone, axis)
    assert_same(
        (jax.jit(delete) if is_jitted else delete)(sparse_from(m, *layout) + 1),
        np.delete(m + 1, gone, axis),
    )


def test_delete_from_an_axis_too_long_to_list():
    n = 2**31 - 2
    a = nd.from_coords(([0, 7, n - 1],), [1.0, 2.0, 3.0], (n,))
    assert nd.delete(a, slice(1, None, 2)).indices.tolist() == [[0]]
    assert nd.delete(a, [3, 7], nse=2).indices.tolist() == [[0], [n - 3]]


def best(m, scores, k, axes):
    """The first of equal scores wins."""
    last = range(m.ndim - len(axes), m.ndim)
    moved = np.moveaxis(np.where(m != 0, -scores, np.inf), sorted(axes), last)
    lines = moved.reshape(*moved.shape[: last.start], -1)
    ranks = lines.argsort(-1, stable=True).argsort(-1).reshape(moved.shape)
    return np.where(np.moveaxis(ranks, last, sorted(axes)) < k, m, 0)


@settings(max_examples=40)
@given(
    st.sampled_from(layouts(3)),
    st.sets(st.integers(0, 2), min_size=1),
    st.integers(0, 7),
    st.booleans(),
    st.booleans(),
)
def test_keep_top_k(layout, axes, k, is_traced, by_size):
    m = dense_values((3, 4, 5))
    a = nd.compact(
        nd.asarray(sparse_from(m, *layout), n_batch=min(layout[0], 2), n_dense=0),
        60,
        remove_zeros=True,
    )
    keep = lambda a, k: nd.keep_top_k(a, k, tuple(axes), score=abs if by_size else None)
    assert_same(
        (jax.jit(keep) if is_traced else keep)(a, k), best(m, abs(m) if by_size else m, k, axes)
    )


def test_keep_top_k_sites_for_each_element_and_their_gradient():
    m = np.float32([[[1, 1], [0, 0], [-3, 0], [2, 0]], [[0, 5], [1, 0], [0, 0], [0, 4]]])
    a, k = sparse_from(m, 1, 1), np.int32([1, 2])
    want = m * np.float32([[0, 0, 1, 0], [1, 0, 0, 1]])[..., None]
    size = lambda v: abs(v).sum(-1)
    for score in (size, size(a.data), abs(a).sum(-1, keepdims=True), size(m)[..., None]):
        kept = jax.jit(lambda a, k, score=score: nd.keep_top_k(a, k, 1, score=score, nse=2))(a, k)
        assert_same(kept, want)
        assert kept.n_dense == 1
    assert_same(nd.grad(lambda a: (nd.keep_top_k(a, k, 1, score=size) ** 2).sum())(a), 2 * want)
    with pytest.raises(ValueError, match="axes of the sites"):
        nd.keep_top_k(a, 1, score=size)


def test_keeping_what_fits_needs_no_check():
    a = sparse_from(dense_values((2, 4, 5)), 1)
    keep = jax.jit(lambda a: nd.keep_top_k(a, 3, (1, 2), nse=3))
    assert "ndsparse_check" not in keep.lower(a).as_text()
    assert keep(a).count_stored().tolist() == [3, 3]
