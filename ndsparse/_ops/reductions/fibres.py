"""Entries grouped by the axes that an operation keeps."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import coo
from ndsparse._core.bcsr import BCSR
from ndsparse._core.canonical import along_entries, zero_unless
from ndsparse._kernels.structure import segment
from ndsparse._kernels.structure.coordinates import in_range, pad_unless, unravel_coordinates
from ndsparse._kernels.structure.expand import expand_indptr
from ndsparse._kernels.structure.fused import sum_by_id
from ndsparse._kernels.structure.search import row_pointers
from ndsparse._kernels.structure.sort import group_entries
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import by_kind
from ndsparse._ops.common.split import widen
from ndsparse._ops.shape.transpose import permute


@dataclasses.dataclass(frozen=True)
class Fibres:
    """A fibre is the cells that differ only along `axes`. Those that hold an entry are listed."""

    array: SparseArray
    axes: tuple[int, ...]  # counted among the sparse axes
    indices: jax.Array  # (*batch, fibres, kept axes)
    source: Any  # (*batch, nse): the entries fibre by fibre; None if they stay in place
    slot: jax.Array  # (*batch, nse): the fibre of each of those
    values: jax.Array  # the data in that order
    stored_only: bool  # whether absent cells are left out

    @property
    def is_in_order(self) -> bool:
        """Whether the fibres run along the last axes, so that no entry has moved."""
        last = range(self.array.n_sparse - len(self.axes), self.array.n_sparse)
        return self.source is None or self.axes == tuple(last)

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(n for i, n in enumerate(self.array._sparse_shape) if i not in self.axes)

    @property
    def length(self) -> int:
        return math.prod(self.array._sparse_shape[axis] for axis in self.axes)

    @property
    def capacity(self) -> int:
        return self.indices.shape[-2]

    def reduce(self, per_entry: jax.Array, op: str = "sum") -> jax.Array:
        return segment.segment_reduce(per_entry, self.slot, self.capacity, op)

    def reduce_values(self, op: str) -> jax.Array:
        if op == "sum" and not self.is_in_order:
            return segment.sum_sorted(self.array.data, self.source, self.slot, self.capacity)
        # Values that stay in place need no copy with clean padding, but for a product's derivative.
        is_in_place = self.is_in_order and op != "prod"
        return self.reduce(self.array.data if is_in_place else self.values, op)

    def spread(self, per_fibre: jax.Array) -> jax.Array:
        return take_entries(per_fibre, self.slot)

    def counts(self) -> jax.Array:
        return self.reduce(jnp.ones_like(self.slot))

    def starts(self) -> jax.Array:
        return self.reduce(self._entry_numbers(), "min")

    def ranks(self) -> jax.Array:
        """How many entries of its fibre come before each entry."""
        return self._entry_numbers() - self.spread(self.starts())

    def _entry_numbers(self) -> jax.Array:
        return jnp.broadcast_to(jnp.arange(self.array.nse, dtype=self.slot.dtype), self.slot.shape)

    def positions(self) -> jax.Array:
        """The row-major place of each entry in its fibre."""
        columns, shape = entries.coordinates(self.array), self.array._sparse_shape
        along = [columns[axis] for axis in self.axes], [shape[axis] for axis in self.axes]
        places = entries.ravel_coordinates(*along, jnp.zeros_like(self.slot))
        return places if self.source is None else take_entries(places, self.source)

    def absent(self) -> tuple[int, jax.Array]:
        """The absent cells of each fibre, as a part that may pass int32 plus a part that cannot."""
        if self.stored_only:
            return 0, along_entries(jnp.zeros_like(self.counts()), self.values.ndim)
        most = min(self.length, self.array.nse)
        return self.length - most, along_entries(most - self.counts(), self.values.ndim)

    def result(self, per_fibre: jax.Array, fill: Any) -> SparseArray:
        """An array over the kept axes."""
        used = self.counts() > 0 if self.stored_only else in_range(self.indices, self.extents)
        data = zero_unless(used, per_fibre)
        return coo(data, self.indices, self.extents, fill if self.extents else None)

    def sums(self) -> SparseArray:
        """The `result` of summing an array without a fill value."""
        return self.result(self.reduce_values("sum"), None)


class _Table(Fibres):
    """Lists every fibre, empty or not, which spares sorting the entries."""

    def reduce(self, per_entry: jax.Array, op: str = "sum") -> jax.Array:
        return segment.scatter_reduce(per_entry, self.slot, self.capacity, op)

    def counts(self) -> jax.Array:
        return segment.count_ids(self.slot, self.capacity)

    def result(self, per_fibre: jax.Array, fill: Any) -> SparseArray:
        indices = pad_unless(self.counts() > 0, self.indices, self.extents)
        listed = coo(per_fibre, indices, self.extents, fill)
        return entries.keep_in_range(listed, indices, self.extents)

    def sums(self) -> SparseArray:
        a = self.array
        if isinstance(a, BCSR):
            # The fibres are the columns, which serve as they are stored.
            ids, used = a.indices, a.indptr[..., -1:]
        else:
            ids, used = self.slot, jnp.full_like(self.slot[..., :1], a.nse)
        found, sums = sum_by_id(ids, used, a.data, segments=self.capacity)
        indices = jnp.stack(unravel_coordinates(found, self.extents), -1)
        return coo(sums, pad_unless(found < self.capacity, indices, self.extents), self.extents)


@dataclasses.dataclass(frozen=True)
class _Rows(_Table):
    """The table of leading axes, whose fibres are runs of entries."""

    indptr: jax.Array

    def reduce(self, per_entry: jax.Array, op: str = "sum") -> jax.Array:
        return segment.row_reduce(per_entry, self.indptr, op)

    def counts(self) -> jax.Array:
        return jnp.diff(self.indptr)

    sums = Fibres.sums

    def starts(self) -> jax.Array:
        return self.indptr[..., :-1]


def with_axes_sparse(a: SparseArray, axes: Sequence[int]) -> tuple[SparseArray, tuple[int, ...]]:
    """Batch and dense axes among `axes` become sparse. Also gives their places among those."""
    batch, sparse, dense = by_kind(a, range(a.ndim))
    inside = lambda kind: [axis for axis in kind if axis in axes]
    outside = lambda kind: [axis for axis in kind if axis not in axes]
    order = [*outside(batch), *inside(batch), *sparse, *inside(dense), *outside(dense)]
    a = widen(permute(a, order), len(outside(batch)), len(outside(dense)))
    return a, tuple(order.index(axis) - a.n_batch for axis in sorted(axes))


def _listed(a: SparseArray, along: tuple[int, ...], stored_only: bool) -> Fibres:
    kept = tuple(axis for axis in range(a.n_sparse) if axis not in along)
    if not kept:
        stored = entries.stored_mask(a)
        source = jnp.where(stored, jnp.arange(a.nse, dtype=a.indices.dtype), a.nse)
        indices = jnp.zeros((*stored.shape[:-1], 1, 0), source.dtype)
        slot = (~stored).astype(source.dtype)
        return Fibres(
            entries.to_bcoo(a), along, indices, source, slot, entries.clean_data(a), stored_only
        )
    a, n_keys = entries.to_bcoo(a), entries.sort_keys_for(kept)
    indices, source, slot = group_entries(a.indices, a._sparse_shape, kept, n_keys)
    indices = indices[..., : math.prod(a._sparse_shape[axis] for axis in kept), :]
    values = take_entries(a.data, source) if n_keys else entries.clean_data(a)
    return Fibres(a, along, indices, source, slot, values, stored_only)


def fibres_along(a: SparseArray, axes: Sequence[int], stored_only: bool = False) -> Fibres:
    """Group by all other axes. Batch and dense axes among `axes` become sparse first."""
    return _listed(*with_axes_sparse(a.with_fill(None) if stored_only else a, axes), stored_only)


def has_few_fibres(a: SparseArray, along: Sequence[int], entries_each: int = 1) -> bool:
    """Whether the sparse axes that are not in `along` have so many slots of `a` for each cell."""
    extents = [size for axis, size in enumerate(a._sparse_shape) if axis not in along]
    return bool(extents) and 0 < math.prod(extents) * entries_each <= a.nse


def fibres_to_reduce(
    a: SparseArray, axes: Sequence[int], stored_only: bool = False, *, in_runs: bool = False
) -> Fibres:
    """Like `fibres_along`, but without a sort if there are few fibres. Empty ones may be listed.

    Unless `in_runs`, the entries of a fibre need not be neighbours, as ranks and products need.
    """
    a, along = with_axes_sparse(a.with_fill(None) if stored_only else a, axes)
    kept = [axis for axis in range(a.n_sparse) if axis not in along]
    are_leading = kept == list(range(len(kept)))
    if not has_few_fibres(a, along) or (in_runs and not are_leading):
        return _listed(a, along, stored_only)
    extents = [a._sparse_shape[axis] for axis in kept]
    count = math.prod(extents)
    numbers = jnp.arange(count, dtype=a.indices.dtype)
    listed = jnp.stack(unravel_coordinates(numbers, extents), -1)[(None,) * a.n_batch]
    values = entries.clean_data(a)
    if are_leading:
        indptr = a._buffers.indptr
        if not isinstance(a, BCSR) or len(kept) > 1:
            cells = entries.to_bcoo(a).indices
            (indptr,) = row_pointers(cells, extents=a._sparse_shape, n_leading=len(kept))
        slot = expand_indptr(indptr, a.nse)
        return _Rows(a, along, listed, None, slot, values, stored_only, indptr)
    stored = entries.stored_mask(a)
    columns = [entries.coordinate(a, axis) for axis in kept]
    slot = entries.ravel_coordinates(columns, extents, jnp.zeros(stored.shape, numbers.dtype))
    return _Table(a, along, listed, None, jnp.where(stored, slot, count), values, stored_only)
