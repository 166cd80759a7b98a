"""`empty`, `eye` and `random_bcoo` with the arguments of `jax.experimental.sparse`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._core import validation
from ndsparse._core.array import SparseArray
from ndsparse._jax_sparse.matrices import COO, CSC, CSR
from ndsparse._ops.building import create
from ndsparse._ops.building.random import random
from ndsparse._ops.common.keywords import takes_placement

_MATRICES: dict[str, Any] = {"coo": COO, "csr": CSR, "csc": CSC}
_FORMATS = ("bcoo", "bcsr", *_MATRICES)


def _make(make: Callable[..., SparseArray], *args: Any, sparse_format: str, **layout: Any) -> Any:
    format = layout.pop("format", sparse_format)
    if sparse_format not in ("bcoo", format):
        raise ValueError(f"format={format!r} contradicts sparse_format={sparse_format!r}: pass one")
    if format not in _FORMATS:
        raise ValueError(f"unknown format {format!r}: choose one of {_FORMATS}")
    if format not in _MATRICES:
        return make(*args, format=format, **layout)
    array = make(*args, **layout)
    if not array.ndim == array.n_sparse == 2:
        raise ValueError(f"format {format!r} has two sparse axes only, so {array} needs 'bcoo'")
    return _MATRICES[format]._from_array(array)


@takes_placement
def empty(
    shape: Sequence[int],
    dtype: Any = None,
    index_dtype: Any = "int32",
    sparse_format: str = "bcoo",
    **kwds: Any,
) -> Any:
    """An array without entries.

    Args:
        shape: the shape of the whole array.
        dtype: of the values.
        index_dtype: int32 or int64.
        sparse_format: "bcoo", "bcsr", "coo", "csr" or "csc". `format=` means the same.
        **kwds: `n_batch`, `n_dense` and `nse`, as for `zeros`.

    >>> empty((2, 3), sparse_format="csr")
    CSR(float32[2, 3], nse=0)
    """
    return _make(
        create.zeros, shape, dtype, sparse_format=sparse_format, index_dtype=index_dtype, **kwds
    )


@takes_placement
def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: Any = None,
    index_dtype: Any = "int32",
    sparse_format: str = "bcoo",
    **kwds: Any,
) -> Any:
    """Ones on the `k`-th diagonal of an `N` by `M` matrix.

    `sparse_format` is as for `empty`; `format`, `n_batch` and `n_dense` are taken too.

    >>> eye(2, k=1).todense().tolist()
    [[0.0, 1.0], [0.0, 0.0]]
    """
    return _make(
        create.eye, N, M, k, dtype, sparse_format=sparse_format, index_dtype=index_dtype, **kwds
    )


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
