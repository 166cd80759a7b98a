"""Small pieces of coordinate arithmetic, shared by the portable rules and the operations."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse._kernels.kernel import accumulator_dtype

Extents = tuple[int, ...]

# GPU handlers pass the extents to their kernels by value.
_MAX_GPU_RANK = 16
# LLVM unrolls the loop over an entry's values when there are at most this many.
_UNROLLED_VALUES = 32


def is_native_index(array: jax.Array) -> bool:
    return array.dtype in (np.int32, np.int64)


def as_int32(indices: jax.Array) -> jax.Array:
    """For a handler whose extents are below the limit of int32. Padding stays out of range."""
    return indices if indices.dtype == np.int32 else indices.clip(-1, 2**31 - 1).astype(np.int32)


def fits_index_handler(platform: str, *indices: jax.Array, **params: Any) -> bool:
    """The `fits` of a kernel whose operands are all indices."""
    rank = max(len(params.get("extents", ())), len(params.get("axes", ())))
    return all(map(is_native_index, indices)) and (platform == "cpu" or rank <= _MAX_GPU_RANK)


def _as_row(extents: Sequence[int], indices: jax.Array) -> jax.Array:
    return jax.lax.expand_dims(jnp.asarray(extents, indices.dtype), range(indices.ndim - 1))


def in_range(indices: jax.Array, extents: Sequence[int]) -> jax.Array:
    """Which rows of `indices (..., d)` are entries rather than padding."""
    return ((indices >= 0) & (indices < _as_row(extents, indices))).all(-1)


def pad_unless(keep: jax.Array, indices: jax.Array, extents: Sequence[int]) -> jax.Array:
    return jnp.where(keep[..., None], indices, _as_row(extents, indices))


def mask_for(keep: jax.Array, shape: Sequence[int]) -> jax.Array:
    """`keep (*batch, n)`, shaped to select among values of `shape`, `(*batch, n, *rest)`."""
    rest = shape[keep.ndim :]
    width = math.prod(rest)
    if 1 < width <= _UNROLLED_VALUES and keep.shape[-1] < 2**31:
        # On a CPU, one condition for a whole entry becomes a branch around scalar code, in which
        # `exp` takes four times as long. A condition that seems to vary keeps the vector code.
        along = lambda shape: jax.lax.broadcasted_iota(np.int32, shape, len(shape) - 1)
        marks = jnp.where(keep, along(keep.shape), np.int32(-width))[..., None]
        return (marks >= -along((1,) * keep.ndim + (width,))).reshape(*keep.shape, *rest)
    return keep.reshape(keep.shape + (1,) * len(rest))


def unravel_coordinates(position: jax.Array, extents: Sequence[int]) -> list[jax.Array]:
    columns = []
    for extent in reversed(extents[1:]):
        position, last = jnp.divmod(position, max(extent, 1))
        columns.append(last)
    return [position, *reversed(columns)] if extents else []


def precedes(left: jax.Array, right: jax.Array) -> jax.Array:
    """Row-major comparison of coordinates along the last axis."""
    less = jnp.zeros(jnp.broadcast_shapes(left.shape, right.shape)[:-1], bool)
    for axis in reversed(range(left.shape[-1])):
        a, b = left[..., axis], right[..., axis]
        less = (a < b) | ((a == b) & less)
    return less


def gather_or(values: jax.Array, positions: jax.Array, absent: jax.typing.ArrayLike) -> jax.Array:
    """`values[positions]`, with `absent` for positions that are negative or too large."""
    missing = jnp.asarray(absent, values.dtype)
    if values.shape[0] == 0:
        return jnp.broadcast_to(missing, (*positions.shape, *values.shape[1:]))
    found = (positions >= 0) & (positions < values.shape[0])
    gathered = values.at[positions].get(mode="clip", wrap_negative_indices=False)
    return jnp.where(found.reshape(found.shape + (1,) * (values.ndim - 1)), gathered, missing)


def gather_clipped(x: jax.Array, position: Sequence[Any]) -> jax.Array:
    """`x[position]`, clipped to its shape. In half precision its gradient still sums in float32."""
    wide = x.astype(accumulator_dtype(x.dtype))
    return wide.at[tuple(position)].get(mode="clip", wrap_negative_indices=False).astype(x.dtype)
