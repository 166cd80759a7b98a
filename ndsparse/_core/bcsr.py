"""The batched compressed-row format."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from ndsparse import _jax
from ndsparse._core import canonical, plain, validation
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import checked_data, counted_from_zero
from ndsparse._core.checks import depending_on, require
from ndsparse._core.operation import operation
from ndsparse._core.storage import Buffers, register_format
from ndsparse._core.strays import with_checked_rows
from ndsparse._core.tangents import refuse_placeholder


class BCSR(SparseArray):
    """A sparse array with two sparse axes, stored row by row.

    The columns of each row are sorted and duplicates summed. The capacity `nse` does not change.

    Args:
        args: `(data, indices, indptr)`, shaped `(*batch, nse, *dense)`, `(*batch, nse)` and
            `(*batch, rows + 1)`. Entries past `indptr[..., -1]` are padding. A batch axis of size 1
            in `indices` and `indptr` shares one pattern along that axis.
        shape: the shape of the whole array.
        indices_sorted: with `unique_indices`, a promise that spares traced indices the sort and
            the check.
        unique_indices: see `indices_sorted`.
        index_base: 1 for buffers that count from one, as in Julia and Fortran.
        check: if false, traced buffers are trusted, and need no run-time check.

    >>> BCSR(([2.0, 4.0], [1, 0], [0, 1, 2]), shape=(2, 2)).todense().tolist()
    [[0.0, 2.0], [4.0, 0.0]]
    """

    format = "bcsr"
    _index_rank = 1

    @operation
    def __new__(
        cls,
        args: Sequence[ArrayLike],
        *,
        shape: Sequence[int],
        indices_sorted: bool = False,
        unique_indices: bool = False,
        index_base: int = 0,
        check: bool = True,
    ) -> "BCSR":
        data, indices, indptr = validation.unpack_buffers(cls, args, ("data", "indices", "indptr"))
        shape = validation.as_shape(shape)
        in_order = indices_sorted and unique_indices
        is_trusted = in_order or not check
        indices, indptr = checked_structure(indices, indptr, shape, index_base, is_trusted)
        n_batch = indptr.ndim - 1
        extents = shape[n_batch : n_batch + 2]
        data = checked_data(data, shape[:n_batch], indices.shape[-1], shape[n_batch + 2 :])
        if _jax.is_concrete(indices, indptr):
            in_order = canonical.rows_are_canonical(*map(_jax.to_host, (indices, indptr)))
        if not in_order:
            pairs = canonical.decompress(indices, indptr, extents=extents)
            data, pairs = canonical.canonicalize(data, pairs, extents)
            indices, indptr = canonical.compress(pairs, extents=extents)
        data, indices, indptr = map(canonical.to_device, (data, indices, indptr))
        return cls._wrap(Buffers(data, indices, indptr), extents)

    @property
    def indptr(self) -> jax.Array:
        """Where each row starts, and the last one ends: `(*batch, rows + 1)`."""
        return refuse_placeholder(self._buffers.indptr)

    @classmethod
    def from_bcoo(cls, arr: SparseArray) -> "BCSR":
        """Convert a BCOO that has two sparse axes."""
        return arr.to_bcsr()


class _SharedBCSR(BCSR):
    """A BCSR whose indices and indptr have size 1 along some batch axis."""


register_format(BCSR, _SharedBCSR)


def checked_structure(
    indices: Any, indptr: Any, shape: tuple[int, ...], index_base: int = 0, is_trusted: bool = False
) -> tuple[Any, Any]:
    """`indices` and `indptr` of one kernel dtype and one batch shape, counted from zero.

    Buffers that would lose an entry raise, unless they are traced and trusted.
    """
    indices, indptr = validation.as_buffer(indices), validation.as_buffer(indptr)
    n_batch = indptr.ndim - 1
    if not (0 <= n_batch <= len(shape) - 2 and indices.ndim == indptr.ndim):
        raise ValueError(
            f"indices of shape {indices.shape} and indptr of shape {indptr.shape} do not fit an "
            f"array of shape {shape}: they must be (*batch, nse) and (*batch, rows + 1)"
        )
    batch, nse = shape[:n_batch], indices.shape[-1]
    validation.check_buffer_shape("indices", indices.shape, batch, (nse,))
    validation.check_buffer_shape("indptr", indptr.shape, batch, (shape[n_batch] + 1,))
    sizes = (*shape[n_batch : n_batch + 2], nse)
    dtype = max(
        validation.index_dtype_for(sizes, x.dtype)
        for x in (indices, indptr)
        if x.size or x is indptr
    )
    indices = validation.as_indices(indices, dtype, "column index")
    indptr = validation.as_indices(indptr, dtype, "indptr value")
    if indices.shape[:-1] != indptr.shape[:-1]:
        own = np.broadcast_shapes(indices.shape[:-1], indptr.shape[:-1])
        spread = lambda x: plain.broadcast_to(x, shape=(*own, x.shape[-1]))
        indices, indptr = spread(indices), spread(indptr)
    if index_base != 0:
        indices, indptr = _rebased(indices, indptr, index_base)
    if is_trusted and not _jax.is_concrete(indices, indptr):
        return indices, indptr
    return with_checked_rows(indices, indptr, sizes[1])


def _rebased(indices: Any, indptr: Any, index_base: int) -> tuple[Any, Any]:
    indptr = counted_from_zero(indptr, index_base, "indptr value")
    ok = require(indptr[..., 0] == 0, "with index_base=1, indptr must start at 1")
    padding = np.arange(indices.shape[-1]) >= indptr[..., -1:]
    indices = counted_from_zero(indices, index_base, "column index", padding)
    return indices, depending_on(ok, indptr)
