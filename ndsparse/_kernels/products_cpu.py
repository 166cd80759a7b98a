"""How the products reach their CPU handlers."""

from collections.abc import Sequence
from typing import Any

import jax

from ndsparse._kernels import native
from ndsparse._kernels.backend import Backend
from ndsparse._kernels.kernel import Spec


def spmm(
    platform: str, results: Sequence[Spec], *operands: jax.Array, backend: Backend, **params: Any
) -> Sequence[jax.Array] | None:
    if not native.has_handler(platform, "spmm"):
        return None
    return native.call("spmm", results, *operands, **params)


def addmm(
    platform: str, results: Sequence[Spec], *operands: jax.Array, backend: Backend, **params: Any
) -> Sequence[jax.Array] | None:
    if not native.has_handler(platform, "addmm"):
        return None
    return native.call("addmm", results, *operands, aliases={0: 0}, **params)


def sddmm(
    platform: str, results: Sequence[Spec], *operands: jax.Array, backend: Backend, **params: Any
) -> Sequence[jax.Array] | None:
    if not native.has_handler(platform, "sddmm"):
        return None
    return native.call("sddmm", results, *operands, **params)
