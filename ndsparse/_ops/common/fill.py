"""Requirements on fill values. Traced ones are checked when the program runs."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import coo
from ndsparse._core.checks import depending_on, require
from ndsparse._kernels.vanishing import unless_differentiated
from ndsparse._ops.common.entries import Sparse, to_format
from ndsparse._run import staged, uniform_fills

_is_zero = staged(lambda fill: fill == 0, at_once=True)


def after_check(ok: Any, a: SparseArray) -> Any:
    """`a`, with its values tied to a run-time check."""
    if ok is True:
        return a
    if a.nse:
        return a._replace(data=depending_on(ok, a.data))
    # Empty buffers can depend on nothing, so the array gets one slot of padding. Its contents
    # differ on failure, or the compiler would fold the choice away.
    data = jnp.full((*a._batch_shape, 1, *a._dense_shape), ~ok, a.dtype)
    padding = depending_on(ok, jnp.asarray(a._sparse_shape, a.indices.dtype))
    indices = jnp.broadcast_to(padding, (*a.indices.shape[: a.n_batch], 1, a.n_sparse))
    return to_format(coo(data, indices, a._sparse_shape, a._fill), a.format)


def require_zero_fill(a: SparseArray, what: str) -> Any:
    """Raise now, or when the program runs. The result must depend on the flag returned."""
    if (fill := a._base._fill) is None:
        return True
    return require(
        _is_zero(fill),
        f"{what} needs a fill value of zero, or its result would be dense: use "
        "A.with_fill(None) to leave absent entries out, or A.todense()",
    )


def guard_dropped_fill(values: jax.Array, a: SparseArray, what: str) -> jax.Array:
    """`values`, which were computed without the zero fill value of `a`, or its derivative."""
    if a._base._fill is None:
        return values
    message = (
        f"{what} leaves absent cells out, so it has no derivative for a fill value that depends on "
        "what is being differentiated: use A.with_fill(None) to hold them at zero, or A.todense()"
    )
    return unless_differentiated(values, a._base._fill, message)


def without_fill(a: Sparse, what: str) -> Sparse:
    if a._base._fill is None:
        return a
    checked = after_check(require_zero_fill(a, what), a._replace(fill=None))
    return checked._replace(data=guard_dropped_fill(checked.data, a, what))


def agree(a: jax.Array, b: jax.Array) -> jax.Array:
    return (a == b) | ((a != a) & (b != b))


def _difference(a: Any, b: jax.Array) -> jax.Array:
    return a != b if b.dtype == bool else a - b


def _mixed_fills(what: str) -> str:
    return (
        f"{what} would put different fill values in one batch element: make them equal with "
        "with_fill, keep the axis a batch axis, or use todense()"
    )


def _mixed_derivatives(what: str) -> str:
    return (
        f"{what} merges equal fill values whose derivatives may differ: apply the operation that "
        "sets them afterwards, or use todense()"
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
    what = "making a batch axis sparse"
    first = depending_on(require(agree(fills, fills[..., :1]), _mixed_fills(what)), fills[..., 0])
    if uniform_fills.is_uniform(a._fill):
        return uniform_fills.note(first)
    differences = _difference(fills, fills[..., :1])
    return unless_differentiated(first, differences, _mixed_derivatives(what))


def common_fill(arrays: Sequence[SparseArray], what: str) -> jax.Array | None:
    """The fill value of arrays of one batch shape and dtype."""
    first = next((a._fill for a in arrays if a._fill is not None), None)
    if first is None or all(a._fill is first for a in arrays):
        return first
    others = [a.fill_value for a in arrays if a._fill is not first]
    all_agree = functools.reduce(jnp.logical_and, [agree(fill, first) for fill in others])
    common = depending_on(require(all_agree, _mixed_fills(what)), first)
    differences = jnp.stack([_difference(fill, first) for fill in others])
    return uniform_fills.like(
        first, unless_differentiated(common, differences, _mixed_derivatives(what))
    )
