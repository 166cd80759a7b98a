"""How the products reach their CPU handlers."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._kernels import native
from ndsparse._kernels.backend import Backend
from ndsparse._kernels.kernel import Spec

# The inner loops hold coordinates in 32 bits.
_LONGEST_AXIS = 2**31 - 1


def _is_native(platform: str, target: str, shape: Sequence[int]) -> bool:
    return native.has_handler(platform, target) and max(shape) <= _LONGEST_AXIS


def spmm(
    platform: str, results: Sequence[Spec], *operands: jax.Array, backend: Backend, **params: Any
) -> Sequence[jax.Array] | None:
    if not _is_native(platform, "spmm", params["shape"]):
        return None
    return native.call("spmm", results, *operands, **params)


def addmm(
    platform: str, results: Sequence[Spec], *operands: jax.Array, backend: Backend, **params: Any
) -> Sequence[jax.Array] | None:
    if not _is_native(platform, "addmm", params["shape"]):
        return None
    # vmap may leave `c` shared along a batch axis, and only equal shapes can alias.
    c = jnp.broadcast_to(operands[0], results[0].shape)
    return native.call("addmm", results, c, *operands[1:], aliases={0: 0}, **params)


def sddmm(
    platform: str, results: Sequence[Spec], *operands: jax.Array, backend: Backend, **params: Any
) -> Sequence[jax.Array] | None:
    if not _is_native(platform, "sddmm", [dense.shape[-2] for dense in operands[:2]]):
        return None
    return native.call("sddmm", results, *operands, **params)
