"""Fused kernels against the kernels that they fuse, plainly and under transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import ndsparse
from ndsparse._kernels.structure.compressed import compress
from ndsparse._kernels.structure.fused import (
    ROW_ARITHMETIC,
    combine_entries,
    combine_rows,
    keep_rows,
    lay_out_rows,
    pick_values,
    sort_rows,
    sum_by_id,
    sum_groups,
    transpose_values,
)
from ndsparse._kernels.structure.sort import group_entries

NAMES = [
    "add",
    "subtract",
    "multiply",
    "sum",
    "sum_in_order",
    "transpose",
    "keep",
    "sort",
    "pick",
    "dense",
]
NAMES += ["by id", *(f"rows {name}" for name in ROW_ARITHMETIC)]


def case(name, batch, nse, extents, dtype=np.float32):
    """A function of the data alone, and data that holds NaN wherever it must be ignored."""
    rng = np.random.default_rng(0)

    def operand():
        rows = rng.integers(0, np.add(extents, 1), (*batch, nse, 2), np.int32)
        rows = rows if name == "sum" else np.asarray(group_entries(rows, extents, (0, 1), 2)[0])
        data = rng.integers(1, 9, rows.shape[:-1])
        return rows, np.where((rows < extents).all(-1), data, np.nan).astype(dtype)

    (a, data), (b, other) = operand(), operand()
    if name.startswith("sum"):
        axes, n_keys = ((1,), 1) if name == "sum" else ((0,), 0)
        return lambda data: sum_groups(a, data, extents=extents, axes=axes, n_keys=n_keys), data
    rows_a, rows_b = (compress(jnp.asarray(x), extents=extents) for x in (a, b))
    if name == "transpose":
        return lambda data: transpose_values(*rows_a, data, columns=extents[1]), data
    if name == "by id":
        return lambda data: sum_by_id(
            rows_a[0], rows_a[1][..., -1:], data, segments=extents[1]
        ), data
    if name == "dense":
        return lambda data: lay_out_rows(*rows_a, data, columns=extents[1]), data
    if name == "pick":
        picks = rng.integers(-extents[0], extents[0], (*batch, 5), np.int32)
        return lambda data: pick_values(
            *rows_a, picks, data, columns=extents[1], nse=5 * extents[1]
        ), data
    if name == "sort":
        # Several columns get one number, so that ties occur.
        renumbered = rng.integers(0, extents[1], extents[1] + 1, np.int32)[np.asarray(rows_a[0])]
        return lambda data: sort_rows(renumbered, rows_a[1], data, columns=extents[1]), data
    if name == "keep":
        return lambda data: keep_rows(
            rows_a[0] - extents[1] // 3, rows_a[1], data, columns=extents[1]
        ), data
    if name.startswith("rows"):
        return lambda data: combine_rows(
            *rows_a, *rows_b, data, jnp.asarray(other), columns=extents[1], op=name[5:]
        ), data
    return lambda data: combine_entries(
        a, b, data, jnp.asarray(other), extents=extents, op=name
    ), data


def assert_equal(got, want):
    for x, y in zip(got, want, strict=True):
        assert not np.isnan(x).any()
        np.testing.assert_array_equal(x, y, strict=True)


def unfused(function, data):
    """Derivatives take the composition. The values are small integers, so both ways are exact."""
    return jax.jvp(function, (data,), (data,))[0]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("batch", "nse", "extents", "dtype"),
    [
        ((20, 2), 30, (6, 7), np.float64),
        ((), 70_001, (400, 300), np.float32),
        ((3,), 40_000, (2, 1), np.float32),
    ],
)
def test_fused_equals_composed(name, batch, nse, extents, dtype):
    with jax.enable_x64(True):
        function, data = case(name, batch, nse, extents, dtype)
        assert_equal(jax.jit(function)(data), jax.jit(lambda x: unfused(function, x))(data))


@pytest.mark.parametrize("name", ["add", "sum", "transpose", "by id"])
def test_portable_rule(name):
    function, data = case(name, (2,), 30, (6, 7))
    expected = function(data)
    with ndsparse.backend("portable"):
        assert_equal(function(data), expected)


@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize("skew", [1, 8])
@pytest.mark.parametrize(("size", "segments"), [(40, 30), (50_000, 4096), (3_000_000, 140_001)])
def test_sum_by_id_lists_ids_whose_sum_is_zero(backend, size, segments, skew):
    rng = np.random.default_rng(0)
    ids = (rng.random((3, size)) ** skew * (segments + 4)).astype(np.int32) - 2
    values = rng.choice(np.float32([-1, -0.0, 0, 1]), (3, size))
    used = np.int32([[size], [size // 3], [0]])
    values[np.arange(size) >= used] = np.nan
    with ndsparse.backend(backend):
        results = sum_by_id(ids, used, values, segments=segments)
    for i, (found, sums) in enumerate(zip(*results, strict=True)):
        counts = (np.arange(size) < used[i]) & (ids[i] >= 0) & (ids[i] < segments)
        listed, place = np.unique(ids[i, counts], return_inverse=True)
        padded = np.pad(listed, (0, segments - len(listed)), constant_values=segments)
        totals = np.bincount(place, values[i, counts], segments).astype(np.float32)
        assert_equal([found, sums], [padded, totals])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
@pytest.mark.parametrize("spare", [0, 5])
def test_picked_rows_of_every_short_length(dtype, spare):
    """The handler copies past the end of a short row, which must not show."""
    rng = np.random.default_rng(0)
    lengths = rng.permutation(60) % 50
    matrix = scipy.sparse.csr_array(np.arange(50) < lengths[:, None], dtype=dtype)
    matrix.data[:] = np.arange(1, matrix.nnz + 1)
    picks = np.append(rng.integers(0, 60, 9_000), 59).astype(np.int32)
    want = matrix[picks]
    with jax.enable_x64(True):
        buffers = matrix.indices, matrix.indptr, matrix.data
        got = pick_values(*buffers[:2], picks, buffers[2], columns=50, nse=want.nnz + spare)
    indices = np.pad(want.indices, (0, spare), constant_values=50)
    assert_equal(got, [indices, want.indptr, np.pad(want.data, (0, spare))])


def test_sum_with_keys_longer_than_a_word():
    extents, cells = (2**31 - 1,) * 3, np.array([[7, 2**30, 1], [7, 5, 2**30], [0, 9, 9]], np.int32)
    rows, data = np.tile(cells, (20_000, 1)), np.tile(np.float32([1, 2, 3]), 20_000)
    unique, sums = sum_groups(rows, data, extents=extents, axes=(0, 1, 2), n_keys=3)
    assert_equal([unique[:3], sums[:4]], [cells[::-1], np.float32([60_000, 40_000, 20_000, 0])])


@pytest.mark.parametrize("name", ["multiply", "sum", "transpose", "by id"])
def test_structure_does_not_depend_on_values(name):
    function, data = case(name, (), 30, (6, 7))
    data, jitted = np.nan_to_num(data), jax.jit(function)
    *structure, values = function(data)

    out_axes = (*[None] * len(structure), 0)
    mapped = jax.vmap(lambda x: tuple(jitted(x)), out_axes=out_axes)(np.stack([data, 2 * data]))
    assert_equal(mapped, [*structure, np.stack([values, 2 * values])])

    def weighted(data):
        indices, *_, values = jitted(data)
        return (values * indices.reshape(len(values), -1).sum(1).astype(np.float32)).sum()

    gradient = jax.grad(weighted)(data)
    assert_equal(jax.linear_transpose(weighted, data)(np.float32(1)), [gradient])
    assert gradient @ data == weighted(data)


@pytest.mark.parametrize("op", ["add", "multiply"])
def test_unsorted_operands_give_only_their_own_values(op):
    a, b = np.random.default_rng(0).integers(-1, 40, (2, 50_000, 1), np.int32)
    a[-1] = b[-1] = 0
    ones = np.ones(len(a), np.float32)
    assert set(np.unique(combine_entries(a, b, ones, ones, extents=(39,), op=op)[1])) <= {0, 1, 2}
