"""The namespace that array-API code gets from a sparse array.

Such code also passes it dense arrays, such as the result of `A @ x`. So each function is that of
ndsparse when an argument is sparse, and that of `jax.numpy` otherwise.
"""

import functools
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ndsparse
from ndsparse._core.errors import SparseEfficiencyWarning
from ndsparse._ops.common.entries import is_sparse
from ndsparse._protocols import standard
from ndsparse._protocols.numpy_functions import unsupported

_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
# Code that makes an array of the shape of a sparse one must not get a dense one.
_CREATORS = {"empty", "eye", "full", "ones", "zeros"}
# Their results, or the work for them, fill the whole matrix.
_DENSE_LINALG = "cholesky det eig eigh eigvals eigvalsh inv matrix_rank pinv qr slogdet svd svdvals"


def _holds_sparse(x: Any) -> bool:
    return any(map(is_sparse, x)) if isinstance(x, list | tuple) else is_sparse(x)


def _dispatcher(name: str, sparse: Any, dense: Any) -> Callable[..., Any]:
    @functools.wraps(dense, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        if name not in _CREATORS and not any(map(_holds_sparse, (*args, *kwargs.values()))):
            return dense(*args, **kwargs)
        if sparse is None:
            raise unsupported(name, (args, kwargs))
        device = kwargs.pop("device", None)
        if name == "reshape":
            kwargs.pop("copy", None)
        result = sparse(*args, **kwargs)
        return result if device is None else jax.device_put(result, device)

    function.__name__ = function.__qualname__ = name
    return function


def _on_dense_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        warnings.warn(
            f"{function.__name__} works on a dense copy of a sparse array: pass A.todense(), or "
            "see ndsparse.linalg for sparse factors, eigenpairs and singular values",
            SparseEfficiencyWarning,
            stacklevel=3,
        )
        return function(*(x.todense() if is_sparse(x) else x for x in args), **kwargs)

    return call


def _matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    norm = _on_dense_copy(jnp.linalg.matrix_norm) if ord in (2, -2, "nuc") else standard.matrix_norm
    return norm(x, keepdims=keepdims, ord=ord)


def _matrix_power(x: Any, n: int, /) -> Any:
    return (_on_dense_copy(jnp.linalg.matrix_power) if n < 0 else ndsparse.matrix_power)(x, n)


def _asarray(dispatch: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(dispatch)
    def asarray(obj: Any, *args: Any, **kwargs: Any) -> Any:
        # xarray passes its masks through here, and then refuses any that another namespace owns.
        is_mask = isinstance(obj, np.ndarray) and obj.dtype == bool and not (args or kwargs)
        if not (is_mask and sys._getframe(1).f_globals["__name__"].startswith("xarray.")):
            return dispatch(obj, *args, **kwargs)
        lines = obj[tuple(slice(None if stride else 1) for stride in obj.strides)]
        return ndsparse.broadcast_to(ndsparse.asarray(lines), obj.shape)

    return asarray


def _giving_a_tuple(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(function)(lambda *args, **kwargs: tuple(function(*args, **kwargs)))


def _finfo(x: Any, /) -> Any:
    """The standard wants Python's floats, where NumPy has scalars of the dtype."""
    limits = jnp.finfo(x.dtype if is_sparse(x) else x)
    known = {name: getattr(limits, name) for name in dir(limits) if not name.startswith("_")}
    floats = {name: float(known[name]) for name in ("eps", "max", "min", "smallest_normal")}
    return types.SimpleNamespace(**known | floats)


class _Info:
    """JAX's answers about itself, with the devices in a tuple."""

    def __getattr__(self, name: str) -> Any:
        return getattr(jnp.__array_namespace_info__(), name)

    def devices(self) -> tuple[Any, ...]:
        return tuple(jnp.__array_namespace_info__().devices())


def _merged(name: str, sparse: Callable[[str], Any], dense: types.ModuleType) -> Any:
    merged = types.ModuleType(f"{name}.array_api", __doc__)
    for key, value in vars(dense).items():
        if key.startswith("_") or isinstance(value, types.ModuleType):
            continue
        if callable(value) and not isinstance(value, type):
            value = _dispatcher(key, sparse(key), value)
        setattr(merged, key, value)
    return merged


@functools.cache
def _namespace() -> Any:
    namespace = _merged(
        "ndsparse", lambda x: standard.MAIN.get(x) or getattr(ndsparse, x, None), jnp
    )
    namespace.asarray = _asarray(namespace.asarray)
    namespace.meshgrid = _giving_a_tuple(namespace.meshgrid)
    namespace.broadcast_arrays = _giving_a_tuple(namespace.broadcast_arrays)
    namespace.finfo = _finfo
    namespace.iinfo = lambda x, /: jnp.iinfo(x.dtype if is_sparse(x) else x)
    linalg = {name: _on_dense_copy(getattr(jnp.linalg, name)) for name in _DENSE_LINALG.split()}
    linalg |= {"matrix_norm": _matrix_norm, "matrix_power": _matrix_power}
    namespace.linalg = _merged(
        "ndsparse.linalg", lambda x: linalg.get(x) or standard.linalg_function(x), jnp.linalg
    )
    namespace.__array_api_version__ = _VERSIONS[-1]
    namespace.__array_namespace_info__ = _Info
    return namespace


def array_namespace(api_version: str | None) -> Any:
    if api_version is not None and api_version not in _VERSIONS:
        raise ValueError(f"unknown array API version {api_version!r}: choose one of {_VERSIONS}")
    return _namespace()
