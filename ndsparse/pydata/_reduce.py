"""Reductions of held arrays, with NumPy's dtypes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

import ndsparse
from ndsparse.pydata import _held
from ndsparse.pydata._held import Held

_BY_UFUNC = {
    np.add: "sum",
    np.multiply: "prod",
    np.maximum: "max",
    np.minimum: "min",
    np.fmax: "nanmax",
    np.fmin: "nanmin",
    np.logical_or: "any",
    np.logical_and: "all",
}
_TAKE_A_DTYPE = {"sum", "prod", "mean", "var", "std", "nansum", "nanprod", "nanmean"}


def _axes(axis: Any, ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim)) if axis is None else normalize_axis_tuple(axis, ndim)


def named(name: str, a: Held, axis: Any, keepdims: bool, dtype: Any = None, **options: Any) -> Held:
    """ndsparse's reduction of this name."""
    counterpart: Callable[..., Any] = getattr(np, name)
    if not a.ndim:
        options |= {} if dtype is None else {"dtype": dtype}
        return _held.scalar(counterpart(_held.dense_of(a), axis, **options))
    dtype = np.dtype(counterpart(np.ones(1, a.dtype)).dtype if dtype is None else dtype)
    # The spread of complex numbers is real, but must not be computed from their real parts.
    if name in _TAKE_A_DTYPE and not (name in ("var", "std") and a.dtype.kind == "c"):
        options["dtype"] = dtype
    if not name.startswith("arg"):
        axis = _axes(axis, a.ndim)
    result = getattr(ndsparse, name)(a, axis, keepdims=keepdims, **options)
    if not isinstance(result, Held):
        return _held.scalar(np.asarray(result).astype(dtype))
    return _held.pruned(_held.cast_to(dtype, _held.hold(result)))


def by_ufunc(ufunc: np.ufunc, a: Held, axis: Any, keepdims: bool, dtype: Any = None) -> Held:
    """`ufunc.reduce`. For those that ndsparse lacks, absent cells must reduce to the fill value."""
    if ufunc in _BY_UFUNC:
        return named(_BY_UFUNC[ufunc], a, axis, keepdims, dtype)
    fill = ufunc.reduce(np.full(2, _held.fill_of(a)), dtype=dtype)
    if not _held.equals(fill, _held.fill_of(a)):
        raise ValueError(
            f"reducing by {ufunc.__name__} would produce a dense result: use todense()"
        )
    axes = _axes(axis, a.ndim)
    kept = [i for i in range(a.ndim) if i not in axes]
    length = math.prod(a.shape[i] for i in axes)
    rows = a.transpose([*kept, *axes]).reshape(math.prod(a.shape[i] for i in kept), length)
    used, starts, counts = np.unique(
        _held.coords_of(rows)[0], return_index=True, return_counts=True
    )
    values = ufunc.reduceat(_held.values_of(rows), starts, dtype=dtype)
    # Raises for a ufunc such as subtract, whose result depends on where the absent cells lie.
    ufunc.reduce(np.full((1, 1), fill), axis=None)
    values = np.where(counts < length, ufunc(values, fill), values)
    shape = [1 if i in axes else n for i, n in enumerate(a.shape) if keepdims or i in kept]
    return _held.pruned(_held.from_entries([used], values, rows.shape[:1], fill).reshape(shape))
