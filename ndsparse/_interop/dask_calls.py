"""Running an operation on one of Dask's many chunks, so that all of them share its programs."""

import functools
import pickle
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.capacity import rounded_up
from ndsparse._core.operation import aliased
from ndsparse._core.validation import is_called_by_dask
from ndsparse._ops.common.in_numpy import extend_in_numpy
from ndsparse._run.route import with_recurring_shapes

_ARRAYS = (SparseArray, np.ndarray, jax.Array)
_PRODUCTS = frozenset(["einsum", "matmul", "tensordot"])


def _in_common_capacity(x: Any) -> Any:
    if not isinstance(x, SparseArray):
        return x
    extended = extend_in_numpy(x._base, rounded_up(x.nse))
    return x if extended is None else x._with_base(extended)


def _as_chunk(result: Any, dtype: Any) -> Any:
    """Dask goes on to reshape and add dense results, and JAX would compile each of those steps."""
    if not isinstance(result, jax.Array):
        return result
    # Dask writes into the single index that `argmax` finds in a chunk.
    if result.size == 1:
        return np.array(_jax.to_host(result), dtype)
    is_on_host = all(x.platform == "cpu" for x in result.devices())
    return np.asarray(_jax.to_host(result), dtype) if is_on_host else result


@functools.lru_cache(maxsize=256)
def _on_samples(operation: Callable[..., Any], pickled: bytes, settings: Any) -> Any:
    """Whenever it builds a graph, Dask learns the type of each result from chunks without cells."""
    args, options = pickle.loads(pickled)
    return operation(*args, **options)


def on_chunks(operation: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """The result of `operation`, in NumPy if it is dense."""
    shapes = [x.shape for x in (*args, *options.values()) if isinstance(x, _ARRAYS)]
    # Dask reduces each chunk with `keepdims`.
    if operation.__name__ not in _PRODUCTS and not options.get("keepdims"):
        result = operation(*args, **options)
    elif all(shape and not any(shape) for shape in shapes):
        result = aliased(_on_samples(operation, pickle.dumps((args, options)), _jax.settings()))
    else:
        padded = lambda: operation(*map(_in_common_capacity, args), **options)
        result = with_recurring_shapes(padded)
    return _as_chunk(result, options.get("dtype"))


def call_for_numpy(operation: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Dask has no hook for most of its work on chunks: it calls NumPy's functions on them."""
    if is_called_by_dask():
        return on_chunks(operation, *args, **options)
    return operation(*args, **options)
