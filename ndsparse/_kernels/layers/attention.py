"""Attention restricted to the entries of a matrix, with a fused forward and backward pass.

`q` is `(*batch, rows, heads, depth)`, `k` and `v` are `(*batch, columns, heads, their depth)`,
and a `Matrix` follows as its `operands`. Whatever no handler takes, forward mode and higher
derivatives included, goes through `_definition`, which is made of the product and softmax kernels.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from ndsparse._kernels.derived import DerivedKernel
from ndsparse._kernels.kernel import Spec, accumulator_dtype, sum_to_operand, zero_tangent
from ndsparse._kernels.layers import attention_native
from ndsparse._kernels.layers.softmax import run_softmax
from ndsparse._kernels.matrix import Matrix
from ndsparse._kernels.spmm.primitives import sddmm, spmm
from ndsparse._kernels.structure.coordinates import in_range
from ndsparse._kernels.structure.expand import coordinate_pairs
from ndsparse._kernels.structure.stack import Stack


def _definition(q: Any, k: Any, v: Any, matrix: Matrix, scale: float) -> jax.Array:
    n_batch, shape = q.ndim - 3, (q.shape[-3], k.shape[-3])
    dtype = q.dtype
    q, k, v = (x.swapaxes(-3, -2).astype(accumulator_dtype(dtype)) for x in (q, k, v))
    matrix = matrix.map(lambda x: jnp.expand_dims(x, n_batch))
    pairs = coordinate_pairs(matrix)
    rows = jnp.where(in_range(pairs, shape), pairs[..., 0], shape[0])
    scores = sddmm(q, k, matrix) * scale
    weights = run_softmax(scores[..., None], rows, shape[0])[..., 0]
    return spmm(weights, v, matrix, shape).swapaxes(-3, -2).astype(dtype)


def _broadcast(operands: Sequence[Any]) -> list[jax.Array]:
    batch = np.broadcast_shapes(*(x.shape[:-3] for x in operands))
    return [jnp.broadcast_to(x, batch + x.shape[-3:]) for x in operands]


# All three kernels start with (q, k, v). The derivatives also take the two results of `_attend`,
# which spare a handler some work; being functions of (q, k, v), they are never differentiated.
def _tangent(q: Any, k: Any, v: Any, out: Any, _: Any, *rest: Any, scale: float) -> Any:
    matrix = Matrix.from_operands(*rest[3:])
    function = functools.partial(_definition, matrix=matrix, scale=scale)
    q, k, v, _, *tangents = _broadcast((q, k, v, out, *rest[:3]))
    return [jax.jvp(function, (q, k, v), tuple(tangents))[1]]


def _gradients(q: Any, k: Any, v: Any, out: Any, _: Any, g: Any, *rest: Any, scale: float) -> Any:
    function = functools.partial(_definition, matrix=Matrix.from_operands(*rest), scale=scale)
    q, k, v, _, g = _broadcast((q, k, v, out, g))
    return jax.vjp(function, q, k, v)[1](g)


def _forward(q: Any, k: Any, v: Any, *rest: Any, scale: float) -> Any:
    out = _definition(q, k, v, Matrix.from_operands(*rest), scale)
    return out, jnp.zeros((*out.shape[:-1], 2), accumulator_dtype(out.dtype))


def _forward_types(q: Spec, k: Spec, v: Spec, *_: Spec, scale: float) -> list[Spec]:
    """The result, and each row's largest score and sum of exponentials if a handler gave them."""
    out = Spec((*q.shape[:2], v.shape[2]), q.dtype)
    return [out, Spec((*q.shape[:2], 2), accumulator_dtype(q.dtype))]


_attend = DerivedKernel(
    "attention",
    _forward,
    _forward_types,
    attention_native.forward,
    fits=attention_native.fits_forward,
)
_attend_tangent = DerivedKernel("attention_tangent", _tangent, lambda q, k, v, out, *_, **__: [out])
_attend_backward = DerivedKernel(
    "attention_backward",
    _gradients,
    lambda q, k, v, *_, **__: [q, k, v],
    attention_native.backward,
    fits=attention_native.fits_backward,
)


def _with_shared_keys(platform: str | None, *operands: Any, summed: Any, **params: Any) -> Any:
    """The queries of elements that share their keys and values are rows of one tall matrix."""
    (q, k, v, *by_row), matrix = operands[:6], Matrix.from_operands(*operands[6:])
    stack, shape = Stack.of(operands, params["n_batch"], summed), (q.shape[-3], k.shape[-3])
    if not stack.pays(math.prod(k.shape[-3:]) + math.prod(v.shape[-3:]), matrix.nse, shape):
        return None
    dense = stack.join(q), k, v, *map(stack.join, by_row)
    for_q, *others = _attend_backward(*dense, *stack.tall(matrix, shape)[0].operands, **params)
    return [stack.split(for_q), *others]


_attend_backward.define_sum(_with_shared_keys, first=1)


@_attend.define_jvp
def _attend_jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    out, statistics = _attend(*primals, **params)
    dots = map(ad.instantiate_zeros, tangents[:3])
    (out_dot,) = _attend_tangent(*primals[:3], out, statistics, *dots, *primals[3:], **params)
    return [out, statistics], [out_dot, zero_tangent(statistics)]


@_attend_tangent.define_transpose
def _attend_tangent_transpose(cotangent: jax.Array, *operands: Any, **params: Any) -> Any:
    saved, matrix = operands[:5], operands[8:]
    is_shared = lambda axis: (
        all(x.shape[axis] == 1 for x in saved[1:3]) and cotangent.shape[axis] > 1
    )
    if summed := tuple(filter(is_shared, range(params["n_batch"]))):
        params["summed"] = summed
    return *[None] * len(saved), *_attend_backward(*saved, cotangent, *matrix, **params)


def _attend_backward_transpose(cotangents: Any, *operands: Any, **params: Any) -> Any:
    saved, g, matrix = operands[:5], operands[5], operands[6:]
    params.pop("summed", None)
    (back,) = _attend_tangent(*saved, *map(ad.instantiate_zeros, cotangents), *matrix, **params)
    return [None] * len(saved) + [sum_to_operand(back, g, params["n_batch"])] + [None] * len(matrix)


ad.primitive_transposes[_attend_backward.primitive] = _attend_backward_transpose


def attend(q: jax.Array, k: jax.Array, v: jax.Array, matrix: Matrix, scale: float) -> jax.Array:
    """For each row and head, the mean of `v` under the softmax of `scale * q . k`."""
    return _attend(q, k, v, *matrix.operands, n_batch=q.ndim - 3, scale=scale)[0]
