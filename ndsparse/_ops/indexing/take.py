"""NumPy's and JAX's functions that select along axes."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._core.bcsr import BCSR
from ndsparse._core.validation import as_buffer, as_signed, index_dtype_for
from ndsparse._kernels.structure.search import count_preceding
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import as_axis, is_sparse_axis
from ndsparse._ops.common.operands import takes_sparse
from ndsparse._ops.common.resize import trim
from ndsparse._ops.common.rows import require_in_range, take_row_window
from ndsparse._ops.indexing import keys
from ndsparse._ops.indexing.read import getitem
from ndsparse._ops.indexing.submatrix import Part, take_parts
from ndsparse._ops.shape.reshape import ravel
from ndsparse._ops.shape.slicing import clamped_starts, window_at
from ndsparse._ops.shape.transpose import permute
from ndsparse._run import staged


@takes_sparse
def take(
    a: SparseArray,
    indices: Any,
    axis: int | None = None,
    *,
    nse: int | None = None,
    mode: str | None = None,
    fill_value: Any = None,
) -> Any:
    """The cells at `indices` along an axis. Taking rows costs only the rows taken.

    With traced indices the capacity is that of the worst case; pass `nse` to set it. An index out
    of range raises, unless there is a `mode`: "wrap", or one of `A.at[key].get`, which explains
    `fill_value`. As in NumPy, "clip" takes the first cell for any negative index.

    >>> import ndsparse
    >>> take(ndsparse.eye(3), jnp.array([2, 2]), axis=0).todense().tolist()
    [[0.0, 0.0, 1.0], [0.0, 0.0, 1.0]]
    """
    a, axis = (ravel(a), 0) if axis is None else (a, as_axis(axis, a.ndim))
    if mode == "wrap":
        indices, mode = as_buffer(indices) % max(a.shape[axis], 1), "clip"
    mode = keys.as_mode(None if mode == "raise" else mode)
    return getitem(a, (*[slice(None)] * axis, indices), nse, mode, fill_value, mode != "clip")


@takes_sparse
def take_along_axis(
    a: SparseArray,
    indices: Any,
    axis: int | None = -1,
    *,
    nse: int | None = None,
    mode: str | None = None,
    fill_value: Any = None,
) -> Any:
    """From each line along an axis, the cells at that line's own `indices`. See `take`."""
    a, axis = (ravel(a), 0) if axis is None else (a, as_axis(axis, a.ndim))
    if np.ndim(indices) != a.ndim:
        raise ValueError(f"indices need the {a.ndim} axes of the array, got {np.ndim(indices)}")
    lines = np.ix_(*(np.arange(1 if i == axis else size) for i, size in enumerate(a.shape)))
    return getitem(a, (*lines[:axis], indices, *lines[axis + 1 :]), nse, mode, fill_value)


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
def dynamic_slice(
    a: SparseArray,
    start_indices: Sequence[Any],
    slice_sizes: Sequence[int],
    *,
    nse: int | None = None,
) -> Any:
    """A window of static size at offsets that may be traced, as `lax.dynamic_slice`. Never sorts.

    A traced window may hold every entry. With `nse`, one that cuts the first sparse axis costs its
    own rows, however long that axis is.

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
    if nse is None:
        return window_at(a, starts, sizes)
    first, inside = a.n_batch, clamped_starts(starts, shape=a.shape, sizes=sizes)
    cut = [i for i, size in enumerate(sizes) if is_sparse_axis(a, i) and size != a.shape[i]]
    result = window_at(a, starts, (*sizes[:first], *a.shape[first:]))
    if cut == [first] and sizes[first]:
        result = take_row_window(result, inside, sizes[first], nse)
    elif (
        first in cut
        and all(0 < sizes[i] <= a.nse for i in cut)
        and math.prod(sizes[first + 1 :]) < 2**31 - 1
    ):
        parts = [Part({i: inside[i] + jnp.arange(sizes[i], dtype=inside.dtype)}, [i]) for i in cut]
        result = take_parts(result, list(range(a.ndim)), parts, nse)[0]
    return entries.like(a, trim(window_at(result, starts, sizes), nse, "this selection"))


@staged
def _close_gaps(a: SparseArray, gone: Any, *, axis: int, size: int) -> SparseArray:
    """`gone` lists coordinates in order; or it is the start and the step of `axis`'s lost ones."""
    column, count = entries.coordinate(a, axis), a._sparse_shape[axis] - size
    gone = gone.astype(column.dtype)
    if gone.ndim == 1:
        before = lambda x: (-((gone[0] - x) // gone[1])).clip(0, count)
    else:
        listed, extents = gone[(None,) * a.n_batch], (a._sparse_shape[axis],)
        before = lambda x: count_preceding(listed, x[..., None], extents)
    moved = jnp.where(before(column + 1) > before(column), -1, column - before(column))
    if isinstance(a, BCSR) and axis == 1:
        return entries.keep_columns(a, moved, size)
    columns, shape = entries.coordinates(a), list(a._sparse_shape)
    columns[axis], shape[axis] = moved, size
    listed = entries.pack(columns, entries.stored_mask(a), shape)
    return entries.like(a, entries.keep_in_range(a, listed, shape))


def _deleted(obj: Any, axis: int, size: int) -> tuple[np.ndarray, int]:
    """The indices as `_close_gaps` takes them, and their number."""
    dtype = index_dtype_for([size])
    if isinstance(obj, slice):
        window = range(size)[obj]
        window = window if window.step > 0 else window[::-1]
        return np.array(
            [window.start, window.step] if len(window) > 1 else [[*window, 0][0], 1], dtype
        ), len(window)
    gone = np.asarray(as_buffer(obj))
    if gone.dtype == bool and gone.shape != (size,):
        raise ValueError(f"a mask of shape {gone.shape} does not fit axis {axis} of size {size}")
    if gone.size and gone.dtype.kind not in "iub":
        raise IndexError(f"delete takes a slice, integers or booleans, not {gone.dtype}")
    gone = np.flatnonzero(gone) if gone.dtype == bool else gone.ravel()
    require_in_range(gone, axis, size)
    gone = np.unique(gone.astype(np.int64) % max(size, 1))
    return gone.astype(dtype)[:, None], len(gone)


@takes_sparse
def delete(a: SparseArray, obj: Any, axis: int | None = None, *, nse: int | None = None) -> Any:
    """`a` without some indices of an axis: a slice, or concrete integers or booleans."""
    a, axis = (ravel(a), 0) if axis is None else (a, as_axis(axis, a.ndim))
    if not is_sparse_axis(a, axis):
        gone = obj if isinstance(obj, slice | list) else np.asarray(as_buffer(obj))
        return take(a, np.delete(np.arange(a.shape[axis]), gone), axis, nse=nse)
    gone, count = _deleted(obj, axis, a.shape[axis])
    result = _close_gaps(a, gone, axis=axis - a.n_batch, size=a.shape[axis] - count)
    return trim(result, nse, "delete")
