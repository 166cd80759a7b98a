"""NumPy's functions and ufuncs on sparse arrays, found by name among the public operations."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import ndsparse
from ndsparse._core.validation import overrides_numpy
from ndsparse._interop.dask_calls import call_for_numpy
from ndsparse._ops.common.entries import is_sparse
from ndsparse._ops.common.operands import array_operand, as_operand, with_options_named
from ndsparse._protocols import standard

Function = Callable[..., Any]

_SYNONYMS = {"amax": "max", "amin": "min", "around": "round"}
_KEYWORD_SYNONYMS = {"a_min": "min", "a_max": "max", "newshape": "shape"}
# These choose how NumPy computes or lays out a result, and never change its values.
_HINTS = {"optimize", "subok", "kind", "casting", "overwrite_input", "sorted"}
# The same names mean something else here.
_UNRELATED = {"save", "load"}
_LARGEST_DENSE_COPY = 4e9
_INQUIRIES: dict[Function, Function] = {
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: (
        a.size if axis is None else math.prod(a.shape[i] for i in np.atleast_1d(axis))
    ),
    np.iscomplexobj: lambda x: x.dtype.kind == "c",
    np.isrealobj: lambda x: x.dtype.kind != "c",
}
_UFUNC_METHODS: dict[tuple[np.ufunc, str], str] = {
    (np.add, "reduce"): "sum",
    (np.multiply, "reduce"): "prod",
    (np.maximum, "reduce"): "max",
    (np.minimum, "reduce"): "min",
    (np.logical_or, "reduce"): "any",
    (np.logical_and, "reduce"): "all",
    (np.add, "accumulate"): "cumsum",
}


def _counterpart(function: Any) -> Function | None:
    name = function.__name__
    # Identity, since np.linalg.trace and np.emath.sqrt are not np.trace and np.sqrt.
    if getattr(np, name, None) is function and name not in _UNRELATED:
        return standard.MAIN.get(name) or getattr(ndsparse, _SYNONYMS.get(name, name), None)
    return standard.linalg_function(name) if getattr(np.linalg, name, None) is function else None


def unsupported(name: str, args: Any, is_cellwise: bool = False) -> TypeError:
    """It advises a dense copy only where one is small enough to make."""
    if is_cellwise:
        return TypeError(f"{name} has no sparse version: give ndsparse.elemwise a JAX function")
    arrays = [x for x in jax.tree.leaves(args, is_sparse) if is_sparse(x)]
    size = max((x.size * x.dtype.itemsize for x in arrays), default=0)
    advice = "call it on A.todense(), or work on the coordinates and values of A.entries()"
    if size > _LARGEST_DENSE_COPY:
        advice = (
            f"a dense copy would take {size / 1e9:,.0f} GB, so work on the coordinates and values "
            "of A.entries(), or on dense slices"
        )
    return TypeError(f"{name} has no sparse version: {advice}")


def _refuse_out(name: str, kwargs: dict[str, Any]) -> None:
    if "out" in kwargs:
        raise TypeError(
            f"{name} cannot write in place with a sparse operand: use the value that it returns, "
            "as in x = x + A for x += A"
        )


@functools.cache
def _signature(function: Function) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:  # Functions written in C have none before NumPy 2.4.
        return None


def _translate(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Pass options by name, since ours lack `out` and so sit elsewhere; leave out the defaults."""
    if (signature := _signature(function)) is None:
        return args, kwargs
    positional, named = with_options_named(signature, args, kwargs)
    return positional, {
        _KEYWORD_SYNONYMS.get(name, name): x for name, x in named.items() if name not in _HINTS
    }


def array_function(function: Function, types: Any, args: Any, kwargs: Any) -> Any:
    if function in _INQUIRIES:
        return _INQUIRIES[function](*args, **kwargs)
    if function is np.array:  # Through `like=`, as Dask calls it.
        return ndsparse.asarray(np.array(*args, **kwargs))
    name = f"{function.__module__}.{function.__name__}"
    ours = (ndsparse.SparseArray, np.ndarray, jax.Array)
    if not all(issubclass(t, ours) or t.__module__.split(".")[0] == "sparse" for t in types):
        return NotImplemented
    if any(overrides_numpy(x) for x in jax.tree.leaves((args, kwargs), is_sparse)):
        return NotImplemented
    if (operation := _counterpart(function)) is None:
        raise unsupported(name, (args, kwargs))
    args, kwargs = _translate(function, args, kwargs)
    _refuse_out(name, kwargs)
    return call_for_numpy(operation, *args, **kwargs)


def array_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: Any) -> Any:
    # NumPy hands some of its scalars over as arrays, but only scalars count as constants.
    operands = [x[()] if type(x) is np.ndarray and not x.ndim else as_operand(x) for x in inputs]
    if any(x is NotImplemented for x in operands):
        return NotImplemented
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    _refuse_out(name, kwargs)
    if reduction := _UFUNC_METHODS.get((ufunc, method)):
        options = {key: x for key, x in kwargs.items() if key != "dtype" or x is not None}
        return getattr(ndsparse, reduction)(*operands, **{"axis": 0} | options)
    if method not in ("__call__", "outer") or (operation := _counterpart(ufunc)) is None:
        raise unsupported(name, operands, method == "__call__" and ufunc.signature is None)
    if method == "outer":
        left, right = map(array_operand, operands)
        operands = [left.reshape(left.shape + (1,) * right.ndim), right]
    options = {key: x for key, x in kwargs.items() if key not in {*_HINTS, "order"}}
    if (dtype := options.pop("dtype", None)) is None:
        return call_for_numpy(operation, *operands, **options)
    # The dtype is that of the result. Operands take it too, unless the function compares them.
    if not all(types.endswith("?") or "O" in types for types in ufunc.types):
        operands = [array_operand(x).astype(dtype) if np.ndim(x) else x for x in operands]
    return operation(*operands, **options).astype(dtype)
