"""The eigenpairs nearest to a shift: the leading ones of the inverse of the shifted matrix."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ndsparse import _jax
from ndsparse._core.bcsr import BCSR
from ndsparse._ops.building.create import eye
from ndsparse._ops.common import entries
from ndsparse._ops.elementwise import ufuncs
from ndsparse._ops.linalg import lobpcg, tolerances
from ndsparse._ops.linalg.eigen_derivatives import with_derivatives
from ndsparse._ops.linalg.factorise import factor
from ndsparse._ops.linalg.factors import Factors
from ndsparse._ops.linalg.solve import solve
from ndsparse._ops.linalg.solve_plan import SolvePlan
from ndsparse._ops.linalg.systems import square_rows, working_dtype
from ndsparse._ops.products.matmul import matmul
from ndsparse._run import staged

# A shift at an eigenvalue, such as a Laplacian's zero, gives an inverse that is mostly rounding
# error. If it fails for this long, the next attempt lowers it by this many epsilons of a row.
_ITERATIONS_AT_THE_SHIFT, _STEP = 60, 32


class _Attempt(NamedTuple):
    # How far the shift was lowered.
    step: jax.Array
    values: jax.Array
    vectors: jax.Array
    report: lobpcg.Convergence


def _inverse(inverted: Factors | BCSR, unit: jax.Array) -> lobpcg.Operator:
    """The pairs are judged on the matrix itself, so these solves need no checks."""
    if isinstance(inverted, Factors):
        return lambda x: inverted.solve(x * unit, check=False)
    return lambda x: solve(inverted, x * unit, check=False)


@staged
def _step_off(a: BCSR, sigma: Any) -> jax.Array:
    sizes = tolerances.magnitudes_of(a, a.dtype)
    step = _STEP * jnp.finfo(a.dtype).eps * (2 * sizes.typical_row * sizes.unit + abs(sigma))
    return step.astype(sizes.unit.dtype)


@staged
def _lowered(shifted: BCSR, step: jax.Array) -> BCSR:
    is_diagonal = entries.coordinate(shifted, 0) == shifted.indices
    return shifted._replace(data=shifted.data + jnp.where(is_diagonal, step, 0))


@staged
@jax.default_matmul_precision("highest")
def _attempt(
    a: BCSR, inverted: Any, sigma: Any, step: Any, v0: Any, maxiter: Any, tol: Any, *, k: int
) -> _Attempt:
    sizes = tolerances.magnitudes_of(a, a.dtype)
    relative = tolerances.relative_tolerance(a.shape[0], a.dtype, tol)

    def on_the_matrix(pairs: lobpcg.Pairs) -> tuple[jax.Array, jax.Array, jax.Array]:
        # The images have less of the far eigenvectors, which the matrix magnifies.
        vectors = lobpcg.orthonormal(pairs.images[:, :k])
        values = ((sigma - step) / sizes.unit + 1 / pairs.values).astype(pairs.values.dtype)
        return values, vectors, matmul(a, vectors) / sizes.unit - vectors * values[None, :k]

    accepts = lambda pairs, _: tolerances.accepts_eigenpairs(sizes, *on_the_matrix(pairs), relative)
    most = jnp.where(step == 0, jnp.minimum(maxiter, _ITERATIONS_AT_THE_SHIFT), maxiter)
    problem = lobpcg.Problem(_inverse(inverted, sizes.unit), k, most, accepts, by_magnitude=True)
    pairs, accepted, count = lobpcg.iterate(
        problem, lobpcg.starting_block(a.shape[0], k, a.dtype, v0)
    )
    values, vectors, residuals = on_the_matrix(pairs)
    report = lobpcg.Convergence(accepted, lobpcg.lengths(residuals) * sizes.unit, count)
    bound = sizes.rows.max()
    return _Attempt(step, values[:k].clip(-bound, bound) * sizes.unit, vectors, report)


def _attempts_on_host(a: BCSR, shifted: BCSR, sigma: Any, *options: Any, k: int) -> Any:
    step = _step_off(a, sigma)
    for trial in (0 * step, step):
        factors = factor(_lowered(shifted, trial), check=False)
        found = _attempt(a, factors, sigma, trial, *options, k=k)
        if found.report.converged.all():
            break
    return found, factors


def _attempts_in_program(a: BCSR, shifted: BCSR, sigma: Any, *options: Any, k: int) -> Any:
    # Without a pattern to plan for, every solve has to factorise on the host.
    has_pattern = _jax.is_concrete(shifted.indices, shifted.indptr)
    plan = SolvePlan(shifted) if has_pattern else lambda matrix: matrix
    step = _step_off(a, sigma)
    attempt = lambda step: _attempt(a, plan(_lowered(shifted, step)), sigma, step, *options, k=k)
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, step))
    found, _ = lax.while_loop(
        lambda state: ~state[0].report.converged.all() & (state[1] < 2),
        lambda state: (attempt(state[1] * step), state[1] + 1),
        (nothing, 0),
    )
    return found, plan(_lowered(shifted, found.step))


@staged
@jax.default_matmul_precision("highest")
def _differentiable(a: BCSR, inverted: Any, sigma: Any, found: _Attempt) -> Any:
    sizes = tolerances.magnitudes_of(a, a.dtype)
    values, unit = found.values / sizes.unit, sizes.unit
    values, vectors = with_derivatives(
        lambda x: matmul(a, x) / unit,
        values,
        found.vectors,
        tolerances.blur(values, sizes.met_by(found.vectors)),
        (_inverse(inverted, unit), ((sigma - found.step) / unit).astype(values.dtype)),
    )
    return values * unit, vectors, found.report


def nearest_pairs(A: Any, sigma: Any, v0: Any, maxiter: Any, tol: Any, k: int) -> Any:
    """The values, nearest first, the vectors and the report."""
    dtype = working_dtype(A.dtype)
    a = square_rows(A, "eigsh with a shift").astype(dtype)
    constant, sigma, v0 = (
        x if _jax.is_concrete(x) else lax.stop_gradient(x) for x in (a, sigma, v0)
    )
    if _jax.is_concrete(a.indices, a.indptr):
        constant = a._replace(data=constant.data)
    shift = lambda a, sigma: square_rows(
        ufuncs.subtract(a, ufuncs.multiply(eye(a.shape[0], dtype=dtype), sigma)).astype(dtype),
        "eigsh",
    )
    operands = constant, staged(shift, compile=False)(constant, sigma), sigma, v0, maxiter, tol
    attempts = _attempts_on_host if _jax.is_concrete(operands) else _attempts_in_program
    found, inverted = staged(attempts, compile=False)(*operands, k=k)
    return _differentiable(a, inverted, sigma, found)
