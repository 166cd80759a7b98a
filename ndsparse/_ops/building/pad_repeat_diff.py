"""Shape operations that are compositions of slicing, indexing and broadcasting."""

import operator
from typing import Any

import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.checks import depending_on, require
from ndsparse._core.validation import as_buffer
from ndsparse._kernels.vanishing import unless_differentiated
from ndsparse._ops.building.concatenate import concatenate
from ndsparse._ops.building.create import zeros
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import as_axis
from ndsparse._ops.common.fill import after_check, agree
from ndsparse._ops.common.operands import takes_sparse
from ndsparse._ops.common.resize import trim
from ndsparse._ops.elementwise import ufuncs
from ndsparse._ops.elementwise.apply import is_zero_where_absent
from ndsparse._ops.indexing.take import take
from ndsparse._ops.shape.broadcast import replicate
from ndsparse._ops.shape.reshape import ravel
from ndsparse._ops.shape.slicing import pad_with_absent, slice_axis
from ndsparse._run import staged

_COPYING_MODES = ("edge", "reflect", "symmetric", "wrap")


@takes_sparse
def pad(
    a: SparseArray,
    pad_width: Any,
    mode: str = "constant",
    *,
    constant_values: Any = 0,
    nse: int | None = None,
) -> Any:
    """Add a border, as `numpy.pad`. A constant one is absent, so it must equal the fill value.

    >>> import ndsparse
    >>> pad(ndsparse.eye(2), ((0, 1), (2, 0))).shape
    (3, 4)
    """
    widths = np.broadcast_to(pad_width, (a.ndim, 2))
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError(f"pad_width must hold integers that are not negative, got {pad_width}")
    if mode in _COPYING_MODES:
        for axis in np.flatnonzero(widths.any(1)).tolist():
            a = take(a, np.pad(np.arange(a.shape[axis]), widths[axis], mode), axis)  # type: ignore[call-overload]
        return trim(a, nse, "pad", floor=a.nse)
    if mode != "constant":
        raise ValueError(f"unknown mode {mode!r}: choose 'constant' or one of {_COPYING_MODES}")
    ok = require(
        staged(agree, compile=False)(constant_values, a.fill_value),
        "a sparse array can be padded only with its fill value: pass constant_values=A.fill_value",
    )
    checked = after_check(ok, a if a._fill is None else a._replace(fill=depending_on(ok, a._fill)))
    if not _jax.is_concrete(constant_values) and constant_values is not a._fill and a.dtype != bool:
        message = "the border is absent, so it has no derivative for constant_values"
        data = unless_differentiated(checked.data, constant_values - a.fill_value, message)
        checked = checked._replace(data=data)
    padded = pad_with_absent(checked, widths=tuple(map(tuple, widths.tolist())))
    return trim(padded, nse, "pad", floor=padded.nse)


@takes_sparse
def repeat(a: SparseArray, repeats: Any, axis: int | None = None, *, nse: int | None = None) -> Any:
    """Repeat each cell along an axis, equally often or by a concrete array of counts."""
    a, axis = (ravel(a), 0) if axis is None else (a, as_axis(axis, a.ndim))
    if not _jax.is_concrete(repeats):
        raise TypeError(
            "repeats sets the shape, so it cannot be traced: use take with an index array"
        )
    repeats = np.asarray(as_buffer(repeats))
    if np.size(repeats) != 1:
        return take(a, np.repeat(np.arange(a.shape[axis]), repeats), axis, nse=nse)
    if (count := operator.index(np.asarray(repeats).item())) < 0:
        raise ValueError(f"repeats must not be negative, got {count}")
    result = replicate(a, tuple(count if i == axis else 1 for i in range(a.ndim)), whole=False)
    return trim(result, nse, "repeat", floor=result.nse)


@takes_sparse
def diff(
    a: SparseArray, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None
) -> Any:
    """The `n`-th difference of neighbours along an axis."""
    axis = as_axis(axis, a.ndim)
    if n < 0:
        raise ValueError(f"the order of a difference must not be negative, got {n}")

    def as_edge(x: Any) -> Any:
        if entries.is_sparse(x) or jnp.ndim(x):
            return x
        shape = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        if is_zero_where_absent(x) and a._fill is None:
            return zeros(shape, jnp.result_type(a.dtype, x), n_batch=a.n_batch, n_dense=a.n_dense)
        return jnp.full(shape, x)

    if n and (prepend is not None or append is not None):
        a = entries.like(
            a, concatenate([as_edge(x) for x in (prepend, a, append) if x is not None], axis)
        )
    change = ufuncs.not_equal if a.dtype == bool else ufuncs.subtract
    for _ in range(n):
        a = change(slice_axis(a, axis, slice(1, None)), slice_axis(a, axis, slice(-1)))
    return a
