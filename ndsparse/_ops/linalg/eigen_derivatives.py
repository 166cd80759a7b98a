"""The first derivatives of eigenpairs, by perturbation theory."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ndsparse._kernels.vanishing import unless_differentiated
from ndsparse._ops.linalg.lobpcg import Operator, column_scales, orthonormal


def _conjugate_gradients(product: Operator, b: jax.Array) -> jax.Array:
    """For each column on its own. NaN where it does not converge."""
    dots = lambda x, y: (x.conj() * y).real.sum(0, keepdims=True)
    scales = column_scales(b)
    b = b / scales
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
    return jnp.where(size > goal, jnp.nan, x * scales)


@jax.custom_jvp
def _change_in(images: jax.Array) -> jax.Array:
    """Zeros with the first derivative of `images`."""
    return jnp.zeros_like(images)


@_change_in.defjvp
def _change_in_jvp(primals: Any, tangents: Any) -> Any:
    message = "eigenpairs and singular triplets have first derivatives only"
    one = unless_differentiated(jnp.ones((), primals[0].dtype), primals[0], message)
    return jnp.zeros_like(primals[0]), tangents[0] * one


def with_derivatives(
    operator: Operator,
    values: jax.Array,
    vectors: jax.Array,
    blur: jax.Array,
    mass: Operator | None = None,
    shifted_inverse: tuple[Operator, jax.Array] | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The same pairs, plus their first-order response to a change of the operator or the mass.

    The pairs lie at the ends of the spectrum, or else nearest to the shift in `shifted_inverse`,
    which holds the inverse of the operator less that shift of the mass, and the shift.
    """
    weigh = mass or (lambda x: x)
    change, weighted, span = _change_in(operator(vectors)), vectors, vectors
    stretch: Any = 0
    if mass is not None:
        weighted, span = lax.stop_gradient(mass(vectors)), orthonormal(vectors)
        change -= (heavier := _change_in(mass(vectors))) * values[None]
        stretch = vectors.conj().T @ heavier
    within = vectors.conj().T @ change
    gaps = values[None] - values[:, None]
    # Equal eigenvalues leave their vectors free to turn, and so those only stay orthonormal.
    is_apart = abs(gaps) > jnp.maximum(blur[None], blur[:, None])
    turns = jnp.where(is_apart, within / jnp.where(is_apart, gaps, 1), -stretch / 2)

    # A vector, and an image of one, without their parts along the pairs.
    outside = lambda x: x - vectors @ (weighted.conj().T @ x)
    unseen = lambda x: x - weighted @ (vectors.conj().T @ x)
    shifted = lambda x: unseen(values[None] * weigh(outside(x)) - operator(outside(x)))

    def response(b: jax.Array) -> jax.Array:
        # Outside the span of the vectors, all eigenvalues lie to one side of each wanted one.
        if shifted_inverse is None:
            product, side = shifted, unseen(b)
        else:
            inverse, shift = shifted_inverse
            side = -weigh(outside(inverse(unseen(b))))
            distances = (values - shift)[None]
            product = lambda x: weigh(outside(x - distances * inverse(weigh(outside(x)))))
        # Rounding leaves a part inside the span. That gets a product of the same size and sign.
        trial = side / column_scales(side)
        slope = (trial.conj() * product(trial)).real.sum(0) / (abs(trial) ** 2).sum(0)
        slope = jnp.where(abs(slope) > 0, slope, 1)[None]
        whole = lambda x: lax.stop_gradient(product(x) / slope + span @ (span.conj().T @ x))
        return outside(_conjugate_gradients(whole, side)) / slope

    # The solve also runs when nothing is differentiated, on zeros.
    solve = lambda _, b: lax.cond(b.any(), response, lambda b: b, b)
    transposed = lambda _, b: solve(_, b.conj()).conj()
    beyond = lax.custom_linear_solve(shifted, unseen(change), solve, transposed)
    return values + within.diagonal().real, vectors + vectors @ turns + beyond
