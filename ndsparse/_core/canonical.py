"""Bringing plain buffers into canonical form: row-major order, no duplicates, padding last."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core.checks import depending_on, require_unwrapped
from ndsparse._core.signatures import Dense
from ndsparse._core.tangents import refuse_placeholder
from ndsparse._kernels.kernel import accumulator_dtype
from ndsparse._kernels.structure import compressed
from ndsparse._kernels.structure.coordinates import Extents, mask_for
from ndsparse._kernels.structure.fused import sum_groups
from ndsparse._kernels.structure.segment import segment_reduce, sum_sorted
from ndsparse._kernels.structure.sort import group_entries
from ndsparse._kernels.structure.take import take_entries
from ndsparse._run import staged

# Up to here NumPy sorts faster than XLA compiles, which matters for many small graphs.
_HOST_SORT_LIMIT = 2**14


def wrap_negative(indices: Dense, extents: Extents) -> Dense:
    if not _jax.is_concrete(indices):
        return jnp.where(indices < 0, indices + np.asarray(extents, indices.dtype), indices)
    host = _jax.to_host(indices)
    if host.min(initial=0) >= 0:
        return indices
    return np.where(host < 0, host + np.asarray(extents, host.dtype), host)


def with_marked_padding(indices: Dense, extents: Extents) -> Dense:
    """Every index of an entry that is out of range becomes the size of its axis."""
    xp: Any = np if _jax.is_concrete(indices) else jnp
    indices, sizes = xp.asarray(indices), np.asarray(extents, indices.dtype)
    return xp.where(((indices >= 0) & (indices < sizes)).all(-1, keepdims=True), indices, sizes)


def is_canonical(indices: np.ndarray, extents: Extents) -> bool:
    if indices.shape[-2] > 1024 and not is_canonical(indices[..., :1024, :], extents):
        return False
    valid = np.ones(indices.shape[:-1], bool)
    ascends = np.zeros_like(valid[..., 1:])
    for axis in reversed(range(len(extents))):
        column = indices[..., axis]
        valid &= (column >= 0) & (column < extents[axis])
        before, after = column[..., :-1], column[..., 1:]
        ascends = (before < after) | ((before == after) & ascends)
    return bool((~valid[..., 1:] | (valid[..., :-1] & ascends)).all())


def rows_are_canonical(indices: np.ndarray, indptr: np.ndarray) -> bool:
    nse = indices.shape[-1]
    starts_row = np.arange(nse + 1) >= indptr[..., -1:]
    np.put_along_axis(starts_row, indptr, True, axis=-1)
    return bool(((indices[..., 1:] > indices[..., :-1]) | starts_row[..., 1:nse]).all())


@staged
def decompress(indices: jax.Array, indptr: jax.Array, *, extents: Extents) -> jax.Array:
    return compressed.decompress(refuse_placeholder(indices), indptr, extents=extents)


@staged
def compress(pairs: jax.Array, *, extents: Extents) -> tuple[jax.Array, jax.Array]:
    indices, indptr = compressed.compress(refuse_placeholder(pairs), extents=extents)
    return indices, indptr


@staged
def plan_assembly(indices: jax.Array, *, extents: Extents) -> Sequence[jax.Array]:
    """Canonical coordinates for `indices`, with the `source` and `slot` that `assemble` takes."""
    if extents:
        return group_entries(indices, extents, tuple(range(len(extents))), len(extents))
    # Without sparse axes there is one cell, which is always stored.
    *batch, nse, _ = indices.shape
    source = jnp.broadcast_to(jnp.arange(nse, dtype=indices.dtype), (*batch, nse))
    return jnp.zeros((*batch, 1, 0), indices.dtype), source, jnp.zeros_like(source)


@staged
def assemble(
    values: jax.Array, source: jax.Array, slot: jax.Array, *, nse: int, reduce: str = "sum"
) -> jax.Array:
    """Values in the caller's order as canonical data; `reduce` combines duplicates."""
    if reduce == "sum":
        return sum_sorted(values, source, slot, nse)
    if reduce == "mean":
        counts = jnp.maximum(segment_reduce(jnp.ones_like(slot), slot, nse), 1)
        sums = sum_sorted(values.astype(accumulator_dtype(values.dtype)), source, slot, nse)
        return exact_means(sums, along_entries(counts, sums.ndim)).astype(values.dtype)
    if reduce == "last":
        last = segment_reduce(source, jnp.where(slot < nse, slot, nse), nse, "max")
        return take_entries(values, last)
    reduced = segment_reduce(take_entries(values, source), slot, nse, reduce)
    used = jnp.where(source < source.shape[-1], slot + 1, 0).max(-1, keepdims=True, initial=0)
    return zero_unless(jnp.arange(nse) < used, reduced)


