"""Which kernels a product uses on CUDA and ROCm: our own, the vendor's, or the portable rule."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._kernels import native
from ndsparse._kernels.backend import Backend
from ndsparse._kernels.kernel import Spec
from ndsparse._kernels.spmm import cuda, launch, portable, vendor
from ndsparse._kernels.spmm.cuda import Factor, Matrix
from ndsparse._kernels.structure.expand import expand_indptr
from ndsparse._kernels.structure.sort import sort_entries
from ndsparse._kernels.structure.take import take_entries


def _kernels_for(platform: str, backend: Backend, x: jax.Array, matrix: Matrix, batch: int) -> Any:
    """The module that computes the product, or None for the portable rule."""
    if not jnp.issubdtype(x.dtype, jnp.inexact) or x.dtype.itemsize < 2:
        return None
    has_own = native.has_handler(platform, "spmm") and cuda.fits(matrix.shape, batch, x.shape[-1])
    # cuSPARSE has no product that is both batched and deterministic.
    if has_own and (backend.name != "vendor" or backend.deterministic):
        return cuda
    return vendor if native.has_handler(platform, "vendor_spmm") else None


def _sorted_transpose(data: jax.Array, matrix: Matrix) -> tuple[jax.Array, Matrix]:
    """Slower than `own.order_by_column`, but for any size and platform."""
    pairs = matrix.indices
    if matrix.layout == cuda.Layout.CSR:
        pairs = jnp.stack(jnp.broadcast_arrays(expand_indptr(matrix.indptr, matrix.nse), pairs), -1)
    pairs, source = sort_entries(pairs, matrix.shape, axes=(1, 0), n_keys=1)
    no_indptr = jnp.zeros((1,) * source.ndim, pairs.dtype)
    return take_entries(data, source), Matrix.of(
        pairs, no_indptr, (matrix.shape[1], matrix.shape[0])
    )


def _multiply(
    platform: str,
    result: Spec,
    c: jax.Array | None,
    data: jax.Array,
    x: jax.Array,
    indices: jax.Array,
    indptr: jax.Array,
    *,
    n_batch: int,
    backend: Backend,
    shape: tuple[int, int],
    transpose: bool,
    alpha: Factor = (1.0, 0.0),
    beta: Factor = (0.0, 0.0),
) -> Sequence[jax.Array] | None:
    matrix, batch = Matrix.of(indices, indptr, shape), math.prod(result.shape[:n_batch])
    kernels = _kernels_for(platform, backend, x, matrix, batch)
    if kernels is None:
        return None
    if transpose and kernels is cuda and cuda.can_order_by_column(matrix):
        sizes = matrix.nse, shape[1], batch, math.prod(matrix.batch), x.shape[-1]
        if backend.deterministic or launch.sorting_pays(*sizes, x.dtype):
            (data, matrix), transpose = cuda.order_by_column(data, matrix), False
    elif transpose and backend.deterministic:
        (data, matrix), transpose = _sorted_transpose(data, matrix), False
    if kernels is cuda:
        return [cuda.multiply(result, c, data, x, matrix, transpose, alpha, beta)]
    product = vendor.spmm(result, data, x, matrix.indices, matrix.indptr, matrix.shape, transpose)
    if c is None:
        return [product.astype(result.dtype)]
    return [portable.scale_and_add(product, c, alpha, beta)]


def spmm(
    platform: str, results: Sequence[Spec], *operands: jax.Array, **params: Any
) -> Sequence[jax.Array] | None:
    return _multiply(platform, results[0], None, *operands, **params)


def addmm(
    platform: str, results: Sequence[Spec], *operands: jax.Array, **params: Any
) -> Sequence[jax.Array] | None:
    return _multiply(platform, results[0], *operands, **params)


def sddmm(
    platform: str,
    results: Sequence[Spec],
    x: jax.Array,
    y: jax.Array,
    indices: jax.Array,
    indptr: jax.Array,
    *,
    n_batch: int,
    backend: Backend,
) -> Sequence[jax.Array] | None:
    (result,) = results
    matrix = Matrix.of(indices, indptr, (x.shape[-2], y.shape[-2]))
    batch = math.prod(result.shape[:n_batch])
    kernels = _kernels_for(platform, backend, x, matrix, batch)
    if kernels is cuda:
        return [cuda.sddmm(result, x, y, matrix)]
    if kernels is None:
        return None
    # Before ROCm 10.1, hipSPARSE's SDDMM ignores strides.
    return [vendor.sddmm(result, x, y, indices, indptr, can_stride=platform != "rocm")]
