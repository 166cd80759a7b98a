"""Sparse times dense (SpMM) and its sampled counterpart (SDDMM): each is the other's derivative.

Values and dense operands have one dtype, of 32 bits or more unless it is a float. Nothing is
conjugated.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from ndsparse._kernels import native
from ndsparse._kernels.backend import Backend
from ndsparse._kernels.kernel import Kernel, Spec, shared_axes
from ndsparse._kernels.matrix import Matrix, product_rows
from ndsparse._kernels.partition import Columns
from ndsparse._kernels.spmm import gpu, portable
from ndsparse._kernels.spmm.portable import scale
from ndsparse._kernels.structure import few_entries
from ndsparse._kernels.structure.stack import Stack
from ndsparse._kernels.structure.take import take_entries

# The CPU's inner loops hold coordinates in 32 bits.
_LONGEST_CPU_AXIS = 2**31 - 1

# The primitives take a `Matrix` as its `operands`.


def _portable_spmm(data: jax.Array, x: jax.Array, *operands: jax.Array, **params: Any) -> Any:
    return (portable.spmm(data, x, Matrix.from_operands(*operands), **params).astype(x.dtype),)


def _portable_addmm(
    c: jax.Array, data: Any, x: Any, *operands: Any, alpha: Any, beta: Any, **params: Any
) -> Any:
    product = portable.spmm(data, x, Matrix(*operands), **params)
    return (portable.scale_and_add(product, c, alpha, beta),)


def _spmm_types(data: Spec, x: Spec, *_: Spec, shape: tuple[int, int], transpose: bool) -> Any:
    return [Spec((product_rows(shape, transpose), x.shape[1]), x.dtype)]


def _sddmm_types(x: Spec, y: Spec, indices: Spec, indptr: Spec) -> list[Spec]:
    return [Spec(indices.shape[:1], x.dtype)]


def _native_addmm(
    platform: str, results: Any, c: Any, data: Any, x: Any, *operands: Any, **params: Any
) -> Sequence[jax.Array]:
    """SpMM if `c` is None."""
    matrix = Matrix.from_operands(*operands)
    if platform != "cpu":
        return [gpu.multiply(platform, results[0], c, data, x, matrix, **params)]
    del params["backend"]
    operands = data, x, matrix.indices, matrix.indptr
    if c is None:
        return native.call("spmm", results, *operands, **params)
    # vmap may leave `c` shared along a batch axis, and only equal shapes can alias.
    c = jnp.broadcast_to(c, results[0].shape)
    return native.call("addmm", results, c, *operands, aliases={0: 0}, **params)


def _native_spmm(platform: str, results: Any, *operands: Any, **params: Any) -> Sequence[jax.Array]:
    return _native_addmm(platform, results, None, *operands, **params)


def _native_sddmm(
    platform: str, results: Sequence[Spec], x: Any, y: Any, *operands: Any, **params: Any
) -> Sequence[jax.Array]:
    if platform == "cpu":
        return native.call("sddmm", results, x, y, *operands, n_batch=params["n_batch"])
    return [gpu.sddmm(platform, results[0], x, y, Matrix(*operands), **params)]


def _fits(platform: str, *operands: Any, n_batch: int, backend: Backend, **params: Any) -> bool:
    """Only sddmm has no `shape`, and only addmm has `alpha`; its first operand is dense."""
    shape = params.get("shape") or (operands[0].shape[-2], operands[1].shape[-2])
    if platform == "cpu":
        return max(shape) <= _LONGEST_CPU_AXIS
    batch = math.prod(np.broadcast_shapes(*(x.shape[:n_batch] for x in operands)))
    dense = operands[0] if "alpha" in params else operands[1]
    return gpu.fits(platform, backend, dense, shape, batch)


_kernel = functools.partial(Kernel, fits=_fits, handlers=("spmm", "vendor_spmm"))
_spmm = _kernel("spmm", _portable_spmm, _spmm_types, _native_spmm, columns=Columns((1,)))
_addmm = _kernel(
    "addmm", _portable_addmm, lambda c, *_, **__: [c], _native_addmm, columns=Columns((0, 2))
)
_sddmm = _kernel(
    "sddmm", portable.sddmm, _sddmm_types, _native_sddmm, columns=Columns((0, 1), are_summed=True)
)
_spmm.define_multilinear_jvp()
_sddmm.define_multilinear_jvp()


@_spmm.define_sum
def _summed_spmm(
    platform: str | None, data: Any, x: Any, *operands: Any, summed: Any, **params: Any
) -> Any:
    shape, transpose = params.pop("shape"), params.pop("transpose")
    matrix, rows = Matrix.from_operands(*operands), product_rows(shape, transpose)
    stack = Stack.of((data, x, *operands), params["n_batch"], summed)
    if few_entries.suit(stack, matrix.nse, rows):
        times = lambda values, rows: values[..., None] * rows
        return [
            few_entries.product(stack, data, x, matrix, shape, transpose, params["backend"], times)
        ]
    if not stack.pays(rows * x.shape[-1], matrix.nse, shape):
        return None
    data, x, matrix, shape = stack.product(data, x, matrix, shape, transpose)
    return _spmm(data, x, *matrix.operands, shape=shape, transpose=transpose, **params)


def _fold_into_width(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Move batch axes into the last axis, leaving axes of size 1 behind."""
    moved = jnp.moveaxis(x, axes, range(x.ndim - 1 - len(axes), x.ndim - 1))
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape[:-1])]
    return moved.reshape(*kept, math.prod(x.shape[axis] for axis in axes) * x.shape[-1])


