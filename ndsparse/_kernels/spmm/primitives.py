"""Sparse times dense (SpMM) and its sampled counterpart (SDDMM): each is the other's derivative.

The matrix is `(indices, indptr)`, of one dtype. For CSR these are `(*batch, nse)` and
`(*batch, rows + 1)`. For COO they are `(*batch, nse, 2)` and an ignored `(1, ..., 1)`. Values and
dense operands have one dtype, of 32 bits or more unless it is a float. Nothing is conjugated.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from ndsparse._kernels.kernel import Kernel, NativeRule, Spec, sum_to_operand
from ndsparse._kernels.spmm import cpu, gpu, portable
from ndsparse._kernels.spmm.portable import scale
from ndsparse._kernels.structure.take import take_entries

# A prepared transpose follows the matrix as three more operands: its indices, its indptr, and the
# position in `data` of each of its entries.
Matrix = Sequence[jax.Array]


def _native_rules(name: str) -> dict[str, NativeRule]:
    on_gpu = getattr(gpu, name)
    return {"cpu": getattr(cpu, name), "cuda": on_gpu, "rocm": on_gpu}


def _portable_spmm(data: jax.Array, x: jax.Array, *matrix: jax.Array, **params: Any) -> Any:
    return (portable.spmm(data, x, *matrix[:2], **params).astype(x.dtype),)


def _portable_addmm(c: jax.Array, *operands: Any, alpha: Any, beta: Any, **params: Any) -> Any:
    product = portable.spmm(*operands, **params)
    return (portable.scale_and_add(product, c, alpha, beta),)


def _spmm_types(data: Spec, x: Spec, *_: Spec, shape: tuple[int, int], transpose: bool) -> Any:
    return [Spec((shape[transpose], x.shape[1]), x.dtype)]


def _sddmm_types(x: Spec, y: Spec, indices: Spec, indptr: Spec) -> list[Spec]:
    return [Spec(indices.shape[:1], x.dtype)]


def _without_plan(rule: NativeRule) -> NativeRule:
    return lambda platform, results, *operands, **params: rule(
        platform, results, *operands[:4], **params
    )


_spmm = Kernel(
    "spmm",
    _portable_spmm,
    _spmm_types,
    {platform: _without_plan(rule) for platform, rule in _native_rules("spmm").items()},
)
_addmm = Kernel("addmm", _portable_addmm, lambda c, *_, **__: [c], _native_rules("addmm"))
_sddmm = Kernel("sddmm", portable.sddmm, _sddmm_types, _native_rules("sddmm"))


def define_bilinear_jvp(kernel: Kernel) -> None:
    @kernel.define_jvp
    def jvp(primals: Any, tangents: Any, **params: Any) -> Any:
        left, right, *matrix = primals
        pairs = [(tangents[0], right), (left, tangents[1])]
        terms = [
            kernel(a, b, *matrix, **params)[0]
            for a, b in pairs
            if not isinstance(a, ad.Zero) and not isinstance(b, ad.Zero)
        ]
        return kernel(*primals, **params), [sum(terms[1:], terms[0])]


define_bilinear_jvp(_spmm)
define_bilinear_jvp(_sddmm)


def _fold_into_width(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Move batch axes into the last axis, leaving axes of size 1 behind."""
    moved = jnp.moveaxis(x, axes, range(x.ndim - 1 - len(axes), x.ndim - 1))
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape[:-1])]
    return moved.reshape(*kept, math.prod(x.shape[axis] for axis in axes) * x.shape[-1])


@_spmm.define_transpose
def _spmm_transpose(
    cotangent: jax.Array,
    data: Any,
    x: Any,
    *matrix: Any,
    transpose: bool,
    shape: Any,
    **params: Any,
) -> Any:
    n_batch, constants = params["n_batch"], [None] * len(matrix)
    if ad.is_undefined_primal(x):
        back = spmm(data, cotangent, matrix, shape, not transpose, backend=params["backend"])
        return None, sum_to_operand(back, x, n_batch), *constants
    left, right = (x, cotangent) if transpose else (cotangent, x)
    shared = [
        axis
        for axis in range(n_batch)
        if x.shape[axis] > 1 and all(a.shape[axis] == 1 for a in (data.aval, *matrix))
    ]
    if shared and data.aval.shape[-1] > sum(shape) * x.shape[-1] // 2:
        # One sample per batch element would outweigh the dense operands: sum inside the kernel.
        left, right = _fold_into_width(left, shared), _fold_into_width(right, shared)
    (sampled,) = _sddmm(left, right, *matrix[:2], **params)
    return sum_to_operand(sampled, data, n_batch), None, *constants


@_sddmm.define_transpose
def _sddmm_transpose(cotangent: jax.Array, x: Any, y: Any, *matrix: Any, **params: Any) -> Any:
    wants_y = ad.is_undefined_primal(y)
    known, wanted = (x, y) if wants_y else (y, x)
    shape = (x.shape[-2], y.aval.shape[-2]) if wants_y else (x.aval.shape[-2], y.shape[-2])
    (back,) = _spmm(cotangent, known, *matrix, shape=shape, transpose=wants_y, **params)
    back = sum_to_operand(back, wanted, params["n_batch"])
    return (None, back, None, None) if wants_y else (back, None, None, None)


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
        return for_c, *[None] * len(operands)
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
    if transpose and len(matrix) > 2:
        *matrix, source = matrix[2:]
        data, shape, transpose = take_entries(data, source), (shape[1], shape[0]), False
    return _spmm(
        data, x, *matrix, n_batch=data.ndim - 1, shape=shape, transpose=transpose, **options
    )[0]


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
    return _addmm(c, data, x, *matrix[:2], n_batch=data.ndim - 1, **params)[0]


def sddmm(x: jax.Array, y: jax.Array, matrix: Matrix) -> jax.Array:
    """`x[row] . y[column]` at each entry, zero in the padding; both are `(*batch, n, width)`."""
    return _sddmm(x, y, *matrix[:2], n_batch=x.ndim - 2)[0]
