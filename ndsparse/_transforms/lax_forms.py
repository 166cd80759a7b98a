"""Gather, scatter and broadcast in the calling conventions of lax."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.checks import require
from ndsparse._core.validation import as_shape, index_dtype_for
from ndsparse._ops.common import entries
from ndsparse._ops.common.convert import store_every_cell, todense
from ndsparse._ops.common.fill import after_check
from ndsparse._ops.elementwise import ufuncs
from ndsparse._ops.indexing.read import getitem
from ndsparse._ops.shape.broadcast import broadcast_to
from ndsparse._ops.shape.reshape import expand_dims, squeeze
from ndsparse._ops.shape.slicing import window_at
from ndsparse._ops.shape.transpose import transpose

Mode = lax.GatherScatterMode
# The axes of a selection are labelled: a window by the axis of the operand that it spans, and an
# axis of the start indices by a negative number.
Labels = list[int]


def broadcast_in_dim(a: SparseArray, shape: Any, broadcast_dimensions: Sequence[int]) -> Any:
    """`lax.broadcast_in_dim` of a sparse array.

    >>> import ndsparse
    >>> broadcast_in_dim(ndsparse.eye(2), (2, 3, 2), (0, 2)).shape
    (2, 3, 2)
    """
    shape, kept = as_shape(shape), list(broadcast_dimensions)
    axes = list(range(len(shape)))
    if not len(kept) == len({*kept} & {*axes}) == a.ndim:
        raise ValueError(
            f"broadcast_dimensions={tuple(kept)} must name one axis of shape {shape} for each of "
            f"the {a.ndim} axes of the array"
        )
    result = _relabel(a, kept, axes)
    return result if result.shape == shape else broadcast_to(result, shape)


def _window_starts(
    shape: Sequence[int], indices: Any, axes: Sequence[int], sizes: Sequence[int]
) -> tuple[dict[int, Any], Any]:
    """The starts by axis, moved so that each window fits, and whether it did as it was."""
    xp: Any = np if _jax.is_concrete(indices) else jnp
    indices, starts = xp.asarray(indices), {}
    fits = xp.ones(indices.shape[:-1], bool)
    for column, axis in enumerate(axes):
        last = min(shape[axis] - sizes[axis], np.iinfo(indices.dtype).max)
        start = xp.clip(indices[..., column], 0, last)
        fits = fits & (start == indices[..., column])
        starts[axis] = start.astype(index_dtype_for([shape[axis]]))
    return starts, fits


def _batching_starts(
    batch: tuple[int, ...], operand_axes: Sequence[int], index_axes: Sequence[int]
) -> dict[int, Any]:
    grid = np.indices(batch, np.int32, sparse=True) if operand_axes else ()
    return {axis: grid[paired] for axis, paired in zip(operand_axes, index_axes, strict=True)}


def _as_key(
    starts: dict[int, Any], batch: tuple[int, ...], sizes: Sequence[int]
) -> tuple[tuple[Any, ...], Labels]:
    """A NumPy index for the windows at `starts`, and the labels of the axes that it selects."""
    spanned = [axis for axis in sorted(starts) if sizes[axis] != 1]
    offsets = np.indices([sizes[axis] for axis in spanned], np.int32, sparse=True)
    key: list[Any] = [slice(size) for size in sizes]
    for axis, start in starts.items():
        xp: Any = np if _jax.is_concrete(start) else jnp
        key[axis] = xp.broadcast_to(start, batch).reshape(batch + (1,) * len(spanned))
        if axis in spanned:
            key[axis] = key[axis] + offsets[spanned.index(axis)]
    labels = [axis for axis in range(len(sizes)) if axis not in starts]
    place = min(starts) if max(starts) - min(starts) < len(starts) else 0
    labels[place:place] = [*range(-len(batch), 0), *spanned]
    return tuple(key), labels


def _slice_labels(
    ndim: int, n_batch: int, window_dims: Sequence[int], removed: Sequence[int]
) -> Labels:
    """The axes of the result of a gather, or of the updates of a scatter."""
    windows = iter(axis for axis in range(ndim) if axis not in removed)
    batch = iter(range(-n_batch, 0))
    return [next(windows if i in window_dims else batch) for i in range(n_batch + len(window_dims))]


def _relabel(x: Any, have: Labels, want: Labels) -> Any:
    """Reorder axes. Those that only one of the lists names have size 1."""
    dropped = [i for i, label in enumerate(have) if label not in want]
    added = [i for i, label in enumerate(want) if label not in have]
    common = [label for label in have if label in want]
    order = [common.index(label) for label in want if label in common]
    if not entries.is_sparse(x):
        return jnp.expand_dims(jnp.squeeze(x, dropped).transpose(order), added)
    return expand_dims(transpose(squeeze(x, dropped), order), added)


def _default_fill(dtype: np.dtype) -> Any:
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.nan
    return dtype.kind == "b" or (np.iinfo(dtype).min or np.iinfo(dtype).max)


def _fill_misfits(result: SparseArray, fits: Any, fill_value: Any) -> SparseArray:
    fill = np.asarray(_default_fill(result.dtype) if fill_value is None else fill_value)
    fill = fill.astype(result.dtype)[()]
    if fill == 0 and result._fill is None:
        return ufuncs.where(fits, result, fill)
    if result.size <= math.prod(fits.shape):
        # Single cells: the result has room for every one of them already.
        return store_every_cell(jnp.where(fits, todense(result), fill), result)
    ok = require(
        fits,
        f"an index is out of range, and a slice full of {fill} is not sparse: pass mode='clip' or "
        "fill_value=0, or use todense()",
    )
    return after_check(ok, result)


def gather(
    a: SparseArray,
    start_indices: Any,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    *,
    mode: Any = None,
    fill_value: Any = None,
) -> SparseArray:
    """`lax.gather` of a sparse array. The result is sparse even if it has no axes.

    Windows that leave the array are moved inside it, except in mode "fill". There they read
    `fill_value` if that is zero or if they are single cells, and raise otherwise.

    >>> import ndsparse
    >>> rows = lax.GatherDimensionNumbers((1,), (0,), (0,))
    >>> gather(ndsparse.eye(3), jnp.array([[2], [0]]), rows, (1, 3)).todense().tolist()
    [[0.0, 0.0, 1.0], [1.0, 0.0, 0.0]]
    """
    numbers, sizes = dimension_numbers, tuple(slice_sizes)
    indices = start_indices if hasattr(start_indices, "shape") else np.asarray(start_indices)
    # lax checks the arguments, in its own words.
    types = [jax.ShapeDtypeStruct(x.shape, jnp.result_type(x.dtype)) for x in (a, indices)]
    shape = jax.eval_shape(lambda x, i: lax.gather(x, i, numbers, sizes), *types).shape
    batch = indices.shape[:-1]
    starts, fits = _window_starts(a.shape, indices, numbers.start_index_map, sizes)
    starts = {axis: x for axis, x in starts.items() if sizes[axis] != a.shape[axis]}
    starts |= _batching_starts(
        batch, numbers.operand_batching_dims, numbers.start_indices_batching_dims
    )
    removed = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    want = _slice_labels(a.ndim, len(batch), numbers.offset_dims, removed)
    if starts and batch:
        key, have = _as_key(starts, batch, sizes)
        result = getitem(a, key, mode="promise_in_bounds")
    else:
        result = window_at(a, [starts.get(axis, 0) for axis in range(a.ndim)], sizes)
        have = list(range(a.ndim))
    result = _relabel(result, have, want)
    result = result if result.shape == shape else broadcast_to(result, shape)
    mode = Mode.CLIP if mode is None else Mode.from_any(mode)
    if mode in (Mode.CLIP, Mode.PROMISE_IN_BOUNDS) or (_jax.is_concrete(fits) and fits.all()):
        return result
    fits = fits.reshape([size if label < 0 else 1 for label, size in zip(want, shape, strict=True)])
    return _fill_misfits(result, fits, fill_value if mode == Mode.FILL_OR_DROP else 0)


def scatter(
    a: SparseArray,
    indices: Any,
    updates: Any,
    dimension_numbers: lax.ScatterDimensionNumbers,
    *,
    updates_shape: Sequence[int],
    op: str,
    mode: Any = None,
) -> SparseArray:
    """`lax.scatter` and its relatives into a sparse array.

    Args:
        a: a sparse array.
        indices: as in lax.
        updates: a sparse or dense array, or a scalar that stands for `updates_shape` copies.
        dimension_numbers: as in lax.
        updates_shape: the shape of the updates.
        op: the name of a method of `A.at[key]`.
        mode: windows that leave the array are dropped, or in mode "clip" moved inside it.
    """
    numbers, batch = dimension_numbers, indices.shape[:-1]
    removed = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    have = _slice_labels(a.ndim, len(batch), numbers.update_window_dims, removed)
    sizes = [updates_shape[have.index(axis)] if axis in have else 1 for axis in range(a.ndim)]
    if 0 in updates_shape or a.size == 0:
        return a
    starts, fits = _window_starts(a.shape, indices, numbers.scatter_dims_to_operand_dims, sizes)
    starts |= _batching_starts(
        batch, numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    )
    clips = mode is not None and Mode.from_any(mode) == Mode.CLIP
    all_fit = clips or (_jax.is_concrete(fits) and fits.all())
    if all_fit and not batch and _jax.is_concrete(starts):
        firsts = [int(starts.get(axis, 0)) for axis in range(a.ndim)]
        key = tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))
        want = list(range(a.ndim))
    else:
        if all_fit:
            # A window over a whole axis can only start at 0, and a slice is cheaper than a list.
            starts = {i: x for i, x in starts.items() if sizes[i] != a.shape[i]} or starts
        key, want = _as_key(starts or {0: np.int32(0)}, batch, sizes)
    if len(getattr(updates, "shape", ())):
        updates = _relabel(updates, have, want)
    if all_fit:
        return getattr(a.at[key], op)(updates, mode="promise_in_bounds")
    return _update_where_fitting(a, key, fits, updates, op)


def _update_where_fitting(
    a: SparseArray, key: tuple[Any, ...], fits: Any, updates: Any, op: str
) -> SparseArray:
    axis = next(i for i, item in enumerate(key) if not isinstance(item, slice))
    index = key[axis]
    xp: Any = np if _jax.is_concrete(index, fits) else jnp
    keep = fits.reshape(fits.shape + (1,) * (index.ndim - fits.ndim))
    moved = (*key[:axis], xp.where(keep, index, a.shape[axis]), *key[axis + 1 :])
    return getattr(a.at[moved], op)(updates, mode="drop")
