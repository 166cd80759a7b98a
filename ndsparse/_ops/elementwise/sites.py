"""Reading arrays at the entries of a pattern, without building them in full."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._core.pattern import Pattern
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import by_kind
from ndsparse._ops.common.split import widen
from ndsparse._ops.elementwise.align import sample
from ndsparse._ops.shape.patterns import dummy_array
from ndsparse._ops.shape.reshape import Shape, with_rank
from ndsparse._run import staged

_sample = staged(sample)


def unrepeated(x: Any) -> Any:
    """`x` before `broadcast_to`, whose repeated entries are then never made."""
    return x._repeated.array if entries.is_sparse(x) and x._repeated else x


def _shape_on(sites: SparseArray, shape: Shape, n_dense: int) -> Shape | None:
    """`shape` broadcast against the sites, which its last `n_dense` axes follow. None if unfit."""
    own = sites.shape[: sites.ndim - sites.n_dense]
    shape = (1,) * (len(own) + n_dense - len(shape)) + shape
    lead = shape[: len(shape) - n_dense]
    if any(m != n and 1 not in (m, n) for m, n in zip(lead[::-1], own[::-1], strict=False)):
        return None
    both = jax.lax.broadcast_shapes(lead, own)
    fits = both[len(both) - sites.n_sparse :] == sites._sparse_shape
    return (*both, *shape[len(lead) :]) if fits else None


def fitting_shapes(sites: SparseArray, shape: Shape) -> dict[int, Shape]:
    """By its number of dense axes, each shape that operands of `shape` could give on `sites`.

    NumPy's alignment comes first. In the other, the sites are the leading axes.
    """
    channels = len(shape) - sites.ndim + sites.n_dense
    counts = [sites.n_dense, channels] if channels >= 0 else [sites.n_dense]
    found = {n: fitted for n in counts if (fitted := _shape_on(sites, shape, n)) is not None}
    if not found:
        raise ValueError(
            f"shape {shape} does not fit a pattern of shape {sites.shape}: along its sparse axes "
            f"the sizes must be {sites._sparse_shape} or 1"
        )
    return found


def sites_of(pattern: SparseArray | Pattern, shape: Shape, n_dense: int) -> SparseArray:
    """An array of `shape` on the buffers of `pattern`, with values that take no memory."""
    a = dummy_array(pattern)
    n_batch = len(shape) - n_dense - a.n_sparse
    a = staged(with_rank, compile=False)(a, ndim=a.ndim + n_batch - a.n_batch)
    slots = (*shape[:n_batch], a.nse, *shape[len(shape) - n_dense :])
    return a._replace(data=np.broadcast_to(False, slots))


def read_at(x: Any, sites: SparseArray) -> Any:
    """Like `sample`, for an operand of any rank."""
    if not getattr(x, "ndim", 0) and not entries.is_sparse(x):
        return x
    x = with_rank(x if entries.is_sparse(x) else jnp.asarray(x), sites.ndim)
    if entries.is_sparse(x) and x._has_pattern_of(sites):
        return x.data
    # The dense sizes play no part, so no array of that size need be passed.
    return _sample(x, sites._replace(data=sites.data[(..., *[slice(0)] * sites.n_dense)]))


def _broadcasts_to(shape: Sequence[int], full: Sequence[int]) -> bool:
    sizes = zip(shape[::-1], full[::-1], strict=False)
    return len(shape) <= len(full) and all(size in (1, needed) for size, needed in sizes)


_without_last_axes = staged(lambda x, *, ndim: x.reshape(x.shape[:ndim]))


def for_each_slot(a: SparseArray, x: Any, what: str) -> tuple[SparseArray, Any]:
    """`a`, and values that broadcast to its `(*batch, nse)` slots.

    `x` is such values, or else cells that broadcast to the shape of `a`. Dense axes along which
    those vary become sparse.
    """
    slots = (*a._batch_shape, a.nse)
    if not entries.is_sparse(x) and x.ndim <= len(slots):
        if not _broadcasts_to(x.shape, slots):
            raise ValueError(
                f"a {what} of shape {x.shape} does not fit the {slots} slots of {a}: for one over "
                f"the cells, make it sparse or give it over {len(slots)} axes"
            )
        return a, x
    if not _broadcasts_to(x.shape, a.shape):
        raise ValueError(f"a {what} of shape {x.shape} does not fit shape {a.shape}")
    dense = by_kind(a, (1,) * (a.ndim - x.ndim) + x.shape)[2]
    a = widen(a, a.n_batch, next((i for i, n in enumerate(dense[::-1]) if n != 1), a.n_dense))
    return a, _without_last_axes(read_at(unrepeated(x), a), ndim=a.n_batch + 1)
