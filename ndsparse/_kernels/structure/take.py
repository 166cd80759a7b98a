"""Gathering values along the entry axis."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse._kernels.kernel import Kernel, Spec, accumulator_dtype, map_batch, shared_axes
from ndsparse._kernels.structure.coordinates import gather_or, is_native_index

# XLA gathers narrow rows as quickly as the handler, and can fuse that with what follows. But even a
# short gather makes it hand the program to another thread, which takes longer than the gather.
_WIDE_ROW_BYTES = 64
_SHORT_GATHER = 2**15


def _portable(values: jax.Array, source: jax.Array) -> Sequence[jax.Array]:
    return (gather_or(values, source, 0),)


def _result_types(values: Spec, source: Spec) -> list[Spec]:
    return [Spec((*source.shape, values.shape[1]), values.dtype)]


def _fits(platform: str, values: jax.Array, source: jax.Array, *, n_batch: int, **_: Any) -> bool:
    has_whole_bytes = values.dtype.kind in "biufc" or values.dtype == jnp.bfloat16
    is_wide = values.shape[-1] * values.dtype.itemsize >= _WIDE_ROW_BYTES
    batch = np.broadcast_shapes(values.shape[:n_batch], source.shape[:n_batch])
    is_short = math.prod(batch) * source.shape[-1] * values.shape[-1] <= _SHORT_GATHER
    return has_whole_bytes and (is_wide or is_short) and is_native_index(source)


_take = Kernel("take", _portable, _result_types, fits=_fits)
_take.define_multilinear_jvp()


@_take.define_transpose
def scatter_back(
    cotangent: jax.Array, values: Any, source: jax.Array, *, n_batch: int, **_: Any
) -> Any:
    def scatter(updates: jax.Array, targets: jax.Array) -> jax.Array:
        zeros = jnp.zeros(values.aval.shape[n_batch:], updates.dtype)
        targets = jnp.broadcast_to(targets, updates.shape[:-1])
        return zeros.at[targets].add(updates, mode="drop", wrap_negative_indices=False)

    # Elements that share the values add to them in one scatter.
    shared = shared_axes(values, cotangent, n_batch)
    kept = n_batch - len(shared)
    wide = cotangent.astype(accumulator_dtype(cotangent.dtype))
    operands = (jnp.moveaxis(x, shared, range(kept, n_batch)) for x in (wide, source))
    total = jnp.expand_dims(map_batch(scatter, kept)(*operands), shared)
    return total.astype(cotangent.dtype), None


def take_entries(values: jax.Array, source: jax.Array) -> jax.Array:
    """`values (*batch, n, *rest)` at `source (*batch, m)`; zero where that is out of range."""
    n_batch = source.ndim - 1
    lead, rest = values.shape[: n_batch + 1], values.shape[n_batch + 1 :]
    (taken,) = _take(values.reshape(*lead, math.prod(rest)), source, n_batch=n_batch)
    return taken.reshape(*taken.shape[:-1], *rest)
