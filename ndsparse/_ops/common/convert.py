"""Between sparse arrays, dense arrays and SciPy."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from ndsparse import _jax
from ndsparse._core import canonical, validation
from ndsparse._core.array import SparseArray
from ndsparse._core.base import JAXSparse
from ndsparse._core.bcoo import BCOO, coo
from ndsparse._core.bcsr import BCSR
from ndsparse._core.capacity import affordable, choose_capacity
from ndsparse._core.checks import depending_on
from ndsparse._core.operation import operation
from ndsparse._core.pattern import class_of
from ndsparse._core.storage import Buffers
from ndsparse._kernels.dense_marker import mark_dense
from ndsparse._kernels.kernel import map_batch
from ndsparse._kernels.structure.compact import find_true
from ndsparse._kernels.structure.coordinates import unravel_coordinates
from ndsparse._kernels.structure.fused import lay_out_rows
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common import entries
from ndsparse._ops.common.converted import with_dense_derivative
from ndsparse._ops.common.split import update_layout, widen
from ndsparse._run import staged


def _laid_out(a: SparseArray) -> jax.Array:
    if a.n_sparse == 0:
        return a.data.squeeze(a.n_batch)
    if a.size == 0:
        return jnp.zeros(a.shape, a.dtype)
    if a.format == "bcsr" and a._fill is None and a.n_dense == 0 and a.dtype.kind == "f":
        return lay_out_rows(a.indices, a._buffers.indptr, a.data, columns=a.shape[-1])[0]

    def scatter(data: jax.Array, fill: jax.Array, *position: jax.Array) -> jax.Array:
        dense = jnp.full(a.shape[a.n_batch :], fill)
        options: Any = {"mode": "drop", "wrap_negative_indices": False}
        if a._fill is None and a.dtype != bool:
            # Adding has a far cheaper derivative than setting.
            return dense.at[position].add(data, **options)
        return dense.at[position].set(data, **options)

    fill = jnp.broadcast_to(a.fill_value, a._batch_shape)
    return map_batch(scatter, a.n_batch)(a.data, fill, *entries.coordinates(a))


_todense = staged(lambda a, *, axes: _laid_out(a).transpose(axes))


@operation
@with_dense_derivative
def todense(arr: Any) -> jax.Array:
    """Every cell of a sparse array, as a JAX array. Anything else goes to `jnp.asarray`.

    >>> todense(BCOO.fromdense(jnp.arange(3))).tolist()
    [0, 1, 2]
    """
    if isinstance(arr, jax.Array):
        return mark_dense(arr)
    if not isinstance(arr, SparseArray):
        if scipy.sparse.issparse(arr):
            arr = validation.as_values(arr.toarray())
        elif type(arr) is np.ndarray and arr.dtype.kind in "iufc":
            arr = validation.as_values(arr, may_underflow=True)
        return arr.todense() if isinstance(arr, JAXSparse) else mark_dense(jnp.asarray(arr))
    if arr.size * arr.dtype.itemsize >= 2**48:
        raise MemoryError(f"an array of shape {arr.shape} is too large to make dense")
    if (known := arr._base._looked_up) and known[0] is arr._base.data:
        return known[1]().transpose(arr._base_axes)
    return _todense(arr._base, axes=arr._base_axes)


@staged(at_once=True)
def _nonzero_blocks(x: jax.Array, *, n_batch: int, n_dense: int) -> tuple[jax.Array, jax.Array]:
    nonzero = (x != 0).any(range(x.ndim - n_dense, x.ndim))
    nonzero = nonzero.reshape(*x.shape[:n_batch], math.prod(nonzero.shape[n_batch:]))
    return nonzero, nonzero.sum(-1, validation.index_dtype_for(nonzero.shape[-1:]))


@staged(at_once=True)
def _gather_blocks(
    x: jax.Array, nonzero: jax.Array, ok: Any, *, n_dense: int, nse: int, dtype: Any, format: str
) -> SparseArray:
    *batch, cells = nonzero.shape
    extents = x.shape[len(batch) : x.ndim - n_dense]
    wide = validation.index_dtype_for([cells], dtype)
    (source,) = find_true(depending_on(ok, nonzero), size=nse, dtype=wide)
    data = take_entries(x.reshape(*batch, cells, *x.shape[x.ndim - n_dense :]), source)
    indices = entries.pack(unravel_coordinates(source, extents), source < cells, extents)
    return entries.to_format(coo(data, indices.astype(dtype), extents), format)


@operation
def fromdense(
    mat: Any,
    format: str = "bcoo",
    nse: int | None = None,
    index_dtype: Any = np.int32,
    n_batch: int = 0,
    n_dense: int = 0,
) -> SparseArray:
    x = validation.as_values(mat)
    validation.check_split(x.ndim, n_batch, n_dense)
    extents = x.shape[n_batch : x.ndim - n_dense]
    class_of(format, len(extents))
    if not extents:
        return entries.whole(jnp.asarray(x), n_batch)
    nonzero, counts = _nonzero_blocks(x, n_batch=n_batch, n_dense=n_dense)
    cells = math.prod(extents)
    ask = None if affordable(x.size, 0) else "pass nse= to fromdense"
    nse, ok = choose_capacity(counts, nse, bound=cells, what="fromdense", ask=ask)
    dtype = validation.index_dtype_for((*extents, nse), index_dtype)
    return _gather_blocks(x, nonzero, ok, n_dense=n_dense, nse=nse, dtype=dtype, format=format)


def store_every_cell(x: Any, model: SparseArray) -> SparseArray:
    """A dense array in the split of `model`. Zeros are stored too, so they keep their gradient."""
    result = entries.whole(jnp.asarray(x), model.n_batch)
    return entries.like(model, widen(result, model.n_batch, model.n_dense))


@operation
def from_scipy(
    mat: Any, format: str = "bcoo", index_dtype: Any = None, n_batch: int = 0, n_dense: int = 0
) -> SparseArray:
    if not scipy.sparse.issparse(mat):
        raise TypeError(f"expected a SciPy sparse array, got {type(mat).__name__}: use fromdense")
    validation.check_split(mat.ndim, n_batch, n_dense)
    class_of(format, mat.ndim - n_batch - n_dense)
    dtype = validation.index_dtype_for((*mat.shape, mat.nnz), index_dtype or np.int32)
    narrow = lambda indices: validation.as_indices(indices, dtype)
    if mat.format == "csr" and mat.ndim == 2 and format == "bcsr":
        return BCSR((mat.data, narrow(mat.indices), narrow(mat.indptr)), shape=mat.shape)
    if hasattr(mat, "check_format"):
        # SciPy's own conversions trust the indices, and crash on bad ones.
        mat = mat.copy()
        mat.check_format(full_check=True)
    mat = scipy.sparse.coo_array(mat)
    result = BCOO((mat.data, narrow(np.stack(mat.coords, -1))), shape=mat.shape)
    if format == "bcsr" and mat.ndim == 2:
        # On the host, so that loading many small graphs compiles nothing.
        rows, columns = _jax.to_host(result.indices).T
        indptr = np.searchsorted(rows, np.arange(mat.shape[0] + 1)).astype(dtype)
        buffers = Buffers(result.data, columns, indptr).map_structure(canonical.to_device)
        return BCSR._wrap(buffers, mat.shape)
    return entries.to_format(update_layout(result, n_batch, n_dense, None), format)
