"""The namespace that array-API code gets from a sparse array.

Such code also passes it dense arrays, such as the result of `A @ x`. So each function is that of
ndsparse when an argument is sparse, and that of `jax.numpy` otherwise.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import ndsparse
from ndsparse._ops.common.entries import is_sparse
from ndsparse._protocols.numpy_functions import cumulative_sum

_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")
# Code that makes an array of the shape of a sparse one must not get a dense one.
_CREATORS = {"empty", "eye", "full", "ones", "zeros"}


def _holds_sparse(x: Any) -> bool:
    return any(map(is_sparse, x)) if isinstance(x, list | tuple) else is_sparse(x)


def _dispatcher(name: str, sparse: Any, dense: Any) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        if name not in _CREATORS and not any(map(_holds_sparse, (*args, *kwargs.values()))):
            return dense(*args, **kwargs)
        if sparse is None:
            raise TypeError(f"{name} has no sparse version: call it on A.todense()")
        device = kwargs.pop("device", None)
        if name == "reshape":
            kwargs.pop("copy", None)
        result = sparse(*args, **kwargs)
        return result if device is None else jax.device_put(result, device)

    function.__name__ = function.__qualname__ = name
    return function


def _merged(sparse: types.ModuleType, dense: types.ModuleType) -> Any:
    merged = types.ModuleType(f"{sparse.__name__}.array_api", __doc__)
    for name, value in vars(dense).items():
        if name.startswith("_") or isinstance(value, types.ModuleType):
            continue
        if callable(value) and not isinstance(value, type):
            value = _dispatcher(name, getattr(sparse, name, None), value)
        setattr(merged, name, value)
    return merged


@functools.cache
def _namespace() -> Any:
    namespace = _merged(ndsparse, jnp)
    namespace.linalg = _merged(ndsparse.linalg, jnp.linalg)
    for name in ("matmul", "matrix_transpose", "outer", "tensordot", "vecdot"):
        setattr(namespace.linalg, name, getattr(namespace, name))
    namespace.cumulative_sum = _dispatcher("cumulative_sum", cumulative_sum, jnp.cumulative_sum)
    namespace.finfo = lambda x: jnp.finfo(x.dtype if is_sparse(x) else x)
    namespace.iinfo = lambda x: jnp.iinfo(x.dtype if is_sparse(x) else x)
    namespace.__array_api_version__ = _VERSIONS[-1]
    namespace.__array_namespace_info__ = jnp.__array_namespace_info__
    return namespace


def array_namespace(api_version: str | None) -> Any:
    if api_version is not None and api_version not in _VERSIONS:
        raise ValueError(f"unknown array API version {api_version!r}: choose one of {_VERSIONS}")
    return _namespace()
