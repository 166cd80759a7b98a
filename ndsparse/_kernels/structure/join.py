"""Putting the entries of several arrays end to end."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._kernels.derived import DerivedKernel
from ndsparse._kernels.kernel import Spec, map_batch
from ndsparse._kernels.structure.take_runs import fits_byte_copy


def _overwrite_padding(starts: jax.Array, *parts: jax.Array) -> Sequence[jax.Array]:
    def join(starts: jax.Array, first: jax.Array, *others: jax.Array) -> jax.Array:
        joined = jnp.pad(first, [(0, sum(map(len, others))), (0, 0)])
        for number, part in enumerate(others, 1):
            joined = jax.lax.dynamic_update_slice_in_dim(joined, part, starts[number], 0)
        return joined

    return [map_batch(join, starts.ndim - 1)(starts, *parts)]


def _result_types(starts: Spec, *parts: Spec) -> list[Spec]:
    return [Spec((sum(x.shape[0] for x in parts), parts[0].shape[1]), parts[0].dtype)]


def _fits(platform: str, starts: jax.Array, *parts: jax.Array, **_: Any) -> bool:
    return fits_byte_copy(platform, parts[0], starts)


_join = DerivedKernel("join", _overwrite_padding, _result_types, fits=_fits, is_linear=True)


def join_entries(parts: Sequence[jax.Array], starts: jax.Array) -> jax.Array:
    """Each part `(*batch, nse, *rest)` from its start on, over the padding of the one before.

    `starts (*batch, len(parts))` begins with zero. The result has the capacity of all parts
    together; its slots after the last part hold zeros, or the padding of an earlier part.
    """
    n_batch = starts.ndim - 1
    flat = [jax.lax.collapse(x[..., None], n_batch + 1) for x in parts]
    (joined,) = _join(starts, *flat, n_batch=n_batch)
    return joined.reshape(*joined.shape[:-1], *parts[0].shape[n_batch + 1 :])
