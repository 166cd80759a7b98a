"""Products whose entries are small dense matrices, and their sampled counterpart.

Both are sums of products of two blocks, so one handler serves them. Matrices are compressed rows.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from ndsparse._kernels import native
from ndsparse._kernels.backend import Backend
from ndsparse._kernels.derived import DerivedKernel
from ndsparse._kernels.kernel import Kernel, Spec, accumulator_dtype, shared_axes
from ndsparse._kernels.matrix import Matrix, PreparedTranspose
from ndsparse._kernels.spmm import portable, vendor
from ndsparse._kernels.spmm.choose import uses_vendor
from ndsparse._kernels.structure import few_entries
from ndsparse._kernels.structure.compressed import compress, transpose_rows
from ndsparse._kernels.structure.coordinates import as_int32
from ndsparse._kernels.structure.expand import expand_indptr
from ndsparse._kernels.structure.stack import Stack
from ndsparse._kernels.structure.take import take_entries

_NATIVE_DTYPES = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
_VENDOR_HANDLER = "vendor_block_spmm"


_times_blocks = functools.partial(jnp.matmul, precision="highest")
_portable_sample = functools.partial(portable.sddmm, times=_times_blocks)


def _portable_product(data: jax.Array, x: jax.Array, *operands: jax.Array) -> Sequence[jax.Array]:
    matrix = Matrix.from_operands(*operands)
    shape = (len(matrix.indptr) - 1, len(x))
    sums = portable.spmm(data, x, matrix, shape=shape, transpose=False, times=_times_blocks)
    return [sums.astype(x.dtype)]


def _product_types(data: Spec, x: Spec, indices: Spec, indptr: Spec, *_: Spec) -> list[Spec]:
    return [Spec((indptr.shape[0] - 1, data.shape[1], x.shape[2]), x.dtype)]


def _sample_types(left: Spec, right: Spec, indices: Spec, indptr: Spec) -> list[Spec]:
    return [Spec((indices.shape[0], left.shape[1], right.shape[2]), left.dtype)]


def _fits(platform: str, left: Any, right: Any, *ids: Any, **_: Any) -> Any:
    (height, depth), width = left.shape[-2:], right.shape[-1]
    counts = *(x.shape[-1] for x in ids), right.shape[-3]
    # A complex block becomes a real one of up to four times its size.
    largest = max(*counts, 4 * height * depth, 4 * depth * width, 4 * height * width)
    return left.dtype.name in _NATIVE_DTYPES and largest < 2**31 - 1


def _call_handler(platform: str, result: Spec, blocks: Any, ids: Any, **params: Any) -> Any:
    """The handler reads and writes a complex buffer as real and imaginary parts in turn."""
    left, right = blocks
    if result.dtype.kind == "c":
        # A real part on the left meets a row of `right`, and an imaginary part that row times i.
        rotated = jax.lax.complex(-right.imag, right.real)
        right = jnp.stack([right, rotated], -2).reshape(*right.shape[:-2], -1, right.shape[-1])
    return _call_widened("block_sums", platform, result, (left, right), ids, **params)


def _call_widened(
    name: str, platform: str, result: Spec, blocks: Any, ids: Any, **params: Any
) -> Any:
    dtype = accumulator_dtype(result.dtype) if platform == "cpu" else result.dtype
    operands = *(x.astype(dtype) for x in blocks), *map(as_int32, ids)
    (sums,) = native.call(name, [Spec(result.shape, dtype)], *operands, **params)
    return [sums.astype(result.dtype)]


def _native_product(
    platform: str, results: Any, *operands: Any, n_batch: int, backend: Backend
) -> Any:
    data, x, indices, indptr = operands[:4]
    (result,), shape = results, (indptr.shape[-1] - 1, x.shape[-3])
    sizes = shape, math.prod(result.shape[:n_batch]), x.shape[-1]
    if uses_vendor(platform, backend, _VENDOR_HANDLER) and vendor.takes_blocks(data, *sizes):
        return [vendor.block_spmm(result, data, x, Matrix(indices, indptr))]
    ids = indices, indices, indptr  # The first is not read.
    return _call_handler(platform, result, (data, x), ids, n_batch=n_batch, is_sampled=False)


def _native_sample(
    platform: str, results: Any, *operands: Any, n_batch: int, backend: Backend
) -> Any:
    left, right, indices, indptr = operands
    (result,), shape = results, (left.shape[-3], right.shape[-3])
    sizes = shape, math.prod(result.shape[:n_batch]), left.shape[-1]
    suits_vendor = vendor.takes_blocks(result, *sizes) and vendor.samples_blocks(result)
    if uses_vendor(platform, backend, _VENDOR_HANDLER) and suits_vendor:
        return [vendor.block_sddmm(result, left, right.mT, Matrix(indices, indptr))]
    ids = expand_indptr(indptr, indices.shape[-1]), indices, indices  # The last is not read.
    return _call_handler(platform, result, (left, right), ids, n_batch=n_batch, is_sampled=True)


_options: dict[str, Any] = {"fits": _fits, "handlers": ("block_sums",)}
_product = Kernel("block_product", _portable_product, _product_types, _native_product, **_options)
_sample = Kernel("block_sample", _portable_sample, _sample_types, _native_sample, **_options)
_product.define_multilinear_jvp()
_sample.define_multilinear_jvp()


@_product.define_sum
def _summed_product(
    platform: str | None, data: Any, x: Any, *operands: Any, summed: Any, **params: Any
) -> Any:
    matrix, stack = Matrix(*operands[:2]), Stack.of((data, x, *operands), params["n_batch"], summed)
    shape = (matrix.indptr.shape[-1] - 1, x.shape[-3])
    if not stack.pays(shape[0] * data.shape[-2] * x.shape[-1], matrix.nse, shape):
        return None
    data, x, matrix, shape = stack.product(data, x, matrix, shape, transpose=False)
    return _product(data, x, *compress(matrix.indices, extents=shape), **params)


def _take_then_multiply(data: Any, x: Any, source: Any, indices: Any, indptr: Any) -> Any:
    return _product(take_entries(data, source).mT, x, indices, indptr, n_batch=source.ndim - 1)


def _transposed_types(data: Spec, x: Spec, source: Spec, indices: Spec, indptr: Spec) -> list[Spec]:
    return [Spec((indptr.shape[0] - 1, data.shape[2], x.shape[2]), x.dtype)]


def _fits_transposed(platform: str, data: Any, *rest: Any, backend: Backend, **_: Any) -> bool:
    # Tensor cores and cuSPARSE need the blocks copied.
    is_large_half = data.dtype.itemsize == 2 and min(data.shape[-2:]) >= 8
    is_vendor = uses_vendor(platform, backend, _VENDOR_HANDLER)
    needs_copy = (platform != "cpu" and is_large_half) or is_vendor
    return not needs_copy and _fits(platform, data, *rest)


def _native_transposed(platform: str, results: Any, *operands: Any, n_batch: int, **_: Any) -> Any:
    (result,), blocks, ids = results, operands[:2], operands[2:]
    if result.dtype.kind != "c":
        return _call_widened(_transposed.name, platform, result, blocks, ids, n_batch=n_batch)
    # Read as pairs, the operands give each product of a real or imaginary part with another.
    *lead, height, width = result.shape
    spec = Spec((*lead, 2 * height, 2 * width), jnp.finfo(result.dtype).dtype)
    (parts,) = native.call(_transposed.name, [spec], *blocks, *map(as_int32, ids), n_batch=n_batch)
    real = parts[..., ::2, ::2] - parts[..., 1::2, 1::2]
    return [jax.lax.complex(real, parts[..., ::2, 1::2] + parts[..., 1::2, ::2])]


# Its handler reads the blocks where they lie: copying them takes longer than the product.
_transposed = DerivedKernel(
    "block_product_transposed",
    _take_then_multiply,
    _transposed_types,
    _native_transposed,
    fits=_fits_transposed,
    is_linear=True,
)


def _transposed_product(data: Any, x: Any, matrix: Matrix, columns: int, **params: Any) -> Any:
    if matrix.transpose is None:
        indices, indptr, source = transpose_rows(matrix.indices, matrix.indptr, columns=columns)
    else:
        (indices, indptr, _), source = matrix.transpose
    return _transposed(data, x, source, indices, indptr, **params)[0]


def _pull_back(data: Any, x: Any, *operands: Any, columns: int) -> Any:
    matrix = Matrix.from_operands(*operands)
    return [_transposed_product(data, x, matrix, columns, n_batch=matrix.n_batch)]


# The transposed product as a gradient, which a batch is stacked for before it is transposed.
_pulled = DerivedKernel(
    "block_product_gradient",
    _pull_back,
    lambda data, x, *_, columns: [Spec((columns, data.shape[2], x.shape[2]), x.dtype)],
    is_linear=True,
)


@_pulled.define_sum
def _summed_gradient(
    platform: str | None,
    data: Any,
    x: Any,
    *operands: Any,
    summed: Any,
    columns: int,
    **params: Any,
) -> Any:
    matrix, stack = Matrix(*operands[:2]), Stack.of((data, x, *operands), params["n_batch"], summed)
    shape = (x.shape[-3], columns)
    if few_entries.suit(stack, matrix.nse, columns):
        return [
            few_entries.product(
                stack, data.mT, x, matrix, shape, True, params["backend"], _times_blocks
            )
        ]
    if not stack.pays(columns * data.shape[-1] * x.shape[-1], matrix.nse, shape):
        return None
    data, x, matrix, shape = stack.product(data, x, matrix, shape, transpose=True)
    return [_transposed_product(data, x, _compressed(matrix, shape), columns, **params)]


@_product.define_transpose
def _transpose_product(
    cotangent: jax.Array, data: Any, x: Any, *operands: Any, **params: Any
) -> Any:
    if ad.is_undefined_primal(x):
        params["summed"] = shared_axes(x, cotangent, params["n_batch"])
        return None, *_pulled(data, cotangent, *operands, columns=x.aval.shape[-3], **params)
    return _sample(cotangent, x.mT, *operands[:2], **params)


@_sample.define_transpose
def _transpose_sample(
    cotangent: jax.Array, left: Any, right: Any, *matrix: Any, **params: Any
) -> Any:
    wanted = left if ad.is_undefined_primal(left) else right
    params["summed"] = shared_axes(wanted, cotangent, params["n_batch"])
    if wanted is left:
        return _product(cotangent, right.mT, *matrix, **params)
    (back,) = _pulled(cotangent, left, *matrix, columns=right.aval.shape[-3], **params)
    return None, back.mT


def _compressed(matrix: Matrix, shape: tuple[int, int]) -> Matrix:
    if not matrix.is_coo:
        return matrix
    transpose = matrix.transpose and PreparedTranspose(
        _compressed(matrix.transpose.matrix, shape[::-1]), matrix.transpose.source
    )
    return Matrix(*compress(matrix.indices, extents=shape), transpose)


def block_product(
    data: jax.Array, x: jax.Array, matrix: Matrix, shape: tuple[int, int], transpose: bool
) -> jax.Array:
    """Like `spmm`, for `data (*batch, nse, p, q)` and `x (*batch, n, q, width)`.

    `transpose` applies to the pattern alone: the result is `(*batch, m, p, width)` either way.
    """
    matrix = _compressed(matrix, shape)
    if transpose:
        return _transposed_product(data.mT, x, matrix, shape[1], n_batch=matrix.n_batch)
    return _product(data, x, *matrix.operands, n_batch=matrix.n_batch)[0]
