"""Means, variances and higher moments of chunks, at the cost of their entries.

Dask computes `sum((chunk - total / count) ** order)`, and that difference has a value in every
cell. The one part that a chunk type supplies is `count`. So ours leads to a mean, and the mean to
deviations, which are summed without being built.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._interop.dask_calls import on_chunks
from ndsparse._ops.building.asarray import asarray
from ndsparse._ops.common.axes import as_axes
from ndsparse._ops.elementwise.ufuncs import isnan
from ndsparse._ops.reductions.statistics import nanvar, var


def _dense(x: Any) -> np.ndarray:
    return _jax.to_host(x.todense() if isinstance(x, SparseArray) else x)


def _scaled(ufunc: np.ufunc, a: SparseArray, counts: Any, dtype: Any = None) -> SparseArray:
    """A partial result times or over counts, without a fill value. 0 / 0 is NaN, as in NumPy."""
    dtype = jax.dtypes.canonicalize_dtype(dtype or np.result_type(a.dtype, np.float32))
    counts = np.asarray(counts, np.result_type(dtype, np.float32))
    if (counts.real > 0).all() and not _dense(a.fill_value).any():
        return ufunc(a.with_fill(None), counts).astype(dtype)
    with np.errstate(divide="ignore", invalid="ignore"):
        return asarray(ufunc(_dense(a), counts).astype(dtype))


def _divide(a: Any, b: Any, dtype: Any = None) -> Any:
    if isinstance(b, SparseArray):
        return np.divide(a, b, dtype=dtype)
    return _scaled(np.divide, a, b, dtype)


@dataclasses.dataclass(frozen=True)
class _Deviations:
    """`(chunk - total / count) ** order`, of magnitudes if the chunk is complex."""

    chunk: SparseArray
    mean: "_Mean"
    order: int = 1

    def __pow__(self, order: int) -> "_Deviations":
        return dataclasses.replace(self, order=order)

    def __array_ufunc__(self, ufunc: np.ufunc, *_: Any, **__: Any) -> Any:
        return self if ufunc is np.abs and self.chunk.dtype.kind == "c" else NotImplemented

    def __array_function__(self, add: Any, _: Any, __: Any, options: dict[str, Any]) -> Any:
        if add not in (np.sum, np.nansum):
            return NotImplemented
        axis, dtype = options["axis"], jax.dtypes.canonicalize_dtype(options["dtype"])
        if self.order != 2:
            return asarray(self._higher_moment(add, axis).astype(dtype))
        variance = on_chunks(var if add is np.sum else nanvar, self.chunk, axis, keepdims=True)
        if (count := self.mean.count).all():
            return _scaled(np.multiply, asarray(variance), count, dtype)
        return asarray(np.where(count > 0, _dense(variance) * count, 0).astype(dtype))

    def _higher_moment(self, add: Callable[..., Any], axis: Any) -> np.ndarray:
        """The terms of the entries, and one term for all the absent cells of each fibre."""
        a, mean = self.chunk, _dense(self.mean.total) / np.maximum(self.mean.count, 1)
        if len(fill := np.unique(_dense(a.fill_value))) > 1:
            raise ValueError(f"a moment of order {self.order} needs one fill value in each chunk")
        power = lambda x: (abs(x) if a.dtype.kind == "c" else x) ** self.order
        total = lambda x: _dense(add(x, axis=axis, keepdims=True))
        stored = a.with_fill(None).with_data(np.ones(a.data.shape, bool))
        absent = a.size // max(mean.size, 1) - total(stored)
        rest = np.where(absent > 0, absent * power(fill - mean), 0)
        return total(power(a.with_fill(None) - stored * mean)) + add(rest[..., None], axis=-1)


@dataclasses.dataclass(frozen=True)
class _Mean:
    total: Any
    count: np.ndarray

    def __rsub__(self, chunk: Any) -> _Deviations:
        return _Deviations(chunk, self)


class _Count(np.ndarray):
    """The cells behind each result of a reduction. It has size 1 where they are all alike."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        plain = [np.asarray(x) if isinstance(x, _Count) else x for x in inputs]
        result = getattr(ufunc, method)(*plain, **options)
        return result.view(_Count) if method == "reduce" and result.ndim else result

    def __rtruediv__(self, total: Any) -> _Mean:  # type: ignore[override]
        return _Mean(total, np.asarray(self))


def _count_cells(chunk: Any, axis: Any = None, keepdims: bool = False, dtype: Any = float) -> Any:
    axes = as_axes(axis, chunk.ndim)
    shape = (1,) * (chunk.ndim if keepdims else chunk.ndim - len(axes))
    return np.full(shape, math.prod(chunk.shape[i] for i in axes), dtype).view(_Count)


def _count_numbers(chunk: Any, axis: Any = None, keepdims: bool = False, dtype: Any = float) -> Any:
    cells = _count_cells(chunk, axis, keepdims, dtype)
    if not any(np.isnan(_dense(x)).any() for x in (chunk._base.data, chunk._base.fill_value)):
        return cells
    nans = _dense(isnan(chunk).sum(axis, keepdims=keepdims))
    return np.asarray(cells - nans, dtype).view(_Count)


def _join_counts(counts: Sequence[np.ndarray], axis: int = 0) -> _Count:
    across = lambda x, size: (*x[:axis], size, *x[axis + 1 :])
    shape = np.broadcast_shapes(*(across(x.shape, 1) for x in counts))
    spread = [np.broadcast_to(x, across(shape, x.shape[axis])) for x in counts]
    return np.concatenate(spread, axis).view(_Count)


def register_moments(lookups: Any) -> None:
    lookups.numel_lookup.register(SparseArray, _count_cells)
    lookups.nannumel_lookup.register(SparseArray, _count_numbers)
    lookups.concatenate_lookup.register(_Count, _join_counts)
    lookups.divide_lookup.register(SparseArray, _divide)
