"""Reading by index."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _compat
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import coo
from ndsparse._core.bcsr import BCSR
from ndsparse._core.staging import staged
from ndsparse._core.validation import as_signed
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import as_axis, by_kind, data_axis, is_sparse_axis
from ndsparse._ops.common.convert import todense
from ndsparse._ops.common.operands import takes_sparse
from ndsparse._ops.common.resize import structure_of, trim
from ndsparse._ops.common.runs import Runs, find_runs, lay_out_runs
from ndsparse._ops.common.split import make_sparse
from ndsparse._ops.indexing.bcsr_rows import rows_in, take_rows
from ndsparse._ops.indexing.keys import NEW, QUERIES, parse
from ndsparse._ops.shape.reshape import Shape, expand_dims, ravel, squeeze
from ndsparse._ops.shape.slicing import map_plain_axis, slice_axes
from ndsparse._ops.shape.transpose import permute, transpose


def _clamped(indices: Sequence[Any], sizes: Sequence[int]) -> list[jax.Array]:
    """As in JAX, a traced index that is out of range reads the nearest cell."""
    return jnp.broadcast_arrays(
        *(jnp.clip(x, 0, n - 1) for x, n in zip(indices, sizes, strict=True))
    )


@staged
def _gather_plain(a: SparseArray, indices: Sequence[Any], *, axis: int) -> SparseArray:
    """Index neighbouring batch axes, or neighbouring dense axes, from `axis` on."""
    indices = _clamped(indices, a.shape[axis : axis + len(indices)])
    before = (slice(None),) * data_axis(a, axis)
    if axis >= a.n_batch:
        return a._replace(data=a.data[(*before, *indices)])
    unit = np.zeros((1,) * indices[0].ndim, np.int32)
    own = [unit if a.indices.shape[i] != a.shape[i] else x for i, x in enumerate(indices, axis)]
    buffers = a._buffers.map_values(lambda x: x[(*before, *indices)])
    return a._wrap(buffers.map_structure(lambda x: x[(*before, *own)]), a._sparse_shape)


@staged
def _find(a: SparseArray, indices: Sequence[Any]) -> Sequence[jax.Array]:
    queries = jnp.stack([x.ravel() for x in _clamped(indices, a._sparse_shape[: len(indices)])], -1)
    return find_runs(a, queries[(None,) * a.n_batch])


@staged
def _collect(a: SparseArray, runs: Runs, *, depth: int, query_shape: Shape) -> SparseArray:
    extents = (*query_shape, *a._sparse_shape[depth:])
    if not extents:
        return entries.whole(entries.values_at(a, runs.position).squeeze(a.n_batch), a.n_batch)
    found = take_entries(a.indices, runs.position)
    rest = [found][depth - 1 :] if isinstance(a, BCSR) else jnp.unstack(found[..., depth:], axis=-1)
    columns = [*entries.unravel_coordinates(runs.owner, query_shape), *rest]
    data = take_entries(a.data, runs.position)
    return entries.like(a, coo(data, entries.pack(columns, runs.keep, extents), extents, a._fill))


def _gather_sparse(a: SparseArray, indices: Sequence[Any], nse: int | None) -> SparseArray:
    """Index the leading sparse axes, by binary search."""
    query_shape = jax.lax.broadcast_shapes(*(x.shape for x in indices))
    queries, rest = math.prod(query_shape), a._sparse_shape[len(indices) :]
    starts, counts = _compat.at_trace_time(_find, structure_of(a), indices)
    runs = lay_out_runs(
        starts,
        counts,
        nse if rest else queries,
        bound=queries * min(a.nse, math.prod(rest)),
        inputs=a.nse + queries,
        what="this selection",
        ask="use ndsparse.take(A, indices, axis, nse=...) or A.at[key].get(nse=...)",
    )
    return _collect(a, runs, depth=len(indices), query_shape=query_shape)


@staged
def _window_sparse(a: SparseArray, starts: Sequence[Any], *, extents: Shape) -> SparseArray:
    """A window of the sparse axes at traced offsets."""
    indices = entries.to_bcoo(a).indices
    origin = jnp.stack(
        [
            jnp.clip(jnp.asarray(x).astype(indices.dtype), 0, old - new)
            for x, old, new in zip(starts, a._sparse_shape, extents, strict=True)
        ]
    )
    return entries.like(a, entries.keep_in_range(a, indices - origin, extents))


def _pick(a: SparseArray, picks: dict[int, Any]) -> SparseArray:
    """Remove axes, keeping one index of each."""
    first = a.n_batch
    depth = next(i for i in range(a.n_sparse + 1) if i == a.n_sparse or first + i not in picks)
    picks, result = dict(picks), a
    if depth:
        result = _gather_sparse(a, [picks.pop(first + i) for i in range(depth)], None)
        picks = {axis - depth * (axis > first): index for axis, index in picks.items()}
    if inner := [axis for axis in picks if is_sparse_axis(result, axis)]:
        kind = by_kind(result, range(result.ndim))[1]
        extents = tuple(1 if axis in inner else result.shape[axis] for axis in kind)
        window = _window_sparse(result, [picks.get(axis, 0) for axis in kind], extents=extents)
        result = squeeze(trim(window), inner)
    plain = [
        (axis - sum(i < axis for i in inner), x) for axis, x in picks.items() if axis not in inner
    ]
    for axis, index in reversed(plain):
        result = _gather_plain(result, [index], axis=axis)
    return result


def _gather(a: SparseArray, arrays: dict[int, Any], nse: int | None) -> tuple[SparseArray, int]:
    """Index by arrays. Also returns how many of the other axes precede the axes that they make."""
    axes, indices = list(arrays), list(arrays.values())
    is_plain = max(axes) < a.n_batch or min(axes) >= a.ndim - a.n_dense
    a = a if is_plain else make_sparse(a, axes)
    place = min(axes) if is_plain else a.n_batch
    others = [axis for axis in range(a.ndim) if axis not in axes]
    a = permute(a, [*others[:place], *axes, *others[place:]])
    if is_plain:
        return _gather_plain(a, indices, axis=place), place
    return _gather_sparse(a, indices, nse), place


def getitem(a: SparseArray, key: Any, nse: int | None = None) -> Any:
    if (rows := rows_in(key, a)) is not None:
        return take_rows(a, rows, nse)
    selection = parse(key, a.shape)
    picks = {axis: x for axis, x in selection.arrays.items() if x.ndim == 0}
    result = _pick(a, picks) if picks else a
    axes: list[Any] = [axis for axis in range(a.ndim) if axis not in picks]
    result = slice_axes(result, [selection.windows.get(i, range(a.shape[i])) for i in axes])
    queries = [(QUERIES, i) for i in range(len(selection.query_shape))]
    if queries:
        arrays = {
            place: selection.arrays[i] for place, i in enumerate(axes) if i in selection.arrays
        }
        result, place = _gather(result, arrays, nse)
        axes = [axis for axis in axes if axis in selection.windows]
        axes[place:place] = queries
    wanted = [x for part in selection.layout for x in (queries if part == QUERIES else [part])]
    result = transpose(result, [axes.index(part) for part in wanted if part != NEW])
    if NEW in wanted:
        result = expand_dims(result, [place for place, part in enumerate(wanted) if part == NEW])
    if result.ndim == 0:
        return todense(result)
    return entries.like(a, trim(result, nse, "this selection", floor=result.nse))


@takes_sparse
def take(a: SparseArray, indices: Any, axis: int | None = None, *, nse: int | None = None) -> Any:
    """The cells at `indices` along an axis. Taking rows costs only the rows taken.

    With traced indices the capacity is that of the worst case; pass `nse` to set it.

    >>> import ndsparse
    >>> take(ndsparse.eye(3), jnp.array([2, 2]), axis=0).todense().tolist()
    [[0.0, 0.0, 1.0], [0.0, 0.0, 1.0]]
    """
    a, axis = (ravel(a), 0) if axis is None else (a, as_axis(axis, a.ndim))
    return getitem(a, (*[slice(None)] * axis, indices), nse)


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
    starts = [jnp.where(x < 0, x + n, x) for x, n in zip(signed, a.shape, strict=True)]
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        if not is_sparse_axis(a, axis) and size != a.shape[axis]:
            cut = lambda x, i, start=start, size=size: jax.lax.dynamic_slice_in_dim(
                x, jnp.maximum(start, 0), size, i
            )
            a = map_plain_axis(a, axis, cut)
    if (extents := by_kind(a, sizes)[1]) == a._sparse_shape:
        return a
    return trim(_window_sparse(a, by_kind(a, starts)[1], extents=extents))
