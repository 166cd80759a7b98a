"""The eigenpairs nearest to a shift: the leading ones of the inverse of the shifted matrix."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ndsparse import _jax
from ndsparse._core.bcsr import BCSR
from ndsparse._ops.building.create import eye
from ndsparse._ops.elementwise import ufuncs
from ndsparse._ops.linalg import lobpcg, tolerances
from ndsparse._ops.linalg.eigen_derivatives import with_derivatives
from ndsparse._ops.linalg.factorise import factor
from ndsparse._ops.linalg.factors import Factors
from ndsparse._ops.linalg.lanczos import improved_start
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


class _Pencil(NamedTuple):
    a: BCSR
    m: BCSR | None
    sigma: Any

    @property
    def mass(self) -> lobpcg.Operator | None:
        return None if self.m is None else functools.partial(matmul, self.m)


class _Shifted(NamedTuple):
    """`A - sigma * M`, and the values of `M` on its pattern."""

    matrix: BCSR
    slopes: jax.Array


def _shifted(pencil: _Pencil) -> _Shifted:
    a, sigma = pencil.a, pencil.sigma
    m = eye(a.shape[0], dtype=a.dtype) if pencil.m is None else pencil.m
    difference = lambda a, sigma: square_rows(
        ufuncs.subtract(a, ufuncs.multiply(m, sigma)).astype(a.dtype), "eigsh"
    )
    return _Shifted(difference(a, sigma), difference(a._replace(data=0 * a.data), -1).data)


@staged
def _lowered(matrix: BCSR, slopes: jax.Array, step: jax.Array) -> BCSR:
    return matrix._replace(data=matrix.data + step * slopes)


@staged
@jax.default_matmul_precision("highest")
def _attempt(
    pencil: _Pencil, inverted: Any, step: Any, v0: Any, maxiter: Any, tol: Any, *, k: int
) -> _Attempt:
    a, sigma, mass = pencil.a, pencil.sigma, pencil.mass
    sizes = tolerances.magnitudes_of(a, a.dtype)
    relative = tolerances.relative_tolerance(a.shape[0], a.dtype, tol)

    def on_the_matrix(pairs: lobpcg.Pairs) -> tuple[jax.Array, jax.Array, jax.Array]:
        # The images have less of the far eigenvectors, which the matrix magnifies.
        vectors, weighted = lobpcg.orthonormal_for(mass, pairs.images[:, :k])
        values = ((sigma - step) / sizes.unit + 1 / pairs.values).astype(pairs.values.dtype)
        return values, vectors, matmul(a, vectors) / sizes.unit - weighted * values[None, :k]

    accepts = lambda pairs, _: tolerances.accepts_eigenpairs(sizes, *on_the_matrix(pairs), relative)
    most = jnp.where(step == 0, jnp.minimum(maxiter, _ITERATIONS_AT_THE_SHIFT), maxiter)
    inverse = _inverse(inverted, sizes.unit)
    operator = inverse if mass is None else lambda x: inverse(mass(x))
    problem = lobpcg.Problem(operator, k, most, accepts, True, mass=mass, includes_mass=True)
    start, spent = lobpcg.starting_block(a.shape[0], k, a.dtype, v0), 0
    # Without factors each solve is costly whatever its width, so few wide ones are best.
    if isinstance(inverted, Factors):
        start, spent = improved_start(problem, start, relative)
    pairs, accepted, count = lobpcg.iterate(problem, start, spent)
    values, vectors, residuals = on_the_matrix(pairs)
    report = lobpcg.Convergence(accepted, lobpcg.lengths(residuals) * sizes.unit, count)
    bound = sizes.rows.max() if mass is None else jnp.inf
    return _Attempt(step, values[:k].clip(-bound, bound) * sizes.unit, vectors, report)


def _attempts_on_host(pencil: _Pencil, shifted: _Shifted, *options: Any, k: int) -> Any:
    step = _step_off(pencil.a, pencil.sigma)
    for trial in (0 * step, step):
        factors = factor(_lowered(*shifted, trial), check=False)
        found = _attempt(pencil, factors, trial, *options, k=k)
        if found.report.converged.all():
            break
    return found, factors


def _attempts_in_program(pencil: _Pencil, shifted: _Shifted, *options: Any, k: int) -> Any:
    # Without a pattern to plan for, every solve has to factorise on the host.
    has_pattern = _jax.is_concrete(shifted.matrix.indices, shifted.matrix.indptr)
    plan = SolvePlan(shifted.matrix) if has_pattern else lambda matrix: matrix
    step = _step_off(pencil.a, pencil.sigma)
    attempt = lambda step: _attempt(pencil, plan(_lowered(*shifted, step)), step, *options, k=k)
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, step))
    found, _ = lax.while_loop(
        lambda state: ~state[0].report.converged.all() & (state[1] < 2),
        lambda state: (attempt(state[1] * step), state[1] + 1),
        (nothing, 0),
    )
    return found, plan(_lowered(*shifted, found.step))


@staged
@jax.default_matmul_precision("highest")
def _differentiable(pencil: _Pencil, inverted: Any, found: _Attempt) -> Any:
    a, sigma = pencil.a, pencil.sigma
    sizes = tolerances.magnitudes_of(a, a.dtype)
    values, unit = found.values / sizes.unit, sizes.unit
    values, vectors = with_derivatives(
        lambda x: matmul(a, x) / unit,
        values,
        found.vectors,
        tolerances.blur(values, sizes.met_by(found.vectors)),
        pencil.mass,
        (_inverse(inverted, unit), ((sigma - found.step) / unit).astype(values.dtype)),
    )
    return values * unit, vectors, found.report


def _constant(x: Any) -> Any:
    """Without derivatives. What is concrete stays so."""
    if _jax.is_concrete(x):
        return x
    return (
        x._replace(data=lax.stop_gradient(x.data)) if isinstance(x, BCSR) else lax.stop_gradient(x)
    )


def nearest_pairs(A: Any, M: Any, sigma: Any, v0: Any, maxiter: Any, tol: Any, k: int) -> Any:
    """The values, nearest first, the vectors and the report."""
    dtype = working_dtype(A.dtype)
    as_rows = lambda x: square_rows(x, "eigsh with a shift").astype(dtype)
    pencil = _Pencil(as_rows(A), None if M is None else as_rows(M), _constant(sigma))
    constant = _Pencil(*map(_constant, pencil))
    operands = constant, staged(_shifted, compile=False)(constant), _constant(v0), maxiter, tol
    attempts = _attempts_on_host if _jax.is_concrete(operands) else _attempts_in_program
    found, inverted = staged(attempts, compile=False)(*operands, k=k)
    return _differentiable(pencil, inverted, found)