@_spmm.define_transpose
def _spmm_transpose(
    cotangent: jax.Array, data: Any, x: Any, *operands: Any, transpose: bool, **params: Any
) -> Any:
    shape = params.pop("shape")
    matrix = Matrix.from_operands(*operands)
    if ad.is_undefined_primal(x):
        options = {
            "backend": params["backend"],
            "summed": shared_axes(x, cotangent, matrix.n_batch),
        }
        return None, spmm(data, cotangent, matrix, shape, not transpose, **options)
    left, right = (x, cotangent) if transpose else (cotangent, x)
    shared = [
        axis
        for axis in range(params["n_batch"])
        if x.shape[axis] > 1 and all(a.shape[axis] == 1 for a in (data.aval, *operands))
    ]
    if shared and data.aval.shape[-1] > sum(shape) * x.shape[-1] // 2:
        # One sample per batch element would outweigh the dense operands: sum inside the kernel.
        left, right = _fold_into_width(left, shared), _fold_into_width(right, shared)
    return _sddmm(left, right, matrix.indices, matrix.indptr, **params)


@_sddmm.define_transpose
def _sddmm_transpose(cotangent: jax.Array, x: Any, y: Any, *matrix: Any, **params: Any) -> Any:
    wants_y = ad.is_undefined_primal(y)
    shape = (x.shape[-2], y.aval.shape[-2]) if wants_y else (x.aval.shape[-2], y.shape[-2])
    params["summed"] = shared_axes(y if wants_y else x, cotangent, params["n_batch"])
    (back,) = _spmm(
        cotangent, x if wants_y else y, *matrix, shape=shape, transpose=wants_y, **params
    )
    return (None, back) if wants_y else (back, None)


@_addmm.define_jvp
def _addmm_jvp(primals: Any, tangents: Any, *, alpha: Any, beta: Any, **params: Any) -> Any:
    _, data, x, *matrix = primals
    c_dot, data_dot, x_dot = tangents[:3]
    scaled = lambda a, b: scale(_spmm(a, b, *matrix, **params)[0], alpha)
    (result,) = _addmm(*primals, alpha=alpha, beta=beta, **params)
    terms = [] if isinstance(c_dot, ad.Zero) or not any(beta) else [scale(c_dot, beta)]
    terms += [] if isinstance(data_dot, ad.Zero) else [scaled(data_dot, x)]
    terms += [] if isinstance(x_dot, ad.Zero) else [scaled(data, x_dot)]
    return [result], [sum(terms[1:], terms[0]) if terms else jnp.zeros_like(result)]


@_addmm.define_transpose
def _addmm_transpose(
    cotangent: jax.Array, c: Any, *operands: Any, alpha: Any, beta: Any, **params: Any
) -> Any:
    for_c = scale(cotangent, beta) if ad.is_undefined_primal(c) else None
    if not any(map(ad.is_undefined_primal, operands)):
        return [for_c]
    return for_c, *_spmm_transpose(scale(cotangent, alpha), *operands, **params)


def spmm(
    data: jax.Array,
    x: jax.Array,
    matrix: Matrix,
    shape: tuple[int, int],
    transpose: bool = False,
    **options: Any,
) -> jax.Array:
    """`A @ x` or `A.T @ x`, for `data (*batch, nse)` and `x (*batch, rows or columns, width)`."""
    if transpose and matrix.transpose is not None:
        matrix, source = matrix.transpose
        data, shape, transpose = take_entries(data, source), (shape[1], shape[0]), False
    options |= {"shape": shape, "transpose": transpose}
    return _spmm(data, x, *matrix.operands, n_batch=data.ndim - 1, **options)[0]


def addmm(
    c: jax.Array,
    data: jax.Array,
    x: jax.Array,
    matrix: Matrix,
    shape: tuple[int, int],
    transpose: bool,
    alpha: complex,
    beta: complex,
) -> jax.Array:
    """`alpha * spmm(...) + beta * c`, in place. `beta == 0` ignores `c`, of the result's shape."""
    parts = lambda factor: (float(factor.real), float(factor.imag))
    params: dict[str, Any] = {
        "shape": shape,
        "transpose": transpose,
        "alpha": parts(alpha),
        "beta": parts(beta),
    }
    return _addmm(c, data, x, matrix.indices, matrix.indptr, n_batch=data.ndim - 1, **params)[0]


def sddmm(x: jax.Array, y: jax.Array, matrix: Matrix) -> jax.Array:
    """`x[row] . y[column]` at each entry, zero in the padding; both are `(*batch, n, width)`."""
    return _sddmm(x, y, matrix.indices, matrix.indptr, n_batch=x.ndim - 2)[0]
