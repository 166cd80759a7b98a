"""Reading by index."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.bcsr import BCSR
from ndsparse._core.capacity import affordable
from ndsparse._core.operation import operation
from ndsparse._core.validation import as_signed, index_dtype_for
from ndsparse._kernels.structure.fused import sort_rows
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import as_axis, data_axis, is_sparse_axis
from ndsparse._ops.common.convert import todense
from ndsparse._ops.common.operands import takes_sparse
from ndsparse._ops.common.resize import fit, trim
from ndsparse._ops.common.rows import clamped, most_repeats, take_compressed_rows, take_rows
from ndsparse._ops.common.split import make_sparse
from ndsparse._ops.indexing import keys
from ndsparse._ops.shape.reshape import Shape, expand_dims, ravel, squeeze
from ndsparse._ops.shape.slicing import slice_from, window_at
from ndsparse._ops.shape.transpose import permute, transpose
from ndsparse._run import staged
from ndsparse._run.replay import decide


@staged
def _gather_plain(a: SparseArray, indices: Sequence[Any], *, axis: int) -> SparseArray:
    """Index neighbouring batch axes, or neighbouring dense axes, from `axis` on."""
    indices = clamped(indices, a.shape[axis : axis + len(indices)])
    before = (slice(None),) * data_axis(a, axis)
    if axis >= a.n_batch:
        return a._replace(data=a.data[(*before, *indices)])
    unit = np.zeros((1,) * indices[0].ndim, np.int32)
    own = [unit if a.indices.shape[i] != a.shape[i] else x for i, x in enumerate(indices, axis)]
    buffers = a._buffers.map_values(lambda x: x[(*before, *indices)])
    return a._wrap(buffers.map_structure(lambda x: x[(*before, *own)]), a._sparse_shape)


def _pick(a: SparseArray, picks: dict[int, Any]) -> SparseArray:
    """Remove axes, keeping one index of each."""
    first = a.n_batch
    depth = next(i for i in range(a.n_sparse + 1) if i == a.n_sparse or first + i not in picks)
    picks, result = dict(picks), a
    if depth:
        result = take_rows(a, [picks.pop(first + i) for i in range(depth)], None)
        picks = {axis - depth if axis > first else axis: index for axis, index in picks.items()}
    if inner := [axis for axis in picks if is_sparse_axis(result, axis)]:
        starts = [picks[axis] if axis in inner else 0 for axis in range(result.ndim)]
        sizes = tuple(1 if axis in inner else n for axis, n in enumerate(result.shape))
        result = squeeze(window_at(result, starts, sizes), inner)
    plain = [
        (axis - sum(i < axis for i in inner), x) for axis, x in picks.items() if axis not in inner
    ]
    for axis, index in reversed(plain):
        result = _gather_plain(result, [index], axis=axis)
    return result


_read_cell = staged(lambda a, picks: todense(_pick(a, picks)))


@staged
def _renumber(a: SparseArray, table: Any, *, axis: int, size: int) -> SparseArray:
    """Give a sparse axis the coordinates in `table`, without restoring the order."""
    column = take_entries(table[(None,) * a.n_batch], entries.coordinate(a, axis))
    if isinstance(a, BCSR):
        return entries.keep_columns(a, column.astype(a.indices.dtype), size)
    columns, extents = entries.coordinates(a), list(a._sparse_shape)
    columns[axis], extents[axis] = column, size
    return entries.keep_in_range(a, entries.pack(columns, entries.stored_mask(a), extents), extents)


@staged
def _restore_order(a: SparseArray, *, n_keys: int) -> SparseArray:
    if not isinstance(a, BCSR):
        return entries.reorder(a, a.indices, a._sparse_shape, n_keys)
    indices, data = sort_rows(a.indices, a.indptr, a.data, columns=a._sparse_shape[1])
    return a._replace(indices=indices, data=data)


@staged
def _places_among(picks: Any, *, size: int) -> tuple[jax.Array, jax.Array]:
    """Each coordinate's place among `picks`, or -1; and whether they are distinct, and ascend."""
    table = jnp.full(size, -1, np.int32).at[picks].set(jnp.arange(len(picks), dtype=np.int32))
    are_distinct = jnp.count_nonzero(table >= 0) == len(picks)
    return table, jnp.stack([are_distinct, (picks[1:] > picks[:-1]).all()])


