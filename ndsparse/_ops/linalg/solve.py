"""Direct solution of linear systems."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core import validation
from ndsparse._core.array import SparseArray
from ndsparse._core.bcsr import BCSR
from ndsparse._core.operation import operation
from ndsparse._ops.common import entries
from ndsparse._ops.common.convert import todense
from ndsparse._ops.common.operands import array_operand
from ndsparse._ops.linalg import refinement, systems
from ndsparse._ops.linalg.factorise import concrete_factors
from ndsparse._ops.linalg.factors import Factors, solve_with, with_batch_rank
from ndsparse._ops.linalg.on_host import OnHost, solve_on_host
from ndsparse._ops.linalg.solve_plan import SolvePlan
from ndsparse._ops.shape.reshape import with_rank
from ndsparse._run import staged

# A plan costs several factorisations, which fewer or larger matrices would not repay.
_FEWEST_FOR_A_PLAN, _LARGEST_FOR_A_PLAN = 16, 2**14


@staged
def _suits(factors: Factors) -> jax.Array:
    """Whether a plan's pivots solve all of these matrices accurately, by trying a random side."""
    a = factors._matrix.astype(factors._values.dtype)
    units = with_batch_rank(factors._structure.columns.scale, a.n_batch)[..., None]
    norms = refinement.row_norms(a, units, False)
    side = norms * refinement.noise_like(norms)
    response, failed = solve_with(factors, side, transpose=False, checks=False)
    return refinement.is_well_conditioned(response, units).all() & ~failed.any()


def _plan_for_batch(a: BCSR) -> SolvePlan | None:
    is_many = (
        math.prod(a.shape[:-2]) >= _FEWEST_FOR_A_PLAN and 0 < a.shape[-1] <= _LARGEST_FOR_A_PLAN
    )
    if not (systems.has_one_concrete_pattern(a) and is_many):
        return None
    try:
        plan = SolvePlan(a)
    except np.linalg.LinAlgError:
        return None
    return None if isinstance(plan._layout, OnHost) else plan


def _solve(a: BCSR, b: jax.Array) -> Any:
    """The solution, and which matrices are singular."""
    dtype = systems.working_dtype(a.dtype)
    if systems.working_dtype(a.dtype, b).itemsize > dtype.itemsize or b.size == 0:
        return solve_on_host(a, b)
    if (plan := _plan_for_batch(a)) is not None:
        factors = plan(a)
        is_accurate = _suits(jax.lax.stop_gradient(factors))

        def on_device(b: jax.Array) -> Any:
            return solve_with(factors, b, transpose=False, checks=False)

        if _jax.is_concrete(is_accurate):
            return on_device(b) if is_accurate else solve_on_host(a, b)
        return jax.lax.cond(is_accurate, on_device, lambda b: solve_on_host(a, b), b)
    if _jax.is_concrete(a) and not _jax.is_concrete(b):
        factors, singular, condition = concrete_factors(a, a.data, None)
        if condition * jnp.finfo(dtype).eps <= refinement.TOLERATED_ERROR:
            return factors.solve(b, check=False), singular
    return solve_on_host(a, b)


@operation
def solve(A: SparseArray, b: Any, *, check: bool = True) -> jax.Array:
    """The dense `x` with `A @ x == b`, as `numpy.linalg.solve`. Differentiable in `A` and `b`.

    The host does the work in double precision: with PARDISO for a large matrix if it is installed,
    and otherwise with SciPy's SuperLU. The device takes over where it is about as accurate: for a
    constant `A` under jit, and for a batch of small systems.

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
    if not entries.is_sparse(A := array_operand(A)):
        return jnp.linalg.solve(A, todense(b))
    a = systems.square_rows(A, "solve")
    x, singular = _solve(a, systems.right_hand_side(b, a.shape))
    return systems.unless_failed(singular, x, f"{systems.SINGULAR} to linalg.solve") if check else x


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
