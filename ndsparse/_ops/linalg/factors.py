"""LU factors as a pytree, and solving with them."""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ndsparse import _jax
from ndsparse._core.bcsr import BCSR
from ndsparse._core.operation import operation
from ndsparse._kernels.solvers.primitives import substitute
from ndsparse._kernels.structure.take import take_entries
from ndsparse._kernels.vanishing import unless_differentiated
from ndsparse._ops.linalg.on_host import OnHost
from ndsparse._ops.linalg.refinement import System, noise_like
from ndsparse._ops.linalg.systems import on_columns, right_hand_side, times, unless_failed
from ndsparse._run import staged

_UNSOLVED = (
    "is singular to working precision, or the pivots of its plan do not suit its values, or it is "
    "too ill-conditioned for factors of its dtype: use linalg.solve or float64, make a SolvePlan "
    "from these values, or pass check=False"
)


class Lines(NamedTuple):
    """How the rows, or the columns, of a matrix become those of its factors."""

    # The line of the matrix for each line of the factors, and the inverse of that.
    order: Any
    place: Any
    # The power of two that each line of the matrix is multiplied by. Negating those of both rows
    # and columns changes no solution, and marks factors that the host found accurate as they are.
    scale: Any


class Structure(NamedTuple):
    """Everything about factors but their values. L and U share one matrix of compressed rows."""

    indices: Any
    indptr: Any
    # The `indices` and `indptr` of the transpose, and each of its entries' position.
    transposed: Any
    rows: Lines
    columns: Lines


def with_batch_rank(tree: Any, n_batch: int) -> Any:
    """For leaves that have one axis of their own."""
    return jax.tree.map(lambda x: jnp.asarray(x)[(None,) * (n_batch + 1 - x.ndim)], tree)


def _apply_inverse(
    values: jax.Array, structure: Structure, transpose: bool, b: jax.Array
) -> jax.Array:
    """With `transpose`, `values` are in the order of the transposed factors."""
    first, last = (
        (structure.columns, structure.rows) if transpose else (structure.rows, structure.columns)
    )
    indices, indptr = structure.transposed[:2] if transpose else structure[:2]
    y = take_entries(b * first.scale[..., None], first.order)
    y = substitute(values, indices, indptr, y, lower=True, unit=not transpose)
    y = substitute(values, indices, indptr, y, lower=False, unit=transpose)
    return take_entries(y, last.place) * last.scale[..., None]


@staged
def solve_with(
    factors: "Factors", b: jax.Array, *, transpose: bool, checks: bool, raises: bool = False
) -> Any:
    """The solution, and for each system whether it is in doubt.

    With `checks` its error is small. Without, only its residual is.
    """

    # Under shard_map, `custom_linear_solve` needs all that it closes over to vary alike.
    leaves, tree = jax.tree.flatten((factors, b))
    factors, b = jax.tree.unflatten(tree, _jax.vary_alike(list(map(jnp.asarray, leaves))))

    def solve(a: BCSR, b: jax.Array) -> Any:
        structure = with_batch_rank(factors._structure, a.n_batch)

        def values(transpose: bool) -> jax.Array:
            if transpose and factors._transposed_values is not None:
                return with_batch_rank(factors._transposed_values.astype(b.dtype), a.n_batch)
            own = with_batch_rank(factors._values.astype(b.dtype), a.n_batch)
            return take_entries(own, structure.transposed[2]) if transpose else own

        if factors._kind == "incomplete":
            x = _apply_inverse(values(transpose), structure, transpose, b)
            message = (
                "an incomplete factorisation has no derivative for A: use lax.stop_gradient(A)"
            )
            return unless_differentiated(x, a.data, message), False

        noise = noise_like(b)

        def on_device(transpose: bool, b: jax.Array) -> Any:
            inverse = functools.partial(_apply_inverse, values(transpose), structure, transpose)
            scale = (structure.rows if transpose else structure.columns).scale[..., None]
            system = System(a, transpose, inverse, abs(scale), noise)
            if factors._kind == "planned":
                return system.solve_with_fixed_pivots(b, checks)
            if not checks:
                return inverse(b), jnp.zeros(b.shape[:-2], bool)
            has_factors = ~jnp.isnan(factors._values[..., :1, None]).any(-2, keepdims=True)
            is_doubtful = (scale[..., :1, :] > 0).any(-2, keepdims=True) & has_factors
            return system.made_accurate(inverse(b), b, is_doubtful)

        def solver(transpose: bool, _: Any, b: jax.Array) -> Any:
            if isinstance(structure, OnHost):
                x, failed = structure.solve(factors._matrix, b, transpose)
            else:
                x, failed = on_device(transpose, b)
            # In here the check covers derivatives too, and leaves the solve linear in `b`.
            return unless_failed(failed, x, _UNSOLVED) if raises else x, failed

        # Derivatives come from the product, by the implicit function theorem.
        return lax.custom_linear_solve(
            lambda x: times(a, x, transpose),
            b,
            functools.partial(solver, transpose),
            functools.partial(solver, not transpose),
            has_aux=True,
        )

    return on_columns(solve, factors._matrix, b)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Factors:
    """The LU factors of a square sparse array, from `factor`, `SolvePlan`, `ilu0` or `ic0`.

    It is a pytree. Calling it is `solve`, so it serves as the `M` of `jax.scipy.sparse.linalg`.
    """

    _matrix: BCSR
    # An array and a `Structure`; or None and an `OnHost`.
    _values: Any
    _structure: Any
    # Whether the pivots were chosen for these values, fixed by a plan, or fill-in was dropped.
    _kind: Literal["pivoted", "planned", "incomplete"] = dataclasses.field(
        metadata={"static": True}
    )
    # Factors that are made once keep these, since gathering them takes longer than a solve.
    _transposed_values: jax.Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self._matrix.shape

    @property
    def nse(self) -> int:
        """The slots that L and U take together, for each matrix."""
        return self._structure.nse if self._values is None else self._values.shape[-1]

    @property
    def engine(self) -> str:
        """What solves with these factors: "device", "superlu" or "pardiso". Ask outside jit."""
        return self._structure.engine if self._values is None else "device"

    def __repr__(self) -> str:
        return f"Factors({self._kind})"

    @operation
    def solve(self, b: Any, *, transpose: bool = False, check: bool = True) -> jax.Array:
        """The dense `x` with `A @ x == b`. Its derivatives for `A` and `b` reuse the factors.

        Args:
            b: one vector `(n,)`, or `(..., n, k)`. Its leading axes broadcast against those of `A`.
            transpose: solve with `A.mT`, which does not conjugate.
            check: if false, the error is not estimated, and the solution may be far off.

        Raises:
            numpy.linalg.LinAlgError: if refinement cannot make the solution accurate. Under jit
                the same message comes in a run-time error.
        """
        b = right_hand_side(b, self.shape)
        is_eager = _jax.is_concrete(self, b) and not _jax.is_tracing()
        x, failed = solve_with(
            self, b, transpose=bool(transpose), checks=bool(check), raises=check and not is_eager
        )
        return unless_failed(failed, x, _UNSOLVED) if check and is_eager else x

    def __call__(self, b: Any) -> jax.Array:
        return self.solve(b)
