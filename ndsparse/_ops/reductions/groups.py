"""Reducing an axis group by group."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import coo
from ndsparse._core.checks import depending_on, require
from ndsparse._core.validation import as_buffer, index_dtype_for
from ndsparse._kernels.structure.coordinates import gather_or
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import as_axis
from ndsparse._ops.common.operands import operand, takes_sparse
from ndsparse._ops.common.split import make_sparse
from ndsparse._ops.reductions import averages, order, quantiles, reduce, statistics
from ndsparse._run import staged

_BY_NAME = {
    name: getattr(module, name)
    for module, names in {
        reduce: "sum prod max min any all count_nonzero",
        statistics: "mean var std logsumexp nansum nanprod nanmean nanvar nanstd nanmax nanmin",
        quantiles: "median nanmedian quantile nanquantile percentile nanpercentile",
        order: "argmax argmin",
        averages: "average",
    }.items()
    for name in names.split()
}
# Zeros of other groups would not change these, so they need no mask.
_IGNORE_ZEROS = (reduce.sum, reduce.any, reduce.count_nonzero, statistics.nansum)


@staged
def _with_axis_of_groups(a: SparseArray, codes: Any, *, axis: int, count: int) -> SparseArray:
    """A new axis follows `axis`. Its coordinate follows from that one's, so the order holds."""
    columns, extents = entries.coordinates(a, count), list(a._sparse_shape)
    own = axis - a.n_batch
    columns.insert(own + 1, gather_or(codes.astype(columns[0].dtype), columns[own], count))
    extents.insert(own + 1, count)
    return coo(a.data, entries.pack(columns, entries.stored_mask(a), extents), extents, a._fill)


@staged(at_once=True)
def _members(codes: Any, *, count: int) -> SparseArray:
    places = jnp.arange(len(codes), dtype=codes.dtype)
    return coo(jnp.ones(len(codes), bool), jnp.stack([places, codes], -1), (len(codes), count))


@takes_sparse
def _reduce_groups(
    a: SparseArray, codes: Any, count: int, function: Any, axis: int, **options: Any
) -> SparseArray:
    ok = require((codes >= 0) & (codes < count), f"labels must lie from 0 to below {count}")
    codes = depending_on(ok, codes).astype(index_dtype_for([len(codes), count]))
    split = _with_axis_of_groups(make_sparse(a, [axis]), codes, axis=axis, count=count)
    ignores_absent = options.get("stored_only") or (function in _IGNORE_ZEROS and a._fill is None)
    if not (ignores_absent and function in _BY_NAME.values()):
        shape = (len(codes), count, *[1] * (a.ndim - 1 - axis))
        options["where"] = _members(codes, count=count).reshape(shape)
    return entries.like(a, function(split, axis=axis, **options))


def groupby(
    a: Any,
    labels: Any,
    reduce: str | Callable[..., Any] = "sum",
    axis: int = 0,
    *,
    num_groups: int | None = None,
    **options: Any,
) -> tuple[SparseArray, np.ndarray]:
    """Reduce the cells along an axis that have equal labels. Also gives the label of each group.

    Args:
        a: a sparse array.
        labels: one for each index of the axis, of any kind that sorts. The groups come in order.
        reduce: the name of a reduction, or a function that takes `axis=` and `where=` as they do.
            "argmax" and "argmin" give indices along the whole axis.
        axis: the axis to group.
        num_groups: with this, the labels are the numbers of the groups, and may be traced.
        options: for the reduction, such as `stored_only`, `ddof` or `q`.

    >>> import ndsparse
    >>> means, groups = groupby(ndsparse.asarray([4, 0, 1]), ["b", "b", "a"], "mean")
    >>> means.todense().tolist(), groups.tolist()
    ([1.0, 2.0], ['a', 'b'])
    """
    a = operand(a)
    axis = as_axis(axis, a.ndim)
    if isinstance(reduce, str) and reduce not in _BY_NAME:
        raise ValueError(f"unknown reduce={reduce!r}: pass a function, or one of {[*_BY_NAME]}")
    if refused := {"where", "keepdims", "weights"} & options.keys():
        raise TypeError(f"groupby takes no {min(refused)}=: apply it to the array or the result")
    if np.shape(labels) != a.shape[axis : axis + 1]:
        raise ValueError(f"labels of shape {np.shape(labels)} do not fit axis {axis} of {a.shape}")
    if num_groups is not None:
        codes, groups = as_buffer(labels), np.arange(operator.index(num_groups))
        if codes.dtype.kind not in "iu":
            raise TypeError(f"with num_groups the labels must be integers, not {codes.dtype}")
    elif isinstance(labels, jax.Array) and not _jax.is_concrete(labels):
        raise TypeError("the groups are unknown while tracing: number them, and pass num_groups=")
    else:
        try:
            groups, codes = np.unique(np.asarray(labels), return_inverse=True)
        except TypeError as error:
            raise TypeError(
                "the labels do not sort, as when some are missing or their kinds differ: fill "
                "them in, or number them and pass num_groups="
            ) from error
    function = _BY_NAME[reduce] if isinstance(reduce, str) else reduce
    return _reduce_groups(a, codes, len(groups), function, axis, **options), groups
