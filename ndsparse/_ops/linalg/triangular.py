"""Solving with one triangle of a matrix."""

from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._core.array import SparseArray
from ndsparse._core.bcsr import BCSR
from ndsparse._core.operation import operation
from ndsparse._kernels.solvers.primitives import substitute
from ndsparse._kernels.structure.fused import transpose_values
from ndsparse._ops.common import entries
from ndsparse._ops.linalg import systems
from ndsparse._run import staged


def _lacks_a_pivot(a: BCSR) -> jax.Array:
    """For each matrix, whether its diagonal has a zero."""
    is_pivot = (entries.coordinate(a, 0) == a.indices) & entries.stored_mask(a) & (a.data != 0)
    return is_pivot.sum(-1) < a.shape[-1]


@staged
def _solve(a: BCSR, b: jax.Array, *, lower: bool, unit: bool, transpose: bool) -> Any:
    def solve(a: BCSR, b: jax.Array) -> Any:
        offsets = (a.indices - entries.coordinate(a, 0)) * (1 if lower else -1)
        triangle = a._replace(data=jnp.where(offsets < (0 if unit else 1), a.data, 0))

        def as_stored(_: Any, b: jax.Array) -> jax.Array:
            return substitute(a.data, a.indices, a.indptr, b, lower=lower, unit=unit)

        def transposed(_: Any, b: jax.Array) -> jax.Array:
            indices, indptr, data = transpose_values(
                a.indices, a.indptr, a.data, columns=a.shape[-1]
            )
            return substitute(data, indices, indptr, b, lower=not lower, unit=unit)

        product = lambda x: (
            systems.times(triangle, x, transpose) + x
            if unit
            else systems.times(triangle, x, transpose)
        )
        solvers = (transposed, as_stored) if transpose else (as_stored, transposed)
        return jax.lax.custom_linear_solve(product, b, *solvers), None

    return systems.on_columns(solve, a, b)[0], False if unit else _lacks_a_pivot(a)


@operation
def solve_triangular(
    A: SparseArray,
    b: Any,
    *,
    lower: bool = False,
    unit_diagonal: bool = False,
    transpose: bool = False,
    check: bool = True,
) -> jax.Array:
    """The dense `x` with `T @ x == b`, for one triangle `T` of `A`. It runs on the device.

    Args:
        A: a sparse array `(..., n, n)`. Its other triangle is not read.
        b: as for `solve`.
        lower: take the lower triangle. The default is the upper, as in `scipy.linalg`.
        unit_diagonal: take the diagonal to be ones.
        transpose: solve with `T.mT`.
        check: if false, a zero on the diagonal raises nothing, and gives infinities or NaN.

    >>> import ndsparse
    >>> a = ndsparse.asarray([[2.0, 0], [1, 1]])
    >>> solve_triangular(a, jnp.array([2.0, 3]), lower=True).tolist()
    [1.0, 2.0]
    """
    a = systems.square_rows(A, "solve_triangular")
    options = {"lower": bool(lower), "unit": bool(unit_diagonal), "transpose": bool(transpose)}
    x, singular = _solve(a, systems.right_hand_side(b, a.shape), **options)
    reason = "is singular, as its diagonal has a zero: pass unit_diagonal=True if it is left out"
    return systems.unless_failed(singular, x, reason) if check and not unit_diagonal else x
