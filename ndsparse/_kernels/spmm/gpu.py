"""Which kernels a product uses on CUDA and ROCm: our own, the vendor's, or the portable rule."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._kernels import native
from ndsparse._kernels.backend import Backend
from ndsparse._kernels.kernel import Spec
from ndsparse._kernels.matrix import Matrix
from ndsparse._kernels.spmm import cuda, launch, portable, vendor
from ndsparse._kernels.spmm.cuda import EncodedMatrix, Factor
from ndsparse._kernels.structure.expand import expand_indptr
from ndsparse._kernels.structure.sort import sort_entries
from ndsparse._kernels.structure.take import take_entries


def _uses_own_kernels(
    platform: str, backend: Backend, dense: jax.Array, shape: tuple[int, int], batch: int
) -> bool:
    available = native.has_handler(platform, "spmm") and cuda.fits(shape, batch, dense.shape[-1])
    # cuSPARSE has no product that is both batched and deterministic.
    return available and (backend.name != "vendor" or backend.deterministic)


def fits(platform: str, backend: Backend, dense: jax.Array, shape: Any, batch: int) -> bool:
    if not jnp.issubdtype(dense.dtype, jnp.inexact) or dense.dtype.itemsize < 2:
        return False
    has_vendor = native.has_handler(platform, "vendor_spmm")
    return has_vendor or _uses_own_kernels(platform, backend, dense, shape, batch)


def _sorted_transpose(
    data: jax.Array, matrix: Matrix, shape: tuple[int, int]
) -> tuple[jax.Array, Matrix]:
    """Slower than `cuda.order_by_column`, but for any size and platform."""
    pairs = matrix.indices
    if not matrix.is_coo:
        pairs = jnp.stack(jnp.broadcast_arrays(expand_indptr(matrix.indptr, matrix.nse), pairs), -1)
    pairs, source = sort_entries(pairs, shape, axes=(1, 0), n_keys=1)
    return take_entries(data, source), Matrix.from_pairs(pairs)


def multiply(
    platform: str,
    result: Spec,
    c: jax.Array | None,
    data: jax.Array,
    x: jax.Array,
    matrix: Matrix,
    *,
    n_batch: int,
    backend: Backend,
    shape: tuple[int, int],
    transpose: bool,
    alpha: Factor = (1.0, 0.0),
    beta: Factor = (0.0, 0.0),
) -> jax.Array:
    """SpMM, or with `c` addmm."""
    batch = math.prod(result.shape[:n_batch])
    uses_own = _uses_own_kernels(platform, backend, x, shape, batch)
    encoded = EncodedMatrix.of(matrix, shape)
    if transpose and uses_own and cuda.can_order_by_column(encoded):
        sizes = matrix.nse, shape[1], batch, math.prod(encoded.batch), x.shape[-1]
        if backend.deterministic or launch.sorting_pays(*sizes, x.dtype):
            (data, encoded), transpose = cuda.order_by_column(data, encoded), False
    elif transpose and backend.deterministic:
        data, matrix = _sorted_transpose(data, matrix, shape)
        shape, transpose = (shape[1], shape[0]), False
        encoded = EncodedMatrix.of(matrix, shape)
    if uses_own:
        return cuda.multiply(result, c, data, x, encoded, transpose, alpha, beta)
    product = vendor.spmm(result, data, x, matrix, shape, transpose)
    if c is None:
        return product.astype(result.dtype)
    return portable.scale_and_add(product, c, alpha, beta)


def sddmm(
    platform: str, result: Spec, x: Any, y: Any, matrix: Matrix, *, n_batch: int, backend: Backend
) -> jax.Array:
    shape = (x.shape[-2], y.shape[-2])
    if _uses_own_kernels(platform, backend, x, shape, math.prod(result.shape[:n_batch])):
        return cuda.sddmm(result, x, y, EncodedMatrix.of(matrix, shape))
    # Before ROCm 10.1, hipSPARSE's SDDMM ignores strides.
    return vendor.sddmm(result, x, y, matrix, can_stride=platform != "rocm")
