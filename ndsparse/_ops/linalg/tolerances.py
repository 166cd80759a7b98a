"""When an eigenpair or a singular triplet is as good as rounding allows.

A limit in proportion to the norm of the matrix would let one huge entry hide any error in the small
values. So the limits follow the entries that each row, and each vector, meets.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ndsparse._ops.common import entries
from ndsparse._ops.common.convert import todense
from ndsparse._ops.elementwise import ufuncs
from ndsparse._ops.linalg.lobpcg import Operator, lengths
from ndsparse._ops.linalg.systems import power_of_two_above
from ndsparse._ops.products.matmul import matmul
from ndsparse._ops.shape.diagonal import diagonal

# How many epsilons of error a vector may have.
_ROUNDINGS = 8
# How many times that a null vector may have.
_NULL_SLACK = 32
# A row or an entry at more than this many times the median is an outlier, such as a penalty term.
_OUTLIER = 64
# The share of a value that rounding in such outliers may cost.
_TOLERATED_SHARE = 1e-3


def relative_tolerance(size: int, dtype: Any, tol: Any) -> Any:
    """Rounding errors add up like the root of the size."""
    return 10 * float(jnp.finfo(dtype).eps) * math.sqrt(size) if tol is None else tol


def _typical(magnitudes: jax.Array) -> jax.Array:
    """The median of those that are not zero, up to a power of two; 1 if there are none."""
    info, flat = jnp.finfo(magnitudes.dtype), magnitudes.ravel()
    bins = jnp.where(flat > 0, jnp.frexp(flat)[1].clip(info.minexp) - info.minexp, 2 * info.maxexp)
    counts = jnp.bincount(bins, length=2 * info.maxexp).cumsum()
    exponent = jnp.where(counts[-1] > 0, (counts < counts[-1] / 2).sum() + info.minexp, 1)
    return jnp.ldexp(jnp.ones((), flat.dtype), exponent - 1)


class Magnitudes(NamedTuple):
    """The sizes in a matrix, once it is divided by `unit` so that nothing overflows."""

    unit: jax.Array
    # The product with the absolute values of the matrix.
    times: Operator
    # `(n, 1)`: the sums of those in each row, and the diagonal with its signs.
    rows: jax.Array
    diagonal: jax.Array
    typical_entry: jax.Array
    typical_row: jax.Array
    typical_column: jax.Array

    def met_by(self, vectors: jax.Array) -> jax.Array:
        """For each vector, its eigenvalue if no terms cancelled."""
        return (abs(vectors) * self.times(abs(vectors))).sum(0)


def magnitudes_of(a: Any, dtype: Any) -> Magnitudes:
    """For a sparse or dense matrix."""
    real, a = jnp.finfo(dtype).dtype, lax.stop_gradient(a)
    absolute = ufuncs.absolute(a.astype(dtype))
    sizes = entries.clean_data(absolute) if entries.is_sparse(a) else absolute
    typical, largest = _typical(sizes), sizes.max(initial=0)
    unit = power_of_two_above(jnp.maximum(jnp.sqrt(typical) * jnp.sqrt(largest), largest / 2.0**40))
    times = lambda x: matmul(absolute, x) / unit
    rows = times(jnp.ones((a.shape[1], 1), real))
    middle = (todense(diagonal(a)) if entries.is_sparse(a) else a.diagonal()).real.astype(real)
    columns = matmul(absolute.T, jnp.ones((a.shape[0], 1), real)) / unit
    medians = typical / unit, _typical(rows), _typical(columns)
    return Magnitudes(unit, times, rows, middle[:, None] / unit, *medians)


def magnitudes_by_probing(operator: Operator, columns: int, dtype: Any) -> Magnitudes:
    """For a function, whose entries are out of sight."""
    images = lax.stop_gradient(operator(jax.random.normal(jax.random.key(1), (columns, 8), dtype)))
    rows = lengths(images.T)[:, None]
    unit = power_of_two_above(jnp.sqrt(_typical(rows)) * jnp.sqrt(rows.max()))
    rows, typical = rows / unit, _typical(rows) / unit
    times = functools.partial(jnp.multiply, rows)
    return Magnitudes(unit, times, rows, 0 * rows, typical, typical, typical)


def _is_resolved(values: jax.Array, met: jax.Array, typical: jax.Array) -> jax.Array:
    """False where outliers cancel in a value and drown it, though its residual is small."""
    # Zero is judged beside the first value that is not wanted.
    beside = jnp.maximum(abs(values[: len(met)]), abs(values[: len(met) + 1][-1]))
    return (met <= _OUTLIER * typical) | (
        jnp.finfo(met.dtype).eps * met <= _TOLERATED_SHARE * beside
    )


def accepts_eigenpairs(
    sizes: Magnitudes, values: jax.Array, vectors: jax.Array, residuals: jax.Array, relative: Any
) -> jax.Array:
    """`values` may go on beyond the wanted `vectors`."""
    error, met = _ROUNDINGS * jnp.finfo(values.dtype).eps, sizes.met_by(vectors)
    # A residual in a row with a heavy diagonal is mended by a tiny change of that one element.
    rows = abs(sizes.diagonal) + jnp.minimum(sizes.rows, _OUTLIER * sizes.typical_entry)
    rows = jnp.where(sizes.rows == 0, sizes.typical_row, rows)
    floors = error * (rows + met[None] + error * _OUTLIER * sizes.typical_entry)
    # In a large null space the vectors keep wandering, once the first value has risen to zero.
    wanted, zero = values[None, : len(met)], error * (met[None] + sizes.typical_row)
    is_null = (wanted >= -zero / 32).any() & (abs(wanted) <= zero)
    limits = relative * abs(wanted) + jnp.where(is_null, _NULL_SLACK, 1) * floors
    return (lengths(residuals / limits) <= 1) & _is_resolved(values, met, sizes.typical_row)


def accepts_singular_vectors(
    sizes: Magnitudes, squares: jax.Array, vectors: jax.Array, residuals: jax.Array, relative: Any
) -> jax.Array:
    """For eigenpairs of the Gram matrix of the matrix with these `sizes`."""
    error, values = _ROUNDINGS * jnp.finfo(squares.dtype).eps, jnp.sqrt(abs(squares))
    met, wanted = lengths(sizes.times(abs(vectors))), values[: vectors.shape[1]]
    # What a matrix of this shape gives, if its rows are all typical. But one large column is part
    # of every row, and the other columns show that it is an outlier.
    aspect = math.sqrt(max(len(sizes.rows) / len(vectors), 1))
    typical = jnp.minimum(sizes.typical_row * aspect, _OUTLIER * sizes.typical_column / aspect)
    zero = error * (met + typical)
    limits = relative * wanted**2 + 2 * error * met * wanted + zero**2
    return (lengths(residuals) <= limits) & _is_resolved(values, met, typical)


def is_near_enough(values: jax.Array, residuals: jax.Array, norm: jax.Array) -> jax.Array:
    """For pairs that stalled at the rounding error of the whole matrix, far below their values."""
    rounding = _ROUNDINGS * jnp.finfo(values.dtype).eps * norm
    return lengths(residuals) <= jnp.minimum(rounding, _TOLERATED_SHARE * abs(values))


def blur(values: jax.Array, met: jax.Array) -> jax.Array:
    """How far from each value another one must be to count as different."""
    return _ROUNDINGS * jnp.finfo(values.dtype).eps * (abs(values) + met)
