"""LOBPCG: iterating on a block of vectors for the leading eigenpairs of a Hermitian operator."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ndsparse._ops.linalg.systems import power_of_two_above

Operator = Callable[[jax.Array], jax.Array]

# A dense `eigh` is trusted for the values within this factor of its largest.
_TRUSTED_RANGE = 16
# A residual at this share of the distance to other eigenvalues leaves its square in the value.
_SHARP_RESIDUAL = 1e-2


class Convergence(NamedTuple):
    """How an iteration for `k` eigenpairs or singular triplets ended."""

    converged: jax.Array
    """`(k,)`: whether each met the tolerance."""
    residuals: jax.Array
    """`(k,)`: the norm of `A v - w v`, or for a singular triplet of `A.conj().T u - s v`."""
    iterations: jax.Array


class Pairs(NamedTuple):
    """Approximate eigenpairs, leading first."""

    values: jax.Array
    vectors: jax.Array
    # The operator applied to `vectors`.
    images: jax.Array
    # The images should be multiples of `right`, and `left` is its dual basis. Both are the vectors,
    # unless there is a mass matrix, which multiplies one of them.
    left: jax.Array
    right: jax.Array

    @property
    def residuals(self) -> jax.Array:
        return self.images - self.right * self.values[None]

    @property
    def own_residuals(self) -> jax.Array:
        """Without their parts along far larger pairs, which are the rounding errors of those."""
        is_dominant = abs(self.values)[:, None] > 4 * abs(self.values)[None]
        # Taking away images leaves the true residual of a slightly changed vector. Taking away
        # vectors would also hide what a trace of a huge pair has added to the value.
        residuals = self.residuals
        is_noise = lengths(residuals) >= lengths(self.images) / 2
        directions = jnp.where(is_noise[None], self.right, self.images / self.values[None])
        for _ in range(2):
            residuals -= directions @ jnp.where(is_dominant, self.left.conj().T @ residuals, 0)
        return residuals


class Problem(NamedTuple):
    operator: Operator
    # How many columns of the block must converge. The others speed that up.
    wanted: int
    most_iterations: Any
    # Whether each wanted pair is good enough, given the block and its `own_residuals`.
    accepts: Callable[[Pairs, jax.Array], jax.Array]
    by_magnitude: bool = False
    preconditioner: Operator | None = None
    # A size of value whose rounding errors `accepts` forgives in any pair.
    harmless: Any = 0
    # The vectors are orthonormal in its inner product, and `operator(v) = w * mass(v)`.
    mass: Operator | None = None
    # Whether instead `operator(v) = w * v`, and the operator is Hermitian in that inner product.
    includes_mass: bool = False


class _State(NamedTuple):
    pairs: Pairs
    residuals: jax.Array
    # The part of the vectors that the previous ones did not span.
    step: jax.Array
    accepted: jax.Array
    iterations: jax.Array
    # How many of those ended with a pair that was not accepted.
    needed: jax.Array


def column_scales(x: jax.Array) -> jax.Array:
    return power_of_two_above(abs(x).max(0, keepdims=True))


def lengths(x: jax.Array) -> jax.Array:
    """The norms of the columns, also where their squares would overflow or vanish."""
    scales = column_scales(x)
    return jnp.linalg.norm(x / scales, axis=0) * scales[0]


def orthonormal(x: jax.Array) -> jax.Array:
    """A basis whose first columns span those of `x`, and point the same way."""
    # Householder QR stays orthonormal when directions vanish or coincide, as on convergence.
    x = x / column_scales(x)
    basis, triangle = jnp.linalg.qr(x)
    # Tiny elements drown in its first rows, which may be those of a penalty term.
    top = basis[: len(triangle)]
    again = lax.linalg.triangular_solve(triangle[:, : len(top)], x[: len(top), : len(top)])
    is_same = abs(again - top) <= 4 * jnp.finfo(x.dtype).eps
    basis = basis.at[: len(top)].set(jnp.where(is_same, again, top))
    basis = basis * jnp.where(triangle.diagonal().real < 0, -1, 1).astype(basis.dtype)[None]
    # It leaves a trace of each column in the later ones, which a huge eigenvalue would magnify.
    return basis - basis @ jnp.triu(basis.conj().T @ basis, 1)


def orthonormal_for(mass: Operator | None, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """As `orthonormal`, in the inner product of `mass`; and `mass` applied to that basis."""
    basis = orthonormal(x)
    if mass is None:
        return basis, basis
    weighted = lax.stop_gradient(mass(basis))
    triangle = jnp.linalg.cholesky(basis.conj().T @ weighted, upper=True)
    inverse = lax.linalg.triangular_solve(triangle, jnp.eye(len(triangle), dtype=x.dtype))
    return basis @ inverse, weighted @ inverse


def leading(problem: Problem, values: jax.Array) -> jax.Array:
    return jnp.argsort(abs(values) if problem.by_magnitude else values)[::-1]


def _graded_eigh(problem: Problem, matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`eigh` errs in proportion to the largest value. So set those aside, and do the rest again."""
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)

    def diagonalise_rest(state: Any) -> Any:
        values, weights, is_open, _ = state
        # A trace of a huge pair would pass for a value of the rest, so turn the two apart first.
        angles = weights.conj().T @ (matrix @ weights) / values[:, None]
        # A larger turn comes from values that are noise, and would cost the orthogonality.
        is_trace = abs(angles) ** 2 < jnp.finfo(matrix.dtype).eps / len(matrix)
        angles = jnp.where(~is_open[:, None] & is_open[None] & is_trace, angles, 0)
        weights += weights @ (angles.conj().T - angles)
        both_open = is_open[:, None] & is_open[None]
        rest = jnp.where(both_open, weights.conj().T @ (matrix @ weights), 0)
        scale = power_of_two_above(abs(rest).sum(0).max())
        # The finished places come last, and a larger value keeps them there.
        found, turn = jnp.linalg.eigh(rest / scale + jnp.where(is_open[None], 0, 1.5 * identity))
        order = jnp.argsort(abs(found))
        values = jnp.where(is_open, found[order] * scale, values)
        weights = weights @ jnp.where(both_open, turn[:, order], identity)
        weights -= weights @ jnp.tril(weights.conj().T @ weights, -1)
        largest = jnp.where(is_open, abs(values), 0).max()
        is_open &= abs(values) < largest / _TRUSTED_RANGE
        is_wanted_open = is_open[leading(problem, values)[: problem.wanted]].any()
        return values, weights, is_open, is_wanted_open & (largest > problem.harmless)

    everywhere = jnp.ones_like(matrix, bool)[0]
    start = jnp.zeros_like(matrix.real)[0], jnp.zeros_like(matrix) + identity, everywhere
    return lax.while_loop(lambda state: state[3], diagonalise_rest, (*start, everywhere[0]))[:2]


