"""How the products reach their CPU handlers."""

from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._kernels import native
from ndsparse._kernels.backend import Backend
from ndsparse._kernels.kernel import Spec
from ndsparse._kernels.matrix import Matrix

# The inner loops hold coordinates in 32 bits.
_LONGEST_AXIS = 2**31 - 1


def fits(platform: str, backend: Backend, dense: jax.Array, shape: Any, batch: int) -> bool:
    return max(shape) <= _LONGEST_AXIS


def multiply(
    platform: str,
    result: Spec,
    c: jax.Array | None,
    data: jax.Array,
    x: jax.Array,
    matrix: Matrix,
    *,
    backend: Backend,
    **params: Any,
) -> jax.Array:
    """SpMM, or with `c` addmm."""
    operands = data, x, matrix.indices, matrix.indptr
    if c is None:
        return native.call("spmm", [result], *operands, **params)[0]
    # vmap may leave `c` shared along a batch axis, and only equal shapes can alias.
    c = jnp.broadcast_to(c, result.shape)
    return native.call("addmm", [result], c, *operands, aliases={0: 0}, **params)[0]


def sddmm(
    platform: str, result: Spec, x: Any, y: Any, matrix: Matrix, *, n_batch: int, backend: Backend
) -> jax.Array:
    return native.call("sddmm", [result], x, y, matrix.indices, matrix.indptr, n_batch=n_batch)[0]
