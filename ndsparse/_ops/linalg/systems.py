"""The operands of linear systems: their checks, their common form, and their failures."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core.bcsr import BCSR
from ndsparse._core.checks import depending_on, require
from ndsparse._kernels.kernel import accumulator_dtype
from ndsparse._kernels.matrix import Matrix
from ndsparse._kernels.spmm.primitives import spmm
from ndsparse._ops.common import entries
from ndsparse._ops.common.convert import todense
from ndsparse._ops.common.fill import without_fill
from ndsparse._ops.common.operands import array_operand
from ndsparse._ops.common.split import update_layout
from ndsparse._ops.shape.reshape import with_rank

SINGULAR = (
    "is singular to working precision: remove its null space, for example with a boundary "
    "condition or a shift of the diagonal, or pass check=False"
)


def square_rows(A: Any, what: str) -> BCSR:
    """`A (..., n, n)` as compressed rows, with all its leading axes as batch axes."""
    a = array_operand(A)
    if not entries.is_sparse(a):
        raise TypeError(f"A must be sparse, got {type(A).__name__}: use jnp.linalg.solve")
    if a.ndim < 2 or a.shape[-2] != a.shape[-1]:
        raise ValueError(f"A must be a square matrix or a stack of them, got shape {a.shape}")
    return entries.to_bcsr(update_layout(without_fill(a, what), a.ndim - 2, 0, None))._alias()


def has_one_concrete_pattern(a: BCSR) -> bool:
    return _jax.is_concrete(a.indices, a.indptr) and a.indptr.size == a.indptr.shape[-1]


def right_hand_side(b: Any, shape: tuple[int, ...]) -> jax.Array:
    b = todense(array_operand(b))
    stacks = zip(shape[-3::-1], b.shape[-3::-1], strict=False)
    if (
        not b.ndim
        or b.shape[-2:][0] != shape[-1]
        or any(m != n and 1 not in (m, n) for m, n in stacks)
    ):
        raise ValueError(
            f"b of shape {b.shape} does not fit A of shape {shape}: b must be ({shape[-1]},) or "
            f"(..., {shape[-1]}, k), so pass a stack of vectors as b[..., None]"
        )
    return b


def working_dtype(*operands: Any) -> np.dtype:
    return accumulator_dtype(jnp.result_type(*operands, float))


def on_columns(solve: Callable[[BCSR, jax.Array], Any], a: BCSR, b: jax.Array) -> tuple[Any, Any]:
    """`solve(a, b)`, which gives a solution and a report, for operands of one rank and dtype.

    There `b` is `(*batch, n, width)` with the whole batch shape.
    """
    dtype, is_vector = jnp.result_type(a.dtype, b, float), b.ndim == 1
    wide, ndim = accumulator_dtype(dtype), max(a.ndim, b.ndim)
    a, b = with_rank(a, ndim), with_rank(b[:, None] if is_vector else b, ndim)  # type: ignore[assignment]
    b = jnp.broadcast_to(b, np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:])
    data, b = _jax.vary_alike([a.data.astype(wide), b.astype(wide), a.indices])[:2]
    x, report = solve(a._replace(data=data), b)
    return (x[..., 0] if is_vector else x).astype(dtype), report


def times(a: BCSR, x: jax.Array, transpose: bool = False) -> jax.Array:
    return spmm(a.data, x, Matrix(a.indices, a.indptr), a._sparse_shape, transpose)  # type: ignore[arg-type]


def power_of_two_above(x: jax.Array) -> jax.Array:
    """For magnitudes; 1 for zero. Scaling by it rounds nothing, and its inverse is finite."""
    info = jnp.finfo(x.dtype)
    exponent = jnp.frexp(x)[1].clip(info.minexp + 2, info.maxexp - 2).astype(f"int{info.bits}")
    return jax.lax.bitcast_convert_type((exponent + info.maxexp - 1) << info.nmant, x.dtype)


def unless_failed(failed: Any, x: jax.Array, reason: str) -> jax.Array:
    """`x`, or an error that names the first matrix whose flag is set."""
    if not _jax.is_concrete(failed):
        return depending_on(require(~failed, f"a matrix {reason}"), x)
    if (flags := _jax.to_host(failed)).any():
        element = f" at batch index {tuple(np.argwhere(flags)[0].tolist())}" if flags.ndim else ""
        raise np.linalg.LinAlgError(f"the matrix{element} {reason}")
    return x
