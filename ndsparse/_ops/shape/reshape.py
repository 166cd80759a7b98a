"""Changes of shape that keep the order of the cells, and so never sort."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ndsparse._core import plain
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import coo
from ndsparse._core.validation import index_dtype_for
from ndsparse._kernels.structure.reshape import reshape_coordinates
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import as_axes, by_kind
from ndsparse._ops.common.converted import moved_alike
from ndsparse._ops.common.operands import takes_sparse
from ndsparse._ops.common.split import widen
from ndsparse._ops.shape.transpose import transpose
from ndsparse._run import staged

Shape = tuple[int, ...]


@staged
def _reshape_sparse_axes(a: SparseArray, *, extents: Shape) -> SparseArray:
    if not extents:
        return entries.drop_unit_axes(a)
    indices = entries.to_bcoo(a).indices
    indices = indices.astype(index_dtype_for(extents, indices.dtype))
    if 0 in extents:
        indices = jnp.zeros((*indices.shape[:-1], len(extents)), indices.dtype)
    else:
        indices = reshape_coordinates(indices, a._sparse_shape, extents)
    return entries.like(a, coo(a.data, indices, extents, a._fill))


def _index_batch_shape(a: SparseArray, batch: Shape) -> Shape | None:
    """The batch shape of the indices after a reshape, or None if they can no longer be shared."""
    own = a.indices.shape[: a.n_batch]
    if own == a._batch_shape:
        return batch
    if math.prod(own) == 1:
        return (1,) * len(batch)
    longer = [(size, index) for size, index in zip(a._batch_shape, own, strict=True) if size != 1]
    if [size for size, _ in longer] != [size for size in batch if size != 1]:
        return None
    return tuple(1 if size == 1 else longer.pop(0)[1] for size in batch)


def reshape_kinds(a: SparseArray, batch: Shape, sparse: Shape, dense: Shape) -> SparseArray:
    """Reshape the batch, sparse and dense axes, each among themselves."""
    if batch != a._batch_shape:
        own = _index_batch_shape(a, batch)
        a, own = (a.unshare(), batch) if own is None else (a, own)
        buffers = a._buffers.map_structure(
            lambda x: plain.reshape(x, shape=own + x.shape[a.n_batch :])
        )
        buffers = buffers.map_values(lambda x: plain.reshape(x, shape=batch + x.shape[a.n_batch :]))
        a = a._wrap(buffers, a._sparse_shape)
    if dense != a._dense_shape:
        a = a._replace(data=plain.reshape(a.data, shape=(*batch, a.nse, *dense)))
    return a if sparse == a._sparse_shape else _reshape_sparse_axes(a, extents=sparse)


def _resolved(shape: Any, size: int) -> Shape:
    sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    known = math.prod(n for n in sizes if n != -1)
    if sizes.count(-1) == 1 and known > 0 and size % known == 0:
        sizes = tuple(size // known if n == -1 else n for n in sizes)
    if math.prod(sizes) != size or any(n < 0 for n in sizes):
        raise ValueError(f"cannot reshape an array of {size} cells to {sizes}")
    return sizes


def _matching_prefix(old: Shape, new: Shape) -> tuple[int, int]:
    """The most leading axes of `old` that hold as many cells as some leading axes of `new`."""
    for kept in range(len(old), 0, -1):
        cells = math.prod(old[:kept])
        if matches := [n for n in range(len(new) + 1) if math.prod(new[:n]) == cells]:
            return kept, min(matches, key=lambda n: abs(n - kept))
    return 0, 0


@takes_sparse
def reshape(a: SparseArray, shape: Any, order: str = "C") -> SparseArray:
    """The same cells in another shape. Axes that merge with sparse ones turn sparse.

    >>> import ndsparse
    >>> reshape(ndsparse.eye(100_000), (10, 10_000, -1)).shape
    (10, 10000, 100000)
    """
    shape = _resolved(shape, a.size)
    if order not in ("C", "F"):
        raise ValueError(f"order must be 'C' or 'F', got {order!r}")
    if order == "F":
        return transpose(reshape(transpose(a), shape[::-1]))
    if shape == a.shape:
        return a
    return moved_alike(a, lambda a: _reshaped(a, shape), lambda x: x.reshape(shape))


def _reshaped(a: SparseArray, shape: Shape) -> SparseArray:
    if a.size == 0:
        return entries.like(a, reshape_kinds(widen(a, 0, 0), (), shape, ()))
    old_batch, n_batch = _matching_prefix(a._batch_shape, shape)
    old_dense, n_dense = _matching_prefix(a._dense_shape[::-1], shape[n_batch:][::-1])
    first_dense = len(shape) - n_dense
    kinds = shape[:n_batch], shape[n_batch:first_dense], shape[first_dense:]
    return entries.like(a, reshape_kinds(widen(a, old_batch, old_dense), *kinds))


@takes_sparse
def ravel(a: SparseArray, order: str = "C") -> SparseArray:
    """All cells along one axis."""
    return reshape(a, -1, order)


@takes_sparse
def squeeze(a: SparseArray, axis: Any = None) -> SparseArray:
    """Remove axes of size 1."""
    axes = [i for i, n in enumerate(a.shape) if n == 1] if axis is None else as_axes(axis, a.ndim)
    if any(a.shape[i] != 1 for i in axes):
        raise ValueError(f"cannot squeeze axes {tuple(axes)} of shape {a.shape}: a size is not 1")
    kinds = [tuple(a.shape[i] for i in kind if i not in axes) for kind in by_kind(a, range(a.ndim))]
    return reshape_kinds(a, *kinds)


@takes_sparse
def expand_dims(a: SparseArray, axis: int | Sequence[int] = 0) -> SparseArray:
    """Insert axes of size 1: batch axes before the sparse ones, dense axes after them."""
    kinds = [list(kind) for kind in by_kind(a, a.shape)]
    for position in sorted(as_axes(axis, a.ndim + np.size(axis))):
        n_batch, n_sparse = len(kinds[0]), len(kinds[1])
        if position <= n_batch:
            kinds[0].insert(position, 1)
        elif position < n_batch + n_sparse:
            kinds[1].insert(position - n_batch, 1)
        else:
            kinds[2].insert(position - n_batch - n_sparse, 1)
    return reshape_kinds(a, *map(tuple, kinds))


def with_rank(x: Any, ndim: int) -> Any:
    """A sparse or dense array with leading axes of size 1 added."""
    if x.ndim == ndim:
        return x
    added = tuple(range(ndim - x.ndim))
    return expand_dims(x, added) if entries.is_sparse(x) else jnp.expand_dims(x, added)
