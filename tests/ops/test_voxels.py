"""From points to voxels and back, against NumPy and `scipy.ndimage`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import ndimage as jax_ndimage
from jax.test_util import check_grads
from scipy import ndimage

import ndsparse as nd


def grid(rng, shape, channels=()):
    sites = (rng.random(shape) < 0.5).reshape(shape + (1,) * len(channels))
    return np.float32(rng.normal(size=shape + channels) * sites)


def positions(rng, extents, *shape):
    """Many lie outside, and some on cells."""
    places = np.float32([rng.uniform(-2.5, size + 1.5, shape) for size in extents])
    return np.where(rng.random(places.shape) < 0.2, places.round(), places)


def interpolated(dense, places, order):
    channels = dense.reshape(*dense.shape[: len(places)], -1)
    one = lambda x: ndimage.map_coordinates(x, places, order=order, mode="grid-constant")
    result = np.stack([one(x) for x in np.moveaxis(channels, -1, 0)], -1)
    return result.reshape(places.shape[1:] + dense.shape[len(places) :])


@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize(
    ("extents", "channels", "format"),
    [
        ((9,), (), "bcoo"),
        ((5, 6), (3,), "bcsr"),
        ((4, 3, 5), (2, 17), "bcoo"),
        ((3, 1, 2, 3), (), "bcoo"),
    ],
)
def test_interpolation_matches_scipy(extents, channels, format, order, backend):
    rng = np.random.default_rng(0)
    dense, places = grid(rng, extents, channels), positions(rng, extents, 30, 20)
    x = nd.asarray(dense, n_dense=len(channels), nse=70, format=format)
    x = x.with_data(jnp.where(x.stored_mask().reshape(-1, *[1] * len(channels)), x.data, np.nan))
    read = lambda x, places: nd.map_coordinates(x, places, order)
    with nd.backend(backend):
        for got in (read(x, list(places)), jax.jit(read)(x, places)):
            np.testing.assert_allclose(got, interpolated(dense, places, order), atol=1e-5)


@pytest.mark.parametrize("order", [0, 1])
def test_batch_axes_and_other_splits(order):
    rng = np.random.default_rng(0)
    dense, places = grid(rng, (3, 5, 6), (2,)), positions(rng, (5, 6), 3, 40)
    x = nd.asarray(dense, n_batch=1, n_dense=1)
    own = [interpolated(dense[i], places[:, i], order) for i in range(3)]
    np.testing.assert_allclose(nd.map_coordinates(x, places, order), own, atol=1e-5)
    mapped = jax.vmap(lambda x, p: nd.map_coordinates(x, p, order), (0, 1))(x, places)
    np.testing.assert_allclose(mapped, own, atol=1e-5)
    shared = [interpolated(element, places[:, 0], order) for element in dense]
    np.testing.assert_allclose(nd.map_coordinates(x, places[:, :1], order), shared, atol=1e-5)
    on_one_pattern = x[0].with_data(jnp.stack([x[0].data, 2 * x[0].data, -x[0].data]))
    want = [interpolated(dense[0] * f, places[:, i], order) for i, f in enumerate((1, 2, -1))]
    np.testing.assert_allclose(nd.map_coordinates(on_one_pattern, places, order), want, atol=1e-5)
    everywhere = positions(rng, dense.shape, 200)
    want = interpolated(dense, everywhere, order)
    np.testing.assert_allclose(nd.map_coordinates(x, everywhere, order), want, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.complex64, jnp.bfloat16])
@pytest.mark.parametrize("order", [0, 1])
def test_dtypes_and_halves_follow_jax(dtype, order):
    rng = np.random.default_rng(0)
    dense = (4 * grid(rng, (5, 6))).round().astype(dtype)
    places = [rng.integers(-4, 14, 99) / 2, rng.integers(-1, 7, 99)]
    got = nd.map_coordinates(nd.asarray(dense), places, order)
    assert got.dtype == dtype
    np.testing.assert_array_equal(
        got, jax_ndimage.map_coordinates(dense, places, order).astype(dtype)
    )


def test_huge_axes_and_positions_that_are_not_finite():
    x = nd.from_coords(([5, 2**30], [0, 2**30]), [2.0, 4.0], (2**30 + 1,) * 2)
    rows = np.float32([5.25, 5, 2**30, 3e38, -np.inf, np.nan])
    columns = np.float32([-0.5, 0, 2**30, 0, 0, 0])
    np.testing.assert_array_equal(
        nd.map_coordinates(x, (rows, columns)), [0.75, 2, 4, 0, 0, np.nan]
    )
    np.testing.assert_array_equal(
        nd.map_coordinates(x, (rows, columns), 0), [0, 2, 4, 0, 0, np.nan]
    )
    with jax.enable_x64():
        assert nd.map_coordinates(x, np.array([[5, 5 + 2**32], [0, 0]])).tolist() == [2, 0]
    assert not nd.map_coordinates(nd.zeros((4, 4)), np.ones((2, 3))).any()
    assert nd.map_coordinates(x, np.ones((2, 0))).shape == (0,)


def test_derivatives_and_the_transpose():
    rng = np.random.default_rng(0)
    with jax.enable_x64():
        x = nd.asarray(np.float64(grid(rng, (4, 5, 3), (2,))), n_dense=1, nse=50)
        places = rng.uniform(-1, 4, (3, 25))
        read = jax.jit(lambda data, places: nd.map_coordinates(x.with_data(data), places))
        check_grads(read, (x.data, jnp.asarray(places)), 2)
        values = rng.normal(size=(25, 2))
        (splat,) = jax.linear_transpose(lambda data: read(data, places), x.data)(values)
        one = lambda channel: jax_ndimage.map_coordinates(channel, list(places), 1)
        (want,) = jax.vjp(jax.vmap(one, -1, -1), x.todense())[1](values)
        np.testing.assert_allclose(x.with_data(splat).todense(), want * (x.todense() != 0))


def test_refusals():
    x, places = nd.eye(4), np.ones((2, 5))
    with pytest.raises(ValueError, match="order must be"):
        nd.map_coordinates(x, places, 3)
    with pytest.raises(ValueError, match=r"points\.T"):
        nd.map_coordinates(x, places.T)
    with pytest.raises(ValueError, match="fill"):
        nd.map_coordinates(x + 1, places)
    with pytest.raises(ValueError, match="must start with the batch axes"):
        nd.map_coordinates(nd.stack([x, x]).update_layout(n_batch=1), places)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("options", [{}, {"nse": 12, "format": "bcsr"}, {"nse": 99}], ids=str)
def test_slots_lead_back_from_the_voxels(transform, options):
    rng = np.random.default_rng(0)
    cells, values = rng.integers(-1, 4, (2, 40, 2)), np.float32(rng.normal(size=(2, 40, 20)))
    mask = rng.random((2, 40)) < 0.8
    options = options | {"mask": mask, "mode": "drop", "reduce": "mean", "return_slots": True}
    x, slots = transform(lambda *x: nd.from_coords(*x, (2, 3, 4, 20), **options))(cells, values)
    is_kept = mask & (cells >= 0).all(-1) & (cells[..., 0] < 3)
    np.testing.assert_array_equal(slots == x.nse, ~is_kept)
    for b, i in zip(*is_kept.nonzero(), strict=True):
        np.testing.assert_array_equal(x.to_bcoo().indices[b, slots[b, i]], cells[b, i])
        same = is_kept[b] & (cells[b] == cells[b, i]).all(-1)
        np.testing.assert_allclose(x.data[b, slots[b, i]], values[b, same].mean(0), atol=1e-6)


def test_slots_have_the_shape_of_a_table_of_cells():
    columns = np.array([[2, 0], [1, 1], [0, 2]])
    x, slots = nd.from_coords((np.arange(3)[:, None], columns), 1, (3, 3), return_slots=True)
    assert slots.tolist() == [[1, 0], [2, 2], [3, 4]] and x.data.tolist() == [1, 1, 2, 1, 1, 0]


@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize("fill", [None, 3.0])
def test_means_looked_up_by_cell_and_their_gradient(backend, fill):
    rng = np.random.default_rng(0)
    cells, values = rng.integers(30, size=(2, 3000, 2)), np.float32(rng.normal(size=(2, 3000, 40)))
    cells[:, :700], asked = 7, rng.integers(30, size=(2, 50, 9))

    def ours(values):
        x = nd.from_coords(cells, values, (2, 30, 30, 40), reduce="mean").with_fill(fill)
        found = x[:, *jnp.asarray(asked)]
        doubled = x[:, *jnp.asarray(asked)]
        doubled.data *= 2
        return found.todense(), found.swapaxes(1, 2).todense(), doubled.todense()

    def dense(values):
        where = (np.arange(2)[:, None], cells[..., 0], cells[..., 1])
        counts = jnp.zeros((2, 30, 30, 1)).at[where].add(1)
        means = jnp.zeros((2, 30, 30, 40)).at[where].add(values) / jnp.maximum(counts, 1)
        found, doubled = (jnp.where(counts, f * means, fill or 0)[:, *asked] for f in (1, 2))
        return found, found.swapaxes(1, 2), doubled

    def with_gradient(function):
        results, pull = jax.vjp(function, values)
        return *results, *pull(results)

    with nd.backend(backend):
        for got, want in zip(with_gradient(jax.jit(ours)), with_gradient(dense), strict=True):
            np.testing.assert_allclose(got, want, 1e-4, 1e-5)
