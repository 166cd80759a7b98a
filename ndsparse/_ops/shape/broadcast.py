"""Repeating an array along its axes."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse import _jax
from ndsparse._core import plain
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import BCOO, coo
from ndsparse._core.bcsr import BCSR
from ndsparse._core.buffers import Static
from ndsparse._core.operation import operation
from ndsparse._core.storage import Repeated
from ndsparse._core.validation import as_shape, index_dtype_for
from ndsparse._kernels.structure.coordinates import unravel_coordinates
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import by_kind
from ndsparse._ops.common.operands import takes_sparse, takes_sparse_unreplayed
from ndsparse._ops.common.resize import trim
from ndsparse._ops.shape.reshape import Shape, reshape_kinds, with_rank
from ndsparse._run import staged, uniform_fills


def broadcast_shapes(*shapes: Any) -> Shape:
    """NumPy's broadcasting rule, for shapes with any number of cells."""
    return jax.lax.broadcast_shapes(*map(as_shape, shapes))


@staged
def _grow_sparse_axes(a: SparseArray, *, extents: Shape) -> SparseArray:
    grown = [axis for axis, size in enumerate(extents) if size != a._sparse_shape[axis]]
    copies = math.prod(extents[axis] for axis in grown)
    nse = a.nse * copies
    dtype = index_dtype_for([nse, *extents], a.indices.dtype)
    columns = [column[..., None] for column in entries.coordinates(a, nse, *extents)]
    copy = unravel_coordinates(jnp.arange(copies, dtype=dtype), [extents[i] for i in grown])
    for axis, column in zip(grown, copy, strict=True):
        columns[axis] = column
    indices = entries.pack(columns, entries.stored_mask(a)[..., None], extents)
    indices = indices.reshape(*indices.shape[: a.n_batch], nse, len(extents))
    result = coo(jnp.repeat(a.data, copies, a.n_batch), indices, extents, a._fill)
    own = [axis for axis, size in enumerate(a._sparse_shape) if size != 1]
    if own and grown[0] < own[-1]:
        result = entries.reorder(result, indices, extents, max(i for i in grown if i < own[-1]) + 1)
    return entries.like(a, entries.within_cells(result))


def with_sparse_shape(a: SparseArray, extents: Shape) -> SparseArray:
    return a if extents == a._sparse_shape else _grow_sparse_axes(a, extents=extents)


def with_batch_and_dense_shape(a: SparseArray, shape: Shape, *, share: bool) -> SparseArray:
    batch, _, dense = by_kind(a, shape)
    if (batch, dense) != (a._batch_shape, a._dense_shape):
        if (fill := a._fill) is not None:
            fill = uniform_fills.like(fill, jnp.broadcast_to(fill, batch))
        a = a._replace(data=plain.broadcast_to(a.data, shape=(*batch, a.nse, *dense)), fill=fill)
    return a if share else a.unshare()


@operation
def _broadcast(a: SparseArray, shape: Shape) -> SparseArray:
    grown = with_sparse_shape(a, by_kind(a, shape)[1])
    return with_batch_and_dense_shape(grown, shape, share=a._shares_pattern)


@takes_sparse_unreplayed
def broadcast_to(a: SparseArray, shape: Any) -> SparseArray:
    """Repeat axes of size 1, and add leading batch axes.

    Entries are repeated only once they are read, which `gather` and `elemwise(pattern=)` never do.

    >>> import ndsparse
    >>> broadcast_to(ndsparse.eye(2), (3, 2, 2)).n_batch
    1
    """
    shape = as_shape(shape)
    sizes = zip(a.shape[::-1], shape[::-1], strict=False)
    if len(shape) < a.ndim or any(old not in (1, new) for old, new in sizes):
        raise ValueError(f"cannot broadcast shape {a.shape} to {shape}")
    a = with_rank(a, len(shape))
    if (extents := by_kind(a, shape)[1]) == a._sparse_shape:
        return _broadcast(a, shape)
    copies = math.prod(n for n, old in zip(extents, a._sparse_shape, strict=True) if n != old)
    static = Static(extents, a.n_dense, min(a.nse * copies, math.prod(extents)))
    repeated = Repeated(a, lambda: _broadcast(a, shape)._buffers, _jax.trace_state())
    return (BCSR if entries.keeps_bcsr(a, extents) else BCOO)._lazy_broadcast(
        static, shape, repeated
    )


@operation
def broadcast_arrays(*arrays: Any) -> list[Any]:
    """Broadcast sparse and dense arrays against each other."""
    shape = broadcast_shapes(*(x.shape for x in arrays))
    return [
        broadcast_to(x, shape) if entries.is_sparse(x) else jnp.broadcast_to(x, shape)
        for x in arrays
    ]


def replicate(a: SparseArray, copies: Shape, *, whole: bool) -> SparseArray:
    """Repeat each axis, as a `whole` or cell by cell."""

    def paired(sizes: Shape, counts: Shape, wanted: Shape) -> Shape:
        pairs = zip(sizes, counts, wanted, strict=True)
        groups = [(n,) if old == 1 else (new, n) if whole else (n, new) for n, old, new in pairs]
        return tuple(size for group in groups for size in group)

    kinds = list(zip(by_kind(a, a.shape), by_kind(a, copies), strict=True))
    spread = reshape_kinds(
        a, *(paired(sizes, counts, (1,) * len(sizes)) for sizes, counts in kinds)
    )
    grown = broadcast_to(spread, paired(a.shape, copies, copies))
    shape = tuple(size * count for size, count in zip(a.shape, copies, strict=True))
    return entries.like(a, reshape_kinds(grown, *by_kind(a, shape)))


@takes_sparse
def tile(a: SparseArray, reps: Any, *, nse: int | None = None) -> SparseArray:
    """Lay copies of `a` side by side, `reps` of them along each axis."""
    reps = as_shape(reps)
    a = with_rank(a, max(a.ndim, len(reps)))
    tiled = replicate(a, (1,) * (a.ndim - len(reps)) + reps, whole=True)
    return trim(tiled, nse, "tile", floor=tiled.nse)
