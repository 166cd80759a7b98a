"""Moving the borders between batch, sparse and dense axes. The axes keep their order."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse import _jax
from ndsparse._core import canonical, plain
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import BCOO, coo
from ndsparse._core.capacity import choose_capacity
from ndsparse._core.checks import depending_on
from ndsparse._core.errors import SparseEfficiencyError, SparseEfficiencyWarning
from ndsparse._core.operation import operation
from ndsparse._core.validation import check_split, index_dtype_for
from ndsparse._kernels.kernel import map_batch
from ndsparse._kernels.structure.coordinates import unravel_coordinates
from ndsparse._kernels.structure.search import row_pointers
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common import entries
from ndsparse._ops.common.fill import fill_over_leading
from ndsparse._ops.common.resize import fit, structure_of, trim
from ndsparse._run import staged, uniform_fills
from ndsparse._run.replay import warn


def _fold_batch_axes(a: BCOO, n_batch: int) -> BCOO:
    kept, folded = a.shape[:n_batch], a.shape[n_batch : a.n_batch]
    extents, nse = (*folded, *a._sparse_shape), math.prod(folded) * a.nse
    columns = entries.coordinates(a, nse, *extents)
    dtype = index_dtype_for([nse, *extents], a.indices.dtype)
    own = (*a.indices.shape[:n_batch], *folded, a.nse)
    leading = [jax.lax.broadcasted_iota(dtype, own, axis) for axis in range(n_batch, a.n_batch)]
    indices = entries.pack([*leading, *columns], entries.stored_mask(a), extents)
    indices = indices.reshape(*own[:n_batch], nse, len(extents))
    data = a.data.reshape(*kept, nse, *a._dense_shape)
    flat = coo(data, indices, extents, fill_over_leading(a, n_batch))
    if math.prod(folded) == 1 or a.n_sparse == 0:
        return flat
    return entries.keep_in_range(flat, indices, extents)


def _unfold_dense_axes(a: BCOO, n_dense: int) -> BCOO:
    unfolded, kept = a._dense_shape[: a.n_dense - n_dense], a.shape[a.ndim - n_dense :]
    block = math.prod(unfolded)
    extents, nse = (*a._sparse_shape, *unfolded), a.nse * block
    dtype = index_dtype_for([nse, *extents], a.indices.dtype)
    columns = [column[..., None] for column in entries.coordinates(a, nse, *extents)]
    inner = unravel_coordinates(jnp.arange(block, dtype=dtype), unfolded)
    indices = entries.pack([*columns, *inner], entries.stored_mask(a)[..., None], extents)
    indices = indices.reshape(*a.indices.shape[: a.n_batch], nse, len(extents))
    return coo(a.data.reshape(*a._batch_shape, nse, *kept), indices, extents, a._fill)


@staged
def _widen(a: SparseArray, *, n_batch: int, n_dense: int) -> BCOO:
    result = entries.to_bcoo(a)
    if n_batch < a.n_batch:
        result = _fold_batch_axes(result, n_batch)
    return _unfold_dense_axes(result, n_dense) if n_dense < a.n_dense else result


def widen(a: SparseArray, n_batch: int, n_dense: int) -> SparseArray:
    """Make axes sparse until at most `n_batch` and `n_dense` are not. This never stores more."""
    if a.n_batch <= n_batch and a.n_dense <= n_dense:
        return a
    return _widen(a, n_batch=min(n_batch, a.n_batch), n_dense=min(n_dense, a.n_dense))


def make_sparse(a: SparseArray, axes: Sequence[int]) -> SparseArray:
    """Widen the sparse axes until they include `axes`."""
    return widen(a, min(axes, default=a.ndim), a.ndim - 1 - max(axes, default=-1))


def common_split(arrays: Sequence[SparseArray]) -> list[SparseArray]:
    """Arrays of one rank, with one split and one index dtype."""
    n_batch, n_dense = min(a.n_batch for a in arrays), min(a.n_dense for a in arrays)
    arrays = [widen(a, n_batch, n_dense) for a in arrays]
    dtype = max(a.indices.dtype for a in arrays)
    return [a if a.indices.dtype == dtype else with_index_dtype(a, dtype) for a in arrays]


def with_index_dtype(a: SparseArray, dtype: Any) -> SparseArray:
    cast = lambda x: x if x.dtype == dtype else plain.astype(x, dtype=dtype)
    return a._wrap(a._buffers.map_structure(cast), a._sparse_shape)


@staged
def _element_bounds(a: SparseArray, *, count: int) -> tuple[jax.Array, jax.Array]:
    """Where each element of the first `count` sparse axes starts, and its number of entries."""
    a, moved = entries.to_bcoo(a), a._sparse_shape[:count]
    (bounds,) = row_pointers(a.indices, extents=a._sparse_shape, n_leading=count)
    shape = (*bounds.shape[:-1], *moved)
    return bounds[..., :-1].reshape(shape), jnp.diff(bounds).reshape(shape)


@staged
def _split_into_elements(a: SparseArray, starts: Any, counts: Any, ok: Any, *, nse: int) -> BCOO:
    a, count = entries.to_bcoo(a), starts.ndim - a.n_batch
    moved, extents = a._sparse_shape[:count], a._sparse_shape[count:]
    offsets = jnp.arange(nse, dtype=starts.dtype)
    keep = offsets < depending_on(ok, counts)[..., None]
    source = jnp.where(keep, starts[..., None] + offsets, a.nse)
    flat = source.reshape(*source.shape[: a.n_batch], math.prod(moved) * nse)
    batch = (*a._batch_shape, *moved)
    if not extents:
        values = entries.values_at(a, flat).reshape(*batch, *a._dense_shape)
        return entries.whole(values, len(batch))
    data = take_entries(a.data, flat).reshape(*batch, nse, *a._dense_shape)
    indices = take_entries(a.indices[..., count:], flat).reshape(*source.shape, len(extents))
    indices = jnp.where(keep[..., None], indices, jnp.asarray(extents, indices.dtype))
    if a._fill is None:
        return coo(data, indices, extents)
    fill = jnp.broadcast_to(canonical.along_entries(a._fill, len(batch)), batch)
    return coo(data, indices, extents, uniform_fills.like(a._fill, fill))


def _add_batch_axes(a: SparseArray, count: int, nse: int | None, on_inefficient: Any) -> BCOO:
    starts, counts = _element_bounds(structure_of(a), count=count)
    elements, extents = math.prod(a._sparse_shape[:count]), a._sparse_shape[count:]
    bound = min(a.nse, math.prod(extents))
    if not extents:
        _report(elements > max(a.nse, 1), "store every cell", on_inefficient)
        return _split_into_elements(a, starts, counts, True, nse=1)
    wasteful = nse is None and not _jax.is_concrete(counts) and elements * bound > a.nse
    _report(wasteful, f"reserve {bound} entries in each batch element: pass nse=", on_inefficient)
    nse, ok = choose_capacity(counts, nse, bound=bound, what="a batch element")
    return _split_into_elements(a, starts, counts, ok, nse=nse)


@staged
def _group_blocks(a: SparseArray, *, count: int) -> tuple[BCOO, jax.Array]:
    """The pattern over all but the last `count` sparse axes, and the block of each entry."""
    extents = a._sparse_shape[: a.n_sparse - count]
    stored = entries.stored_mask(a)
    leading = entries.pack(entries.coordinates(a)[: len(extents)], stored, extents)
    indices, _, slot = canonical.plan_assembly(leading, extents=extents)
    indices = indices[..., : math.prod(extents), :]
    blocks = coo(jnp.zeros(indices.shape[:-1], bool), indices, extents)
    return blocks, jnp.where(stored, slot, a.nse + 1)


@staged
def _scatter_into_blocks(a: SparseArray, blocks: SparseArray, slot: jax.Array) -> BCOO:
    shape = (blocks.nse, *a.shape[a.n_batch + blocks.n_sparse :])

    def scatter(data: jax.Array, fill: jax.Array, *position: jax.Array) -> jax.Array:
        empty = jnp.full(shape, fill)
        return empty.at[position].set(data, mode="drop") if empty.size else empty

    fill = jnp.broadcast_to(a.fill_value, a._batch_shape)
    inner = entries.coordinates(a)[blocks.n_sparse :]
    data = map_batch(scatter, a.n_batch)(a.data, fill, slot, *inner)
    data = canonical.zero_unless(entries.stored_mask(blocks), data)
    return coo(data, blocks.indices, blocks._sparse_shape, a._fill)


def _add_dense_axes(a: SparseArray, count: int, nse: int | None, on_inefficient: Any) -> BCOO:
    block = math.prod(a._sparse_shape[a.n_sparse - count :])
    _report(block > 1, f"store whole blocks of {block} cells", on_inefficient)
    blocks, slot = _group_blocks(structure_of(a), count=count)
    fitted = staged(fit, compile=False)(blocks, nse=nse, what="the new layout")
    return _scatter_into_blocks(a, fitted, slot)


def _report(inefficient: bool, consequence: str, action: str | None) -> None:
    if inefficient and action is not None:
        message = f"this layout would {consequence}; on_inefficient=None accepts that"
        if action == "error":
            raise SparseEfficiencyError(message)
        warn(message, SparseEfficiencyWarning, stacklevel=6)


@operation
def update_layout(
    a: SparseArray,
    n_batch: int | None = None,
    n_dense: int | None = None,
    on_inefficient: str | None = "error",
    nse: int | None = None,
) -> SparseArray:
    n_batch = a.n_batch if n_batch is None else n_batch
    n_dense = a.n_dense if n_dense is None else n_dense
    check_split(a.ndim, n_batch, n_dense)
    if on_inefficient not in ("error", "warn", None):
        raise ValueError(f"on_inefficient must be 'error', 'warn' or None, got {on_inefficient!r}")
    result = widen(a, n_batch, n_dense)
    if n_dense > result.n_dense:
        last_step = n_batch == result.n_batch
        added = n_dense - result.n_dense
        result = _add_dense_axes(result, added, nse if last_step else None, on_inefficient)
    if n_batch > result.n_batch:
        result = _add_batch_axes(result, n_batch - result.n_batch, nse, on_inefficient)
    if nse is not None or n_batch < a.n_batch:
        result = trim(result, nse, "the new layout")
    return entries.like(a, result)
