"""Sparse arrays as NumPy lists of entries, which other libraries and file formats understand.

Nothing here compiles a program, so converting many arrays of different sizes stays quick.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ndsparse import _jax
from ndsparse._core import validation
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import BCOO
from ndsparse._core.bcsr import BCSR
from ndsparse._core.storage import Buffers
from ndsparse._run import staged


class Entries(NamedTuple):
    """One vector of coordinates for each leading axis, and the values `(n, *other axes)`."""

    coords: Sequence[np.ndarray]
    values: np.ndarray

    def coordinate_rows(self) -> np.ndarray:
        """The coordinates as one int64 array `(axes, n)`."""
        return np.array(self.coords, np.int64).reshape(len(self.coords), len(self.values))


def joined(parts: Sequence[Entries]) -> Entries:
    """The entries of one or more parts, end to end."""
    if len(parts) == 1:
        return parts[0]
    coords = [np.concatenate(columns) for columns in zip(*(x.coords for x in parts), strict=True)]
    return Entries(coords, np.concatenate([x.values for x in parts]))


def is_builtin(dtype: np.dtype) -> bool:
    """False for bfloat16 and its kin. `dtype.isbuiltin` is also 0 for any unpickled dtype."""
    return np.dtype(dtype.type).isbuiltin == 1


def require_concrete(a: SparseArray, what: str) -> None:
    if not isinstance(a, SparseArray):
        raise TypeError(f"{what} takes a BCOO or BCSR, got {type(a).__name__}: use asarray first")
    if not _jax.is_concrete(a):
        raise TypeError(f"{what} needs actual values: call it outside jit, vmap and grad")


def stored_mask(a: SparseArray) -> np.ndarray:
    """`(*batch, nse)`: false in the padding."""
    if isinstance(a, BCSR):
        stored = np.arange(a.nse) < _jax.to_host(a.indptr)[..., -1:]
    else:
        indices = _jax.to_host(a.indices)
        stored = np.ones(indices.shape[:-1], bool)
        for axis, extent in enumerate(a._sparse_shape):
            stored &= (indices[..., axis] >= 0) & (indices[..., axis] < extent)
    return np.broadcast_to(stored, (*a._batch_shape, a.nse))


def for_each_element(a: SparseArray, buffer: Any) -> np.ndarray:
    """An index buffer with the full batch shape, even if the pattern is shared."""
    return np.broadcast_to(_jax.to_host(buffer), a._batch_shape + buffer.shape[a.n_batch :])


def blocks_of(a: SparseArray) -> Entries:
    """The entries over the batch and sparse axes. Without batch axes, views of the buffers."""
    stored = stored_mask(a)
    chosen: Any = stored if a.n_batch else slice(np.count_nonzero(stored))
    indices = for_each_element(a, a.indices)[chosen]
    if isinstance(a, BCSR):
        lengths = np.diff(for_each_element(a, a.indptr))
        rows = np.broadcast_to(np.arange(lengths.shape[-1], dtype=indices.dtype), lengths.shape)
        sparse = [np.repeat(rows, lengths.ravel()), indices]
    else:
        sparse = list(indices.T)
    batch = np.nonzero(stored)[:-1] if a.n_batch else ()
    return Entries([*batch, *sparse], _jax.to_host(a.data)[chosen])


def entries_of(a: SparseArray) -> Entries:
    """The entries over all axes, in row-major order. Every cell of a dense block is one."""
    coords, values = blocks_of(a)
    if not a.n_dense:
        return Entries(coords, values)
    block = math.prod(a._dense_shape)
    inner = np.indices(a._dense_shape).reshape(a.n_dense, block)
    outer = [np.repeat(column, block) for column in coords]
    return Entries([*outer, *np.tile(inner, len(values))], values.reshape(-1))


def is_csr_matrix(a: SparseArray) -> bool:
    return isinstance(a, BCSR) and a.ndim == 2


def csr_buffers(a: SparseArray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Views of the data, indices and indptr of a BCSR matrix, without the padding."""
    data, indices, indptr = map(_jax.to_host, (a.data, a.indices, a._buffers.indptr))
    return data[: indptr[-1]], indices[: indptr[-1]], indptr


def single_fill(a: SparseArray, target: str) -> Any:
    """The fill value, for a `target` that holds one for the whole array."""
    fills = _jax.to_host(a.fill_value).ravel()
    if not fills.size or not a.n_sparse:
        return a.dtype.type(0)
    if not ((fills == fills[0]) | ((fills != fills) & (fills[0] != fills[0]))).all():
        raise ValueError(
            f"{target} holds one fill value, but those of the batch elements differ: convert the "
            "elements one by one, or make them equal with A.with_fill(value)"
        )
    return fills[0]


