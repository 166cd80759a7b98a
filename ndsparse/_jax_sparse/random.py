"""`random_bcoo`, with the arguments of `jax.experimental.sparse`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._core import validation
from ndsparse._core.array import SparseArray
from ndsparse._ops.building.random import random


def random_bcoo(
    key: jax.Array,
    shape: Sequence[int],
    *,
    dtype: Any = jnp.float_,
    indices_dtype: Any = None,
    nse: float = 0.2,
    n_batch: int = 0,
    n_dense: int = 0,
    unique_indices: bool = True,
    sorted_indices: bool = False,
    generator: Callable[..., jax.Array] = jax.random.uniform,
    **kwds: Any,
) -> SparseArray:
    """`ndsparse.random` as a BCOO. The cells are distinct and sorted, whatever the flags say.

    `nse` is a count, or below 1 a share of the cells. `kwds` go to `generator`.

    >>> random_bcoo(jax.random.key(0), (3, 4), nse=0.3).nse
    4
    """
    shape = validation.as_shape(shape)
    if 0 <= nse < 1:
        nse = math.ceil(nse * math.prod(shape[n_batch : len(shape) - n_dense]))
    return random(
        key,
        shape,
        nse=nse,  # type: ignore[arg-type]
        dtype=float if dtype is jnp.float_ else dtype,
        generator=lambda key, shape, dtype: generator(key, shape=shape, dtype=dtype, **kwds),
        n_batch=n_batch,
        n_dense=n_dense,
        index_dtype=int if indices_dtype is None else indices_dtype,
    )
