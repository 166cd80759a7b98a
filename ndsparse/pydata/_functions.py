"""Reductions, searches and elementwise functions that are no ufuncs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import ndsparse
from ndsparse.pydata._base import SparseArray, check_device, elemwise, into
from ndsparse.pydata._coo import as_coo
from ndsparse.pydata._create import asarray, asnumpy


def _sparse_or_numpy(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` if its first argument is sparse, and else NumPy's of this name."""

    def call(x: Any, /, *args: Any, **options: Any) -> Any:
        if not ndsparse.issparse(x):
            return getattr(np, name)(x, *args, **options)
        return function(asarray(x), *args, **options)

    call.__name__ = call.__qualname__ = name
    call.__doc__ = f"`numpy.{name}` of a sparse array."
    return call


def _reduction(name: str) -> Callable[..., Any]:
    def reduce(
        x: Any,
        axis: Any = None,
        keepdims: bool = False,
        dtype: Any = None,
        out: Any = None,
        **options: Any,
    ) -> Any:
        if "correction" in options:
            options["ddof"] = options.pop("correction")
        x = as_coo(x) if name.startswith(("nan", "arg")) else x
        return x._reduced(name, axis, keepdims, out, dtype=dtype, **options)

    return _sparse_or_numpy(name, reduce)


all, any, argmax, argmin = map(_reduction, ("all", "any", "argmax", "argmin"))
max, mean, min, prod, std, sum, var = map(
    _reduction, ("max", "mean", "min", "prod", "std", "sum", "var")
)
nanmax, nanmean, nanmin, nanprod, nansum = map(
    _reduction, ("nanmax", "nanmean", "nanmin", "nanprod", "nansum")
)


def nanreduce(
    x: Any,
    method: Any,
    identity: Any = None,
    axis: Any = None,
    keepdims: bool = False,
    **kwargs: Any,
) -> Any:
    """`method.reduce`, with `identity` in the place of NaN."""
    if x.dtype.kind in "fc":
        x = where(np.isnan(x), method.identity if identity is None else identity, x)
    return x.reduce(method, axis, keepdims, **kwargs)


def _cellwise(name: str) -> Callable[..., Any]:
    function = functools.partial(elemwise, getattr(np, name))
    return _sparse_or_numpy(name, lambda x, out=None: into(out, function(x)))


imag, isneginf, isposinf, real = map(_cellwise, ("imag", "isneginf", "isposinf", "real"))
round = _sparse_or_numpy("round", SparseArray.round)
nonzero = _sparse_or_numpy("nonzero", SparseArray.nonzero)
argwhere = _sparse_or_numpy("argwhere", lambda x: np.transpose(x.nonzero()))


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Any:
    check_device(device)
    return x.astype(dtype, copy=copy)


def clip(a: Any, min: Any = None, max: Any = None, out: Any = None) -> Any:
    return as_coo(a).clip(min, max, out)


def where(condition: Any, x: Any = None, y: Any = None) -> Any:
    """`x` where `condition` holds, else `y`. Without those, `nonzero(condition)`."""
    if x is None and y is None:
        return nonzero(condition)
    if x is None or y is None:
        raise ValueError("where takes both x and y, or neither")
    operands = [np.asarray(z) if isinstance(z, list | tuple) else z for z in (condition, x, y)]
    if not [*filter(ndsparse.issparse, operands)]:
        return np.where(*operands)
    return elemwise(np.where, *operands)


def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    table = asnumpy(xp), asnumpy(fp)
    function = lambda cells: np.interp(cells, *table, left, right, period)
    return elemwise(function, x) if ndsparse.issparse(x) else function(x)


class UniqueCountsResult(NamedTuple):
    values: np.ndarray
    counts: np.ndarray


def unique_counts(x: Any, /) -> UniqueCountsResult:
    """The distinct values in order, and how many cells hold each. Every NaN is distinct."""
    x = as_coo(x)
    absent, fill = x.size - x.nnz, x.fill_value
    copies = absent if fill != fill else int(absent > 0)
    values, counts = np.unique_counts(np.append(x.get_nodes()["data"], np.full(copies, fill)))
    counts[values == fill] += absent - copies
    order = np.argsort(values)
    return UniqueCountsResult(values[order], counts[order])


def unique_values(x: Any, /) -> np.ndarray:
    return unique_counts(x).values


def _dtype_of(x: Any) -> Any:
    return x.dtype if ndsparse.issparse(x) else x


def result_type(*arrays_and_dtypes: Any) -> np.dtype:
    return np.result_type(*map(_dtype_of, arrays_and_dtypes))


def can_cast(from_: Any, to: Any, /, casting: Any = "safe") -> bool:
    return np.can_cast(_dtype_of(from_), to, casting)
