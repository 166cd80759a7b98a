"""pydata's coordinate format."""

from collections.abc import Iterable, Mapping, Sized
from typing import Any, Self

import jax
import numpy as np

import ndsparse
from ndsparse._core.validation import as_shape
from ndsparse.pydata import _held
from ndsparse.pydata._base import ALIAS, SparseArray, sparse_operand
from ndsparse.pydata._buffers import Buffered, Buffers, buffer
from ndsparse.pydata._held import Held, in_64_bits


def checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        return as_shape(shape)
    except TypeError as error:
        raise ValueError(f"shape must be an integer or a tuple of them, got {shape!r}") from error


def _from_coords(coords: Any, data: Any, shape: Any, fill: Any) -> Held:
    coords, data = np.asarray(coords), np.asarray(data)
    if data.ndim > 1:
        raise ValueError(f"data must be a scalar or 1-dimensional, got shape {data.shape}")
    coords = coords[None] if coords.ndim == 1 else coords
    if shape is None and not coords.size:
        raise ValueError("without entries, the shape must be given")
    shape = checked_shape(coords.max(1).astype(np.int64) + 1 if shape is None else shape)
    if not coords.size:
        coords = np.empty((len(shape), 0 if shape else data.size), np.intp)
    if coords.ndim != 2 or len(coords) != len(shape):
        raise ValueError(f"coords of shape {coords.shape} must have a row for each axis of {shape}")
    data = data if data.ndim else np.full(coords.shape[1], data)
    if len(data) != coords.shape[1]:
        raise ValueError(f"data has length {len(data)}, but there are {coords.shape[1]} coords")
    return _held.from_entries(coords, data, shape, fill)


def _from_iter(x: Any, shape: Any, fill: Any, dtype: Any = None) -> Held:
    items = list(x.items() if isinstance(x, Mapping) else x)
    if len(items) == 2 and np.iterable(items[1]) and all(map(np.iterable, items[1])):
        data, coords = items
    elif all(isinstance(item, Sized) and len(item) == 2 for item in items):
        coords, data = np.array([cell for cell, _ in items]).T, [value for _, value in items]
    else:
        raise ValueError("expected a dict, pairs of (coordinates, value), or (data, coords)")
    return _from_coords(
        coords, np.asarray(data, dtype), () if shape is None and not items else shape, fill
    )


def _from_anything(x: Any, shape: Any, fill: Any) -> Held:
    if hasattr(x, "shape") and shape is not None:
        raise ValueError(f"a {type(x).__name__} has its own shape: leave shape out")
    if ndsparse.issparse(x):
        a = sparse_operand(x)
        return a if fill is None else _held.with_fill(a, fill)
    if isinstance(x, np.ndarray | jax.Array) or np.isscalar(x):
        return _held.from_dense(np.asanyarray(x), fill)
    if isinstance(x, Iterable):
        return _from_iter(x, shape, fill)
    raise NotImplementedError(f"cannot make a sparse array from a {type(x).__name__}")


class COO(Buffered):
    """An array that lists its entries: `coords` is `(ndim, nnz)`, and lines up with `data`.

    Args:
        coords: the coordinates. Without `data`, a dense or sparse array, or what `from_iter` takes.
        data: the values, or one for all.
        shape: of the array.
        has_duplicates: unused, as duplicates are always summed.
        sorted: unused, as entries are always sorted.
        prune: drop the entries that equal the fill value.
        cache: unused.
        fill_value: of the absent cells.
        idx_dtype: of `coords`.
    """

    __module__ = ALIAS
    format = "coo"
    coords = buffer("coords")

    @in_64_bits
    def __init__(
        self,
        coords: Any,
        data: Any = None,
        shape: Any = None,
        has_duplicates: bool = True,
        sorted: bool = False,
        prune: bool = False,
        cache: bool = False,
        fill_value: Any = None,
        idx_dtype: Any = None,
    ) -> None:
        if data is None:
            a = _from_anything(coords, shape, fill_value)
        elif isinstance(coords, SparseArray):
            raise ValueError("a sparse array has its own values: leave data out")
        else:
            a = _from_coords(coords, data, shape, fill_value)
        self._array = _held.pruned(a) if prune else a
        self._with_index_dtype(idx_dtype, max(a.shape, default=0))

    def _list(self, a: Held) -> Buffers:
        return {"coords": _held.coords_of(a), "data": _held.values_of(a)}

    def _read(self, buffers: Buffers, shape: tuple[int, ...], fill: Any) -> Held:
        return _from_coords(buffers["coords"], buffers["data"], shape, fill)

    @classmethod
    def from_numpy(cls, x: Any, fill_value: Any = None, idx_dtype: Any = None) -> Self:
        """Store the cells that differ from `fill_value`."""
        return cls(np.asanyarray(x), fill_value=fill_value, idx_dtype=idx_dtype)

    @classmethod
    def from_scipy_sparse(cls, x: Any, /, *, fill_value: Any = None) -> Self:
        return cls(x.tocoo(), fill_value=fill_value)

    @classmethod
    @in_64_bits
    def from_iter(
        cls, x: Any, shape: Any = None, fill_value: Any = None, dtype: Any = None
    ) -> Self:
        """From `{(i, j): value}`, from pairs `((i, j), value)`, or `(data, (rows, columns))`."""
        return cls._holding(_from_iter(x, shape, fill_value, dtype))

    @classmethod
    def from_nodes(cls, nodes: Any) -> Self:
        return cls(
            nodes["coords"], nodes["data"], nodes["shape"], fill_value=nodes["fill_value"][()]
        )

    def linear_loc(self) -> np.ndarray:
        """The position of each entry in the flattened array."""
        return (
            np.ravel_multi_index(tuple(self.coords), self.shape)
            if self.ndim
            else np.empty(0, np.intp)
        )

    def enable_caching(self) -> None:
        """Does nothing: results are not kept."""


def as_coo(x: Any, shape: Any = None, fill_value: Any = None, idx_dtype: Any = None) -> COO:
    """`COO(x)`, or `x` itself if it is one."""
    if hasattr(x, "fill_value") and fill_value is not None:
        raise ValueError(f"a {type(x).__name__} has its own fill value: leave fill_value out")
    if isinstance(x, COO) and shape is None:
        return x
    return COO(x, shape=shape, fill_value=fill_value, idx_dtype=idx_dtype)


def asCOO(x: Any, name: str = "asCOO", check: bool = True) -> COO:
    """`as_coo`, which with `check` refuses a dense array."""
    if check and not ndsparse.issparse(x):
        raise ValueError(f"{name} takes a sparse array, or its result would be dense: use NumPy's")
    return as_coo(x)
