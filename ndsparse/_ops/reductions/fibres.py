"""Entries grouped by the axes that an operation keeps."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import coo
from ndsparse._core.canonical import along_entries, zero_unless
from ndsparse._kernels.structure.coordinates import in_range
from ndsparse._kernels.structure.segment import segment_reduce
from ndsparse._kernels.structure.sort import group_entries
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import by_kind
from ndsparse._ops.common.split import widen
from ndsparse._ops.shape.transpose import permute


class Fibres(NamedTuple):
    """A fibre is the cells that differ only along `axes`; these are the ones that hold an entry."""

    array: SparseArray
    axes: tuple[int, ...]  # counted among the sparse axes
    indices: jax.Array  # (*batch, fibres, kept axes)
    source: jax.Array  # (*batch, nse): the entries, fibre by fibre
    slot: jax.Array  # (*batch, nse): the fibre of each of those
    values: jax.Array  # the data in that order
    stored_only: bool = False  # whether absent cells are left out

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
        return segment_reduce(per_entry, self.slot, self.capacity, op)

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
        return take_entries(
            entries.ravel_coordinates(*along, jnp.zeros_like(self.slot)), self.source
        )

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


def fibres_along(a: SparseArray, axes: Sequence[int], stored_only: bool = False) -> Fibres:
    """Group by all other axes. Batch and dense axes among `axes` become sparse first."""
    a = a.with_fill(None) if stored_only else a
    batch, sparse, dense = by_kind(a, range(a.ndim))
    inside = lambda kind: [axis for axis in kind if axis in axes]
    outside = lambda kind: [axis for axis in kind if axis not in axes]
    order = [*outside(batch), *inside(batch), *sparse, *inside(dense), *outside(dense)]
    a = entries.to_bcoo(widen(permute(a, order), len(outside(batch)), len(outside(dense))))
    along = tuple(order.index(axis) - a.n_batch for axis in sorted(axes))
    kept = tuple(axis for axis in range(a.n_sparse) if axis not in along)
    if not kept:
        stored = entries.stored_mask(a)
        source = jnp.where(stored, jnp.arange(a.nse, dtype=a.indices.dtype), a.nse)
        indices = jnp.zeros((*stored.shape[:-1], 1, 0), source.dtype)
        return Fibres(
            a,
            along,
            indices,
            source,
            (~stored).astype(source.dtype),
            entries.clean_data(a),
            stored_only,
        )
    n_keys = entries.sort_keys_for(kept)
    indices, source, slot = group_entries(a.indices, a._sparse_shape, kept, n_keys)
    indices = indices[..., : math.prod(a._sparse_shape[axis] for axis in kept), :]
    values = take_entries(a.data, source) if n_keys else entries.clean_data(a)
    return Fibres(a, along, indices, source, slot, values, stored_only)
