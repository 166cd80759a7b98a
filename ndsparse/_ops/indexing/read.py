"""Reading by index."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.bcsr import BCSR
from ndsparse._core.capacity import affordable
from ndsparse._core.operation import operation, unreplayed_operation
from ndsparse._core.validation import index_dtype_for
from ndsparse._kernels.structure.fused import sort_rows
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import data_axis, is_sparse_axis
from ndsparse._ops.common.convert import todense
from ndsparse._ops.common.in_numpy import unit_axes_in_numpy, window_in_numpy
from ndsparse._ops.common.resize import fit, trim
from ndsparse._ops.common.rows import (
    clamped,
    take_compressed_rows,
    take_rows,
)
from ndsparse._ops.common.split import make_sparse
from ndsparse._ops.indexing import keys
from ndsparse._ops.indexing.outside import filled
from ndsparse._ops.indexing.submatrix import parts_of, take_parts
from ndsparse._ops.shape.reshape import Shape, expand_dims, squeeze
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
    table = (
        jnp.full(size, -1, np.int32)
        .at[picks]
        .set(jnp.arange(len(picks), dtype=np.int32), wrap_negative_indices=False)
    )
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


def _arranged(a: SparseArray, names: list[Any], selection: keys.Selection) -> SparseArray:
    """The axes, which have `names`, as the selection lays them out."""
    queries = [(keys.QUERIES, i) for i in range(len(selection.query_shape))]
    wanted = [x for part in selection.layout for x in (queries if part == keys.QUERIES else [part])]
    a = transpose(a, [names.index(name) for name in wanted if name != keys.NEW])
    new = [place for place, name in enumerate(wanted) if name == keys.NEW]
    return expand_dims(a, new) if new else a


def _cut(a: SparseArray, names: list[Any], selection: keys.Selection, axes: Any) -> Any:
    """Apply the integers and slices of `axes` alone, and give the names that remain."""
    picks = {names.index(i): x for i, x in selection.arrays.items() if i in axes}
    windows = {names.index(i): x for i, x in selection.windows.items() if i in axes}
    layout = tuple(place for place in range(a.ndim) if place not in picks)
    return _read(a, keys.Selection(windows, picks, layout), None), [names[i] for i in layout]


@unreplayed_operation
def _read_parts(a: SparseArray, selection: keys.Selection, parts: Any, nse: int | None) -> Any:
    """Dense axes come last, when there is less to copy."""
    dense = range(a.ndim - a.n_dense, a.ndim)
    early = {*range(dense.start)} - {axis for part in parts for axis in part.arrays}
    result, names = _cut(a, list(range(a.ndim)), selection, early)
    result, names = _cut(*take_parts(result, names, parts, nse), selection, dense)
    return entries.like(a, _arranged(result, names, selection))


@_jax.lenient
def getitem(
    a: SparseArray,
    key: Any,
    nse: int | None = None,
    mode: Any = None,
    fill_value: Any = None,
    wraps: bool = True,
) -> Any:
    mode = keys.as_mode(mode)
    is_plain = wraps and mode in (None, "promise_in_bounds")
    if is_plain and (rows := _compressed_rows_in(key, a)) is not None:
        rows = keys.checked_if_traced({a.n_batch: rows}, a.shape, mode)[a.n_batch]
        return _take_compressed_rows(a, rows, nse)
    selection = keys.parse(key, a.shape, a._base.indices, mode, wraps)
    if parts := parts_of(a, selection, nse):
        result = _read_parts(a, selection, parts, nse)
    else:
        result = _read(a, selection, nse)
    return filled(a, selection, result, fill_value, nse) if mode == "drop" else result


def _read_in_numpy(a: SparseArray, windows: list[range], layout: tuple[Any, ...]) -> Any:
    """Slices alone, or else new axes among the sparse ones; or None."""
    if keys.NEW not in layout:
        return window_in_numpy(a, windows)
    if a.n_dense or keys.NEW in (layout[0], layout[-1]) or windows != list(map(range, a.shape)):
        return None
    return unit_axes_in_numpy(a, tuple(1 if i == keys.NEW else a.shape[i] for i in layout))


def _read(a: SparseArray, selection: keys.Selection, nse: int | None) -> Any:
    """The numbers in a key become arrays here, so that one replay of `_select` serves them all."""
    windows, arrays, layout = selection
    kept = [
        windows.get(i, range(n)) for i, n in enumerate(a.shape) if i not in arrays or arrays[i].ndim
    ]
    if nse is None and not arrays and (window := _read_in_numpy(a, kept, layout)) is not None:
        return window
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
    if arrays := {axis: x for axis, x in arrays.items() if x.ndim}:
        result, place = _gather(result, {axes.index(i): x for i, x in arrays.items()}, nse)
        axes = [axis for axis in axes if axis not in arrays]
        axes[place:place] = [(keys.QUERIES, i) for i in range(len(selection.query_shape))]
    result = _arranged(result, axes, selection)
    return entries.like(a, trim(result, nse, "this selection", floor=result.nse))
