"""Solving many small systems on a GPU by its dense batched LU, a bounded number at a time."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ndsparse._kernels.structure.expand import portable_expand

# The estimated error that a solution on the device may keep, as a share of its largest unknown.
TOLERATED_ERROR = 1e-4
# In units of the dtype's epsilon.
LARGEST_BACKWARD_ERROR = 64
_FEWEST, _LARGEST, _MOST_BYTES_AT_ONCE = 16, 1024, 2**30


def noise_column(size: int) -> np.ndarray:
    """An inverse amplifies this side as it does rounding errors, which have a bias too."""
    return 0.5 + np.random.default_rng(0).normal(size=(size, 1))


def suits(csr: Any, b: jax.Array) -> bool:
    """Each system must have a matrix of its own: the host factorises a shared one once."""
    count = math.prod(lax.broadcast_shapes(*(x.shape[:-1] for x in csr)))
    is_small = 0 < b.shape[-2] <= _LARGEST and b.size > 0 and csr[0].size > 0
    return is_small and count >= _FEWEST and count == math.prod(b.shape[:-2])


def _solve_one(system: Any, transpose: bool) -> Any:
    data, indices, indptr, b = system
    size, eps = len(b), jnp.finfo(b.dtype).eps
    (rows,) = portable_expand(indptr, nse=len(data))
    data = jnp.where(rows < size, data, 0)
    rows, columns = (indices, rows) if transpose else (rows, indices)
    add_by_row = lambda terms: jax.ops.segment_sum(terms, rows, size)
    # With rows of one size, the pivots and the error do not depend on the equations' units.
    scales = jnp.ldexp(jnp.ones((), eps.dtype), -jnp.frexp(add_by_row(abs(data)))[1])
    data = data * scales.at[rows].get(mode="fill", fill_value=0)
    sides = jnp.concatenate([b * scales[:, None], noise_column(size).astype(b.dtype)], 1)
    # LU takes its matrix by columns, so building the transpose saves a copy.
    flipped = jnp.zeros((size, size), b.dtype).at[columns, rows].add(data, mode="drop")
    x = jnp.linalg.solve(flipped.T, sides)
    residual = sides - add_by_row(data[:, None] * x.at[columns].get(mode="fill", fill_value=0))
    largest = abs(x).max(0)
    is_solved = abs(residual).max(0) <= LARGEST_BACKWARD_ERROR * eps * largest
    is_sound = (is_solved & jnp.isfinite(largest)).all() & (largest[-1] * eps <= TOLERATED_ERROR)
    return x[:, :-1], is_sound


def solve(csr: Any, b: jax.Array, transpose: bool) -> tuple[jax.Array, jax.Array]:
    """The solutions, and whether all of them are accurate."""
    batch, size = b.shape[:-2], b.shape[-2]
    flat = [jnp.broadcast_to(x, batch + x.shape[-1:]).reshape(-1, x.shape[-1]) for x in csr]
    elements = size * size + csr[0].shape[-1] * (b.shape[-1] + 1)
    x, is_sound = lax.map(
        lambda system: _solve_one(system, transpose),
        (*flat, b.reshape(-1, *b.shape[-2:])),
        batch_size=max(_MOST_BYTES_AT_ONCE // (elements * b.dtype.itemsize), 1),
    )
    return x.reshape(b.shape), is_sound.all()
