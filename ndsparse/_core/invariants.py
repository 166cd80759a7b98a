"""Checking that an array is canonical, on request or around every operation."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp

from ndsparse._core.checks import depending_on, require
from ndsparse._kernels.kernel import map_batch
from ndsparse._kernels.structure.coordinates import in_range, precedes
from ndsparse._run import staged
from ndsparse._run.arrays import checking

if TYPE_CHECKING:
    from ndsparse._core.storage import Storage

Array = TypeVar("Array", bound="Storage")

_ORDER = "entries are out of order or repeated"


@staged
def _coordinate_rules(indices: jax.Array, *, extents: tuple[int, ...]) -> dict[str, jax.Array]:
    stored = in_range(indices, extents)
    return {
        "padding comes before an entry": stored[..., :-1] | ~stored[..., 1:],
        _ORDER: precedes(indices[..., :-1, :], indices[..., 1:, :]) | ~stored[..., 1:],
    }


@staged
def _row_rules(indices: jax.Array, indptr: jax.Array, *, columns: int) -> dict[str, jax.Array]:
    nse = indices.shape[-1]
    padding = jnp.arange(nse) >= indptr[..., -1:]
    mark = lambda indptr: jnp.zeros(nse + 1, bool).at[indptr].set(True, mode="drop")[:nse]
    is_free = map_batch(mark, indptr.ndim - 1)(indptr) | padding
    return {
        "indptr does not start at 0": indptr[..., 0] == 0,
        "indptr decreases": indptr[..., :-1] <= indptr[..., 1:],
        "indptr ends past the entries": indptr[..., -1] <= nse,
        "a column index is out of range": padding | ((indices >= 0) & (indices < columns)),
        _ORDER: (indices[..., :-1] < indices[..., 1:]) | is_free[..., 1:],
    }


def require_canonical(a: Array) -> Array:
    _, indices, indptr, *_ = a._buffers
    extents = a.shape[a.n_batch : a.n_batch + a.n_sparse]
    if indptr is None:
        rules = _coordinate_rules(indices, extents=extents)
    else:
        rules = _row_rules(indices, indptr, columns=extents[1])
    ok: Any = True
    for fault, holds in sorted(rules.items(), key=lambda rule: rule[0] == _ORDER):
        remedy = (
            "construct it without indices_sorted= and unique_indices=, from valid buffers, and use "
            "fix_pattern() before arithmetic on its leaves"
        )
        ok = ok & require(holds, f"corrupt sparse array: {fault}; {remedy}")
    return a if ok is True else a._replace(data=depending_on(ok, a.data))


def debug_checks(enabled: bool = True) -> AbstractContextManager[None]:
    """Inside a `with` block, `validate` the operands and results of each operation."""
    return checking(enabled)
