"""Where the non-zero cells lie."""

from typing import Any

import jax
import jax.numpy as jnp

from ndsparse import _jax
from ndsparse._core import plain
from ndsparse._core.array import SparseArray
from ndsparse._core.canonical import zero_unless
from ndsparse._core.errors import CapacityError
from ndsparse._core.operation import operation
from ndsparse._ops.common import entries
from ndsparse._ops.common.bookkeeping import compact
from ndsparse._ops.common.fill import agree, without_fill
from ndsparse._ops.common.operands import takes_sparse
from ndsparse._ops.common.split import widen
from ndsparse._ops.shape.reshape import ravel
from ndsparse._run import staged

_listed = staged(lambda a, fill: jnp.where(entries.stored_mask(a)[:, None], a.indices, fill))


@takes_sparse
def argwhere(a: SparseArray, *, size: int | None = None, fill_value: int = 0) -> jax.Array:
    """The coordinates `(count, ndim)` of the non-zero cells; see `nonzero`."""
    if size is None and not _jax.is_concrete(a):
        raise CapacityError("the number of non-zero cells is unknown while tracing: pass size=")
    if a.ndim == 0:
        raise ValueError("an array without axes has no coordinates: reshape it to (1,)")
    flat = entries.to_bcoo(widen(without_fill(a, "nonzero"), 0, 0))
    found = compact(flat, size, remove_zeros=True)
    return _listed(found, fill_value)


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
    return plain.unstack(argwhere(a, size=size, fill_value=fill_value), axis=1)


@takes_sparse
def flatnonzero(a: SparseArray, *, size: int | None = None, fill_value: int = 0) -> jax.Array:
    """The positions of the non-zero cells in the flattened array; see `nonzero`."""
    return nonzero(ravel(a), size=size, fill_value=fill_value)[0]


def _differing(a: SparseArray) -> jax.Array:
    """Counts that add up to the stored cells that differ from the fill value."""
    differs = zero_unless(entries.stored_mask(a), ~agree(a.data, entries.fill_like_data(a)))
    return differs.sum() if differs.size < 2**31 else differs


_differing_for_host = staged(_differing, for_host=True)


@operation
def count_differing(a: SparseArray) -> Any:
    a = a._base
    return int(_differing_for_host(a).sum()) if _jax.is_concrete(a) else _differing(a).sum()