def _best_in_span(problem: Problem, directions: jax.Array, k: int) -> tuple[Pairs, jax.Array]:
    """The Rayleigh-Ritz step. The first `k` directions are the current vectors."""
    basis, weighted = orthonormal_for(problem.mass, directions)
    images = lax.stop_gradient(problem.operator(basis))
    tests = weighted if problem.includes_mass else basis
    values, weights = _graded_eigh(problem, tests.conj().T @ images)
    best = leading(problem, values)[:k]
    values, weights = values[best], weights[:, best]
    vectors = basis @ weights
    sides = vectors, vectors if problem.mass is None else weighted @ weights
    left, right = sides[::-1] if problem.includes_mass else sides
    return Pairs(values, vectors, images @ weights, left, right), basis[:, k:] @ weights[k:]


def iterate(problem: Problem, start: jax.Array, spent: Any) -> tuple[Pairs, jax.Array, jax.Array]:
    """The whole block's pairs, which wanted ones passed, and the count, from `spent` on."""
    k = start.shape[1]

    def judged(directions: jax.Array, iterations: jax.Array, needed: jax.Array) -> _State:
        pairs, step = _best_in_span(problem, directions, k)
        residuals = pairs.own_residuals
        accepted = lax.stop_gradient(problem.accepts(pairs, residuals))
        return _State(pairs, residuals, step, accepted, iterations, needed + ~accepted.all())

    def unfinished(state: _State) -> jax.Array:
        values = state.pairs.values
        # A residual that passes as rounding error may be large for a tiny value, and still shrink.
        distances = jnp.maximum(abs(values), abs(values - values[-1]))
        is_blunt = (lengths(state.residuals) > _SHARP_RESIDUAL * distances)[: problem.wanted].any()
        is_open = ~state.accepted.all() | (is_blunt & (state.iterations < 2 * state.needed + 20))
        return is_open & (state.iterations < problem.most_iterations) & jnp.isfinite(values).all()

    def improve(state: _State) -> _State:
        search = state.residuals / column_scales(state.residuals)
        if problem.preconditioner is not None:
            search = lax.stop_gradient(problem.preconditioner(search)).astype(search.dtype)
        directions = jnp.concatenate([state.pairs.vectors, search, state.step], 1)
        return judged(directions, state.iterations + 1, state.needed)

    count = jnp.asarray(spent, jnp.int32)
    last = lax.while_loop(unfinished, improve, judged(lax.stop_gradient(start), count, count))
    return lax.stop_gradient((last.pairs, last.accepted, last.iterations))


def starting_block(size: int, k: int, dtype: Any, given: Any) -> jax.Array:
    """A few more columns than are wanted make the last ones converge sooner."""
    block = jax.random.normal(jax.random.key(0), (size, min(k + max(k // 2, 4), size)), dtype)
    if given is None:
        return block
    # Alone, eigenvectors of other eigenvalues than the wanted ones would pass at once.
    given = jnp.asarray(given, dtype).reshape(size, -1)[:, :k]
    norms = lengths(given)
    scaled = given / jnp.where(norms > 0, norms, 1)[None] * (2 * size**0.5)
    return block.at[:, : given.shape[1]].add(scaled)
