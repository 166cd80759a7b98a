"""Anything array-like as a sparse array."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._core.validation import index_dtype_for
from ndsparse._ops.common import entries
from ndsparse._ops.common.convert import fromdense
from ndsparse._ops.common.operands import as_operand
from ndsparse._ops.common.split import update_layout, with_index_dtype
from ndsparse._ops.elementwise import ufuncs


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

    Args:
        obj: a dense array, nested lists, or a sparse array of ndsparse, SciPy, pydata `sparse`,
            torch or `jax.experimental.sparse`. A sparse one is never made dense.
        dtype: the dtype of the values.
        format: "bcoo" or "bcsr".
        n_batch: the number of batch axes.
        n_dense: the number of dense axes.
        nse: the capacity; too small a one raises.
        index_dtype: the narrowest dtype for the indices.
        copy: if true, share no memory with `obj`, so that a torch tensor can be written to later.

    >>> asarray([[0, 1], [2, 0]], format="bcsr")
    BCSR(int32[2, 2], stored=2, nse=2, n_batch=0, n_dense=0, 28 B)
    """
    holds_integers = isinstance(obj, np.ndarray) and obj.dtype.kind in "iu"
    if holds_integers and dtype is not None and jnp.issubdtype(dtype, jnp.inexact):
        # They need not fit 32 bits on their way.
        obj = obj.astype(dtype)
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
    result = result if dtype is None else ufuncs.astype(result, dtype)
    result = entries.to_format(result, format or result.format)
    # The copy must be over before the caller writes to `obj`.
    return jax.block_until_ready(jax.tree.map(jnp.copy, result)) if copy else result
