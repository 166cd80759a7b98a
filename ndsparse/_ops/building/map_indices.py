"""Moving entries to other cells."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._core.array import SparseArray
from ndsparse._core.validation import as_shape
from ndsparse._ops.building.from_coords import from_coords
from ndsparse._ops.common import entries
from ndsparse._ops.common.fill import without_fill
from ndsparse._ops.common.operands import takes_sparse
from ndsparse._ops.common.resize import structure_of
from ndsparse._run import staged


@staged
def _listed(a: SparseArray) -> tuple[list[jax.Array], jax.Array]:
    """The padding gets the first cell, so that the coordinates can index any table."""
    stored = entries.stored_mask(a)
    return [jnp.where(stored, column, 0) for column in entries.coordinates(a)], stored


def _whole_shape(a: SparseArray, shape: Any, n_sparse: int) -> tuple[int, ...]:
    shape = a.shape if shape is None else as_shape(shape)
    if len(shape) == n_sparse:
        return (*a._batch_shape, *shape, *a._dense_shape)
    if (*shape[: a.n_batch], *shape[a.n_batch + n_sparse :]) != (
        a._batch_shape + a._dense_shape
    ) or len(shape) != a.n_batch + n_sparse + a.n_dense:
        raise ValueError(
            f"shape {shape} does not fit the {n_sparse} coordinates that the function gives: pass "
            f"their sizes, alone or between the batch axes {a._batch_shape} and the dense axes "
            f"{a._dense_shape}"
        )
    return shape


@takes_sparse
def map_indices(
    x: SparseArray,
    f: Callable[..., Any],
    shape: Sequence[int] | None = None,
    *,
    reduce: str = "add",
    nse: int | None = None,
) -> SparseArray:
    """Move each entry to the cell that `f` gives. Those that leave the shape are dropped.

    Args:
        x: a sparse array.
        f: takes one integer array `(*batch, nse)` for each sparse axis, and returns a tuple with
            one for each sparse axis of the result. A negative coordinate lies outside.
        shape: of the result, or of its sparse axes alone; by default, that of `x`.
        reduce: "add", "mean", "max", "min" or "last", for entries that meet in one cell.
        nse: the capacity; that of `x` by default.

    >>> import ndsparse
    >>> map_indices(ndsparse.eye(3), lambda i, j: (i // 2, j - 1), (2, 2)).todense().tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """
    x = without_fill(x, "map_indices")
    columns, stored = _listed(structure_of(x))
    moved = f(*columns)
    moved = tuple(moved) if isinstance(moved, tuple | list) else (moved,)
    slots = (*x._batch_shape, x.nse)
    for column in moved:
        sizes = zip(jnp.shape(column)[::-1], slots[::-1], strict=False)
        if jnp.ndim(column) > len(slots) or any(size not in (1, n) for size, n in sizes):
            raise ValueError(
                f"the function of map_indices must give coordinates of shape {slots}, one for each "
                f"slot, but gave {jnp.shape(column)}"
            )
    shape = _whole_shape(x, shape, len(moved))
    options: dict[str, Any] = {"reduce": reduce, "nse": nse, "index_dtype": x.indices.dtype}
    result = from_coords(
        moved, x.data, shape, mask=stored, mode="drop", n_batch=x.n_batch, **options
    )
    return entries.like(x, result if x._shares_pattern else result.unshare())