def require_zero_fill(a: SparseArray, target: str) -> None:
    fills = _jax.to_host(a.fill_value)
    if a.n_sparse and (fills != 0).any():
        raise ValueError(
            f"{target} has no fill value, but absent entries here read {fills[fills != 0][0]}: "
            "A.with_fill(None) makes them zero; to_pydata() and .npz files keep the fill value"
        )


def check_inside(coords: Sequence[np.ndarray], shape: Sequence[int], base: int = 0) -> None:
    """The BCOO constructor would take a stray coordinate for padding, and so lose its entry."""
    for axis, (column, size) in enumerate(zip(coords, shape, strict=False)):
        if column.size and not 0 <= int(column.min()) <= int(column.max()) < size:
            entry = np.flatnonzero((column < 0) | (column >= size))[0]
            raise ValueError(
                f"entry {entry + base} has index {int(column[entry]) + base} on an axis of size "
                f"{size} (axis {axis}): indices run from {base} to {size - 1 + base}"
            )


def from_entries(
    coords: Sequence[np.ndarray], values: Any, shape: Any, fill: Any = 0, *, base: int = 0
) -> SparseArray:
    """A BCOO from entries in any order. Messages count from `base`, as the source does."""
    shape = validation.as_shape(shape)
    if any(column.shape != values.shape[:1] or column.dtype.kind not in "iu" for column in coords):
        raise ValueError(f"{len(values)} values need as many integer indices along each axis")
    check_inside(coords, shape, base)
    dtype = validation.index_dtype_for((*shape[: len(coords)], len(values)))
    indices = np.empty((len(values), len(coords)), dtype)
    for axis, column in enumerate(coords):
        indices[:, axis] = column
    if not len(coords) and not len(values):
        return BCOO(
            (np.full((1, *shape), fill, values.dtype), np.empty((1, 0), dtype)), shape=shape
        )
    return with_nonzero_fill(BCOO((values, indices), shape=shape), fill)


def with_nonzero_fill(a: SparseArray, fill: Any) -> SparseArray:
    return a if fill == 0 or not a.n_sparse else a.with_fill(validation.as_values(fill))


def _rise_inside_rows(indices: np.ndarray, indptr: np.ndarray, columns: int) -> bool:
    """In one pass: of rows that rise, only the ends can lie outside."""
    is_filled = indptr[1:] > indptr[:-1]
    firsts, lasts = indptr[:-1][is_filled], indptr[1:][is_filled] - 1
    rises = indices[1:] > indices[:-1]
    rises[lasts[:-1]] = True
    return bool(rises.all() and (indices[firsts] >= 0).all() and (indices[lasts] < columns).all())


def from_csr(
    data: Any, indices: np.ndarray, indptr: np.ndarray, shape: Any, *, is_given_away: bool = False
) -> SparseArray:
    """A BCSR from host indices, in the narrowest index dtype that holds it.

    `is_given_away` spares the copies for a matrix with sound pointers, whose buffers fit and have
    no other owner.
    """
    n_batch = indptr.ndim - 1
    dtype = validation.index_dtype_for((*shape[n_batch : n_batch + 2], indices.shape[-1]))
    if (indptr[..., -1] != indices.shape[-1]).any():
        raise ValueError(f"the row pointers must end at the {indices.shape[-1]} stored entries")
    if (indices.size and indices.dtype.kind not in "iu") or indptr.dtype.kind not in "iu":
        raise ValueError(f"indices must be integers, got {indices.dtype} and {indptr.dtype}")
    indices, indptr = (validation.as_indices(x, dtype) for x in (indices, indptr))
    if is_given_away and _rise_inside_rows(indices, indptr, shape[1]):
        buffers = Buffers(validation.as_values(data), indices, indptr)
        return BCSR._wrap(staged(jax.device_put, compile=False)(buffers), tuple(shape))
    return BCSR((data, indices, indptr), shape=shape)


def expand_pointers(pointers: np.ndarray, parents: int, children: int) -> np.ndarray:
    """For each of `children` entries, the one of `parents` compressed rows that holds it."""
    lengths: Any = np.diff(pointers.astype(np.int64, casting="same_kind"))
    if (
        len(lengths) != parents
        or pointers[0] != 0
        or pointers[-1] != children
        or (lengths < 0).any()
    ):
        raise ValueError(f"expected {parents + 1} pointers that rise from 0 to {children}")
    return np.repeat(np.arange(parents), lengths)
