"""Keeping the best entries, in their own places."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.validation import as_buffer, as_indices, index_dtype_for
from ndsparse._kernels.kernel import map_batch
from ndsparse._kernels.structure.search import count_preceding
from ndsparse._kernels.structure.sort import sort_entries
from ndsparse._kernels.structure.stack import Stack
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import as_axes
from ndsparse._ops.common.operands import array_operand, takes_sparse
from ndsparse._ops.common.resize import resize, trim
from ndsparse._ops.common.split import make_sparse, widen
from ndsparse._ops.elementwise.functions import map_values
from ndsparse._ops.elementwise.sites import for_each_slot
from ndsparse._ops.reductions.order import DIGIT, sort_keys
from ndsparse._run import staged


def _ranks(a: SparseArray, scores: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """For each slot, how many entries beat it among those that differ only along `axes`."""
    stack = Stack(a._batch_shape, tuple(i for i in axes if i < a.n_batch and a.shape[i] > 1))
    lines = [i for i in range(a.n_sparse) if a.n_batch + i not in axes]
    columns = entries.coordinates(a, stack.size * a.nse)
    digits = jnp.unstack(DIGIT - 1 - sort_keys(scores), axis=-1)
    extents = (*(a._sparse_shape[i] for i in lines), *[DIGIT] * len(digits))
    keys = [*(columns[i] for i in lines), *digits]
    listed = stack.list_entries(keys, entries.stored_mask(a), extents)
    listed = listed.astype(index_dtype_for([listed.shape[-2]], listed.dtype))
    ordered, source = sort_entries(listed, extents, tuple(range(len(extents))), len(extents))
    ranks = jax.lax.broadcasted_iota(source.dtype, source.shape, a.n_batch)
    if lines:
        ranks -= count_preceding(ordered, ordered[..., : len(lines)], extents)
    put_back = lambda ranks, source: jnp.zeros_like(ranks).at[source].set(ranks, mode="drop")
    return stack.split(map_batch(put_back, a.n_batch)(ranks, source))


@staged
def _keep(a: SparseArray, scores: Any, k: Any, *, axes: tuple[int, ...], nse: int) -> SparseArray:
    if a.data.size == 0:
        return resize(a, True, nse=nse)
    ranks = _ranks(a, jnp.broadcast_to(scores, (*a._batch_shape, a.nse)), axes)
    kept = entries.keep_where(a.unshare(), ranks < jnp.asarray(k)[..., None])
    return resize(kept, True, nse=nse)


def _checked_k(k: Any, a: SparseArray, axes: tuple[int, ...]) -> Any:
    k = as_buffer(k)
    if k.dtype.kind not in "iu":
        raise TypeError(f"k must hold integers, got {k.dtype}: round it and cast it")
    batch = [1 if axis in axes else size for axis, size in enumerate(a._batch_shape)]
    if k.ndim > a.n_batch or any(
        m not in (1, n) for m, n in zip(k.shape[::-1], batch[::-1], strict=False)
    ):
        raise ValueError(f"k is one number, or has the batch shape {tuple(batch)}; got {k.shape}")
    if not _jax.is_concrete(k):
        return as_indices(k, index_dtype_for([], k.dtype))
    if (k := _jax.to_host(k)).min(initial=0) < 0:
        raise ValueError(f"k must not be negative, got {k.min()}")
    return np.asarray(np.minimum(k.astype(np.uint64), a.data.size), index_dtype_for([a.data.size]))


@takes_sparse
def keep_top_k(
    a: SparseArray, k: Any, axis: Any = -1, *, score: Any = None, nse: int | None = None
) -> SparseArray:
    """The `k` best stored entries along axes, in their own places; the others become absent.

    The first of equal entries stays, and NaN counts as largest.

    Args:
        a: a sparse array.
        k: one number, or one for each batch element. It may be traced, but only a concrete one
            bounds the capacity, and so needs no check against `nse`.
        axis: the axes along which entries compete; None for all.
        score: what to rank by, in place of the values: a function of `a.data`, such as `abs`; one
            number for each slot; or an array that broadcasts to `a`. A score that does not vary
            along the dense axes keeps or drops whole sites.
        nse: the capacity of the result.

    >>> import ndsparse
    >>> keep_top_k(ndsparse.asarray(jnp.array([-3, 0, -1, -2])), 2, score=abs).todense().tolist()
    [-3, 0, 0, -2]
    """
    model, axes = a, as_axes(axis, a.ndim)
    if (a := a if a.n_sparse else make_sparse(a, axes)).n_sparse == 0:
        raise ValueError(f"{a} has no axis along which an entry could be absent")
    if score is None:
        a = widen(a, a.n_batch, 0)
        scores = a.data
    elif callable(score):
        scored = map_values(a.with_fill(None), score)
        a, scores = for_each_slot(a, scored if scored.n_dense else scored.data, "score")
    else:
        a, scores = for_each_slot(a, array_operand(score), "score")
    if axes and min(axes) >= a.ndim - a.n_dense and math.prod(a.shape[i] for i in axes) > 1:
        raise ValueError(f"this score does not vary along axis {axis}: name the axes of the sites")
    k, most = _checked_k(k, a, axes), a.nse
    if _jax.is_concrete(k):
        lines = math.prod(n for i, n in enumerate(a._sparse_shape, a.n_batch) if i not in axes)
        most = min(most, lines * operator.index(k.max(initial=0)))
    return trim(entries.like(model, _keep(a, scores, k, axes=axes, nse=most)), nse, "keep_top_k")
