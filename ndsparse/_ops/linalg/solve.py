"""Direct solution of linear systems."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _compat
from ndsparse._core import validation
from ndsparse._core.array import SparseArray
from ndsparse._core.bcsr import BCSR
from ndsparse._core.checks import depending_on, require
from ndsparse._core.operation import operation
from ndsparse._core.staging import staged
from ndsparse._kernels.kernel import accumulator_dtype
from ndsparse._kernels.spmm.primitives import spmm
from ndsparse._kernels.superlu import superlu_solve
from ndsparse._ops.common import entries
from ndsparse._ops.common.convert import todense
from ndsparse._ops.common.fill import without_fill
from ndsparse._ops.common.operands import array_operand
from ndsparse._ops.common.split import update_layout
from ndsparse._ops.products import sparse_dense
from ndsparse._ops.shape.reshape import with_rank

_SINGULAR = (
    "is singular to working precision: remove its null space, for example with a boundary "
    "condition or a shift of the diagonal, or pass check=False to linalg.solve"
)


@staged
def _solve(a: BCSR, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    dtype = jnp.result_type(a.dtype, b, float)
    wide, ndim = accumulator_dtype(dtype), max(a.ndim, b.ndim)
    a, b = with_rank(a, ndim), with_rank(b, ndim)  # type: ignore[assignment]
    b = jnp.broadcast_to(b, np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:])
    data, b = _compat.vary_alike([a.data.astype(wide), b.astype(wide), a.indices])[:2]
    # Derivatives come from the product, by the implicit function theorem.
    x, singular = jax.lax.custom_linear_solve(
        lambda x: spmm(data, x, sparse_dense.matrix_of(a), a.shape[-2:]),  # type: ignore[arg-type]
        b,
        solve=lambda _, b: superlu_solve(data, a.indices, a.indptr, b, False),
        transpose_solve=lambda _, b: superlu_solve(data, a.indices, a.indptr, b, True),
        has_aux=True,
    )
    return x.astype(dtype), singular


def _check_shapes(a: tuple[int, ...], b: tuple[int, ...]) -> None:
    if len(a) < 2 or a[-2] != a[-1]:
        raise ValueError(f"A must be a square matrix or a stack of them, got shape {a}")
    stacks = zip(a[-3::-1], b[-3::-1], strict=False)
    if not b or b[-2:][0] != a[-1] or any(m != n and 1 not in (m, n) for m, n in stacks):
        raise ValueError(
            f"b of shape {b} does not fit A of shape {a}: b must be ({a[-1]},) or "
            f"(..., {a[-1]}, k), so pass a stack of vectors as b[..., None]"
        )


def _unless_singular(singular: jax.Array, x: jax.Array) -> jax.Array:
    if not _compat.is_concrete(singular):
        return depending_on(require(~singular, f"a matrix {_SINGULAR}"), x)
    if (flags := _compat.to_host(singular)).any():
        element = f" at batch index {tuple(np.argwhere(flags)[0].tolist())}" if flags.ndim else ""
        raise np.linalg.LinAlgError(f"the matrix{element} {_SINGULAR}")
    return x


@operation
def solve(A: SparseArray, b: Any, *, check: bool = True) -> jax.Array:
    """The dense `x` with `A @ x == b`, as `numpy.linalg.solve`. Differentiable in `A` and `b`.

    SciPy's SuperLU does the work in double precision on the host, whichever device holds `A`.

    Args:
        A: a sparse array `(..., n, n)`.
        b: one vector `(n,)`, or `(..., n, k)`. Its leading axes broadcast against those of `A`.
        check: if false, a singular matrix raises nothing, and gives NaN or meaningless numbers.

    Raises:
        numpy.linalg.LinAlgError: if a matrix is singular to double precision. Under jit or vmap
            the same message comes in a run-time error.

    >>> import ndsparse
    >>> solve(2 * ndsparse.eye(2), jnp.array([1.0, 4.0])).tolist()
    [0.5, 2.0]
    """
    a, b = array_operand(A), todense(array_operand(b))
    if not entries.is_sparse(a):
        raise TypeError(f"A must be sparse, got {type(A).__name__}: use jnp.linalg.solve")
    _check_shapes(a.shape, b.shape)
    a = entries.to_bcsr(update_layout(without_fill(a, "solve"), a.ndim - 2, 0, None))
    x, singular = _solve(a, b[:, None] if b.ndim == 1 else b)
    x = x[..., 0] if b.ndim == 1 else x
    return _unless_singular(singular, x) if check else x


@operation
def spsolve(
    data: Any, indices: Any, indptr: Any, b: Any, tol: float = 1e-6, reorder: int = 1
) -> jax.Array:
    """`solve` for a square matrix given as CSR buffers, whose columns may come in any order.

    Args:
        data: `(*batch, nse)`. Its gradient has the same order.
        indices: the columns, `(*batch, nse)` or `(nse,)`.
        indptr: `(*batch, n + 1)` or `(n + 1,)`.
        b: `(*batch, n)`, or as for `solve` if it has another number of axes.
        tol: unused; it belongs to cuSOLVER's QR solver.
        reorder: unused, as `tol`.
    """
    *buffers, b = map(validation.as_buffer, (data, indices, indptr, b))
    if not all(x.ndim for x in buffers):
        raise ValueError(f"CSR buffers need an axis each, got shapes {[x.shape for x in buffers]}")
    batch, size = np.broadcast_shapes(*(x.shape[:-1] for x in buffers)), buffers[2].shape[-1] - 1
    buffers = [x if x.ndim > len(batch) else with_rank(x, len(batch) + 1) for x in buffers]
    a = BCSR(buffers, shape=(*batch, size, size))
    return solve(a, b[..., None])[..., 0] if batch and b.ndim == a.ndim - 1 else solve(a, b)
