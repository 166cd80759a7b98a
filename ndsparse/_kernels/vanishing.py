"""Guarding the part of a derivative that a sparse result has no place for.

An operation may check that a fill value is zero, or equals another, and then drop it. That says
nothing about the fill value's derivative, which belongs to every absent cell.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from ndsparse import _jax
from ndsparse._kernels.check import within_limit
from ndsparse._kernels.derived import DerivedKernel


def _checked_zeros(x: jax.Array, *, message: str) -> Sequence[jax.Array]:
    ok = within_limit((x != 0).astype(jnp.int32), 0, message)
    return (jnp.where(ok, x, jnp.ones_like(x)),)


_vanishing = DerivedKernel("vanishing", _checked_zeros, lambda x, **_: [x])
_vanishing.define_multilinear_jvp()


@_vanishing.define_transpose
def _transpose(cotangent: jax.Array, _: Any, **params: Any) -> Any:
    raise ValueError(params["message"])


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _guarded(x: jax.Array, dropped: jax.Array, message: str) -> jax.Array:
    return x


@functools.partial(_guarded.defjvp, symbolic_zeros=True)
def _guarded_jvp(message: str, primals: Any, tangents: Any) -> Any:
    x, (x_dot, dropped_dot) = _guarded(*primals, message), tangents
    if isinstance(dropped_dot, SymbolicZero):
        return x, x_dot
    (zeros,) = _vanishing(dropped_dot, n_batch=0, message=message)
    zero = jnp.broadcast_to(zeros.sum().astype(x.dtype), x.shape)
    return x, zero if isinstance(x_dot, SymbolicZero) else x_dot + zero


def unless_differentiated(x: Any, dropped: Any, message: str) -> jax.Array:
    """`x`, whose derivative raises `message` unless that of `dropped` is zero.

    Forward mode checks the tangent when the program runs. Reverse mode never sees it, so it raises
    while tracing, if the result counts at all. A cotangent of zero would prove nothing: it may be
    the sum of parts that belong to different fill values.
    """
    if _jax.is_concrete(dropped) or not jnp.issubdtype(dropped.dtype, jnp.inexact):
        return x
    return _guarded(*_jax.vary_alike([x, dropped]), message)
