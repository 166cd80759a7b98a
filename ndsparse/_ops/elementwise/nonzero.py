"""Listing where the non-zero cells are, and which values occur."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _compat
from ndsparse._core.array import SparseArray
from ndsparse._core.capacity import affordable
from ndsparse._core.errors import CapacityError
from ndsparse._eager.route import eagerly
from ndsparse._ops.common import entries
from ndsparse._ops.common.bookkeeping import compact
from ndsparse._ops.common.fill import without_fill
from ndsparse._ops.common.operands import takes_sparse
from ndsparse._ops.common.split import widen


@takes_sparse
def argwhere(a: SparseArray, *, size: int | None = None, fill_value: int = 0) -> jax.Array:
    """The coordinates `(count, ndim)` of the non-zero cells; see `nonzero`."""
    if size is None and not _compat.is_concrete(a):
        raise CapacityError("the number of non-zero cells is unknown while tracing: pass size=")
    if a.ndim == 0:
        raise ValueError("an array without axes has no coordinates: reshape it to (1,)")
    flat = entries.to_bcoo(widen(without_fill(a, "nonzero"), 0, 0))
    found = compact(flat, size, remove_zeros=True)
    listed = lambda a, fill: jnp.where(entries.stored_mask(a)[:, None], a.indices, fill)
    return eagerly(listed)(found, fill_value)


@takes_sparse
def nonzero(
    a: SparseArray, *, size: int | None = None, fill_value: int = 0
) -> tuple[jax.Array, ...]:
    """The indices of the non-zero cells, one array for each axis.

    Args:
        a: a sparse array.
        size: the length of the results, required while tracing. Too small a one raises.
        fill_value: the index that fills them up.
    """
    return eagerly(jnp.unstack)(argwhere(a, size=size, fill_value=fill_value), axis=1)


class UniqueCounts(NamedTuple):
    values: jax.Array
    counts: np.ndarray


@takes_sparse
def unique_counts(a: SparseArray) -> UniqueCounts:
    """The distinct values, ascending, and how many cells hold each. Not for use under jit."""
    if not _compat.is_concrete(a):
        raise CapacityError(
            "the number of distinct values is unknown while tracing: call it outside jit"
        )
    stored = np.broadcast_to(_compat.to_host(entries.stored_mask(a)), (*a._batch_shape, a.nse))
    found = _compat.to_host(a.data)[stored].ravel()
    block = math.prod(a.shape[a.n_batch :])
    absent = block - np.asarray(stored.sum(-1)).astype(object) * math.prod(a._dense_shape)
    fills = np.broadcast_to(a.fill_value, a._batch_shape)
    values, owner = np.unique(
        np.concatenate([found, fills.ravel()]), return_inverse=True, equal_nan=False
    )
    # Python integers where the cells outnumber int64.
    counts = np.zeros(len(values), np.int64 if a.size < 2**63 else object)
    np.add.at(counts, owner[: found.size], 1)
    np.add.at(counts, owner[found.size :], np.ravel(absent).astype(counts.dtype))
    values, counts = values[counts > 0], counts[counts > 0]
    # No NaN equals another, so each is listed: that of a fill value, once for every absent cell.
    copies = np.where(values != values, counts, 1)
    if not affordable(int(copies.sum()), values.size):
        raise CapacityError(
            "every absent cell reads NaN and so is a value of its own: use nan_to_num first"
        )
    counts = np.where(values != values, 1, counts)
    values, counts = (np.repeat(x, copies.astype(np.int64)) for x in (values, counts))
    return UniqueCounts(jnp.asarray(values), counts)


@takes_sparse
def unique_values(a: SparseArray) -> Any:
    """The distinct values, ascending. Not for use under jit."""
    return unique_counts(a).values
