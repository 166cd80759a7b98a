"""Removing entries, as opposed to setting them to zero."""

from typing import Any

import jax

from ndsparse._core.array import SparseArray
from ndsparse._ops.common import entries
from ndsparse._ops.common.operands import array_operand, takes_sparse
from ndsparse._ops.common.resize import trim
from ndsparse._ops.elementwise.sites import for_each_slot
from ndsparse._ops.shape.slicing import keep_capacity
from ndsparse._run import staged


@staged
def _drop(a: SparseArray, mask: jax.Array) -> SparseArray:
    return keep_capacity(a, entries.keep_where(a, ~mask))


@takes_sparse
def drop(a: SparseArray, mask: Any, *, nse: int | None = None) -> SparseArray:
    """`a` without the entries where `mask` is true. They become absent, and the capacity stays.

    Unlike entries that were multiplied by zero, they no longer count in `softmax`, `attention`,
    `matmul(reduce=...)` or reductions with `stored_only`.

    Args:
        a: a sparse array.
        mask: booleans `(*batch, nse)`, one for each slot of `a.data`; or booleans that broadcast
            to the shape of `a`, such as `a < 0.1`, which are sparse or have more axes than that.
            Dense axes along which they vary become sparse.
        nse: another capacity for the result.

    >>> import ndsparse
    >>> drop(ndsparse.eye(3), jnp.array([False, True, False])).count_stored().item()
    2
    """
    mask = array_operand(mask)
    if mask.dtype != bool:
        raise TypeError(f"mask must hold booleans, got {mask.dtype}: compare it with a threshold")
    model, (a, mask) = a, for_each_slot(a, mask, "mask")
    if a.n_sparse == 0:
        raise ValueError(f"{a} has no sparse axis, so no entry can be absent: use update_layout")
    result = entries.like(model, _drop(a, mask))
    return trim(result, nse, "drop", floor=result.nse)
