"""Estimating the error of a solution from factors, and removing it by iterative refinement."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ndsparse import _jax
from ndsparse._core.bcsr import BCSR
from ndsparse._kernels.solvers.dense_batch import (
    LARGEST_BACKWARD_ERROR,
    TOLERATED_ERROR,
    noise_column,
)
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common import entries
from ndsparse._ops.linalg.systems import power_of_two_above, times

# The backward error to aim for, in units of the dtype's epsilon.
_GOOD_BACKWARD_ERROR = 4
_MOST_STEPS_FOR_RESIDUAL, _MOST_STEPS_FOR_ERROR = 8, 40


def _largest(x: jax.Array) -> jax.Array:
    return abs(x).max(-2, keepdims=True, initial=0)


def noise_like(x: jax.Array) -> jax.Array:
    """A real column that broadcasts to `x`."""
    column = noise_column(x.shape[-2]).astype(jnp.finfo(x.dtype).dtype)[(None,) * (x.ndim - 2)]
    return _jax.vary_alike([jnp.asarray(column), x])[0]


def row_norms(a: BCSR, units: jax.Array, transpose: bool) -> jax.Array:
    """`(*batch, n, 1)`, with the unknowns in `units`."""
    return times(a._replace(data=abs(a.data)), units.astype(a.data.real.dtype), transpose)


def is_well_conditioned(response: jax.Array, units: jax.Array) -> jax.Array:
    """Whether a small residual proves a small error, given the solution for `norms * noise`.

    The inverse amplifies that side as it does rounding errors.
    """
    return _largest(response / units) * jnp.finfo(response.dtype).eps <= TOLERATED_ERROR


def _split(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Numbers up to 1, as heads so short that sums of their products are exact, and the rest."""
    steps = 2.0 ** ((jnp.finfo(x.dtype).nmant - 1) // 2)
    head = jnp.round(x * steps) / steps
    return head, x - head


class System(NamedTuple):
    """A batch of matrices, or their transposes, and the inverse that their factors give."""

    a: BCSR
    transpose: bool
    inverse: Callable[[jax.Array], jax.Array]
    # `(*batch, n, 1)`: for each unknown, the power of two that makes the matrix well scaled.
    units: jax.Array
    noise: jax.Array

    def solve_with_fixed_pivots(self, b: jax.Array, checks: bool) -> Any:
        """The solution, and which systems failed. Without `checks` only the residual counts."""
        norms = row_norms(self.a, self.units, self.transpose)
        if not checks:
            x, is_sound = self._with_small_residual(self.inverse(b), b, norms)
            return x, (~is_sound & jnp.isfinite(_largest(b) + _largest(norms))).any((-2, -1))
        x = self.inverse(b)
        response = self.inverse(
            jnp.broadcast_to(norms * self.noise, (*b.shape[:-1], 1)).astype(b.dtype)
        )
        is_sound = self._backward_error(x, b, norms)[1] <= 4 * _GOOD_BACKWARD_ERROR
        return self.made_accurate(x, b, ~(is_sound & is_well_conditioned(response, self.units)))

    def _backward_error(self, x: jax.Array, b: jax.Array, norms: jax.Array) -> Any:
        """The residual, and its size in units of epsilon."""
        residual = b - times(self.a, x, self.transpose)
        ratios = residual / (norms * _largest(x / self.units) + abs(b))
        return residual, _largest(jnp.where(residual == 0, 0, ratios)) / jnp.finfo(b.dtype).eps

    def _with_small_residual(self, x: jax.Array, b: jax.Array, norms: jax.Array) -> Any:
        def goes_on(state: Any) -> jax.Array:
            return (state[2] > _GOOD_BACKWARD_ERROR).any() & (state[3] < _MOST_STEPS_FOR_RESIDUAL)

        def improve(state: Any) -> Any:
            x, residual, error, count = state
            x = jnp.where(error > _GOOD_BACKWARD_ERROR, x + self.inverse(residual), x)
            return x, *self._backward_error(x, b, norms), count + 1

        start: Any = x, *self._backward_error(x, b, norms), 0
        x, _, error, _ = lax.while_loop(goes_on, improve, start)
        return x, error <= LARGEST_BACKWARD_ERROR

    def _precise_residual(self, x: jax.Array, b: jax.Array) -> jax.Array:
        """`b - A @ x`, with half as many digits again as the dtype has."""
        a, transpose = self.a, self.transpose
        norms = power_of_two_above(row_norms(a, self.units, transpose))
        equations, unknowns = (entries.coordinate(a, 0), a.indices)[:: -1 if transpose else 1]
        scaled = a.data * take_entries(self.units[..., 0], unknowns)
        scaled = scaled * take_entries(1 / norms[..., 0], equations)
        size = power_of_two_above(_largest(x / self.units))
        x = x / self.units / size
        (a_head, a_rest), (x_head, x_rest) = _split(scaled), _split(x)
        product = lambda data, x: times(a._replace(data=data), x, transpose)
        # The compiler must not add the small terms to the large ones before those have cancelled.
        leading = lax.optimization_barrier(b / norms / size - product(a_head, x_head))
        return (leading - product(a_head, x_rest) - product(a_rest, x)) * size * norms

    def made_accurate(self, x: jax.Array, b: jax.Array, is_doubtful: jax.Array) -> Any:
        """`x`, refined where `is_doubtful (*batch, 1, 1 or width)`, and which systems failed."""
        sound = x, jnp.zeros_like(_largest(x), bool).any((-2, -1))
        if x.size == 0:
            return sound
        return lax.cond(is_doubtful.any(), lambda: self._refined(x, b, is_doubtful), lambda: sound)

    def _refined(self, x: jax.Array, b: jax.Array, is_doubtful: jax.Array) -> Any:
        # Small corrections prove nothing along a direction that the factors are blind to. So one
        # more column starts from noise, with zero on the right, and has to vanish.
        noise = (jnp.ones_like(x[..., :1]) * self.noise * self.units).astype(x.dtype)
        sides = jnp.concatenate([b, jnp.zeros_like(noise)], -1)
        norms = row_norms(self.a, self.units, self.transpose)
        is_doubtful &= jnp.isfinite(_largest(b)) & jnp.isfinite(_largest(norms))
        eps = float(jnp.finfo(x.dtype).eps)

        def improve(state: Any) -> Any:
            both, _, count = state
            correction = self.inverse(self._precise_residual(both, sides))
            both = both + correction
            sizes, changes = _largest(both / self.units), _largest(correction / self.units)
            errors = jnp.where(changes == 0, 0, changes / sizes)[..., :-1]
            return both, jnp.where(is_doubtful, jnp.maximum(errors, sizes[..., -1:]), 0), count + 1

        goes_on = lambda state: (state[1] > eps**0.75).any() & (state[2] < _MOST_STEPS_FOR_ERROR)
        unknown = jnp.where(is_doubtful, jnp.ones_like(_largest(x)), 0)
        start = jnp.concatenate([x, noise], -1), unknown, 0
        both, errors, _ = lax.while_loop(goes_on, improve, start)
        failed = ~(errors <= TOLERATED_ERROR / 4)
        return jnp.where(is_doubtful, both[..., :-1], x), failed.any((-2, -1))
