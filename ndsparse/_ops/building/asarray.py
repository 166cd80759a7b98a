"""Anything array-like as a sparse array."""

import sys
from copy import copy as shallow_copy
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.operation import operation
from ndsparse._core.validation import checked_cast, index_dtype_for, requested_dtype
from ndsparse._ops.common import entries
from ndsparse._ops.common.convert import fromdense
from ndsparse._ops.common.converted import remembering
from ndsparse._ops.common.keywords import takes_placement
from ndsparse._ops.common.operands import as_operand
from ndsparse._ops.common.split import update_layout, with_index_dtype
from ndsparse._ops.elementwise import ufuncs


def _widens(given: np.dtype, dtype: np.dtype) -> bool:
    becomes_float = given.kind in "iub" and jnp.issubdtype(dtype, jnp.inexact)
    return given != dtype and (becomes_float or np.can_cast(given, dtype))


def _on_the_way_to(dtype: np.dtype, values: Any, may_underflow: bool) -> Any:
    """`values` in `dtype` if that is wider, or if going through JAX's 32 bits would spoil them."""
    if _widens(values.dtype, dtype):
        return checked_cast(values, dtype)
    if values.dtype not in (np.float64, np.complex128) or jax.enable_x64.value:
        return values
    if jnp.issubdtype(dtype, jnp.inexact):
        narrow = jax.dtypes.canonicalize_dtype(values.dtype)
        return checked_cast(values, narrow, may_underflow=may_underflow)
    # Fractions may be duplicates that have yet to add up.
    are_whole = values.dtype.kind == "f" and (values == np.trunc(values)).all()
    return checked_cast(values, dtype) if are_whole else values


def _with_values_in(dtype: np.dtype, obj: Any, may_underflow: bool) -> Any:
    """Another library's array with its values ready for `dtype`, before anything sums them."""
    if isinstance(obj, list | tuple) and _jax.is_concrete(obj):
        obj = np.asarray(obj)
    if type(obj) is np.ndarray:
        return _on_the_way_to(dtype, obj, may_underflow) if obj.dtype.kind in "iufc" else obj
    if (torch := sys.modules.get("torch")) and isinstance(obj, torch.Tensor):
        given = jnp.dtype(str(obj.dtype).removeprefix("torch."))
        return obj.to(getattr(torch, dtype.name)) if _widens(given, dtype) else obj
    values = None if entries.is_sparse(obj) else getattr(obj, "data", None)
    if isinstance(values, np.ndarray | jax.Array) and values.dtype != object:
        # Their own `astype` may sum the duplicates first.
        obj = shallow_copy(obj)
        obj.data = _on_the_way_to(dtype, values, may_underflow)
    return obj


@takes_placement
@operation
def asarray(
    obj: Any,
    dtype: Any = None,
    *,
    format: str | None = None,
    n_batch: int | None = None,
    n_dense: int | None = None,
    nse: int | None = None,
    index_dtype: Any = None,
    copy: bool | None = None,
) -> SparseArray:
    """A sparse array from a dense or sparse one. Options that are left out keep what it has.

    As the identity, it has a derivative for the zeros of a dense `obj` too. Products with dense
    arrays give that, and other operations raise; `fromdense` has one for the entries alone.

    Args:
        obj: a dense array, nested lists, or a sparse array of ndsparse, SciPy, pydata `sparse`,
            torch or `jax.experimental.sparse`. A sparse one is never made dense.
        dtype: the dtype of the values. One that is too large for it raises. One that is too small
            rounds to zero if you name the dtype, and otherwise raises.
        format: "bcoo" or "bcsr".
        n_batch: the number of batch axes.
        n_dense: the number of dense axes.
        nse: the capacity; too small a one raises.
        index_dtype: the narrowest dtype for the indices.
        copy: if true, share no buffer with `obj`. Other libraries' arrays are always copied.

    >>> asarray([[0, 1], [2, 0]], format="bcsr")
    BCSR(int32[2, 2], stored=2, nse=2, n_batch=0, n_dense=0, 28 B)
    """
    if dtype is not None:
        named, dtype = np.dtype(dtype), requested_dtype(dtype)
        obj = _with_values_in(dtype, obj, may_underflow=named == dtype)
    source: Any = obj if isinstance(obj, list | tuple) else as_operand(obj)
    if entries.is_sparse(source):
        result = update_layout(source, n_batch, n_dense, None, nse)
    else:
        dense = obj if source is NotImplemented else source
        result = fromdense(dense, "bcoo", nse, np.int32, n_batch or 0, n_dense or 0)
    if index_dtype is not None:
        result = with_index_dtype(
            result, index_dtype_for((*result._sparse_shape, result.nse), index_dtype)
        )
    if dtype is not None and not entries.is_sparse(obj):
        # Only for its complaints about values that do not fit.
        checked_cast(entries.clean_data(result), dtype, may_underflow=True)
    result = result if dtype is None else ufuncs.astype(result, dtype)
    result = entries.to_format(result, format or result.format)
    if not entries.is_sparse(source) and not _jax.is_concrete(dense):
        return remembering(jnp.asarray(dense), result)
    return result.copy() if copy else result
