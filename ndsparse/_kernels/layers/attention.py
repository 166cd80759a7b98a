"""Attention restricted to the entries of a matrix, with a fused forward and backward pass.

`q` is `(*batch, rows, heads, depth)`, `k` and `v` are `(*batch, columns, heads, their depth)`,
and the matrix is as in `products`. Whatever no handler takes, forward mode and higher
derivatives included, goes through `_composed`, which is made of the product and softmax kernels.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from ndsparse._kernels.backend import Backend
from ndsparse._kernels.composite import composite, under
from ndsparse._kernels.kernel import Kernel, Spec, sum_to_operand
from ndsparse._kernels.layers import attention_native
from ndsparse._kernels.layers.entry_list import rows_and_columns
from ndsparse._kernels.layers.softmax import run_softmax
from ndsparse._kernels.spmm.primitives import Matrix, sddmm, spmm


def _composed(q: Any, k: Any, v: Any, matrix: Sequence[jax.Array], scale: float) -> jax.Array:
    n_batch, shape = q.ndim - 3, (q.shape[-3], k.shape[-3])
    q, k, v = (x.swapaxes(-3, -2) for x in (q, k, v))
    matrix = [jnp.expand_dims(x, n_batch) for x in matrix]
    rows, columns = rows_and_columns(matrix[0], matrix[1], n_batch + 1)
    rows = jnp.where((columns >= 0) & (columns < shape[1]), rows, shape[0])
    scores = sddmm(q, k, matrix) * scale
    weights = run_softmax(scores[..., None], rows, shape[0])[..., 0]
    return spmm(weights, v, matrix, shape).swapaxes(-3, -2)


def _broadcast(operands: Sequence[Any]) -> list[jax.Array]:
    batch = np.broadcast_shapes(*(x.shape[:-3] for x in operands))
    return [jnp.broadcast_to(x, batch + x.shape[-3:]) for x in operands]


# All three kernels start with (q, k, v). The derivatives also take the two results of `_attend`,
# which spare a handler some work; being functions of (q, k, v), they are never differentiated.
def _tangent(q: Any, k: Any, v: Any, out: Any, _: Any, *rest: Any, scale: float) -> Any:
    function = functools.partial(_composed, matrix=rest[3:], scale=scale)
    operands = _broadcast((q, k, v, *rest[:3], out))
    return jax.jvp(function, operands[:3], operands[3:6])[1:]


def _gradients(q: Any, k: Any, v: Any, out: Any, _: Any, g: Any, *matrix: Any, scale: float) -> Any:
    function = functools.partial(_composed, matrix=matrix, scale=scale)
    *operands, g, _ = _broadcast((q, k, v, g, out))
    return jax.vjp(function, *operands)[1](g)


def _forward(q: Any, k: Any, v: Any, *matrix: Any, scale: float) -> Any:
    out = _composed(q, k, v, matrix, scale)
    return out, jnp.zeros((*out.shape[:-1], 2), out.dtype)


def _forward_types(q: Spec, k: Spec, v: Spec, *_: Spec, scale: float) -> list[Spec]:
    """The result, and each row's largest score and sum of exponentials if a handler gave them."""
    return [Spec((*q.shape[:2], size), q.dtype) for size in (v.shape[2], 2)]


_attend = composite("attention", _forward, _forward_types, attention_native.forward)
_push = composite("attention_tangent", _tangent, lambda q, k, v, out, *_, **__: [out])
_pull = composite(
    "attention_backward", _gradients, lambda *x, **_: x[:3], attention_native.backward
)


@_attend.define_jvp
def _attend_jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    out, statistics = _attend(*primals, **params)
    dots = map(ad.instantiate_zeros, tangents[:3])
    (out_dot,) = _push(*primals[:3], out, statistics, *dots, *primals[3:], **params)
    return [out, statistics], [out_dot, ad.Zero(jax.typeof(statistics).to_tangent_aval())]


@_push.define_transpose
def _push_transpose(cotangent: jax.Array, *operands: Any, **params: Any) -> Any:
    saved, dots, matrix = operands[:5], operands[5:8], operands[8:]
    gradients = [
        sum_to_operand(gradient, dot, params["n_batch"]) if ad.is_undefined_primal(dot) else None
        for gradient, dot in zip(_pull(*saved, cotangent, *matrix, **params), dots, strict=True)
    ]
    return [None] * len(saved) + gradients + [None] * len(matrix)


def _pull_transpose(cotangents: Any, *operands: Any, **params: Any) -> Any:
    saved, g, matrix = operands[:5], operands[5], operands[6:]
    (back,) = _push(*saved, *map(ad.instantiate_zeros, cotangents), *matrix, **params)
    return [None] * len(saved) + [sum_to_operand(back, g, params["n_batch"])] + [None] * len(matrix)


ad.primitive_transposes[_pull.primitive] = _pull_transpose


def _differentiate_as(kernel: Kernel, function: Callable[..., Any]) -> None:
    @kernel.define_jvp
    def jvp(primals: Any, tangents: Any, *, n_batch: int, backend: Backend, scale: float) -> Any:
        moving = [i for i, dot in enumerate(tangents) if not isinstance(dot, ad.Zero)]

        def of_moving(*values: jax.Array) -> Any:
            given = dict(zip(moving, values, strict=True))
            return list(function(*(given.get(i, x) for i, x in enumerate(primals)), scale=scale))

        with under(backend):
            return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


_differentiate_as(_push, _tangent)
_differentiate_as(_pull, _gradients)


def attend(q: jax.Array, k: jax.Array, v: jax.Array, matrix: Matrix, scale: float) -> jax.Array:
    """For each row and head, the mean of `v` under the softmax of `scale * q . k`."""
    return _attend(q, k, v, *matrix, n_batch=q.ndim - 3, scale=scale)[0]
