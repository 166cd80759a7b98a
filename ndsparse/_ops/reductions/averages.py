"""Weighted means."""

from typing import Any

import jax.numpy as jnp

from ndsparse._core.array import SparseArray
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import as_axes
from ndsparse._ops.common.convert import todense
from ndsparse._ops.common.operands import array_operand, takes_sparse
from ndsparse._ops.elementwise import ufuncs
from ndsparse._ops.elementwise.sites import read_at
from ndsparse._ops.reductions.chosen import as_mask
from ndsparse._ops.reductions.statistics import mean


def _aligned(weights: Any, shape: tuple[int, ...], axis: Any) -> Any:
    """Weights of the array's rank, from those for every cell or for the axes that are averaged."""
    if weights.shape == shape:
        return weights
    axes = as_axes(axis, len(shape))
    if axis is None or weights.shape != tuple(shape[i] for i in axes):
        raise ValueError(
            f"weights of shape {weights.shape} fit neither shape {shape} nor its axis {axis}"
        )
    ordered = weights.transpose([axes.index(i) for i in sorted(axes)])
    return todense(ordered).reshape([size if i in axes else 1 for i, size in enumerate(shape)])


def _total_weight(weights: Any, a: SparseArray, axis: Any, keepdims: bool, where: Any) -> Any:
    if where is None:
        return weights.sum(axis, keepdims=keepdims)
    mask = as_mask(where, a)
    if not entries.is_sparse(mask) or weights.shape == a.shape:
        return ufuncs.where(mask, weights, 0).sum(axis, keepdims=keepdims)
    # A product takes a mask that is true where absent, without listing those cells.
    kept = [i for i in range(a.ndim) if i not in axis]
    lines = mask.broadcast_to([a.shape[i] if i in axis else n for i, n in enumerate(mask.shape)])
    lines = lines.transpose(*kept, *axis).reshape(*(mask.shape[i] for i in kept), weights.size)
    total = todense(lines @ weights.ravel())
    return jnp.expand_dims(total, axis) if keepdims else total


@takes_sparse
def average(
    a: SparseArray,
    axis: Any = None,
    weights: Any = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
    stored_only: bool = False,
    where: Any = None,
) -> Any:
    """The weighted mean, as `numpy.average`. With `returned`, also the dense sum of the weights."""
    axes = tuple(sorted(as_axes(axis, a.ndim)))
    how = {"axis": axes, "keepdims": keepdims, "where": where}
    if weights is None:
        result = mean(a, stored_only=stored_only, **how)
        if not returned:
            return result
        total = (
            a.with_data(jnp.ones(a.data.shape, result.dtype))
            .with_fill(1)
            .sum(stored_only=stored_only, **how)
        )
    else:
        weights = _aligned(array_operand(weights), a.shape, axis)
        weights = weights.astype(jnp.result_type(a.dtype, weights.dtype, float))
        a = a.with_fill(None) if stored_only else a
        weighted = ufuncs.multiply(a, weights).sum(**how)
        if stored_only:
            total = a.with_data(jnp.broadcast_to(read_at(weights, a), a.data.shape)).sum(**how)
            has_entries = a.with_data(jnp.ones(a.data.shape, bool)).any(**how)
            divisor = ufuncs.where(has_entries, total, 1)
        else:
            total = divisor = _total_weight(weights, a, **how)
        result = ufuncs.divide(weighted, divisor.reshape(()) if divisor.size == 1 else divisor)
    return (result, jnp.broadcast_to(todense(total), result.shape)) if returned else result
