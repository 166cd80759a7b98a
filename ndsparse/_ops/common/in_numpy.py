"""Windows, joins and other moves of concrete arrays in NumPy, where new shapes cost nothing.

Cutting an array into chunks meets another number of entries at every call. Each function here gives
what its operation's programs would, capacity included, or else None.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.bcsr import BCSR
from ndsparse._core.storage import Buffers
from ndsparse._run import staged


def _is_plain(a: Any) -> bool:
    """Whether `a` is one list of entries, and neither fixed nor a lazy broadcast."""
    return (
        isinstance(a, SparseArray)
        and a._base._fixed is None
        and a._base._held is not None
        and a.n_batch == 0
        and a.n_sparse > 0
        and a.nse <= math.prod(a._sparse_shape)
    )


def row_index(a: SparseArray) -> Any:
    """The buffer that tells where the rows of an array without batch axes start."""
    return a.indptr if isinstance(a, BCSR) else a.indices


def entries_before(index: np.ndarray, row: int) -> int:
    # NumPy's own search would first copy the column.
    return int(index[row]) if index.ndim == 1 else bisect.bisect_left(index[:, 0], row)


def _room(model: np.ndarray, length: int) -> np.ndarray:
    return _jax.aligned_empty((length, *model.shape[1:]), model.dtype)


def _taken(x: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return x.take(positions, 0, _room(x, len(positions)), "clip")


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate(parts, out=_room(parts[0], sum(map(len, parts))))


def _padded(x: np.ndarray, nse: int, padding: Any) -> np.ndarray:
    if len(x) == nse:
        return x
    slot = np.full((1, *x.shape[1:]), padding, x.dtype)
    return _joined([x, slot.repeat(nse - len(x), 0)])


def _array(model: Any, buffers: Any, extents: tuple[int, ...], nse: int) -> SparseArray:
    """From buffers without padding."""
    indices = _padded(buffers.indices, nse, extents[1] if isinstance(model, BCSR) else extents)
    padded = buffers._replace(data=_padded(buffers.data, nse, 0), indices=indices)
    return model._wrap(padded, extents)


def _shift(indices: np.ndarray, offsets: Sequence[int]) -> None:
    """In place, and by columns, since NumPy is slow along a short axis."""
    for column, offset in zip(np.atleast_2d(indices.T), offsets, strict=True):
        if offset:
            column += offset


@staged(in_numpy=True)
def _window(a: Any, *, windows: tuple[range, ...]) -> SparseArray:
    rows, *later = windows[: a.n_sparse]
    extents = tuple(map(len, (rows, *later)))
    first, last = (entries_before(row_index(a), row) for row in (rows.start, rows.stop))
    dense = (slice(w.start, w.stop) for w in windows[a.n_sparse :])
    data, indices = a.data[(slice(first, last), *dense)], a.indices[first:last]
    indptr: Any = a.indptr[rows.start : rows.stop + 1] - first if isinstance(a, BCSR) else None
    nse = a.nse if len(rows) == a.shape[0] else last - first
    columns = np.atleast_2d(indices.T)[-len(later) :]
    # As unsigned numbers, the indices before a window lie after it.
    inside = [
        (column - w.start).view(f"u{column.itemsize}") < len(w)
        for column, w, size in zip(columns, later, a._sparse_shape[1:], strict=False)
        if len(w) != size
    ]
    if inside:
        kept = np.flatnonzero(functools.reduce(np.logical_and, inside))
        data, indices = _taken(data, kept), _taken(indices, kept)
        indptr = None if indptr is None else kept.searchsorted(indptr).astype(indptr.dtype)
        nse = min(nse, math.prod(extents))
        nse = len(kept) if len(kept) <= nse // 2 else nse
    else:
        indices = _jax.aligned_copy(indices)
    _shift(indices, [-w.start for w in (later if isinstance(a, BCSR) else (rows, *later))])
    return _array(a, Buffers(data, indices, indptr, a._fill), extents, nse)


def window_in_numpy(a: SparseArray, windows: Sequence[range]) -> SparseArray | None:
    """The indices `windows[axis]` of each axis."""
    if not _is_plain(a) or any(w.step != 1 for w in windows):
        return None
    windows = tuple(w or range(0) for w in windows)
    is_cut = tuple(map(len, windows[: a.n_sparse])) != a._sparse_shape
    return _window(a, windows=windows) if is_cut else None


@staged(in_numpy=True)
def _with_unit_axes(a: Any, *, extents: tuple[int, ...]) -> SparseArray:
    longer = lambda sizes: [axis for axis, size in enumerate(sizes) if size != 1]
    indices = _jax.aligned_empty((a.nse, len(extents)), a.indices.dtype)
    indices.fill(0)
    for old, new in zip(longer(a._sparse_shape), longer(extents), strict=True):
        indices[:, new] = a.indices[:, old]
    indices[entries_before(row_index(a), a.shape[0]) :] = extents
    return a._wrap(Buffers(a.data, indices, None, a._fill), extents)


def unit_axes_in_numpy(a: SparseArray, extents: tuple[int, ...]) -> SparseArray | None:
    """With sparse axes of these sizes, if only axes of size 1 come or go."""
    old, new = ([size for size in sizes if size != 1] for sizes in (a._sparse_shape, extents))
    suits = extents and old == new and _is_plain(a) and not isinstance(a, BCSR)
    return _with_unit_axes(a, extents=extents) if suits else None


def _leading_cells(a: Any, count: int, axis: int) -> np.ndarray:
    """For each entry, the number of its cell in the axes before `axis`."""
    # NumPy sorts the narrowest integers by counting.
    dtype = np.min_scalar_type(math.prod(a._sparse_shape[:axis]))
    if isinstance(a, BCSR):
        return np.arange(a.shape[0], dtype=dtype).repeat(np.diff(a.indptr))
    cells = a.indices[:count, 0].astype(dtype)
    for i in range(1, axis):
        cells = cells * dtype.type(a.shape[i]) + a.indices[:count, i].astype(dtype)
    return cells


@staged(in_numpy=True)
def _join(arrays: Sequence[Any], *, axis: int) -> SparseArray | None:
    model = arrays[0]
    if len({None if a._fill is None else a._fill.tobytes() for a in arrays}) > 1:
        return None
    counts = [entries_before(row_index(a), a.shape[0]) for a in arrays]
    starts = list(itertools.accumulate(counts, initial=0))
    origins = list(itertools.accumulate((a.shape[axis] for a in arrays), initial=0))
    extents = (*model._sparse_shape[:axis], origins[-1], *model._sparse_shape[axis + 1 :])
    data = _joined([a.data[:n] for a, n in zip(arrays, counts, strict=True)])
    indices = _joined([a.indices[:n] for a, n in zip(arrays, counts, strict=True)])
    is_compressed, indptr = isinstance(model, BCSR), None
    if is_compressed and axis == 0:
        pointers = [a.indptr[1:] + start for a, start in zip(arrays, starts, strict=False)]
        indptr = np.concatenate([model.indptr[:1], *pointers])
    else:
        column = indices if is_compressed else indices[:, axis]
        for ends, origin in zip(itertools.pairwise(starts), origins, strict=False):
            column[slice(*ends)] += origin
        indptr = functools.reduce(np.add, (a.indptr for a in arrays)) if is_compressed else None
    if axis:
        cells = [_leading_cells(a, n, axis) for a, n in zip(arrays, counts, strict=True)]
        order = np.concatenate(cells).argsort(kind="stable")
        data, indices = _taken(data, order), _taken(indices, order)
    nse = sum(a.nse for a in arrays)
    return _array(model, Buffers(data, indices, indptr, model._fill), extents, nse)


def join_in_numpy(arrays: Any, axis: Any) -> SparseArray | None:
    """Arrays of one kind, one after another along a sparse axis."""
    if not (type(arrays) in (list, tuple) and arrays and all(map(_is_plain, arrays))):
        return None
    model = arrays[0]
    if type(axis) is not int or not 0 <= (axis := axis + model.ndim * (axis < 0)) < model.n_sparse:
        return None
    kinds = {
        (type(a), a.dtype, a.indices.dtype, a.n_sparse, a.shape[:axis], a.shape[axis + 1 :])
        for a in arrays
    }
    if len(kinds) > 1 or not 0 < math.prod(model.shape[:axis]) < 2**63:
        return None
    if len(arrays) == 1:
        return model._replace(plan=())
    fits = sum(a.nse + a.shape[axis] for a in arrays) < np.iinfo(model.indices.dtype).max
    return _join(arrays, axis=axis) if fits else None


@staged(in_numpy=True)
def _extend(a: Any, *, nse: int) -> SparseArray:
    return _array(a, a._buffers._replace(plan=()), a._sparse_shape, nse)


def extend_in_numpy(a: SparseArray, nse: int) -> SparseArray | None:
    """With more padding, up to the capacity `nse` or the number of cells."""
    nse = min(nse, math.prod(a._sparse_shape))
    return _extend(a, nse=nse) if _is_plain(a) and a.nse < nse < 2**31 else None