def exact_means(sums: jax.Array, counts: jax.Array) -> jax.Array:
    """XLA multiplies by the reciprocal of a broadcast divisor, and so can miss a mean of ones.

    Here the divisor seems to vary along an axis that it would be broadcast over.
    """
    if axes := [axis for axis, size in enumerate(sums.shape) if size != counts.shape[axis]]:
        counts = jnp.maximum(counts, -jax.lax.broadcasted_iota(counts.dtype, sums.shape, axes[0]))
    return sums / counts.astype(sums.dtype)


def sum_duplicates(values: Any, source: jax.Array, slot: jax.Array, nse: int) -> jax.Array:
    """`assemble` for values on their way in, whose integer sums must not wrap round."""
    if values.dtype.kind not in "iu":
        return assemble(values, source, slot, nse=nse)
    sums, estimates = _sums_and_estimates(values, source, slot, nse=nse)
    return depending_on(require_unwrapped(sums, estimates, "a sum of duplicates"), sums)


@staged(at_once=True)
def _sums_and_estimates(
    values: jax.Array, source: jax.Array, slot: jax.Array, *, nse: int
) -> list[jax.Array]:
    return [assemble(x, source, slot, nse=nse) for x in (values, values.astype(np.float32))]


def zero_unless(keep: jax.Array, data: jax.Array) -> jax.Array:
    """Mask `data (*batch, nse, *dense)` by `keep (*batch, nse)`."""
    return jnp.where(mask_for(keep, data.shape), data, jnp.zeros((), data.dtype))


def along_entries(x: Any, ndim: int) -> jax.Array:
    return x.reshape(x.shape + (1,) * (ndim - x.ndim))


def canonicalize(data: Any, indices: Any, extents: Extents, reduce: str = "sum") -> tuple[Any, Any]:
    """Sort and combine; duplicates become padding. Concrete indices are sorted at trace time."""
    if extents and _jax.is_concrete(indices):
        host = _jax.to_host(indices)
        if is_canonical(host, extents):
            return data, indices
        if host.ndim == 2 and len(host) <= _HOST_SORT_LIMIT and _jax.is_concrete(data):
            order = np.lexsort(host.T[::-1])
            if is_canonical(host[order], extents):
                return _jax.to_host(data)[order], host[order]
    elif extents and reduce == "sum" and data.dtype.kind not in "iu":
        axes = tuple(range(len(extents)))
        data = jnp.asarray(data)
        unique, sums = sum_groups(indices, data, extents=extents, axes=axes, n_keys=len(axes))
        return sums, unique
    return combine_duplicates(data, plan_assembly(indices, extents=extents), reduce)


def combine_duplicates(data: Any, plan: Sequence[jax.Array], reduce: str) -> tuple[Any, Any]:
    """Canonical data and indices, by a plan from `plan_assembly`."""
    unique, source, slot = plan
    if reduce == "sum":
        return sum_duplicates(data, source, slot, unique.shape[-2]), unique
    return assemble(data, source, slot, nse=unique.shape[-2], reduce=reduce), unique


def to_device(buffer: Dense) -> jax.Array:
    """A copy on the device, which is concrete even inside a trace."""
    if isinstance(buffer, jax.Array):
        return buffer
    return staged(jax.device_put, compile=False)(_jax.aligned_copy(np.asarray(buffer)))
