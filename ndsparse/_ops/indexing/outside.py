"""What indices out of range read in JAX's mode "fill"."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._core.array import SparseArray
from ndsparse._ops.common import entries
from ndsparse._ops.common.convert import fromdense
from ndsparse._ops.common.resize import trim
from ndsparse._ops.elementwise import ufuncs
from ndsparse._ops.elementwise.align import sample
from ndsparse._ops.elementwise.apply import is_constant
from ndsparse._ops.indexing.keys import QUERIES, Selection
from ndsparse._ops.shape.slicing import keep_capacity
from ndsparse._run import staged


@staged
def _is_outside(arrays: Any, *, sizes: Any, query_shape: Any, shape: Any) -> jax.Array:
    tests = [(x < 0) | (x >= size) for x, size in zip(arrays, sizes, strict=True)]
    return jnp.broadcast_to(functools.reduce(operator.or_, tests), query_shape).reshape(shape)


@staged
def _blank(a: SparseArray, outside: jax.Array) -> SparseArray:
    gone = sample(outside, a)
    a = a._replace(data=jnp.where(gone, entries.fill_like_data(a), a.data))
    keep = ~gone.all(range(a.n_batch + 1, gone.ndim))
    is_shared = all(size == 1 for size in keep.shape[:-1])
    a = a if is_shared else a.unshare()
    return keep_capacity(a, entries.keep_where(a, keep))


_choose = staged(lambda outside, value, x: jnp.where(outside, jnp.asarray(value, x.dtype), x))


def filled(a: SparseArray, selection: Selection, result: Any, value: Any, nse: int | None) -> Any:
    """`result`, which was read from `a`, with `value` outside it; or with absent cells, if None."""
    if not selection.arrays or 0 in selection.shape:
        return result
    parts = [(part, size) for part in selection.layout for size in selection.sizes(part)]
    outside = _is_outside(
        list(selection.arrays.values()),
        sizes=tuple(a.shape[axis] for axis in selection.arrays),
        query_shape=selection.query_shape,
        shape=tuple(size if part == QUERIES else 1 for part, size in parts),
    )
    if not entries.is_sparse(result):
        if value is None:
            picks = [jnp.clip(selection.arrays[i], 0, a.shape[i] - 1) for i in range(a.n_batch)]
            value = 0 if a._fill is None else a._fill[*picks]
        return _choose(outside, value, result)
    # Only an array that indexes a sparse axis finds no entries there by itself.
    first_dense = a.ndim - a.n_dense
    if not all(a.n_batch <= axis < first_dense and x.ndim for axis, x in selection.arrays.items()):
        result = _blank(result, outside)
    if value is None or (result._fill is None and is_constant(value) and value == 0):
        return result
    n_dense = min(result.n_dense, outside.ndim - 1)
    mask = fromdense(
        outside, n_batch=min(result.n_batch, outside.ndim - 1 - n_dense), n_dense=n_dense
    )
    value = result.dtype.type(value) if is_constant(value) else value.astype(result.dtype)
    return entries.like(result, trim(ufuncs.where(mask, value, result), nse, "this selection"))