def _select_distinct(a: SparseArray, axis: int, picks: Any) -> SparseArray | None:
    """Index a later sparse axis in one pass, if `picks` are concrete and none repeats."""
    is_later = is_sparse_axis(a, axis) and axis > a.n_batch and a._base is a
    if not (is_later and picks.ndim == 1 and picks.size and _jax.is_concrete(picks)):
        return None
    if not affordable(a.shape[axis], a.nse + picks.size):
        return None
    table, flags = _places_among(picks, size=a.shape[axis])
    are_distinct, ascend = decide(tuple, flags)
    if not are_distinct:
        return None
    # Under a mesh the table is typed by it, and a shard_map cannot close over such an array.
    places = _jax.to_host(table) if _jax.is_tracing() else table
    result = _renumber(a, places, axis=axis - a.n_batch, size=picks.size)
    result = fit(result, None, "") if _jax.is_concrete(result.indices) else result
    return result if ascend else _restore_order(result, n_keys=axis - a.n_batch + 1)


def _gather(a: SparseArray, arrays: dict[int, Any], nse: int | None) -> tuple[SparseArray, int]:
    """Index by arrays. Also returns how many of the other axes precede the axes that they make."""
    axes, indices = list(arrays), list(arrays.values())
    if len(axes) == 1 and (selected := _select_distinct(a, axes[0], indices[0])) is not None:
        return selected, axes[0]
    is_plain = max(axes) < a.n_batch or min(axes) >= a.ndim - a.n_dense
    a = a if is_plain else make_sparse(a, axes)
    place = min(axes) if is_plain else a.n_batch
    others = [axis for axis in range(a.ndim) if axis not in axes]
    a = permute(a, [*others[:place], *axes, *others[place:]])
    if is_plain:
        return _gather_plain(a, indices, axis=place), place
    return take_rows(a, indices, nse), place


def _steps(a: SparseArray, selection: keys.Selection, nse: int | None) -> list[Any]:
    """The arrays to index by in turn, each time with the query axes that they make and a capacity.

    Looking up each cell of `A[i[:, None], j]` would cost the cells. Rows and then columns cost the
    entries, provided that a bound on those is known.
    """
    arrays = {axis: x for axis, x in selection.arrays.items() if x.ndim}
    selection, cells = selection._replace(arrays=arrays), math.prod(selection.query_shape)
    at_once = [(arrays, range(len(selection.query_shape)), nse)]
    if len(arrays) < 2 or not (cells and _jax.is_concrete(arrays)):
        return at_once
    groups = selection.groups
    if len(groups) < 2 or not all(is_sparse_axis(a, axis) for axis in arrays):
        return at_once
    steps = [(selection.group_arrays(group), group.query_axes, None) for group in groups]
    if not _jax.is_concrete(a.indices):
        copies = [most_repeats([*x.values()], [a.shape[i] for i in x]) for x, *_ in steps]
        if not affordable(a.nse * math.prod(copies), a.nse):
            return at_once
    return steps


def _compressed_rows_in(key: Any, a: SparseArray) -> Any:
    """The rows, if `key` is just one vector of rows of a BCSR; otherwise None."""
    *leading, rows = key if isinstance(key, tuple) and key else (key,)
    if not (isinstance(a, BCSR) and isinstance(rows, np.ndarray | jax.Array) and rows.ndim == 1):
        return None
    is_whole = lambda item: isinstance(item, slice) and item == slice(None)
    n_batch, height = a.indptr.ndim - 1, a._sparse_shape[0]
    if not (len(leading) == n_batch and all(map(is_whole, leading)) and height):
        return None
    if isinstance(rows, jax.core.Tracer):
        return rows if rows.dtype == a.indptr.dtype else None
    return rows if rows.dtype.kind == "i" else None


_take_compressed_rows = operation(take_compressed_rows)


# The numbers in a key become arrays here, so that one replay of `_select` serves them all.
@_jax.lenient
def getitem(a: SparseArray, key: Any, nse: int | None = None, mode: str | None = None) -> Any:
    mode = keys.mode_among(mode, "clip", "promise_in_bounds")
    if mode != "clip" and (rows := _compressed_rows_in(key, a)) is not None:
        rows = keys.checked_if_traced(rows, a.n_batch, a._sparse_shape[0], mode)
        return _take_compressed_rows(a, rows, nse)
    windows, arrays, layout = keys.parse(key, a.shape, a._base.indices, mode)
    kept = [
        windows.get(i, range(n)) for i, n in enumerate(a.shape) if i not in arrays or arrays[i].ndim
    ]
    starts = np.array([w.start if w else 0 for w in kept], index_dtype_for(a.shape))
    sizes, steps = tuple(map(len, kept)), tuple(w.step for w in kept)
    return _select(a, arrays, starts if windows else None, sizes, steps, layout, nse)


