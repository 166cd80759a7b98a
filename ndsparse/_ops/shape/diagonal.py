"""Diagonals and triangles."""

import operator

import jax.numpy as jnp

from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import coo
from ndsparse._kernels.structure.compact import compact_entries
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common import entries
from ndsparse._ops.common.ancestry import within
from ndsparse._ops.common.axes import as_axes, as_axis
from ndsparse._ops.common.fill import without_fill
from ndsparse._ops.common.operands import takes_sparse
from ndsparse._ops.common.resize import trim
from ndsparse._ops.common.runs import find_runs
from ndsparse._ops.common.split import widen
from ndsparse._run import staged


def _clamped_offset(offset: int, rows: int, columns: int) -> int:
    return min(max(operator.index(offset), -rows), columns)


@staged
def _triangle(a: SparseArray, *, k: int, lower: bool) -> SparseArray:
    is_inside = lambda row, column: column - row <= k if lower else column - row >= k
    if a.n_dense == 0 and a.n_sparse >= 2:
        last_two = (entries.coordinate(a, a.n_sparse + axis) for axis in (-2, -1))
        return entries.keep_where(a, is_inside(*last_two))
    keep = is_inside(*entries.cell_coordinates(a)[-2:])
    return a._replace(data=jnp.where(keep, a.data, jnp.zeros((), a.dtype)))


def _checked_triangle(a: SparseArray, k: int, lower: bool) -> SparseArray:
    if a.ndim < 2:
        raise ValueError(f"a triangle needs two axes, but the shape is {a.shape}")
    k = _clamped_offset(k, *a.shape[-2:])
    return within(a, trim(_triangle(without_fill(a, "a triangle"), k=k, lower=lower)))


@takes_sparse
def tril(a: SparseArray, k: int = 0) -> SparseArray:
    """The cells on and below the `k`-th diagonal of the last two axes."""
    return _checked_triangle(a, k, lower=True)


@takes_sparse
def triu(a: SparseArray, k: int = 0) -> SparseArray:
    """The cells on and above the `k`-th diagonal of the last two axes."""
    return _checked_triangle(a, k, lower=False)


def _search_diagonal(a: SparseArray, offset: int, length: int) -> SparseArray:
    along = jnp.arange(length, dtype=a.indices.dtype)[(None,) * a.n_batch]
    cells = jnp.stack([along - min(offset, 0), along + max(offset, 0)], -1)
    starts, counts = find_runs(a, cells)
    indices, order = compact_entries(entries.pack([along], counts > 0, [length]), (length,))
    source = jnp.where(order < length, take_entries(starts, order), a.nse)
    return entries.rebuild(a, indices, source, [length])


@staged
def _diagonal(a: SparseArray, *, offset: int, axes: tuple[int, ...]) -> SparseArray:
    flat = widen(a, min(axes), 0)
    first, second = (axis - flat.n_batch for axis in axes)
    length = max(0, min(a.shape[axes[0]] + min(offset, 0), a.shape[axes[1]] - max(offset, 0)))
    if flat.n_sparse == 2 and 0 < length <= flat.nse:
        return _search_diagonal(flat, offset if first < second else -offset, length)
    columns = entries.coordinates(flat)
    others = [axis for axis in range(flat.n_sparse) if axis not in (first, second)]
    extents = [*(flat._sparse_shape[axis] for axis in others), length]
    keep = entries.stored_mask(flat) & (columns[second] - columns[first] == offset)
    along = columns[first] if offset >= 0 else columns[second]
    indices = entries.pack([*(columns[axis] for axis in others), along], keep, extents)
    in_order = all(axis < min(first, second) for axis in others)
    return entries.like(a, entries.reorder(flat, indices, extents, 0 if in_order else None))


@takes_sparse
def diagonal(a: SparseArray, offset: int = 0, axis1: int = 0, axis2: int = 1) -> SparseArray:
    """A diagonal of two axes, as the last axis of the result.

    >>> import ndsparse
    >>> diagonal(ndsparse.eye(3, k=1), offset=1).todense().tolist()
    [1.0, 1.0]
    """
    axes = as_axes((axis1, axis2), a.ndim)
    return trim(
        _diagonal(a, offset=_clamped_offset(offset, *(a.shape[i] for i in axes)), axes=axes)
    )


@takes_sparse
def diagonalize(a: SparseArray, axis: int = 0) -> SparseArray:
    """Add a last axis that repeats the coordinate along `axis`: a vector becomes its diagonal."""
    axis = as_axis(axis, a.ndim)
    flat = widen(without_fill(a, "diagonalize"), axis, 0)
    return entries.like(a, _repeat_coordinate(flat, axis=axis - flat.n_batch))


@staged
def _repeat_coordinate(a: SparseArray, *, axis: int) -> SparseArray:
    columns, extents = entries.coordinates(a), (*a._sparse_shape, a._sparse_shape[axis])
    return coo(
        a.data, entries.pack([*columns, columns[axis]], entries.stored_mask(a), extents), extents
    )
