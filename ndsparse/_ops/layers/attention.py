"""Dot-product attention along the edges of a graph."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._core.operation import operation
from ndsparse._core.pattern import Pattern
from ndsparse._kernels.layers.attention import attend
from ndsparse._ops.common import entries
from ndsparse._ops.common.operands import operand
from ndsparse._ops.common.split import make_sparse
from ndsparse._ops.products.aggregate import inexact_dtype, stacked_matrix
from ndsparse._ops.shape.reshape import with_rank
from ndsparse._run import staged


def _attend_stack(q: Any, k: Any, v: Any, a: SparseArray, scale: float) -> jax.Array:
    """All have the same stacking axes, and the last two axes of `a` are sparse."""
    stacking = range(a.n_batch, a.ndim - 2)
    for axis in stacking:
        if a.shape[axis] == 1 and any(x.shape[axis] != 1 for x in (q, k, v)):
            axes = [None if x.shape[axis] == 1 else axis for x in (q, k, v)]

            def one(*operands: Any, axis: int = axis, axes: Any = axes) -> jax.Array:
                pairs = zip(operands, axes, strict=True)
                q, k, v = (x if own is None else jnp.expand_dims(x, axis) for x, own in pairs)
                return _attend_stack(q, k, v, a, scale).squeeze(axis)

            return jax.vmap(one, tuple(axes), axis)(q, k, v)

    # Sparse stacking axes make one block-diagonal matrix.
    matrix, shape = stacked_matrix(a, list(range(len(stacking))))

    def as_rows(x: jax.Array, rows: int) -> jax.Array:
        batch = x.shape[: a.n_batch]
        x = jnp.broadcast_to(x, (*batch, *a._sparse_shape[:-2], *x.shape[-3:]))
        return x.reshape(*batch, rows, *x.shape[-2:])

    out = attend(as_rows(q, shape[0]), as_rows(k, shape[1]), as_rows(v, shape[1]), matrix, scale)
    return out.reshape(*out.shape[:-3], *a._sparse_shape[:-1], *out.shape[-2:])


@staged
def _attention(q: Any, k: Any, v: Any, a: SparseArray, *, scale: float) -> jax.Array:
    dtype = inexact_dtype(jnp.result_type(q, k, v))
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"attention needs real values, not {dtype}")
    ndim = max(a.ndim, q.ndim - 1, k.ndim - 1, v.ndim - 1)
    a = make_sparse(with_rank(a, ndim), [ndim - 2, ndim - 1])
    q, k, v = (with_rank(x, ndim + 1).astype(dtype) for x in (q, k, v))
    return _attend_stack(q, k, v, a, scale)


def _shapes_fit(q: Any, k: Any, v: Any, a: Any) -> bool:
    if min(len(q), len(k), len(v), len(a) + 1) < 3:
        return False
    try:
        np.broadcast_shapes(q[:-3], k[:-3], v[:-3], a[:-2])
    except ValueError:
        return False
    return (q[-3], k[-3]) == a[-2:] and q[-2:] == k[-2:] and k[-3:-1] == v[-3:-1]


@operation
def attention(
    q: Any, k: Any, v: Any, pattern: SparseArray | Pattern, *, scale: Any = None
) -> jax.Array:
    """`jax.nn.dot_product_attention` in which query `i` sees key `j` only if `(i, j)` is stored.

    Time follows the entries, and the heads share the indices. A query without entries gives zeros.

    Args:
        q: `(..., queries, heads, depth)`. Leading axes broadcast with those of the others.
        k: `(..., keys, heads, depth)`.
        v: `(..., keys, heads, value_depth)`.
        pattern: `(..., queries, keys)`; its values play no part. On a GPU, the gradient is
            quicker after `pattern.prepare()`.
        scale: multiplies the scores; by default `1 / sqrt(depth)`.

    Returns:
        `(..., queries, heads, value_depth)`.

    >>> import ndsparse
    >>> q, v = jnp.ones((2, 1, 4)), jnp.array([1.0, 3.0]).reshape(2, 1, 1)
    >>> attention(q, q, v, ndsparse.BCSR.fromdense(jnp.tri(2))).ravel().tolist()
    [1.0, 2.0]
    """
    q, k, v = (jnp.asarray(operand(x)) for x in (q, k, v))
    a = pattern.ones() if isinstance(pattern, Pattern) else operand(pattern)
    if not entries.is_sparse(a):
        raise TypeError(f"pattern must be sparse, got {type(a).__name__}: use BCSR.fromdense(mask)")
    if not _shapes_fit(q.shape, k.shape, v.shape, a.shape):
        raise ValueError(
            f"q {q.shape}, k {k.shape} and v {v.shape} do not fit a pattern of shape {a.shape}: "
            "they must be (..., queries, heads, depth), (..., keys, heads, depth) and "
            "(..., keys, heads, value_depth) for a pattern (..., queries, keys)"
        )
    if scale is None:
        scale = 1 / math.sqrt(max(q.shape[-1], 1))
    elif not isinstance(scale, numbers.Real):
        scale = jnp.asarray(scale)
        q, scale = q * with_rank(scale, max(q.ndim, scale.ndim)), 1
    return _attention(q, k, v, a.with_fill(None), scale=float(scale))
