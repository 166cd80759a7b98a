"""LOBPCG: the leading eigenpairs of a Hermitian operator, and their first derivatives."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ndsparse._kernels.vanishing import unless_differentiated

Operator = Callable[[jax.Array], jax.Array]


class Convergence(NamedTuple):
    """How an iteration for `k` eigenpairs or singular triplets ended."""

    converged: jax.Array
    """`(k,)`: whether each met the tolerance."""
    residuals: jax.Array
    """`(k,)`: the norm of `T v - w v`, for the operator `T` that was iterated on."""
    iterations: jax.Array


class Problem(NamedTuple):
    operator: Operator
    # How many columns of the block must converge. The others speed that up.
    wanted: int
    most_iterations: Any
    # A residual passes at this share of `|w| + |T v|`, or at `floor` times the operator's norm.
    relative: Any
    floor: Any
    by_magnitude: bool = False
    preconditioner: Operator | None = None


class _State(NamedTuple):
    values: jax.Array
    vectors: jax.Array
    # The operator applied to `vectors`.
    images: jax.Array
    # The part of `vectors` that the previous ones did not span.
    step: jax.Array
    # A lower bound on the norm of the operator.
    norm: jax.Array
    iterations: jax.Array

    @property
    def residuals(self) -> jax.Array:
        return self.images - self.vectors * self.values[None]


def _best_in_span(problem: Problem, directions: jax.Array, k: int, iterations: jax.Array) -> _State:
    """The Rayleigh-Ritz step. The first `k` directions are the current vectors."""
    # Householder QR stays orthonormal when directions vanish or coincide, as on convergence.
    basis = jnp.linalg.qr(directions)[0]
    images = lax.stop_gradient(problem.operator(basis))
    if images.shape != basis.shape or images.dtype != basis.dtype:
        raise ValueError(
            f"A maps {basis.dtype}{list(basis.shape)} to {images.dtype}{list(images.shape)}: it "
            "must keep the shape and dtype of a block of columns"
        )
    values, weights = jnp.linalg.eigh(basis.conj().T @ images)
    best = jnp.argsort(abs(values) if problem.by_magnitude else values)[::-1][:k]
    norm, values, weights = abs(values).max(), values[best], weights[:, best]
    step = basis[:, k:] @ weights[k:]
    return _State(values, basis @ weights, images @ weights, step, norm, iterations)


def _report(problem: Problem, state: _State) -> Convergence:
    limit = problem.relative * (abs(state.values) + jnp.linalg.norm(state.images, axis=0))
    # An eigenvalue near zero can never meet a relative limit.
    limit = jnp.maximum(limit, problem.floor * state.norm)
    residuals = jnp.linalg.norm(state.residuals, axis=0)[: problem.wanted]
    return Convergence(residuals <= limit[: problem.wanted], residuals, state.iterations)


def _iterate(problem: Problem, start: jax.Array) -> _State:
    k = start.shape[1]

    def unfinished(state: _State) -> jax.Array:
        report = _report(problem, state)
        is_open = ~report.converged & ~jnp.isnan(report.residuals)
        return (state.iterations < problem.most_iterations) & is_open.any()

    def improve(state: _State) -> _State:
        search = lax.stop_gradient((problem.preconditioner or (lambda x: x))(state.residuals))
        directions = jnp.concatenate([state.vectors, search, state.step], 1)
        return _best_in_span(problem, directions, k, state.iterations + 1)

    first = _best_in_span(problem, lax.stop_gradient(start), k, jnp.zeros((), jnp.int32))
    return lax.while_loop(unfinished, improve, first)


def _conjugate_gradients(product: Operator, b: jax.Array) -> jax.Array:
    """For each column on its own. NaN where it does not converge."""
    dots = lambda x, y: (x.conj() * y).real.sum(0, keepdims=True)
    goal = dots(b, b) * (8 * jnp.finfo(b.dtype).eps) ** 2

    def step(state: Any) -> Any:
        x, residual, direction, size, count = state
        image, is_open = product(direction), size > goal
        length = jnp.where(is_open, size / jnp.where(is_open, dots(direction, image), 1), 0)
        residual = residual - length * image
        new_size = dots(residual, residual)
        turned = residual + new_size / jnp.where(is_open, size, jnp.inf) * direction
        return x + length * direction, residual, turned, new_size, count + 1

    goes_on = lambda state: (state[3] > goal).any() & (state[4] < 10 * len(b) + 100)
    x, _, _, size, _ = lax.while_loop(goes_on, step, (jnp.zeros_like(b), b, b, dots(b, b), 0))
    return jnp.where(size > goal, jnp.nan, x)


@jax.custom_jvp
def _change_in(images: jax.Array) -> jax.Array:
    """Zeros with the first derivative of `images`."""
    return jnp.zeros_like(images)


@_change_in.defjvp
def _change_in_jvp(primals: Any, tangents: Any) -> Any:
    message = "eigenpairs and singular triplets have first derivatives only"
    one = unless_differentiated(jnp.ones((), primals[0].dtype), primals[0], message, "refuse")
    return jnp.zeros_like(primals[0]), tangents[0] * one


def _with_derivatives(problem: Problem, values: jax.Array, vectors: jax.Array) -> Any:
    """The same pairs, plus their first-order response to a change of the operator."""
    change = _change_in(problem.operator(vectors))
    within = vectors.conj().T @ change
    gaps = values[None] - values[:, None]
    # Equal eigenvalues leave their vectors free to turn, and so they are left as they are.
    is_apart = abs(gaps) > 16 * jnp.finfo(values.dtype).eps * abs(values).max()
    turns = jnp.where(is_apart, within / jnp.where(is_apart, gaps, 1), 0)

    # Outside the span of the vectors, every eigenvalue trails each wanted one. So this is definite.
    signs = jnp.where(values < 0, -1, 1)[None] if problem.by_magnitude else 1
    outside = lambda x: x - vectors @ (vectors.conj().T @ x)

    def shifted(x: jax.Array) -> jax.Array:
        rest = outside(x)
        return signs * outside(values[None] * rest - problem.operator(rest)) + scale * (x - rest)

    scale = abs(values).max() + jnp.finfo(values.dtype).tiny
    solve = lambda _, b: _conjugate_gradients(lambda x: lax.stop_gradient(shifted(x)), b)
    transposed = lambda _, b: solve(_, b.conj()).conj()
    beyond = lax.custom_linear_solve(shifted, signs * outside(change), solve, transposed)
    return values + within.diagonal().real, vectors + vectors @ turns + beyond


def leading_pairs(problem: Problem, start: jax.Array) -> tuple[jax.Array, jax.Array, Convergence]:
    """The wanted eigenvalues, leading first, and their vectors, from the block `start (n, k)`."""
    with jax.default_matmul_precision("highest"):
        state = lax.stop_gradient(_iterate(problem, start))
        k = problem.wanted
        values, vectors = _with_derivatives(problem, state.values[:k], state.vectors[:, :k])
        return values, vectors, _report(problem, state)


def default_tolerances(x: jax.Array) -> tuple[float, float]:
    """`relative` and `floor`.

    Rounding errors add up like the root of n. With n itself, any float32 vector of a million
    elements would pass for converged.
    """
    eps = float(jnp.finfo(x.dtype).eps)
    return 10 * eps * math.sqrt(len(x)), 4 * eps
