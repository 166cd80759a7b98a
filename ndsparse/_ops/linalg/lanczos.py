"""A start for LOBPCG from restarted block Lanczos, which needs far less dense work.

Its block is narrow, and finds at most that many copies of a repeated eigenvalue. Where more could
be hidden, its answer is set aside.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ndsparse import _jax
from ndsparse._ops.linalg.lobpcg import Problem, leading

_BLOCK = 4
# A looser residual would not show that every eigenvalue has had the time to appear.
_LOOSEST = 1e-4
# Values count as different at this many residuals apart.
_SEPARATION = 30
_MOST_CYCLES = 200


class _Cycle(NamedTuple):
    # In rows: the Ritz vectors, the block that continues them, and zeros.
    basis: jax.Array
    values: jax.Array
    is_open: jax.Array
    is_complete: jax.Array
    number: jax.Array


def _normalised(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Orthonormal rows, and the triangle that gives `rows` from them. NaN if they are dependent."""
    triangle = jnp.linalg.cholesky(rows @ rows.conj().T)
    identity = jnp.eye(len(rows), dtype=rows.dtype)
    inverse = lax.linalg.triangular_solve(triangle, identity, left_side=True, lower=True)
    return inverse @ rows, triangle


def _parts_along(basis: jax.Array, rows: jax.Array) -> jax.Array:
    # A CPU is five times as fast with the taller operand first, which the barrier keeps so.
    return lax.optimization_barrier(basis @ rows.conj().T).conj().T


def _extended(problem: Problem, state: Any, first: jax.Array) -> Any:
    """Add the block after the one at `first`, and that one's columns of the projected operator."""
    basis, projected = state
    block = lax.dynamic_slice_in_dim(basis, first, _BLOCK)
    images = lax.stop_gradient(problem.operator(block.T)).T
    # Nearly all of the images lies along the last two blocks, so one pass over the rest will do.
    recent = lax.dynamic_slice_in_dim(basis, earlier := jnp.maximum(first - _BLOCK, 0), 2 * _BLOCK)
    near = _parts_along(recent, images)
    rest, triangle = _normalised(images - near @ recent)
    far = _parts_along(basis, rest)
    rest, correction = _normalised(rest - far @ basis)
    weights = triangle @ far + lax.dynamic_update_slice_in_dim(0 * far, near, earlier, 1)
    weights = lax.dynamic_update_slice_in_dim(weights, triangle @ correction, first + _BLOCK, 1)
    return (
        lax.dynamic_update_slice_in_dim(basis, rest, first + _BLOCK, 0),
        lax.dynamic_update_slice_in_dim(projected, weights.T, first, 1),
    )


def _judged(values: jax.Array, residuals: jax.Array, norm: jax.Array, relative: Any) -> Any:
    """Whether the wanted pairs should improve, and whether they can be taken to miss none."""
    rounding = 4 * jnp.finfo(values.dtype).eps * norm
    # More copies of the last value would displace nothing.
    ordered = jnp.sort(values[:-1])
    spans = ordered[_BLOCK - 1 :] - ordered[: max(len(ordered) - _BLOCK + 1, 0)]
    resolution = spans.min(initial=jnp.inf) / _SEPARATION
    limits = jnp.minimum(jnp.minimum(relative / 2, _LOOSEST) * abs(values), resolution)
    is_open = (residuals > jnp.maximum(limits, rounding)).any()
    is_resolved = (rounding < resolution) & (_SEPARATION * rounding < abs(values[-1]))
    return is_open, is_resolved & (residuals <= jnp.maximum(limits, rounding)).all()


def improved_start(problem: Problem, start: jax.Array, relative: Any) -> tuple[jax.Array, Any]:
    """The leading Ritz vectors, and how many cycles they took; or else `start` and zero."""
    size, width = start.shape
    kept = -(-(width + _BLOCK) // _BLOCK) * _BLOCK
    length = kept + max(kept, 8 * _BLOCK)
    if size < 8 * length or problem.mass is not None:
        return start, 0

    def cycle(state: _Cycle) -> _Cycle:
        diagonal = jnp.pad(state.values, (0, length - kept)).astype(start.dtype)
        projected = jnp.pad(jnp.diag(diagonal), ((0, _BLOCK), (0, 0)))
        basis, projected = lax.fori_loop(
            jnp.where(state.number == 0, 0, kept // _BLOCK),
            length // _BLOCK,
            lambda step, both: _extended(problem, both, step * _BLOCK),
            (state.basis, projected),
        )
        upper = jnp.triu(projected[:length])
        values, weights = jnp.linalg.eigh(upper + jnp.triu(upper, 1).conj().T)
        best, norm = leading(problem, values)[:kept], abs(values).max()
        values, weights = values[best], weights[:, best]
        residuals = jnp.linalg.norm(projected[length:] @ weights, axis=0)
        is_open, is_complete = _judged(
            values[: problem.wanted], residuals[: problem.wanted], norm, relative
        )
        rows = jnp.concatenate([weights.T @ basis[:length], basis[length:]])
        return _Cycle(
            jnp.pad(rows, ((0, length - kept), (0, 0))),
            values,
            is_open,
            is_complete,
            state.number + 1,
        )

    mixture = jax.random.normal(jax.random.key(2), (_BLOCK, width), start.dtype)
    block = _normalised(_normalised(mixture @ lax.stop_gradient(start).T)[0])[0]
    # Under shard_map, a loop's state must vary as the operator does from the start.
    block = _jax.vary_alike([block, lax.stop_gradient(problem.operator(block.T))])[0]
    basis = jnp.pad(block, ((0, length), (0, 0)))
    values, yes = jnp.zeros_like(basis.real[:kept, 0]), jnp.ones_like(basis[0, 0], bool)
    most = jnp.minimum(problem.most_iterations // 2, _MOST_CYCLES)
    last = lax.while_loop(
        lambda state: state.is_open & (state.number < most),
        cycle,
        _Cycle(basis, values, yes, ~yes, jnp.zeros((), jnp.int32)),
    )
    return jnp.where(last.is_complete, last.basis[:width].T, start), last.is_complete * last.number
