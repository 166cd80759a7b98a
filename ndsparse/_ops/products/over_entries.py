"""Contracting one sparse array with dense ones in a single pass over its entries.

A *channel* is a label that no batch or sparse axis has, such as the rank of a decomposition.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ndsparse._core.array import SparseArray
from ndsparse._core.capacity import affordable
from ndsparse._core.validation import index_dtype_for
from ndsparse._kernels.entrywise.primitives import PER_ENTRY, entry_product
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import by_kind
from ndsparse._ops.products.dtypes import kernel_dtype
from ndsparse._ops.products.labels import Labels, label_sizes
from ndsparse._run import staged


class Spelling(NamedTuple):
    """The labels of the sparse array, of each dense factor, and of the result."""

    own: Labels
    factors: tuple[Labels, ...]
    out: Labels


def _sizes(a: SparseArray, factors: Sequence[Any], spelling: Spelling) -> dict[Hashable, int]:
    return label_sizes(zip((a, *factors), (spelling.own, *spelling.factors), strict=True))


def _channels(a: SparseArray, spelling: Spelling) -> list[Hashable]:
    batch, sparse, dense = by_kind(a, spelling.own)
    labels = dict.fromkeys(label for own in (dense, *spelling.factors) for label in own)
    return [label for label in labels if label not in (*batch, *sparse)]


def fits_one_pass(
    a: SparseArray, factors: Sequence[Any], spelling: Spelling, *, keeps_entries: bool
) -> bool:
    """Whether every array has all the channels or none, or can afford to be given all."""
    batch, sparse, dense = by_kind(a, spelling.own)
    sizes, channels = _sizes(a, factors, spelling), {*_channels(a, spelling)}
    is_whole = all(a.shape[i] == sizes[x] for i, x in enumerate(spelling.own) if i >= a.n_batch)
    if not (sparse and is_whole and all(sizes.values()) and {*batch} <= {*spelling.out}):
        return False
    if (dense and {*dense} != channels) or (keeps_entries and channels & {*spelling.out}):
        return False
    inputs = a.data.size + sum(x.size for x in factors)
    for own in (*spelling.factors, *([] if keeps_entries else [spelling.out])):
        if math.prod(sizes[label] for label in own if label in sparse) >= 2**31 - 1:
            return False
        is_partial = channels & {*own} and not channels <= {*own}
        if is_partial and not affordable(math.prod(sizes[x] for x in {*own, *channels}), inputs):
            return False
    return True


def number_cells(a: SparseArray, *groups: Sequence[int]) -> tuple[jax.Array, Any]:
    """Coordinates with one column for each group of sparse axes, which may overlap; its extents."""
    shapes = [[a._sparse_shape[axis] for axis in group] for group in groups]
    extents = tuple(map(math.prod, shapes))
    coordinates, stored = entries.coordinates(a), entries.stored_mask(a)
    zero = jnp.zeros(stored.shape, index_dtype_for(extents, a.indices.dtype))
    columns = [
        entries.ravel_coordinates([coordinates[axis] for axis in group], shape, zero)
        for group, shape in zip(groups, shapes, strict=True)
    ]
    return entries.pack(columns, stored, extents), extents


def _columns(a: SparseArray, groups: Sequence[tuple[int, ...]]) -> tuple[Any, Any, list[int]]:
    """Like `number_cells`, with no more columns than needed; and the column of each group."""
    if all(len(group) == 1 for group in groups):
        return entries.to_bcoo(a).indices, a._sparse_shape, [axis for (axis,) in groups]
    # The kernel relies on a first column that ascends.
    first = next((group for group in groups if group == tuple(range(len(group)))), (0,))
    distinct = list(dict.fromkeys([first, *groups]))
    return *number_cells(a, *distinct), [*map(distinct.index, groups)]


@staged
def contract_over_entries(
    a: SparseArray, factors: Sequence[Any], *, spelling: Spelling, keeps_entries: bool, dtype: Any
) -> jax.Array:
    """The dense result, or with `keeps_entries` a sum over the channels for each slot of `a`."""
    batch, sparse, _ = by_kind(a, spelling.own)
    sizes, channels = _sizes(a, factors, spelling), _channels(a, spelling)
    wide = kernel_dtype(jnp.promote_types(jnp.result_type(a.dtype, *factors), dtype))
    axes_of = lambda own: tuple(axis for axis, label in enumerate(sparse) if label in own)
    channels_of = lambda own: channels if any(label in own for label in channels) else []
    cells = lambda labels: math.prod(sizes[label] for label in labels)

    def as_rows(x: Any, own: Labels) -> jax.Array:
        rows = [sparse[axis] for axis in axes_of(own)]
        order = [*batch, *rows, *channels_of(own)]
        x = jnp.asarray(x).transpose([own.index(label) for label in order if label in own])
        x = jnp.expand_dims(x, [axis for axis, label in enumerate(order) if label not in own])
        lead = x.shape[: a.n_batch]
        x = jnp.broadcast_to(x, (*lead, *(sizes[label] for label in order[a.n_batch :])))
        return x.reshape(*lead, cells(rows), cells(channels_of(own))).astype(wide)

    out = () if keeps_entries else spelling.out
    # A result without sparse axes is summed along the first one afterwards.
    out_axes = axes_of(out) or (0,)
    indices, extents, (target, *axes) = _columns(a, [out_axes, *map(axes_of, spelling.factors)])
    data = a.data.reshape(*a._batch_shape, a.nse, math.prod(a._dense_shape)).astype(wide)
    operands = [data, *map(as_rows, factors, spelling.factors)]
    width = cells(channels_of(out))
    per_entry = keeps_entries or (not axes_of(out) and extents[target] > a.nse)
    target = PER_ENTRY if per_entry else target
    result = entry_product(indices, extents, operands, [PER_ENTRY, *axes], target, width)
    if keeps_entries:
        return result[..., 0].astype(dtype)
    rows = ["entry"] if per_entry else [sparse[axis] for axis in out_axes]
    have = [*batch, *rows, *channels_of(out)]
    shape = [sizes.get(label, a.nse) for label in have[a.n_batch :]]
    result = result.reshape(*result.shape[: a.n_batch], *shape)
    result = result.sum([axis for axis, label in enumerate(have) if label not in out], wide)
    have = [label for label in have if label in out]
    return result.transpose([have.index(label) for label in out]).astype(dtype)
