"""Requirements on fill values. Traced ones are checked when the program runs."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse import _compat
from ndsparse._core.array import SparseArray
from ndsparse._core.capacity import require
from ndsparse._ops.entries import Sparse


def depending_on(ok: Any, x: jax.Array) -> jax.Array:
    """`x`, tied to a run-time check so that the compiler keeps the check."""
    return x if ok is True else jnp.where(ok, x, jnp.zeros((), x.dtype))


def without_fill(a: Sparse, what: str) -> Sparse:
    if (a._view.source if a._view else a)._fill is None:
        return a
    ok = require(
        _compat.at_trace_time(jnp.equal, a._fill, 0),
        f"{what} needs a fill value of zero, or its result would be dense: use "
        "A.with_fill(None) to leave absent entries out, or A.todense()",
    )
    return a._replace(data=depending_on(ok, a.data), fill=None)


def _agree(a: jax.Array, b: jax.Array) -> jax.Array:
    return (a == b) | ((a != a) & (b != b))


def _mixed_fills(what: str) -> str:
    return (
        f"{what} would put different fill values in one batch element: make them equal with "
        "with_fill, keep the axis a batch axis, or use todense()"
    )


def fill_over_leading(a: SparseArray, n_batch: int) -> jax.Array | None:
    """The one fill value that each element of the first `n_batch` batch axes holds."""
    if a._fill is None or n_batch == a.n_batch:
        return a._fill
    if a._fill.size == 0:
        return jnp.zeros(a.shape[:n_batch], a.dtype)
    fills = a._fill.reshape(*a.shape[:n_batch], -1)
    if fills.shape[-1] == 1:
        return fills[..., 0]
    ok = require(_agree(fills, fills[..., :1]), _mixed_fills("making a batch axis sparse"))
    return depending_on(ok, fills[..., 0])


def common_fill(arrays: Sequence[SparseArray], what: str) -> jax.Array | None:
    """The fill value of arrays of one batch shape and dtype."""
    first = next((a._fill for a in arrays if a._fill is not None), None)
    if first is None or all(a._fill is first for a in arrays):
        return first
    agree = functools.reduce(jnp.logical_and, [_agree(a.fill_value, first) for a in arrays])
    return depending_on(require(agree, _mixed_fills(what)), first)
