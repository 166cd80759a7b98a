"""Weighted means and medians."""

import math
from typing import Any

import jax.numpy as jnp

from ndsparse._core.array import SparseArray
from ndsparse._core.operation import operation
from ndsparse._ops.common.axes import as_axes
from ndsparse._ops.common.convert import todense
from ndsparse._ops.common.operands import array_operand, takes_sparse
from ndsparse._ops.common.split import make_sparse
from ndsparse._ops.elementwise import ufuncs
from ndsparse._ops.indexing.take import take
from ndsparse._ops.reductions.order import sort
from ndsparse._ops.reductions.reduce import require_cells
from ndsparse._ops.reductions.statistics import mean
from ndsparse._ops.shape.transpose import moveaxis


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


@operation
def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    """The weighted mean, as `numpy.average`. With `returned`, also the dense sum of the weights."""
    a = array_operand(a)
    if weights is None:
        result = mean(a, axis, keepdims=keepdims)
        total = jnp.asarray(
            float(math.prod(a.shape[i] for i in as_axes(axis, a.ndim))), result.dtype
        )
    else:
        weights = _aligned(array_operand(weights), a.shape, axis)
        weights = weights.astype(jnp.result_type(a.dtype, weights.dtype, float))
        total = weights.sum(axis, keepdims=keepdims)
        weighted = ufuncs.multiply(a, weights).sum(axis, keepdims=keepdims)
        result = ufuncs.divide(weighted, total.reshape(()) if total.size == 1 else total)
    return (result, jnp.broadcast_to(todense(total), result.shape)) if returned else result


@takes_sparse
def median(a: SparseArray, axis: Any = None, *, keepdims: bool = False) -> Any:
    """The middle of the sorted cells along axes, absent ones included. NaN propagates.

    >>> import ndsparse
    >>> median(ndsparse.asarray([0, 5, 0, 1])).item()
    0.5
    """
    require_cells(a, axis, "median")
    axes = sorted(as_axes(axis, a.ndim))
    kept = tuple(size for i, size in enumerate(a.shape) if i not in axes)
    length = math.prod(a.shape[i] for i in axes)
    lines = moveaxis(make_sparse(a, axes), axes, range(len(kept), a.ndim)).reshape((*kept, length))
    ordered = sort(lines.astype(jnp.result_type(a.dtype, float)))
    low, high, last = (take(ordered, i, -1) for i in ((length - 1) // 2, length // 2, length - 1))
    # Sorting puts NaN last.
    result = ufuncs.where(ufuncs.isnan(last), last, low if length % 2 else low / 2 + high / 2)
    shape = [1 if i in axes else n for i, n in enumerate(a.shape)]
    return result.reshape(shape) if keepdims else result
