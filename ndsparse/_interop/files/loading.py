"""Giving what was read the rows, dtype, format and split that `load` was asked for."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.canonical import to_device
from ndsparse._core.validation import (
    as_indices,
    checked_cast,
    index_dtype_for,
    refuse_narrowing_on_a_cluster,
    requested_dtype,
)
from ndsparse._interop.files import (
    chunked,
    splits,
    stores,
)
from ndsparse._interop.files.errors import reading_from
from ndsparse._interop.files.levels import Stored
from ndsparse._ops.building.asarray import asarray


def _narrowed(a: SparseArray, named: Any) -> SparseArray:
    """An array that was read in 64-bit mode, with its values in the dtype that the user named."""
    dtype = requested_dtype(named)
    index_dtype = index_dtype_for((*a._sparse_shape, a.nse), a.indices.dtype)
    buffers = jax.tree.map(_jax.to_host, a._buffers)
    buffers = buffers.map_values(lambda x: checked_cast(x, dtype, may_underflow=dtype == named))
    buffers = buffers.map_structure(lambda x: as_indices(x, index_dtype))
    return a._wrap(jax.tree.map(to_device, buffers), a._sparse_shape)


def _bounds(rows: slice | range, length: int) -> tuple[int, int, int]:
    """The first row, the one after the last, and the step through those between."""
    chosen = range(length)[rows.start : rows.stop : rows.step]
    if not chosen:
        return 0, 0, 1
    return min(chosen[0], chosen[-1]), max(chosen[0], chosen[-1]) + 1, chosen.step


def require_rows(rows: Any) -> None:
    if not isinstance(rows, slice | range):
        raise TypeError(f"rows= takes slice(start, stop) or a range, got {type(rows).__name__}")
    if isinstance(rows, range) and min(rows.start, rows.stop) < 0:
        raise ValueError(f"rows={rows} has a negative end: a slice counts from the last row")
    _bounds(rows, 0)


@dataclasses.dataclass(frozen=True)
class Request:
    """What the caller wants of an array. It travels with the tasks of a Dask array."""

    shape: tuple[int, ...] | None
    dtype: Any
    format: str | None
    n_batch: int | None
    n_dense: int | None

    def require_shape(self, shape: tuple[int, ...]) -> None:
        if self.shape is not None and self.shape != shape:
            raise ValueError(f"it holds shape {shape}, not {self.shape}: omit shape=")

    def typed(self, read: Callable[[], SparseArray]) -> SparseArray:
        if self.dtype is None:
            return read()
        with jax.enable_x64(True):
            result = read()
        return _narrowed(result, self.dtype)

    def rows_of(self, stored: Stored, rows: slice | range) -> SparseArray:
        """The rows in the split that was saved, unless another is asked for."""
        self.require_shape(stored.shape)
        start, stop, step = _bounds(rows, stored.shape[0])
        result = self.typed(lambda: stored.read(start, stop))
        result = result if step == 1 else result[::step]
        if self.n_batch is None and self.n_dense is None:
            result = splits.restored(result, stored.mark, self.format)
        return result

    def arranged(self, a: SparseArray) -> SparseArray:
        return asarray(a, format=self.format, n_batch=self.n_batch, n_dense=self.n_dense)


def _read_chunk(
    place: stores.Place, identity: Any, request: Request, is_x64: bool, rows: range
) -> SparseArray:
    def read(stored: Stored) -> SparseArray:
        if stores.identity_of(stored) != identity:
            raise ValueError("it was replaced after load(chunks=) opened it: load it again")
        return request.rows_of(stored, rows)

    # A worker has settings of its own.
    with jax.enable_x64(is_x64):
        with reading_from(place):
            result = stores.with_stored(place, read)
        result = request.arranged(result)
    refuse_narrowing_on_a_cluster(result.dtype)
    return result


def lazily(place: stores.Place, request: Request, rows: slice | range, chunks: Any) -> Any:
    def describe(stored: Stored) -> tuple[Any, ...]:
        request.require_shape(stored.shape)
        return stored.shape, stored.count, stores.identity_of(stored)

    with reading_from(place):
        shape, count, identity = stores.with_stored(place, describe)
    # The array may grow while its chunks are read.
    request = dataclasses.replace(request, shape=None)
    read = functools.partial(_read_chunk, place, identity, request, jax.enable_x64.value)
    chosen = range(shape[0])[rows.start : rows.stop : rows.step]
    return chunked.from_reader(read, chosen, chunks, count / max(shape[0], 1))
