"""Asking for the capacity that a result needs, in place of an error."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._core.capacity import ReportedCapacity, as_capacity
from ndsparse._jax import lenient
from ndsparse._ops.common.entries import is_sparse
from ndsparse._ops.common.resize import entry_counts, resize
from ndsparse._run import staged


@staged(at_once=True)
def _most(counts: list[Any], *, nse: int) -> tuple[jax.Array, jax.Array]:
    needed = functools.reduce(jnp.maximum, [jnp.max(x, initial=0) for x in counts])
    return needed, needed <= nse


@lenient
def _outcome(result: Any, capacity: ReportedCapacity, name: str) -> tuple[Any, jax.Array]:
    counts = capacity.counts or ([entry_counts(result)] if is_sparse(result) else [])
    if not counts:
        raise TypeError(f"{name} did not hand nse to an operation that counts entries")
    needed, fits = _most(counts, nse=int(capacity))
    if is_sparse(result) and result.n_sparse and capacity.may_overflow:
        result = resize(result, fits, nse=result.nse)
    return result, needed


def with_needed_nse(operation: Callable[..., Any]) -> Callable[..., tuple[Any, jax.Array]]:
    """Make an operation return `(result, needed)`, and not raise if `nse=` is too small.

    `needed` counts the entries of the fullest batch element. Where it exceeds `nse`, the result has
    no entries: carry the maximum through a loop, and run it again with more room. Nothing is
    checked on the device, so a GPU does not wait for the host.

    >>> import ndsparse
    >>> total, needed = with_needed_nse(ndsparse.add)(ndsparse.eye(3), ndsparse.eye(3, k=1), nse=4)
    >>> total.nse, needed.item()
    (4, 5)
    """

    @functools.wraps(operation)
    def call(*args: Any, nse: int, **options: Any) -> tuple[Any, jax.Array]:
        capacity = ReportedCapacity(as_capacity(nse))
        result = operation(*args, nse=capacity, **options)
        return _outcome(result, capacity, getattr(operation, "__name__", "this function"))

    return call
