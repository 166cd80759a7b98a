"""Which kernels a product uses on CUDA and ROCm: our own, the vendor's, or the portable rule."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._kernels import native
from ndsparse._kernels.backend import Backend
from ndsparse._kernels.kernel import Spec, accumulator_dtype
from ndsparse._kernels.matrix import Matrix, PreparedTranspose
from ndsparse._kernels.spmm import cuda, launch, portable, tensor_cores, vendor
from ndsparse._kernels.spmm.cuda import EncodedMatrix, Factor
from ndsparse._kernels.structure.compressed import compress
from ndsparse._kernels.structure.expand import coordinate_pairs
from ndsparse._kernels.structure.sort import sort_entries
from ndsparse._kernels.structure.take import take_entries

# Wider operands run as a batch of slices. Beyond this cuSPARSE overflows its grid, and returns
# wrong values without an error. Our own SDDMM would leave each long sum to a few threads.
_WIDEST = 2**19
_SLICE_WIDTH = 2**14


def _uses_vendor(platform: str, backend: Backend) -> bool:
    # cuSPARSE has no product that is both batched and deterministic.
    is_asked_for = backend.name == "vendor" and not backend.deterministic
    return is_asked_for or not native.has_handler(platform, "spmm")


def fits(platform: str, backend: Backend, dense: jax.Array, shape: Any, batch: int) -> bool:
    if not jnp.issubdtype(dense.dtype, jnp.inexact) or dense.dtype.itemsize < 2:
        return False
    if _uses_vendor(platform, backend):
        return native.has_handler(platform, "vendor_spmm")
    return cuda.fits(shape, batch)


def _may_use_tensor_cores(platform: str, backend: Backend) -> bool:
    # XLA chooses among its dense kernels by timing them, so their sums vary between runs.
    return not _uses_vendor(platform, backend) and not backend.deterministic


def _into_slices(x: jax.Array) -> jax.Array:
    """From `(*batch, n, width)` to `(*batch, slices, n, _SLICE_WIDTH)`, padded with zeros."""
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % _SLICE_WIDTH)])
    return padded.reshape(*x.shape[:-1], -1, _SLICE_WIDTH).swapaxes(-3, -2)


def _shared_by_slices(matrix: Matrix) -> Matrix:
    return matrix.map(lambda buffer: jnp.expand_dims(buffer, matrix.n_batch))


def sorted_transpose(matrix: Matrix, shape: tuple[int, int]) -> PreparedTranspose:
    """Slower than `cuda.order_by_column`, but for any size and platform."""
    pairs, source = sort_entries(coordinate_pairs(matrix), shape, axes=(1, 0), n_keys=1)
    return PreparedTranspose(Matrix.from_pairs(pairs), source)


def _multiply(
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
    batch = math.prod(result.shape[:n_batch])
    uses_own = not _uses_vendor(platform, backend)
    sizes = matrix.nse, shape, batch, x.shape[-1], x.dtype
    # Sorting a transpose into compressed rows costs more than panels save.
    may_use_panels = uses_own and not transpose and cuda.fits_panels(matrix.nse, x)
    if may_use_panels and launch.panels_pay(*sizes):
        csr = compress(matrix.indices, extents=shape) if matrix.is_coo else matrix[:2]
        return cuda.multiply_by_panels(result, c, data, x, csr, alpha=alpha, beta=beta)
    encoded = EncodedMatrix.of(matrix, shape)
    if transpose and uses_own and cuda.can_order_by_column(encoded):
        counts = matrix.nse, shape[1], batch, math.prod(encoded.batch), x.shape[-1]
        if backend.deterministic or launch.sorting_pays(*counts, x.dtype):
            (data, encoded), transpose = cuda.order_by_column(data, encoded), False
    elif transpose and backend.deterministic:
        matrix, source = sorted_transpose(matrix, shape)
        data, shape, transpose = take_entries(data, source), (shape[1], shape[0]), False
        encoded = EncodedMatrix.of(matrix, shape)
    if uses_own:
        return cuda.multiply(result, c, data, x, encoded, transpose, alpha, beta)
    product = vendor.spmm(result, data, x, matrix, shape, transpose)
    if c is None:
        return product.astype(result.dtype)
    return portable.scale_and_add(product, c, alpha, beta)


def multiply(
    platform: str,
    result: Spec,
    c: jax.Array | None,
    data: jax.Array,
    x: jax.Array,
    matrix: Matrix,
    **params: Any,
) -> jax.Array:
    """SpMM, or with `c` addmm."""
    *batch, n_rows, width = result.shape
    shape, may_use = params["shape"], _may_use_tensor_cores(platform, params["backend"])
    is_plain = c is None and width <= _WIDEST
    if is_plain and may_use and tensor_cores.pays(matrix, shape, math.prod(batch), x):
        by_entries = lambda: _multiply(platform, result, None, data, x, matrix, **params)
        return tensor_cores.spmm(data, x, matrix, shape, params["transpose"], by_entries)
    if width <= (_WIDEST if _uses_vendor(platform, params["backend"]) else cuda.WIDEST_PRODUCT):
        return _multiply(platform, result, c, data, x, matrix, **params)
    x, c = _into_slices(x), None if c is None else _into_slices(c)
    sliced = Spec((*batch, x.shape[-3], n_rows, _SLICE_WIDTH), result.dtype)
    params["n_batch"] += 1
    y = _multiply(platform, sliced, c, data[..., None, :], x, _shared_by_slices(matrix), **params)
    return y.swapaxes(-3, -2).reshape(*batch, n_rows, -1)[..., :width]


def sddmm(
    platform: str, result: Spec, x: Any, y: Any, matrix: Matrix, *, n_batch: int, backend: Backend
) -> jax.Array:
    if x.shape[-1] > _WIDEST:
        x, y = (_into_slices(dense).astype(accumulator_dtype(result.dtype)) for dense in (x, y))
        sliced = Spec((*result.shape[:-1], x.shape[-3], matrix.nse), x.dtype)
        matrix = _shared_by_slices(matrix)
        parts = sddmm(platform, sliced, x, y, matrix, n_batch=n_batch + 1, backend=backend)
        return parts.sum(n_batch).astype(result.dtype)
    if _uses_vendor(platform, backend):
        # Before ROCm 10.1, hipSPARSE's SDDMM ignores strides.
        return vendor.sddmm(result, x, y, matrix, can_stride=platform != "rocm")
    shape, batch = (x.shape[-2], y.shape[-2]), math.prod(result.shape[:n_batch])
    if _may_use_tensor_cores(platform, backend) and tensor_cores.pays(matrix, shape, batch, x):
        return tensor_cores.sddmm(x, y, matrix)
    return cuda.sddmm(result, x, y, EncodedMatrix.of(matrix, shape))
