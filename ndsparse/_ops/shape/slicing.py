"""Windows, flips, rolls and borders."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import coo
from ndsparse._core.bcsr import BCSR
from ndsparse._core.canonical import along_entries
from ndsparse._core.validation import as_signed, index_dtype_for
from ndsparse._kernels.structure.coordinates import Extents, pad_unless
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import as_axes, as_axis, by_kind, data_axis, is_sparse_axis
from ndsparse._ops.common.fill import fill_over_leading
from ndsparse._ops.common.operands import takes_sparse
from ndsparse._ops.common.resize import resize, trim
from ndsparse._ops.common.rows import take_row_window
from ndsparse._ops.common.runs import find_runs
from ndsparse._ops.shape.reshape import ravel, reshape
from ndsparse._run import staged


def map_plain_axis(a: SparseArray, axis: int, function: Any) -> SparseArray:
    """Apply `function(leaf, leaf_axis)` to the leaves that hold this batch or dense axis."""
    if axis >= a.n_batch:
        return a._replace(data=function(a.data, data_axis(a, axis)))
    buffers = a._buffers.map_values(lambda x: function(x, axis))
    if a.indices.shape[axis] == a.shape[axis]:
        buffers = jax.tree.map(lambda x: function(x, axis), a._buffers)._replace(fill=buffers.fill)
    return a._wrap(buffers, a._sparse_shape)


def _flip_sparse_axis(a: SparseArray, axis: int) -> SparseArray:
    """Reverse the runs along `axis` inside each run of the axes before it: no sort is needed."""
    a, stored = entries.to_bcoo(a), entries.stored_mask(a)
    position = jnp.arange(a.nse, dtype=a.indices.dtype)
    if axis == 0:
        length = stored.sum(-1, position.dtype, keepdims=True)
        start = jnp.zeros_like(length)
    else:
        start, length = find_runs(a, a.indices[..., :axis])
    source = start + (length - 1 - (position - start))
    if axis < a.n_sparse - 1:
        start, length = (take_entries(x, source) for x in find_runs(a, a.indices[..., : axis + 1]))
        source = start + (length - 1 - (source - start))
    source = jnp.where(stored, source, a.nse)
    columns = list(jnp.unstack(take_entries(a.indices, source), axis=-1))
    columns[axis] = a._sparse_shape[axis] - 1 - columns[axis]
    return entries.rebuild(
        a, entries.pack(columns, stored, a._sparse_shape), source, a._sparse_shape
    )


@staged
def _flip(a: SparseArray, *, axes: tuple[int, ...]) -> SparseArray:
    result = a
    for axis in axes:
        if not is_sparse_axis(a, axis):
            result = map_plain_axis(result, axis, jnp.flip)
        elif a.shape[axis] > 1:
            result = _flip_sparse_axis(result, axis - a.n_batch)
    return keep_capacity(a, result)


def keep_capacity(model: SparseArray, result: SparseArray) -> SparseArray:
    """`result` with the format and capacity of `model`, so that either can stand for the other."""
    return entries.like(
        model, resize(result, True, nse=model.nse) if result.nse < model.nse else result
    )


@takes_sparse
def flip(a: SparseArray, axis: Any = None) -> SparseArray:
    """Reverse the given axes, or all of them. This never sorts, and keeps the capacity."""
    return _flip(a, axes=as_axes(axis, a.ndim))


@staged
def _roll(a: SparseArray, shifts: Sequence[Any], *, axes: tuple[int, ...]) -> SparseArray:
    result = a
    for shift, axis in zip(shifts, axes, strict=True):
        if not is_sparse_axis(a, axis):
            result = map_plain_axis(result, axis, lambda x, i, shift=shift: jnp.roll(x, shift, i))
            continue
        columns, own = entries.coordinates(result), axis - a.n_batch
        shift = jnp.asarray(shift).astype(columns[own].dtype)
        turn = a.shape[axis] - shift
        columns[own] = jnp.where(columns[own] >= turn, columns[own] - turn, columns[own] + shift)
        indices = entries.pack(columns, entries.stored_mask(result), a._sparse_shape)
        result = entries.reorder(result, indices, a._sparse_shape, own + 1)
    return keep_capacity(a, result)


@takes_sparse
def roll(a: SparseArray, shift: Any, axis: Any = None) -> SparseArray:
    """Shift cells along axes, wrapping round at the end. `shift` may be traced."""
    shift = shift.todense() if entries.is_sparse(shift) else shift
    if axis is None:
        return entries.like(a, reshape(roll(ravel(a), shift, 0), a.shape))
    if any(np.ndim(x) > 1 for x in (shift, axis) if _jax.is_concrete(x)):
        raise ValueError("shift and axis must be integers, or flat sequences of them")
    shifts = list(shift) if np.iterable(shift) else [shift]
    axes = [as_axis(i, a.ndim) for i in np.atleast_1d(axis)]
    (count,) = np.broadcast_shapes(len(shifts), len(axes))
    shifts, axes = shifts * (count // len(shifts)), axes * (count // len(axes))
    sizes = [max(a.shape[axis], 1) for axis in axes]
    shifts = [as_signed(s, size) % size for s, size in zip(shifts, sizes, strict=True)]
    return _roll(a, shifts, axes=tuple(axes))


def as_slice(window: range) -> slice:
    if not window:
        return slice(0, 0)
    return slice(window.start, None if window.stop < 0 else window.stop, window.step)


def _cut(x: jax.Array, axis: int, *, lowest: Any, size: int, step: int) -> jax.Array:
    span = (size - 1) * abs(step) + 1 if size else 0
    x = jax.lax.dynamic_slice_in_dim(x, lowest, span, axis, allow_negative_indices=False)
    x = jax.lax.slice_in_dim(x, 0, span, abs(step), axis)
    return x if step > 0 else jnp.flip(x, axis)


def _keep_grid(a: SparseArray, lowest: Sequence[Any], extents: Extents, steps: Extents) -> Any:
    """Along each sparse axis, keep `extents` indices that rise by `steps` from `lowest`."""
    if isinstance(a, BCSR) and extents[0] == a._sparse_shape[0]:
        columns, off_grid = jnp.divmod(a.indices - lowest[1], steps[1])
        return entries.keep_columns(a, jnp.where(off_grid == 0, columns, -1), extents[1])
    indices = entries.to_bcoo(a).indices - jnp.stack(lowest)
    if max(steps) > 1:
        indices, off_grid = jnp.divmod(indices, np.asarray(steps, indices.dtype))
        indices = pad_unless(~off_grid.any(-1), indices, extents)
    return entries.keep_in_range(a, indices, extents)


@staged
def _slice(a: SparseArray, starts: Any, *, sizes: Extents, steps: Extents) -> SparseArray:
    result, lowest = a, []
    for axis, (size, step) in enumerate(zip(sizes, steps, strict=True)):
        is_cut = size != a.shape[axis]
        low = starts[axis] + min((size - 1) * step, 0) if is_cut and size else 0
        if is_sparse_axis(a, axis):
            lowest.append(jnp.asarray(low).astype(a.indices.dtype))
        elif is_cut or step < 0:
            cut = functools.partial(_cut, lowest=low, size=size, step=step)
            result = map_plain_axis(result, axis, cut)
    extents, strides = by_kind(a, sizes)[1], by_kind(a, steps)[1]
    if extents != a._sparse_shape:
        result = _keep_grid(result, lowest, extents, tuple(map(abs, strides)))
    for axis, step in enumerate(strides):
        if step < 0:
            result = _flip_sparse_axis(result, axis)
    return keep_capacity(a, result) if result.shape == a.shape else entries.like(a, result)


def slice_from(a: SparseArray, starts: Any, *, sizes: Extents, steps: Extents) -> SparseArray:
    """Keep `sizes[axis]` indices of each axis, from `starts[axis]` on, all of them in range.

    Only programs read the `starts`, so windows of one size share them, wherever they lie.
    """
    steps = tuple(step if size > 1 else 1 for size, step in zip(sizes, steps, strict=True))
    if a.n_sparse and steps[a.n_batch] == 1 and 0 < sizes[a.n_batch] < a.shape[a.n_batch]:
        a = take_row_window(a, starts, sizes[a.n_batch])
    if sizes == a.shape and -1 not in steps:
        return a
    result = _slice(a, starts, sizes=sizes, steps=steps)
    return result if result._sparse_shape == a._sparse_shape else trim(result)


@staged(at_once=True)
def clamped_starts(starts: Sequence[Any], *, shape: Extents, sizes: Extents) -> jax.Array:
    limits = zip(map(as_signed, starts, shape), shape, sizes, strict=True)
    inside = [jnp.clip(start, 0, old - new) for start, old, new in limits]
    return jnp.stack(inside).astype(index_dtype_for(shape))


def window_at(a: SparseArray, starts: Sequence[Any], sizes: Sequence[int]) -> SparseArray:
    """At offsets that may be traced. A window that would stick out is moved inside."""
    if (sizes := tuple(sizes)) == a.shape:
        return a
    inside = clamped_starts(starts, shape=a.shape, sizes=sizes)
    return slice_from(a, inside, sizes=sizes, steps=(1,) * a.ndim)


def slice_axes(a: SparseArray, windows: Sequence[range]) -> SparseArray:
    """Keep the indices `windows[axis]` of each axis."""
    starts = np.array([w.start if w else 0 for w in windows], jax.dtypes.canonicalize_dtype(int))
    sizes, steps = tuple(map(len, windows)), tuple(window.step for window in windows)
    return slice_from(a, starts, sizes=sizes, steps=steps)


def slice_axis(a: SparseArray, axis: int, window: slice) -> SparseArray:
    windows = [range(size) for size in a.shape]
    windows[axis] = windows[axis][window]
    return slice_axes(a, windows)


@staged
def pad_with_absent(a: SparseArray, *, widths: tuple[tuple[int, int], ...]) -> SparseArray:
    """Add a border of absent entries."""
    batch, sparse, dense = by_kind(a, widths)
    result = a
    if any(map(any, dense)):
        whole = [(0, 0)] * (a.n_batch + 1) + list(dense)
        inside = jnp.pad(jnp.ones(a._dense_shape, bool), dense)
        result = a._replace(
            data=jnp.where(inside, jnp.pad(a.data, whole), entries.fill_like_data(a))
        )
    if not any(map(any, (*batch, *sparse))):
        return result
    extents = [
        before + size + after for (before, after), size in zip(sparse, a._sparse_shape, strict=True)
    ]
    columns = [
        x + before for x, (before, _) in zip(entries.coordinates(a, *extents), sparse, strict=True)
    ]
    stored, data, fill = entries.stored_mask(a), result.data, a._fill
    if any(map(any, batch)):
        grow = lambda x: jnp.pad(x, [*batch, *[(0, 0)] * (x.ndim - a.n_batch)])
        spread = lambda x: grow(jnp.broadcast_to(x, (*a._batch_shape, a.nse)))
        columns, stored, data = [spread(x) for x in columns], spread(stored), grow(data)
        if (fill := fill_over_leading(a, 0)) is not None:
            fill = jnp.broadcast_to(fill, stored.shape[:-1])
            if a.n_sparse == 0:
                inside, border = (along_entries(x, data.ndim) for x in (stored, fill))
                data = jnp.where(inside, data, border)
    return entries.like(a, coo(data, entries.pack(columns, stored, extents), extents, fill))