@operation
def _select(
    a: SparseArray,
    arrays: dict[int, Any],
    starts: np.ndarray | None,
    sizes: Shape,
    steps: Shape,
    layout: tuple[Any, ...],
    nse: int | None,
) -> Any:
    """Integers first, then slices, then index arrays. `starts` is for the axes that remain."""
    selection = keys.Selection({}, arrays, layout)
    picks = {axis: x for axis, x in arrays.items() if x.ndim == 0}
    if len(picks) == a.ndim and keys.NEW not in layout:
        return _read_cell(a, picks)
    result = _pick(a, picks) if picks else a
    axes: list[Any] = [axis for axis in range(a.ndim) if axis not in picks]
    if starts is not None:
        result = slice_from(result, starts, sizes=sizes, steps=steps)
    queries = [(keys.QUERIES, i) for i in range(len(selection.query_shape))]
    for arrays, made, capacity in _steps(a, selection, nse) if queries else ():
        result, place = _gather(result, {axes.index(i): x for i, x in arrays.items()}, capacity)
        axes = [axis for axis in axes if axis not in arrays]
        axes[place:place] = [queries[i] for i in made]
    wanted = [x for part in layout for x in (queries if part == keys.QUERIES else [part])]
    result = transpose(result, [axes.index(part) for part in wanted if part != keys.NEW])
    if keys.NEW in wanted:
        result = expand_dims(
            result, [place for place, part in enumerate(wanted) if part == keys.NEW]
        )
    return entries.like(a, trim(result, nse, "this selection", floor=result.nse))


@takes_sparse
def take(
    a: SparseArray,
    indices: Any,
    axis: int | None = None,
    *,
    nse: int | None = None,
    mode: str | None = None,
) -> Any:
    """The cells at `indices` along an axis. Taking rows costs only the rows taken.

    With traced indices the capacity is that of the worst case; pass `nse` to set it. An index out
    of range raises, unless `mode` is "clip" or "promise_in_bounds", as for `A.at[key].get`.

    >>> import ndsparse
    >>> take(ndsparse.eye(3), jnp.array([2, 2]), axis=0).todense().tolist()
    [[0.0, 0.0, 1.0], [0.0, 0.0, 1.0]]
    """
    a, axis = (ravel(a), 0) if axis is None else (a, as_axis(axis, a.ndim))
    return getitem(a, (*[slice(None)] * axis, indices), nse, mode)


@takes_sparse
def take_along_axis(
    a: SparseArray,
    indices: Any,
    axis: int | None = -1,
    *,
    nse: int | None = None,
    mode: str | None = None,
) -> Any:
    """From each line along an axis, the cells at that line's own `indices`. See `take`."""
    a, axis = (ravel(a), 0) if axis is None else (a, as_axis(axis, a.ndim))
    if np.ndim(indices) != a.ndim:
        raise ValueError(f"indices need the {a.ndim} axes of the array, got {np.ndim(indices)}")
    lines = np.ix_(*(np.arange(1 if i == axis else size) for i, size in enumerate(a.shape)))
    return getitem(a, (*lines[:axis], indices, *lines[axis + 1 :]), nse, mode)


@takes_sparse
def unstack(a: SparseArray, *, axis: int = 0) -> tuple[Any, ...]:
    """The slices of an array along an axis."""
    axis = as_axis(axis, a.ndim)
    if is_sparse_axis(a, axis):
        # One sort, then a search for each slice, instead of a pass over all entries for each.
        order = list(range(a.ndim))
        order.insert(a.n_batch, order.pop(axis))
        a, axis = permute(a, order), a.n_batch
    return tuple(take(a, index, axis) for index in range(a.shape[axis]))


@takes_sparse
def dynamic_slice(a: SparseArray, start_indices: Sequence[Any], slice_sizes: Sequence[int]) -> Any:
    """A window of static size at offsets that may be traced, as `lax.dynamic_slice`. Never sorts.

    >>> import ndsparse
    >>> dynamic_slice(ndsparse.eye(3), (1, 0), (1, 2)).todense().tolist()
    [[0.0, 1.0]]
    """
    sizes = tuple(slice_sizes)
    fits = len(start_indices) == len(sizes) == a.ndim
    if not fits or not all(0 <= new <= old for new, old in zip(sizes, a.shape, strict=True)):
        raise ValueError(
            f"{len(start_indices)} offsets and sizes {sizes} do not fit shape {a.shape}"
        )
    signed = map(as_signed, start_indices, a.shape)
    starts = [x + n * (x < 0) for x, n in zip(signed, a.shape, strict=True)]
    return window_at(a, starts, sizes)
