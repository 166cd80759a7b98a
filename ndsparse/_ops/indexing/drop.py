"""Removing entries, as opposed to setting them to zero."""

from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._core.array import SparseArray
from ndsparse._ops.common import entries
from ndsparse._ops.common.operands import array_operand, takes_sparse
from ndsparse._ops.common.resize import trim
from ndsparse._ops.common.split import common_split, widen
from ndsparse._ops.elementwise.align import sample
from ndsparse._ops.shape.slicing import keep_capacity
from ndsparse._run import staged


@staged
def _drop(a: SparseArray, mask: jax.Array) -> SparseArray:
    return keep_capacity(a, entries.keep_where(a, ~mask))


_at_entries = staged(sample)


@takes_sparse
def drop(a: SparseArray, mask: Any, *, nse: int | None = None) -> SparseArray:
    """`a` without the entries where `mask` is true. They become absent, and the capacity stays.

    Unlike entries that were multiplied by zero, they no longer count in `softmax`, `attention`,
    `matmul(reduce=...)` or reductions with `stored_only`.

    Args:
        a: a sparse array.
        mask: booleans `(*batch, nse)`, one for each slot of `a.data`; or a sparse boolean array of
            the shape of `a`, such as `a < 0.1`, which makes any dense axes of `a` sparse.
        nse: another capacity for the result.

    >>> import ndsparse
    >>> drop(ndsparse.eye(3), jnp.array([False, True, False])).count_stored().item()
    2
    """
    mask = array_operand(mask)
    if mask.dtype != bool:
        raise TypeError(f"mask must hold booleans, got {mask.dtype}: compare it with a threshold")
    model = a
    if entries.is_sparse(mask):
        if mask.shape != a.shape:
            raise ValueError(f"a sparse mask of shape {mask.shape} does not fit shape {a.shape}")
        a, mask = common_split([widen(a, a.n_batch, 0), mask])
        mask = mask.data if mask._has_pattern_of(a) else _at_entries(mask, a)
    slots = (*a._batch_shape, a.nse)
    sizes = zip(mask.shape[::-1], slots[::-1], strict=False)
    if mask.ndim > len(slots) or any(size not in (1, needed) for size, needed in sizes):
        raise ValueError(f"a mask of shape {mask.shape} does not fit the {slots} slots of {a}")
    if a.n_sparse == 0:
        raise ValueError(f"{a} has no sparse axis, so no entry can be absent: use update_layout")
    result = entries.like(model, _drop(a, jnp.asarray(mask)))
    return trim(result, nse, "drop", floor=result.nse)
