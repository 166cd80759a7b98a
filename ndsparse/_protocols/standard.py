"""Functions that the array API standard and NumPy 2 define unlike their older namesakes."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

import ndsparse
from ndsparse._ops.reductions.reduce import result_dtype


def _cumulative(
    start: int, x: Any, /, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Any:
    """Running sums from 0, or products from 1. Unlike JAX's, they widen small integers."""
    running = ndsparse.cumsum if start == 0 else ndsparse.cumprod
    if axis is None and x.ndim > 1:
        raise ValueError(f"an array of shape {x.shape} needs an axis to run along")
    result = running(x if dtype else x.astype(result_dtype(jnp.sum, x.dtype)), axis, dtype)
    if not include_initial:
        return result
    axis = (axis or 0) % result.ndim
    if start == 0:
        return ndsparse.pad(result, [(int(i == axis), 0) for i in range(result.ndim)])
    first = jnp.ones([1 if i == axis else n for i, n in enumerate(result.shape)], result.dtype)
    return ndsparse.concatenate([first, result], axis)


def diagonal(x: Any, /, *, offset: int = 0) -> Any:
    return ndsparse.diagonal(x, offset, -2, -1)


def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Any:
    return ndsparse.trace(x, offset, -2, -1, dtype)


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return ndsparse.linalg.norm(x, ord, (-2, -1), keepdims)


def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    if x1.shape[axis] != 3 or x2.shape[axis] != 3:
        raise ValueError(f"cross takes vectors of 3 cells, got shapes {x1.shape} and {x2.shape}")
    turned = lambda x, steps: x.take((np.arange(3) + steps) % 3, axis)
    return turned(x1, 1) * turned(x2, 2) - turned(x1, 2) * turned(x2, 1)


MAIN = {"cumulative_sum": partial(_cumulative, 0), "cumulative_prod": partial(_cumulative, 1)}
LINALG = {function.__name__: function for function in (cross, diagonal, matrix_norm, trace)}
# `linalg` repeats these names of the top level.
REPEATED_IN_LINALG = ("matmul", "matrix_power", "matrix_transpose", "outer", "tensordot", "vecdot")


def linalg_function(name: str) -> Any:
    return LINALG.get(name) or getattr(
        ndsparse if name in REPEATED_IN_LINALG else ndsparse.linalg, name, None
    )
