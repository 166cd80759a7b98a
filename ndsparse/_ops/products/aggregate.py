"""Matrix products that take the mean, maximum or minimum over stored entries, min-plus too."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse._core import plain
from ndsparse._core.array import SparseArray
from ndsparse._core.bcsr import BCSR
from ndsparse._core.canonical import exact_means
from ndsparse._kernels.kernel import accumulator_dtype
from ndsparse._kernels.layers.extremum import row_extremum
from ndsparse._kernels.matrix import Matrix
from ndsparse._kernels.spmm.primitives import spmm
from ndsparse._ops.common import entries
from ndsparse._ops.common.fill import without_fill
from ndsparse._ops.common.split import make_sparse
from ndsparse._ops.products import sparse_dense
from ndsparse._ops.products.over_entries import number_cells
from ndsparse._ops.shape.reshape import expand_dims, with_rank
from ndsparse._run import staged

REDUCTIONS = ("mean", "max", "min")


def inexact_dtype(dtype: np.dtype) -> np.dtype:
    """Integers and booleans become the default float, under strict promotion too."""
    return dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.result_type(float)


def stacked_matrix(a: SparseArray, column_stack: list[int]) -> tuple[Matrix, tuple[int, int]]:
    """The matrix and shape of `a`, whose last two axes are sparse.

    Other sparse axes all join the rows, and those in `column_stack` join the columns too.
    """
    if a.n_sparse == 2:
        return sparse_dense.matrix_of(a), (a.shape[-2], a.shape[-1])
    last = a.n_sparse - 1
    pairs, shape = number_cells(a, range(last), [*column_stack, last])
    return Matrix.from_pairs(pairs), shape


def _row_counts(a: SparseArray, matrix: Matrix, shape: tuple[int, int]) -> jax.Array:
    if isinstance(a, BCSR):
        return jnp.diff(a.indptr)[..., None]
    ones = lambda *sizes: jnp.ones((1,) * a.n_batch + sizes, np.int32)
    return spmm(ones(a.nse), ones(shape[1], 1), matrix, shape)


def _aggregate_stack(a: SparseArray, x: jax.Array, reduce: str, adds: bool) -> jax.Array:
    """Both have the same rank and dtype, and the last two axes of `a` are sparse."""
    stacking = range(a.n_batch, a.ndim - 2)
    for axis in stacking:
        if a.shape[axis] == 1 != x.shape[axis]:
            one = lambda x, axis=axis: _aggregate_stack(a, jnp.expand_dims(x, axis), reduce, adds)
            return jax.vmap(one, axis, axis)(x).squeeze(axis + 1)
    matrix, shape = stacked_matrix(a, [i - a.n_batch for i in stacking if x.shape[i] != 1])
    x = x.reshape(*x.shape[: a.n_batch], shape[1], x.shape[-1])
    if reduce == "mean":
        counts = jnp.maximum(_row_counts(a, matrix, shape), 1)
        y = exact_means(spmm(a.data, x, matrix, shape), counts)
    else:
        y = row_extremum(a.data, x, matrix, shape[0], reduce, adds=adds)
    return y.reshape(*y.shape[:-2], *a._sparse_shape[:-1], y.shape[-1])


@staged
def _aggregate(a: SparseArray, x: jax.Array, *, reduce: str, adds: bool) -> jax.Array:
    dtype = jnp.result_type(a.dtype, x)
    if reduce == "mean":
        dtype = inexact_dtype(dtype)
    if reduce != "mean" and jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"reduce={reduce!r} needs ordered values, not {dtype}: take abs or real")
    wide = np.dtype(np.uint8) if dtype == np.bool_ else dtype
    if reduce == "mean":
        wide = accumulator_dtype(wide)
    vector_axes = [axis for axis, z in ((-2, a), (-1, x)) if z.ndim == 1]
    a, x = expand_dims(a, 0) if a.ndim == 1 else a, x[:, None] if x.ndim == 1 else x
    ndim = max(a.ndim, x.ndim)
    a = make_sparse(with_rank(a, ndim), [ndim - 2, ndim - 1])
    a = a._replace(data=a.data.astype(wide))
    y = _aggregate_stack(a, with_rank(x, ndim).astype(wide), reduce, adds)
    return y.astype(dtype).squeeze(vector_axes)


def _flipped(x: Any) -> Any:
    if x.ndim < 2:
        return x
    return x.mT if entries.is_sparse(x) else plain.transpose(x, axes=(*range(x.ndim - 2), -1, -2))


def aggregate(a: Any, x: Any, reduce: str, combine: str = "multiply") -> jax.Array:
    """`a @ x` with the mean, maximum or minimum of the products in place of their sum.

    One operand is sparse, and only its stored entries take part; where there are none, the result
    is zero. With `combine="add"`, the terms are sums, and none gives the identity of `reduce`. The
    shapes are those of a valid `matmul`.
    """
    if combine not in ("multiply", "add"):
        raise ValueError(f"unknown combine={combine!r}: choose 'multiply' or 'add'")
    adds = combine == "add"
    if adds and reduce not in ("max", "min"):
        raise ValueError(f"combine='add' needs reduce='min' or 'max', got {reduce!r}")
    if reduce not in REDUCTIONS:
        raise ValueError(f"unknown reduce={reduce!r}: choose 'sum' or one of {REDUCTIONS}")
    if entries.is_sparse(a) == entries.is_sparse(x):
        raise TypeError(f"reduce={reduce!r} takes one sparse and one dense operand: use todense()")
    run = functools.partial(_aggregate, reduce=reduce, adds=adds)
    if entries.is_sparse(a):
        return run(without_fill(a, "a product"), x)
    y = run(without_fill(_flipped(x), "a product"), _flipped(a))
    return _flipped(y) if min(a.ndim, x.ndim) > 1 else y
