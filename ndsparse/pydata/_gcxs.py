"""pydata's compressed format: CSR whose rows run over some axes, and columns over the rest."""

import math
from typing import Any, Self

import numpy as np
import scipy.sparse
from numpy.lib.array_utils import normalize_axis_tuple

from ndsparse._core import validation
from ndsparse._interop.pydata import from_gcxs
from ndsparse.pydata import _held
from ndsparse.pydata._base import ALIAS, SparseArray
from ndsparse.pydata._buffers import Buffered, Buffers, buffer
from ndsparse.pydata._coo import COO, checked_shape
from ndsparse.pydata._held import Held, in_64_bits


def _checked_axes(axes: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """By default the shortest axis, which gives the shortest `indptr`."""
    if axes is None:
        return (shape.index(min(shape)),) if len(shape) > 1 else ()
    if not np.iterable(axes) or not all(isinstance(axis, int | np.integer) for axis in axes):
        raise ValueError(f"compressed_axes must be a sequence of integers, got {axes!r}")
    axes = normalize_axis_tuple(tuple(axes), len(shape), "compressed_axes")
    if axes != tuple(sorted(axes)) or not (
        0 < len(axes) < len(shape) or (len(shape) < 2 and not axes)
    ):
        raise ValueError(f"compressed_axes={axes} must be some axes of {shape}, in order, not all")
    return axes


def _axes_that_fit(indptr: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The leading axes, or else the one axis, with a cell for each row."""
    leading = [tuple(range(count)) for count in range(1, len(shape))]
    for axes in [*leading, *((axis,) for axis in range(1, len(shape)))]:
        if math.prod(shape[axis] for axis in axes) == len(indptr) - 1:
            return axes
    raise ValueError(f"no axes of {shape} fit {len(indptr)} pointers: pass compressed_axes")


class GCXS(Buffered):
    """An array that shows its entries as `data`, `indices` and `indptr`.

    Args:
        arg: a dense or sparse array, or `(data, indices, indptr)`.
        shape: goes with those buffers.
        compressed_axes: the axes that the rows run over.
        prune: drop the entries that equal the fill value.
        fill_value: of the absent cells.
        idx_dtype: of `indices` and `indptr`.
    """

    __module__ = ALIAS
    format = "gcxs"
    indices, indptr = buffer("indices"), buffer("indptr")
    _axes: tuple[int, ...] | None = None

    @in_64_bits
    def __init__(
        self,
        arg: Any,
        shape: Any = None,
        compressed_axes: Any = None,
        prune: bool = False,
        fill_value: Any = None,
        idx_dtype: Any = None,
    ) -> None:
        if isinstance(arg, tuple | list):
            if shape is None:
                raise ValueError("buffers need a shape")
            shape, (data, indices, indptr) = checked_shape(shape), arg
            if compressed_axes is None and len(shape) > 1:
                compressed_axes = _axes_that_fit(indptr, shape)
            self._axes = _checked_axes(compressed_axes, shape)
            a = self._read({"data": data, "indices": indices, "indptr": indptr}, shape, fill_value)
        else:
            if compressed_axes is None and scipy.sparse.issparse(arg) and arg.ndim == 2:
                compressed_axes = (int(arg.format == "csc"),)
            elif compressed_axes is None:
                compressed_axes = getattr(arg, "compressed_axes", None)
            a = COO(arg, fill_value=fill_value)._array
            self._axes = _checked_axes(compressed_axes, a.shape)
        a = a.to_bcsr() if a.ndim == 2 and self._axes == (0,) else a
        self._array = _held.pruned(a) if prune else a
        self._with_index_dtype(idx_dtype, max(*self._matrix_shape(), self.nnz))

    @property
    def compressed_axes(self) -> tuple[int, ...]:
        return _checked_axes(None, self.shape) if self._axes is None else self._axes

    def _matrix_shape(self) -> tuple[int, int]:
        sizes = [(n, axis in self.compressed_axes) for axis, n in enumerate(self.shape)]
        return math.prod(n for n, row in sizes if row), math.prod(n for n, row in sizes if not row)

    def _list(self, a: Held) -> Buffers:
        if not a.ndim:
            return {
                "data": _held.values_of(a),
                "indices": np.empty(0, int),
                "indptr": np.zeros(2, int),
            }
        order = [
            *self.compressed_axes,
            *(i for i in range(a.ndim) if i not in self.compressed_axes),
        ]
        matrix = a.transpose(order).reshape(self._matrix_shape()).to_bcsr()
        data, indptr = _held.values_of(matrix), np.asarray(matrix.indptr)
        return {"data": data, "indices": np.asarray(matrix.indices)[: len(data)], "indptr": indptr}

    def _read(self, buffers: Buffers, shape: tuple[int, ...], fill: Any) -> Held:
        data = validation.as_values(buffers["data"])
        if data.ndim != 1:
            raise ValueError(f"data must be 1-dimensional, got shape {data.shape}")
        as_indices = lambda x: np.asarray(x) if x is not None and len(x) else np.empty(0, np.intp)
        indices, indptr = as_indices(buffers["indices"]), as_indices(buffers["indptr"])
        if not shape:
            return _held.from_entries([], data, shape, fill)
        if indices.size and indices.min() < 0:
            raise ValueError(f"indices count from 0, got {indices.min()}")
        axes = self._axes or _checked_axes(None, shape)
        return _held.with_fill(from_gcxs(data, indices, indptr, shape, axes, 0), fill)

    def _like(self, a: Held) -> "GCXS":
        result = GCXS._holding(a)
        result._axes = self._axes if a.ndim == self.ndim else None
        return result

    @classmethod
    def _converted(cls, x: SparseArray, **options: Any) -> Self:
        return cls(x, **options)

    def _summary(self) -> str:
        return f"{super()._summary()}, compressed_axes={self.compressed_axes}"

    @classmethod
    def from_numpy(
        cls, x: Any, compressed_axes: Any = None, fill_value: Any = None, idx_dtype: Any = None
    ) -> Self:
        return cls.from_coo(COO.from_numpy(x, fill_value), compressed_axes, idx_dtype)

    @classmethod
    def from_coo(cls, x: COO, compressed_axes: Any = None, idx_dtype: Any = None) -> Self:
        return cls(x, compressed_axes=compressed_axes, idx_dtype=idx_dtype)

    @classmethod
    def from_scipy_sparse(cls, x: Any, /, *, fill_value: Any = None) -> Self:
        return cls(x, fill_value=fill_value)

    @classmethod
    def from_iter(
        cls,
        x: Any,
        shape: Any = None,
        compressed_axes: Any = None,
        fill_value: Any = None,
        idx_dtype: Any = None,
    ) -> Self:
        return cls.from_coo(COO.from_iter(x, shape, fill_value), compressed_axes, idx_dtype)

    def get_nodes(self) -> dict[str, Any]:
        return super().get_nodes() | {"compressed_axes": np.array(self.compressed_axes, np.intp)}

    @classmethod
    def from_nodes(cls, nodes: Any) -> Self:
        buffers = nodes["data"], nodes["indices"], nodes["indptr"]
        return cls(
            buffers, nodes["shape"], nodes["compressed_axes"], fill_value=nodes["fill_value"][()]
        )

    def change_compressed_axes(self, new_compressed_axes: Any) -> "GCXS":
        return GCXS(self, compressed_axes=new_compressed_axes)

    def tocoo(self) -> COO:
        return self.asformat("coo")

    def todok(self) -> Any:
        return self.asformat("dok")

    def to_scipy_sparse(self, accept_fv: Any = None) -> Any:
        """A `csr_array` or a `csc_array`, as `compressed_axes` says."""
        if self.ndim != 2:
            raise ValueError(f"SciPy compresses only matrices, not shape {self.shape}: use tocoo()")
        return super().to_scipy_sparse(accept_fv).asformat(("csr", "csc")[self.compressed_axes[0]])

    def reshape(self, shape: Any, order: str | None = "C", compressed_axes: Any = None) -> Any:
        result = super().reshape(shape, order)
        return result if compressed_axes is None else result.change_compressed_axes(compressed_axes)

    def transpose(self, axes: Any = None, compressed_axes: Any = None) -> Any:
        result = super().transpose(axes)
        if compressed_axes is not None:
            return result.change_compressed_axes(compressed_axes)
        order = range(self.ndim)[::-1] if axes is None else [axis % self.ndim for axis in axes]
        if list(order) != sorted(order):
            # The transpose of CSR is CSC.
            result._axes = (1 - self.compressed_axes[0],) if self.ndim == 2 else None
        return result
