"""The structure kernels against NumPy and their portable rules, on the default device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import ndsparse
from ndsparse._kernels.structure.compact import compact_entries
from ndsparse._kernels.structure.compressed import (
    count_picked,
    merge_rows,
    pick_rows,
    transpose_rows,
)
from ndsparse._kernels.structure.expand import expand_indptr
from ndsparse._kernels.structure.join import join_entries
from ndsparse._kernels.structure.merge import merge_entries
from ndsparse._kernels.structure.search import count_preceding, row_pointers
from ndsparse._kernels.structure.segment import row_reduce, segment_reduce, sum_sorted
from ndsparse._kernels.structure.sort import group_entries, sort_entries
from ndsparse._kernels.structure.take import take_entries

BIG = 2**31 - 1
# Enough entries for several threads, or many GPU blocks, to share one batch element.
LONG = 70_001

# Batch, nse, extents and index type. They cover every unrolled rank, keys of one and of several
# words, and elements from smaller than a warp to larger than a GPU block can hold.
PATTERNS = [
    pytest.param((), 1, (3,), np.int32, id="single"),
    pytest.param((300,), 7, (4, 3), np.int32, id="tiny"),
    pytest.param((2, 5), 200, (6, 1, 50, 3), np.int32, id="small"),
    pytest.param((9,), 1500, (8, 30, 30), np.int32, id="medium"),
    pytest.param((2,), 6000, (600_000,), np.int32, id="frontier"),
    pytest.param((2,), 9000, (32, 128, 100), np.int32, id="clips"),
    pytest.param((), LONG, (700, 900), np.int32, id="long"),
    pytest.param((3,), LONG // 2, (100_000,) * 3, np.int32, id="long-wide"),
    pytest.param((2,), 3000, (BIG, 5, BIG, BIG, BIG), np.int32, id="past-int64"),
    pytest.param((2,), 2500, (40, 50), np.int64, id="int64"),
    pytest.param((), LONG // 2, (2**62, 3, 2**40), np.int64, id="int64-wide"),
]
patterns = pytest.mark.parametrize(("batch", "nse", "extents", "dtype"), PATTERNS)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def wide_types():
    with jax.enable_x64(True):
        yield


def inside(rows, extents):
    return ((rows >= 0) & (rows < np.array(extents))).all(-1)


def scattered(rng, batch, nse, extents, dtype):
    """Unordered rows, with duplicates, ties on each axis and padding of all kinds among them."""
    choices = [np.append(rng.integers(0, n, 200), [0, n - 1]) for n in extents]
    rows = np.stack([rng.choice(c, (*batch, nse)) for c in choices], -1).astype(dtype)
    rows[..., ::5, :] = rows[..., rng.integers(0, nse, nse)[::5], :]
    axis = rng.integers(len(extents))
    junk = rng.choice([-1, extents[axis], np.iinfo(dtype).min, np.iinfo(dtype).max], (*batch, nse))
    rows[..., axis] = np.where(rng.random((*batch, nse)) < 0.1, junk, rows[..., axis])
    return rows


def padded(rows, size, padding):
    tail = np.broadcast_to(padding, (size - len(rows), *rows.shape[1:]))
    return np.concatenate([rows, tail.astype(rows.dtype)])


def per_element(reference, batch, *operands):
    """Apply a reference for one element over a broadcasting batch."""
    full = [np.broadcast_to(x, batch + x.shape[len(batch) :]) for x in operands]
    results = [reference(*(x[at] for x in full)) for at in np.ndindex(batch)]
    return [np.reshape(each, batch + each[0].shape) for each in zip(*results, strict=True)]


def row_ranks(*lists):
    """The distinct rows of all lists in order, and each list as positions among them."""
    rows = np.concatenate(lists)
    order = np.lexsort(rows.T[::-1])
    starts = np.ones(len(rows), bool)
    starts[1:] = (rows[order][1:] != rows[order][:-1]).any(-1)
    ranks = np.empty(len(rows), int)
    ranks[order] = np.cumsum(starts) - 1
    return rows[order][starts], np.split(ranks, np.cumsum([len(x) for x in lists])[:-1])


def canonical(rows, extents):
    def reference(rows):
        return [padded(row_ranks(rows[inside(rows, extents)])[0], len(rows), extents)]

    return per_element(reference, rows.shape[:-2], rows)[0]


def check(kernel, operands, expected, *, portable=True, rtol=0):
    for name in ("auto", "portable") if portable else ("auto",):
        with ndsparse.backend(name):
            results = jax.tree.leaves(kernel(*operands))
        for got, want in zip(results, expected, strict=True):
            assert got.shape == want.shape
            if rtol:
                np.testing.assert_allclose(np.asarray(got, want.dtype), want, rtol, err_msg=name)
            else:
                np.testing.assert_array_equal(got, want, err_msg=name)


def sort_reference(rows, extents, axes, n_keys):
    nse, padding = len(rows), np.take(extents, axes)
    (source,) = np.nonzero(inside(rows, extents))
    source = source[np.lexsort([source, *rows[source][:, axes[:n_keys]].T[::-1]])]
    ordered = rows[source][:, axes]
    starts = np.ones(len(source), bool)
    starts[1:] = (ordered[1:] != ordered[:-1]).any(-1)
    return (
        padded(ordered, nse, padding),
        padded(ordered[starts], nse, padding),
        padded(source, nse, nse),
        padded(np.cumsum(starts) - 1, nse, nse),
    )


def check_sort_and_group(rows, extents, axes, n_keys, portable=False):
    params = {"extents": extents, "axes": axes, "n_keys": n_keys}
    reference = functools.partial(sort_reference, **params)
    ordered, unique, source, slot = per_element(reference, rows.shape[:-2], rows)
    check(functools.partial(sort_entries, **params), [rows], [ordered, source], portable=False)
    group = functools.partial(group_entries, **params)
    check(group, [rows], [unique, source, slot], portable=portable)


@patterns
def test_sort_and_group(rng, batch, nse, extents, dtype):
    rows, axes = scattered(rng, batch, nse, extents, dtype), tuple(range(len(extents)))
    check_sort_and_group(rows, extents, axes, len(axes), portable=nse < 2000)
    check_sort_and_group(canonical(rows, extents), extents, axes, len(axes))
    check_sort_and_group(np.full_like(rows, -1), extents, axes, len(axes))
    check_sort_and_group(rows, extents, axes[::-1], 1)
    check_sort_and_group(rows, extents, axes[-1:], 1)


@pytest.mark.parametrize("nse", [40, LONG // 2])
@pytest.mark.parametrize(("axes", "n_keys"), [((1, 1, 0), 3), ((2, 0), 0), ((0, 2, 0), 2)])
def test_sort_with_repeated_axes_or_no_keys(rng, nse, axes, n_keys):
    extents = (5, 9, 4)
    check_sort_and_group(scattered(rng, (), nse, extents, np.int32), extents, axes, n_keys)


@pytest.mark.parametrize("swap_at", [0, 4095, LONG // 2, LONG - 2])
def test_sort_notices_one_swapped_pair(swap_at):
    rows = np.stack(np.divmod(np.arange(LONG, dtype=np.int32), 300), -1)
    rows[[swap_at, swap_at + 1]] = rows[[swap_at + 1, swap_at]]
    check_sort_and_group(rows, (300, 300), (0, 1), 2)


def test_sort_of_keys_that_crowd_into_one_corner(rng):
    rows = (rng.random((3 * LONG, 2)) ** 12 * 2**20).astype(np.int32)
    check_sort_and_group(rows, (2**20, 2**20), (0, 1), 2)


@patterns
def test_compact(rng, batch, nse, extents, dtype):
    box = tuple(n - n // 3 for n in extents)

    def reference(rows):
        (source,) = np.nonzero(((rows >= 0) & (rows < np.asarray(box))).all(-1))
        return padded(rows[source], nse, box), padded(source, nse, nse)

    rows = scattered(rng, batch, nse, extents, dtype)
    kernel = lambda rows: compact_entries(rows, box)
    check(kernel, [rows], per_element(reference, batch, rows), portable=nse == 200)


def merge_reference(a, b, extents, intersect):
    rows, ranks = row_ranks(a[inside(a, extents)], b[inside(b, extents)])
    source_a, source_b = np.full(len(rows), len(a)), np.full(len(rows), len(b))
    source_a[ranks[0]], source_b[ranks[1]] = np.arange(len(ranks[0])), np.arange(len(ranks[1]))
    keep = (source_a < len(a)) & (source_b < len(b)) if intersect else slice(None)
    nse = min(len(a), len(b)) if intersect else len(a) + len(b)
    return (
        padded(rows[keep], nse, extents),
        padded(source_a[keep], nse, len(a)),
        padded(source_b[keep], nse, len(b)),
    )


def check_merge(a, b, extents, intersect, portable=False):
    params = {"extents": extents, "intersect": intersect}
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    expected = per_element(functools.partial(merge_reference, **params), batch, a, b)
    check(functools.partial(merge_entries, **params), [a, b], expected, portable=portable)


@patterns
@pytest.mark.parametrize("intersect", [False, True])
def test_merge(rng, batch, nse, extents, dtype, intersect):
    pool = scattered(rng, batch, nse + nse // 2, extents, dtype)
    a, b = canonical(pool[..., :nse, :], extents), canonical(pool[..., -nse:, :], extents)
    check_merge(a, b, extents, intersect, portable=nse == 200)
    check_merge(a, a, extents, intersect)
    check_merge(np.full_like(a, -1), b, extents, intersect)
    check_merge(a[..., : nse // 9 + 1, :], b, extents, intersect)


def test_merge_of_full_patterns_that_do_not_interleave():
    low = np.arange(LONG, dtype=np.int32)[:, None]
    for intersect in (False, True):
        check_merge(low + LONG - 1, low, (2 * LONG,), intersect)


@patterns
def test_search(rng, batch, nse, extents, dtype):
    def reference(rows, queries):
        _, (entries, asked) = row_ranks(rows[inside(rows, extents), : queries.shape[1]], queries)
        return [np.searchsorted(entries, asked)]

    rows = scattered(rng, batch, nse, extents, dtype)
    indices = canonical(rows, extents)
    kernel = lambda indices, queries: count_preceding(indices, queries, extents)
    for queries in (rows, indices, np.sort(rows[..., :1], -2)):
        expected = per_element(reference, batch, indices, queries)
        check(kernel, [indices, queries], expected, portable=nse == 200)


@pytest.mark.parametrize("patterns", [1, 2])
@pytest.mark.parametrize("extents", [(10**6,), (90, 70, 3), (BIG, BIG, 2)])
def test_search_for_many_more_cells_than_entries(rng, patterns, extents):
    indices = canonical(scattered(rng, (patterns,), 5000, extents, np.int32), extents)
    queries = rng.integers(-2, np.minimum(extents, BIG - 2) + 2, (2, LONG, len(extents)), np.int32)
    queries[:, :5000] = indices
    for depth in {1, len(extents)}:
        asked = queries[..., :depth]
        with ndsparse.backend("portable"):
            expected = count_preceding(indices, asked, extents)
        np.testing.assert_array_equal(count_preceding(indices, asked, extents), expected)


@pytest.mark.parametrize(
    ("batch", "nse", "extents", "n_leading", "dtype"),
    [
        ((), 1, (3,), 1, np.int32),
        ((30, 2), 7, (4, 3), 1, np.int32),
        ((), 2 * LONG, (2, 200_000), 1, np.int32),
        ((), 2 * LONG, (300, 250, 9), 2, np.int32),
        ((3,), LONG, (9, 1, 700, 40), 3, np.int64),
        ((), 200, (3, 4, 2, 5, 3, 2), 5, np.int32),
    ],
)
def test_row_pointers(rng, batch, nse, extents, n_leading, dtype):
    def reference(rows):
        leading = extents[:n_leading]
        numbers = np.ravel_multi_index(rows[inside(rows, extents), :n_leading].T, leading)
        return [np.searchsorted(numbers, np.arange(np.prod(leading) + 1))]

    indices = canonical(scattered(rng, batch, nse, extents, dtype), extents)
    kernel = lambda indices: row_pointers(indices, extents=extents, n_leading=n_leading)[0]
    check(kernel, [indices], per_element(reference, batch, indices))


@pytest.mark.parametrize(
    ("batch", "rows", "nse", "dtype"),
    [
        ((), 0, 3, np.int32),
        ((40, 2), 9, 20, np.int32),
        ((), 3, LONG, np.int32),
        ((3,), 9000, LONG, np.int64),
        ((), 3 * LONG, 5000, np.int32),
    ],
)
def test_expand(rng, batch, rows, nse, dtype):
    indptr = np.sort(rng.integers(0, nse + 1, (*batch, rows + 1), dtype))
    indptr[..., 0] = 0
    reference = lambda indptr: [np.searchsorted(indptr[1:], np.arange(nse), "right")]
    check(lambda p: expand_indptr(p, nse), [indptr], per_element(reference, batch, indptr))


def compress(pairs, extents):
    indptr = lambda pairs: [np.searchsorted(pairs[:, 0], np.arange(extents[0] + 1))]
    return pairs[..., 1], per_element(indptr, pairs.shape[:-2], pairs)[0].astype(pairs.dtype)


def random_matrix(rng, batch, nse, extents, dtype):
    """Canonical pairs whose rows differ widely in length, and their compressed form."""
    pairs = canonical((rng.random((*batch, nse, 2)) ** [4, 1] * extents).astype(dtype), extents)
    indices, indptr = compress(pairs, extents)
    # Only indptr tells padding from entries.
    return pairs, (indices % extents[1], indptr)


matrices = pytest.mark.parametrize(
    ("batch", "nse", "extents", "dtype"),
    [
        ((), 1, (1, 1), np.int32),
        ((5, 3), 200, (30, 20), np.int32),
        ((), LONG, (3000, 500), np.int32),
        ((3,), LONG // 2, (2, 2 * LONG), np.int64),
    ],
)


@matrices
def test_transpose_rows(rng, batch, nse, extents, dtype):
    pairs, buffers = random_matrix(rng, batch, nse, extents, dtype)
    reference = functools.partial(sort_reference, extents=extents, axes=(1, 0), n_keys=2)
    ordered, _, source, _ = per_element(reference, batch, pairs)
    expected = [*compress(ordered, extents[::-1]), source]
    check(lambda *x: transpose_rows(*x, columns=extents[1]), buffers, expected, portable=nse == 200)


@matrices
@pytest.mark.parametrize("intersect", [False, True])
def test_merge_rows(rng, batch, nse, extents, dtype, intersect):
    a = random_matrix(rng, batch, nse, extents, dtype)
    b = random_matrix(rng, (*batch[:-1], 1) if batch else (), nse // 2 + 1, extents, dtype)
    reference = functools.partial(merge_reference, extents=extents, intersect=intersect)
    kernel = lambda *operands: merge_rows(
        *jax.tree.leaves(operands), columns=extents[1], intersect=intersect
    )
    for left, right in [(a, b), (b, a)]:
        merged, *sources = per_element(reference, batch, left[0], right[0])
        expected = [*compress(merged, extents), *sources]
        check(kernel, [left[1], right[1]], expected, portable=nse == 200 and left is a)


@matrices
@pytest.mark.parametrize("room", [2, 2 * LONG])
def test_pick_rows(rng, batch, nse, extents, dtype, room):
    def reference(indices, indptr, rows):
        rows = rows.clip(-extents[0], extents[0] - 1) % extents[0]
        runs = [np.arange(*indptr[row : row + 2]) for row in rows]
        source = np.concatenate(runs)[:room]
        offsets = np.cumsum([0, *map(len, runs)])
        return padded(indices[source], room, extents[1]), offsets, padded(source, room, nse)

    _, buffers = random_matrix(rng, batch, nse, extents, dtype)
    operands = [
        *buffers,
        rng.integers(-extents[0] - 2, extents[0] + 2, (1,) * len(batch) + (40,), dtype),
    ]
    kernel = lambda *operands: pick_rows(*operands, columns=extents[1], nse=room)
    check(
        kernel,
        operands,
        per_element(reference, batch, *operands),
        portable=nse == 200 and room == 2,
    )


def test_picked_rows_never_wrap_their_count():
    indices, indptr = np.arange(LONG, dtype=np.int32), np.array([0, LONG], np.int32)
    totals = np.minimum(np.arange(LONG + 1) * LONG, BIG)
    kernel = lambda: pick_rows(indices, indptr, np.zeros(LONG, np.int32), columns=LONG, nse=5)
    check(kernel, [], [indices[:5], totals, indices[:5]])


@pytest.mark.parametrize("repeats", [0, 3, 7, 8, 15, 16, 17, 100])
def test_the_count_of_picked_rows_stops_at_its_limit(repeats):
    indptr = np.int32([[0, 5, 5 + 2**28], [0, 2, 3]])
    rows = np.int32([-2, -9] + [1] * repeats)
    want = [min(10 + repeats * 2**28, 2**31 - 1), 4 + repeats]
    assert jax.jit(count_picked)(indptr, rows).tolist() == want


def random_values(rng, shape, dtype):
    if jnp.issubdtype(dtype, jnp.inexact):
        values = np.exp(rng.normal(0, 0.01, shape))
        return (values * np.exp(1j * values) if np.dtype(dtype).kind == "c" else values).astype(
            dtype
        )
    return rng.integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "rest", "m", "index_type"),
    [
        (bool, (), 50, np.int32),
        (jnp.bfloat16, (), 50, np.int64),
        (np.float64, (), 50, np.int32),
        (np.float32, (), 50, np.int32),
        (np.float32, (16,), 50, np.int16),
        (np.complex128, (4,), 50, np.int32),
        (np.int8, (3, 23), LONG, np.int32),
        (jnp.int4, (64,), 50, np.int32),
    ],
)
def test_take(rng, dtype, rest, m, index_type):
    values = random_values(rng, (30, *rest), dtype)
    source = rng.integers(-5, 35, m).astype(index_type)
    expected = values[source.clip(0, 29)]
    expected[(source < 0) | (source >= 30)] = 0
    check(take_entries, [values, source], [expected])


def segment_reference(values, ids, segments, op):
    ufunc = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}[op]
    if jnp.issubdtype(values.dtype, jnp.inexact):
        values = values.astype(complex if values.dtype.kind == "c" else float)
        low, high = -np.inf, np.inf
    elif values.dtype == bool:
        low, high = False, True
    else:
        low, high = np.iinfo(values.dtype).min, np.iinfo(values.dtype).max
    identity = {"sum": 0, "prod": 1, "max": low, "min": high}[op]
    reduced = np.full((segments, *values.shape[1:]), identity, values.dtype)
    used = (ids >= 0) & (ids < segments)
    with np.errstate(invalid="ignore"):
        ufunc.at(reduced, ids[used], values[used])
    return [reduced]


def ascending_ids(rng, shape, segments, dtype=np.int32):
    """Runs of very different lengths, empty segments, and a tail of junk."""
    ids = np.sort((rng.random(shape) ** 4 * segments).astype(dtype))
    tail = np.arange(shape[-1]) >= rng.integers(shape[-1] * 3 // 4, shape[-1] + 1, (*shape[:-1], 1))
    return np.where(tail, rng.choice([-1, segments, BIG], shape).astype(dtype), ids)


def check_segments(values, ids, segments, op, portable=False):
    batch = np.broadcast_shapes(ids.shape[:-1], values.shape[: ids.ndim - 1])
    reference = functools.partial(segment_reference, segments=segments, op=op)
    is_inexact = jnp.issubdtype(values.dtype, jnp.inexact)
    ulps = 2 if values.dtype.itemsize == 2 else 2000 if op == "prod" else 100
    check(
        lambda values, ids: segment_reduce(values, ids, segments, op),
        [values, ids],
        per_element(reference, batch, values, ids),
        portable=portable,
        rtol=ulps * float(jnp.finfo(values.dtype).eps) if is_inexact else 0,
    )


@pytest.mark.parametrize("op", ["sum", "prod", "max", "min"])
@pytest.mark.parametrize(
    ("batch", "n", "rest", "segments", "index_type"),
    [
        ((), 1, (), 4, np.int32),
        ((70,), 11, (), 6, np.int32),
        ((3,), 900, (5,), 300, np.int64),
        ((), LONG, (), 3, np.int32),
        ((3,), LONG, (), LONG, np.int32),
        ((), LONG, (3,), 40, np.int32),
        ((2,), 3000, (70,), 50, np.int32),
        *[((), 900, (width,), 200, np.int32) for width in (2, 7, 8, 9, 12, 200)],
        ((2,), 20_000, (32,), 30, np.int64),
    ],
)
def test_segment_reduce(rng, batch, n, rest, segments, index_type, op):
    values = random_values(rng, (*batch, n, *rest), np.float32)
    values.flat[n // 2] = np.nan
    ids = ascending_ids(rng, (*batch, n), segments, index_type)
    check_segments(values, ids, segments, op, portable=n == 900)


@pytest.mark.parametrize(
    "dtype",
    [bool, "int8", "uint16", "int32", "uint32", "int64", "float16", jnp.bfloat16, float, complex],
)
def test_segment_reduce_types(rng, dtype):
    values, ids = random_values(rng, 200, dtype), ascending_ids(rng, (200,), 60)
    for op in ("sum", "prod") if dtype is complex else ("sum", "prod", "max", "min"):
        check_segments(values, ids, 60, op)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("op", ["sum", "prod", "max", "min"])
@pytest.mark.parametrize("repeats", [1, 40])
def test_rows_of_every_length_reduce(rng, dtype, op, repeats):
    """A GPU treats rows differently from 33 values on, and where they hold whole tiles of 512."""
    lengths = [0, 1, 32, 33, 511, 512, 513, 1024, 1500, 140_000, *[0, 7] * repeats**2]
    ids = np.stack([np.repeat(np.arange(len(lengths)), rng.permutation(lengths)) for _ in range(3)])
    indptr = np.int32([np.searchsorted(own, np.arange(len(lengths) + 1)) for own in ids])
    values = rng.choice([-1, 1], ids.shape) if op == "prod" else rng.integers(-999, 999, ids.shape)
    values = values.astype(dtype)
    want = [segment_reference(*own, len(lengths), op)[0] for own in zip(values, ids, strict=True)]
    padded = np.pad(values, [(0, 0), (0, 700)], constant_values=5000)
    for backend in ("auto", "portable"):
        with ndsparse.backend(backend):
            np.testing.assert_array_equal(row_reduce(padded, indptr, op), want)


@pytest.mark.parametrize("op", ["sum", "prod", "max", "min"])
def test_runs_around_the_length_of_a_block(rng, op):
    lengths = rng.permutation([0, 1, 62, 63, 64, 65, 127, 128, 129, 130, 700] * 3)
    ids = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    # These factors overflow unless they are taken in order.
    factors = np.resize(np.float32([2**15, 2**-15]), len(ids)) ** 2
    values = factors if op == "prod" else rng.integers(-999, 999, len(ids)).astype(np.float32)
    with jax.default_device("cpu"):
        got = segment_reduce(values, ids, len(lengths), op)
    np.testing.assert_array_equal(got, segment_reference(values, ids, len(lengths), op)[0])


@pytest.mark.parametrize("rest", [(), (2,)])
def test_long_sums_are_accurate_and_repeatable(rng, rest):
    values = rng.uniform(0.05, 0.15, (3_000_000, *rest)).astype(np.float32)
    ids = np.zeros(len(values), np.int32)
    total = segment_reduce(values, ids, 1)[0]
    np.testing.assert_allclose(total, values.sum(0, np.float64), rtol=1e-6)
    np.testing.assert_array_equal(total, segment_reduce(values, ids, 1)[0])


@pytest.mark.parametrize(
    ("n", "segments", "width", "dtype"),
    [(9, 5, 8, "f4"), (9000, 3, 32, "f4"), (9000, 7000, 140, "f4"), (3000, 900, 9, "f8")],
)
def test_sums_through_a_sort(rng, n, segments, width, dtype):
    values, ids = random_values(rng, (2, n, width), dtype), ascending_ids(rng, (2, n), segments)
    source = np.stack([rng.permutation(n) for _ in range(2)]).astype(ids.dtype)
    results = []
    for name in ("auto", "portable"):
        with ndsparse.backend(name):
            sums, pull = jax.vjp(lambda x: sum_sorted(x, source, ids, segments), values)
            results.append((sums, *pull(sums)))
    expected = np.zeros((2, segments, width))
    for i, is_kept in enumerate((ids >= 0) & (ids < segments)):
        np.add.at(expected[i], ids[i, is_kept], values[i, source[i, is_kept]])
    back = np.zeros(values.shape)
    for i, j in zip(*((ids >= 0) & (ids < segments)).nonzero(), strict=True):
        back[i, source[i, j]] = expected[i, ids[i, j]]
    for sums, gradient in results:
        np.testing.assert_allclose(sums, expected, 1e-4, 1e-3)
        np.testing.assert_allclose(gradient, back, 1e-4, 1e-3)


def test_batch_axes_broadcast(rng):
    extents, left, right, batch = (9, 9), (3, 1, 2), (1, 4, 2), (3, 4, 2)
    a = canonical(scattered(rng, left, 30, extents, np.int32), extents)
    b = canonical(scattered(rng, right, 20, extents, np.int32), extents)
    values, ids = (
        random_values(rng, (*left, 20, 16), np.float32),
        ascending_ids(rng, (*right, 20), 7),
    )
    check_merge(a, b, extents, intersect=False)
    check_segments(values, ids, 7, "sum")
    search = lambda a, b: count_preceding(a, b, extents)
    for kernel, operands in [(search, [a, b]), (take_entries, [values, ids])]:
        alone = lambda *element, kernel=kernel: [np.asarray(kernel(*element))]
        check(kernel, operands, per_element(alone, batch, *operands))


@pytest.mark.parametrize(
    ("batch", "sizes", "rest", "dtype"),
    [
        ((), (1,), (), np.float32),
        ((), (9 * LONG, 5, 3 * LONG), (), np.float32),
        ((3, 2), (7, 1, 12, 4), (2, 3), jnp.bfloat16),
        ((2,), (LONG, LONG), (4,), np.int64),
    ],
)
def test_join(rng, batch, sizes, rest, dtype):
    counts = np.stack([rng.integers(0, n + 1, batch, np.int32) for n in sizes], -1)
    starts = np.cumsum(counts, -1, np.int32) - counts
    parts = []
    for number, n in enumerate(sizes):
        is_entry = np.arange(n) < counts[..., number, None]
        values = rng.integers(1, 99, (*batch, n, *rest))
        parts.append((values * is_entry.reshape(*batch, n, *[1] * len(rest))).astype(dtype))

    def reference(counts, *parts):
        kept = np.concatenate([part[:count] for part, count in zip(parts, counts, strict=True)])
        return [padded(kept, sum(sizes), 0)]

    check(join_entries, [parts, starts], per_element(reference, batch, counts, *parts))
    for corrupt in (-starts, starts + BIG // 2, starts[..., ::-1]):
        assert np.asarray(join_entries(parts, corrupt), np.float32).max() < 99


def test_vmap_adds_a_batch_axis(rng):
    rows = scattered(rng, (3,), 30, (9, 9), np.int32)
    group = lambda rows: group_entries(rows, (9, 9), (1, 0), 2)
    check(jax.vmap(group, 1), [rows.swapaxes(0, 1)], group(rows), portable=False)


@pytest.mark.parametrize(("dtype", "rank"), [(np.int16, 2), (np.int32, 17)])
def test_unusual_indices(rng, dtype, rank):
    extents = (3,) * rank
    rows = scattered(rng, (), 60, extents, dtype)
    check_sort_and_group(rows, extents, tuple(range(rank)), rank)


@pytest.mark.parametrize("shape", [(50, 9), (3, 2000), (LONG,)])
@pytest.mark.parametrize("extent", [40, BIG])
def test_corrupt_input_gives_positions_in_range(rng, shape, extent):
    """Broken promises give meaningless results, but never ones that point outside an array."""
    nse, extents = shape[-1], (extent,) * 3
    within = lambda x, limit: ((np.asarray(x) >= 0) & (np.asarray(x) <= limit)).all()
    a, b = (scattered(rng, shape[:-1], nse, extents, np.int32) for _ in range(2))
    a[..., -1, :] = b[..., -1, :] = 0
    for other in (b, a, np.zeros_like(a)):
        for intersect in (False, True):
            _, *sources = merge_entries(a, other, extents, intersect=intersect)
            assert within(sources, nse)
    assert within(count_preceding(a, b, extents), nse)
    assert within(count_preceding(a, canonical(b, extents), extents), nse)
    if extent < BIG:
        assert within(row_pointers(a, extents=extents, n_leading=2)[0], nse)
    for junk in (a[..., 0], rng.integers(-2, nse + 2, shape, np.int32)):
        assert within(expand_indptr(junk, nse), nse - 1)
        indptr = np.concatenate([junk[..., :-1], np.full_like(junk[..., :1], nse)], -1)
        assert within(transpose_rows(junk, indptr, columns=40)[1], nse)
        assert within(transpose_rows(junk, indptr, columns=40)[2], nse)
        assert within(pick_rows(junk, indptr, junk, columns=40, nse=nse)[2], nse)
        for intersect in (False, True):
            _, _, *sources = merge_rows(junk, indptr, junk, junk, columns=40, intersect=intersect)
            assert within(sources, nse)
        for rest in ((), (3,)):
            assert within(segment_reduce(np.ones(shape + rest, np.float32), junk, nse), nse)


@pytest.mark.parametrize("op", ["sum", "prod", "max", "min"])
def test_segment_reduce_gradients(rng, op):
    values, ids = rng.normal(size=(1, 6, 2)), np.array([[0, 0, 1, 2, 2, 3], [0, 1, 1, 1, 2, -1]])
    function = jax.jit(lambda values: segment_reduce(values, ids, 3, op))
    check_grads(function, (values,), order=1, eps=1e-6)


def test_take_gradients(rng):
    values, source = rng.normal(size=(1, 4, 2)), np.array([[3, 3, -1, 0, 4], [1, 2, 9, 2, 0]])
    check_grads(jax.jit(lambda values: take_entries(values, source) ** 2), (values,), order=2)
