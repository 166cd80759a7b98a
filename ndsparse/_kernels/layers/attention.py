"""Attention restricted to the entries of a matrix, with a fused forward and backward pass.

`q` is `(*batch, rows, heads, depth)`, and `k` and `v` are `(*batch, columns, heads, their depth)`.
`bias` and dropout's `keeps` are `(*batch, nse, heads)`, or one unread number if the parameters
`is_biased` and `gain` say so. A `Matrix` follows as its `operands`. Whatever no handler takes,
forward mode and higher derivatives included, goes through `_definition`, which is made of the
product and softmax kernels.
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
from ndsparse._kernels.structure.take import take_entries


def _definition(
    q: Any,
    bias: Any,
    k: Any,
    v: Any,
    *,
    keeps: Any,
    matrix: Matrix,
    scale: float,
    is_biased: bool,
    gain: float,
) -> jax.Array:
    n_batch, shape = q.ndim - 3, (q.shape[-3], k.shape[-3])
    dtype = q.dtype
    q, k, v = (x.swapaxes(-3, -2).astype(accumulator_dtype(dtype)) for x in (q, k, v))
    matrix = matrix.map(lambda x: jnp.expand_dims(x, n_batch))
    pairs = coordinate_pairs(matrix)
    rows = jnp.where(in_range(pairs, shape), pairs[..., 0], shape[0])
    scores = sddmm(q, k, matrix) * scale
    if is_biased:
        scores += bias.mT
    weights = run_softmax(scores[..., None], rows, shape[0])[..., 0]
    if gain != 1:
        weights *= (keeps.mT * gain).astype(weights.dtype)
    return spmm(weights, v, matrix, shape).swapaxes(-3, -2).astype(dtype)


def _linearised(inputs: Sequence[Any], matrix: Sequence[Any], out: Any, options: Any) -> Any:
    """The definition, as a function of `q`, `bias`, `k` and `v`; and those with the whole batch."""
    q, k, v, bias, keeps = inputs
    function = functools.partial(
        _definition, keeps=keeps, matrix=Matrix.from_operands(*matrix), **options
    )
    return function, _with_batch(out, q, bias, k, v)


def _with_batch(out: Any, q: Any, bias: Any, k: Any, v: Any) -> tuple[jax.Array, ...]:
    batch = out.shape[:-3]
    return tuple(jnp.broadcast_to(x, batch + x.shape[len(batch) :]) for x in (q, bias, k, v))


def _widest(out: jax.Array, others: Sequence[Any]) -> jax.Array:
    batch = np.broadcast_shapes(*(x.shape[: out.ndim - 3] for x in (out, *others)))
    return jnp.broadcast_to(out, batch + out.shape[-3:])


# All three kernels start with (q, k, v, bias, keeps). The derivatives go on with the two results of
# `_attend`, which spare a handler some work; being functions of the rest, they are never
# differentiated. Tangents and gradients are in the order (q, bias, k, v).
def _tangent(*operands: Any, **options: Any) -> Any:
    out, tangents = _widest(operands[5], operands), operands[7:11]
    function, primals = _linearised(operands[:5], operands[11:], out, options)
    return [jax.jvp(function, primals, _with_batch(out, *tangents))[1]]


def _gradients(*operands: Any, **options: Any) -> Any:
    g = _widest(operands[7], operands)
    function, primals = _linearised(operands[:5], operands[8:], g, options)
    return jax.vjp(function, *primals)[1](g)


def _forward(q: Any, k: Any, v: Any, bias: Any, keeps: Any, *rest: Any, **options: Any) -> Any:
    out = _definition(q, bias, k, v, keeps=keeps, matrix=Matrix.from_operands(*rest), **options)
    return out, jnp.zeros((*out.shape[:-1], 2), accumulator_dtype(out.dtype))


def _forward_types(q: Spec, k: Spec, v: Spec, *_: Spec, **__: Any) -> list[Spec]:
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
_attend_tangent = DerivedKernel("attention_tangent", _tangent, lambda *operands, **_: [operands[5]])
_attend_backward = DerivedKernel(
    "attention_backward",
    _gradients,
    lambda q, k, v, bias, *_, **__: [q, bias, k, v],
    attention_native.backward,
    fits=attention_native.fits_backward,
)


def _with_shared_keys(platform: str | None, *operands: Any, summed: Any, **params: Any) -> Any:
    """The queries of elements that share their keys and values are rows of one tall matrix."""
    (q, k, v, bias, keeps, *by_row), matrix = operands[:8], Matrix.from_operands(*operands[8:])
    stack, shape = Stack.of(operands, params["n_batch"], summed), (q.shape[-3], k.shape[-3])
    if not stack.pays(math.prod(k.shape[-3:]) + math.prod(v.shape[-3:]), matrix.nse, shape):
        return None
    tall, source = stack.tall(matrix, shape)
    if params["is_biased"]:
        joined = stack.join(jnp.broadcast_to(bias, stack.batch + bias.shape[-2:]))
        bias, back_to_slots = jax.vjp(lambda x: take_entries(x, source), joined)
    if params["gain"] != 1:
        keeps = take_entries(stack.join(keeps), source)
    dense = stack.join(q), k, v, bias, keeps, *map(stack.join, by_row)
    for_q, for_bias, *others = _attend_backward(*dense, *tall.operands, **params)
    if params["is_biased"]:
        for_bias = stack.split(*back_to_slots(for_bias))
    return [
        stack.split(for_q),
        jnp.broadcast_to(for_bias, stack.batch + operands[3].shape[-2:]),
        *others,
    ]


_attend_backward.define_sum(_with_shared_keys, first=2)


@_attend.define_jvp
def _attend_jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    out, statistics = _attend(*primals, **params)
    dots = (ad.instantiate_zeros(tangents[i]) for i in (0, 3, 1, 2))
    (out_dot,) = _attend_tangent(*primals[:5], out, statistics, *dots, *primals[5:], **params)
    return [out, statistics], [out_dot, zero_tangent(statistics)]


@_attend_tangent.define_transpose
def _attend_tangent_transpose(cotangent: jax.Array, *operands: Any, **params: Any) -> Any:
    saved, matrix = operands[:7], operands[11:]
    is_shared = lambda axis: (
        all(x.shape[axis] == 1 for x in saved[1:3]) and cotangent.shape[axis] > 1
    )
    if summed := tuple(filter(is_shared, range(params["n_batch"]))):
        params["summed"] = summed
    return *[None] * len(saved), *_attend_backward(*saved, cotangent, *matrix, **params)


def _attend_backward_transpose(cotangents: Any, *operands: Any, **params: Any) -> Any:
    saved, g, matrix = operands[:7], operands[7], operands[8:]
    params.pop("summed", None)
    (back,) = _attend_tangent(*saved, *map(ad.instantiate_zeros, cotangents), *matrix, **params)
    return [None] * len(saved) + [sum_to_operand(back, g, params["n_batch"])] + [None] * len(matrix)


ad.primitive_transposes[_attend_backward.primitive] = _attend_backward_transpose


def attend(
    q: Any, k: Any, v: Any, matrix: Matrix, scale: float, bias: Any, keeps: Any, gain: float
) -> jax.Array:
    """For each row and head, the mean of `v` under the softmax of `scale * q . k + bias`.

    The weights are then multiplied by `keeps * gain`. None stands for no `bias`, or no `keeps`.
    """
    n_batch, wide = q.ndim - 3, accumulator_dtype(q.dtype)
    # Handlers get the gain in float32, where 1 turns dropout off.
    keeps = None if np.float32(gain) == 1 else keeps
    options: Any = {
        "scale": scale,
        "is_biased": bias is not None,
        "gain": 1 if keeps is None else gain,
    }
    terms = (
        np.zeros((1,) * (n_batch + 2), dtype) if x is None else x.astype(dtype)
        for x, dtype in ((bias, wide), (keeps, bool))
    )
    return _attend(q, k, v, *terms, *matrix.operands, n_batch=n_batch, **options)[0]
