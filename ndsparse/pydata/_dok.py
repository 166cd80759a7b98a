"""pydata's dictionary of keys, for building an array by assignment."""

from typing import Any, Self

import numpy as np

from ndsparse.pydata import _held
from ndsparse.pydata._base import ALIAS, SparseArray
from ndsparse.pydata._coo import COO, checked_shape
from ndsparse.pydata._held import Held, in_64_bits


def _inside(index: Any, size: int) -> np.ndarray:
    """Positions along one axis, counted from its start."""
    index = np.asarray(index)
    if index.dtype == bool and index.shape == (size,):
        return np.flatnonzero(index)
    if index.size and index.dtype.kind not in "iu":
        raise IndexError(f"indices must be integers or slices, got {index!r}")
    if index.size and not -size <= int(index.min()) <= int(index.max()) < size:
        raise IndexError(f"index {index} is out of bounds for an axis of size {size}")
    return index.astype(np.intp) % max(size, 1)


def _cells(key: tuple[Any, ...], shape: tuple[int, ...]) -> list[np.ndarray]:
    """The coordinates that `key` selects, each in the shape of the selection."""
    gap = next((i for i, x in enumerate(key) if x is ...), len(key))
    before, after = key[:gap], key[gap + 1 :]
    if (missing := len(shape) - len(before) - len(after)) < 0:
        raise IndexError(f"too many indices for shape {shape}")
    pairs = list(zip((*before, *[slice(None)] * missing, *after), shape, strict=True))
    columns = [
        np.arange(*x.indices(n)) if isinstance(x, slice) else _inside(x, n) for x, n in pairs
    ]
    sliced = [i for i, (x, _) in enumerate(pairs) if isinstance(x, slice)]
    if sliced and any(x.ndim for i, x in enumerate(columns) if i not in sliced):
        raise NotImplementedError("assignment takes lists of indices or slices, not both")
    for axis, grid in zip(sliced, np.ix_(*(columns[i] for i in sliced)), strict=True):
        columns[axis] = grid
    try:
        return list(np.broadcast_arrays(*columns))
    except ValueError as error:
        raise IndexError("the lists of indices must have one length") from error


class DOK(SparseArray):
    """An array whose `data` is a dict from coordinates to values. Each operation converts it.

    Args:
        shape: of the array, or a dense or sparse array to copy.
        data: the first entries.
        dtype: by default that of `data`, or float64.
        fill_value: of the absent cells.
    """

    __module__ = ALIAS
    format = "dok"
    data: dict[tuple[int, ...], Any]

    @in_64_bits
    def __init__(
        self, shape: Any, data: Any = None, dtype: Any = None, fill_value: Any = None
    ) -> None:
        if hasattr(shape, "shape") and not isinstance(shape, np.integer):
            self._array = COO(shape)._array
            return
        if data is not None and not isinstance(data, dict):
            raise ValueError(f"data must be a dict, got {type(data).__name__}")
        if dtype is None and data:
            dtype = np.result_type(*{np.asarray(value).dtype for value in data.values()})
        self.shape, self.dtype, self.data = checked_shape(shape), np.dtype(dtype), {}
        self.fill_value = self.dtype.type(0 if fill_value is None else fill_value)
        for key, value in (data or {}).items():
            self[key] = value

    @property
    def _array(self) -> Held:
        return COO.from_iter(self.data, self.shape, self.fill_value, self.dtype)._array

    @_array.setter
    def _array(self, a: Held) -> None:
        self.shape, self.dtype, self.fill_value = a.shape, a.dtype, _held.fill_of(a)
        cells = map(tuple, _held.coords_of(a).T.tolist())
        self.data = dict(zip(cells, _held.values_of(a), strict=True))

    @property
    def nnz(self) -> int:
        return len(self.data)

    def _one_cell(self, key: tuple[Any, ...]) -> tuple[int, ...] | None:
        """The dict's key, if `key` names a single cell inside the array."""
        if len(key) != self.ndim or not all(
            type(i) is int or isinstance(i, np.integer) for i in key
        ):
            return None
        pairs = list(zip(map(int, key), self.shape, strict=True))
        return tuple(i % n for i, n in pairs) if all(-n <= i < n for i, n in pairs) else None

    def __getitem__(self, key: Any) -> Any:
        cell = self._one_cell(key if isinstance(key, tuple) else (key,))
        return super().__getitem__(key) if cell is None else self.data.get(cell, self.fill_value)

    def __setitem__(self, key: Any, value: Any) -> None:
        key = key if isinstance(key, tuple) else (key,)
        values = np.asarray(
            value.todense() if isinstance(value, SparseArray) else value, self.dtype
        )
        if not values.ndim and (cell := self._one_cell(key)) is not None:
            cells: Any = [cell]
        else:
            columns = _cells(key, self.shape)
            values = np.broadcast_to(values, columns[0].shape if columns else ())
            cells = zip(*(x.ravel().tolist() for x in columns), strict=True) if columns else [()]
        values = values.ravel()
        stays = _held.needs_entry(values, self.dtype.type(self.fill_value))
        for cell, number, is_entry in zip(cells, values, stays, strict=True):
            if is_entry:
                self.data[cell] = number
            else:
                self.data.pop(cell, None)

    @classmethod
    def from_coo(cls, x: COO) -> Self:
        return cls(x)

    @classmethod
    def from_numpy(cls, x: Any) -> Self:
        return cls(np.asanyarray(x))

    @classmethod
    def from_scipy_sparse(cls, x: Any, /, *, fill_value: Any = None) -> Self:
        return cls(COO.from_scipy_sparse(x, fill_value=fill_value))

    def to_coo(self) -> COO:
        return self.asformat("coo")
