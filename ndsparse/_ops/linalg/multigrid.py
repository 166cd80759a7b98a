"""The cycles of algebraic multigrid, on levels that were built beforehand."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ndsparse._core.bcsr import BCSR
from ndsparse._core.operation import operation
from ndsparse._ops.linalg import systems
from ndsparse._run import staged

# Of Jacobi's steps. With it, one step best damps what the coarser levels cannot see.
_WEIGHT = 4 / 3


class Level(NamedTuple):
    matrix: BCSR
    # `(n, 1)`. Scaled by these, the rows have absolute sums of 1, which bounds the eigenvalues.
    scales: jax.Array
    # To the next level and back; None on the last one.
    restriction: BCSR | None
    prolongation: BCSR | None


def _times(a: BCSR, x: jax.Array) -> jax.Array:
    return systems.times(a._replace(data=a.data.astype(x.dtype)), x)


def _cycle(levels: tuple[Level, ...], inverse: jax.Array | None, b: jax.Array) -> jax.Array:
    """One V-cycle. It smooths alike on both ways, and so is Hermitian if the matrix is."""
    if not levels:
        return jnp.matmul(inverse, b, precision="highest")  # type: ignore[arg-type]
    level = levels[0]
    x = _WEIGHT * level.scales * b
    if level.restriction is None or level.prolongation is None:
        return x
    coarse = _times(level.restriction, b - _times(level.matrix, x))
    x = x + _times(level.prolongation, _cycle(levels[1:], inverse, coarse))
    return x + _WEIGHT * level.scales * (b - _times(level.matrix, x))


@staged
def _apply(grids: "Multigrid", b: jax.Array) -> jax.Array:
    dtype = jnp.result_type(
        *jax.tree.leaves((grids._inverse, [x.scales for x in grids._levels])), b
    )
    columns = b[:, None] if b.ndim == 1 else b
    return _cycle(grids._levels, grids._inverse, columns.astype(dtype)).reshape(b.shape)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Multigrid:
    """The levels that `multigrid` built. It is a pytree, and calling it runs one cycle."""

    _levels: tuple[Level, ...]
    _inverse: jax.Array | None

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of unknowns on each level, finest first."""
        last = () if self._inverse is None else self._inverse.shape[-1:]
        return (*(level.matrix.shape[-1] for level in self._levels), *last)

    def __repr__(self) -> str:
        return f"Multigrid(sizes={self.sizes})"

    @operation
    def __call__(self, b: Any) -> jax.Array:
        """An approximate solution for `b`, which is `(n,)` or `(n, k)`."""
        if (b := systems.right_hand_side(b, (self.sizes[0],) * 2)).ndim > 2:
            raise ValueError(f"b must be a vector or a matrix, got shape {b.shape}: use vmap")
        return _apply(self, b)
