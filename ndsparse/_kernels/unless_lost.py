"""A run-time check on values that leaves a program linear in them.

A derivative rule may build an array from tangents, and JAX must then be able to transpose it.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from ndsparse import _jax
from ndsparse._kernels.check import within_limit
from ndsparse._kernels.derived import DerivedKernel
from ndsparse._kernels.kernel import Spec, zero_tangent


def _checked(data: jax.Array, dropped: jax.Array, *, message: str) -> Sequence[jax.Array]:
    ok = within_limit((dropped & (data != 0)).any().astype(jnp.int32), 0, message)
    return jnp.where(ok, data, jnp.zeros_like(data)), ok


class _Guard(DerivedKernel):
    def _batch(self, operands: Any, axes: Any, /, **params: Any) -> Any:
        # One flag serves the whole batch, so that indices tied to it stay shared.
        data, dropped = (
            x[None] if axis is None else jnp.moveaxis(x, axis, 0)
            for x, axis in zip(operands, axes, strict=True)
        )
        size = dropped.shape[0] if axes[0] is None else data.shape[0]
        results = self(jnp.broadcast_to(data, (size, *data.shape[1:])), dropped, **params)
        return results, [0, None][: len(results)]


_with_flag = _Guard("unless_lost", _checked, lambda data, *_, **__: [data, Spec((), bool)])
_linear = _Guard(
    "linear_unless_lost",
    lambda *operands, **params: _checked(*operands, **params)[:1],
    lambda data, *_, **__: [data],
)


@_with_flag.define_jvp
def _jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    data, ok = _with_flag(*primals, **params)
    return [data, ok], [ad.instantiate_zeros(tangents[0]), zero_tangent(ok)]


_linear.define_jvp(lambda primals, tangents, **params: (_linear(*primals, **params), tangents[:1]))
_linear.define_transpose(lambda cotangent, *_, **__: [cotangent, None])
# Where JAX separates the linear part of a program, only the values may depend on the check.
_jax.replace_in_partial_eval(
    _with_flag.primitive,
    lambda *operands, **params: [*_linear(*operands, **params), jnp.asarray(True)],
)


def unless_lost(data: jax.Array, dropped: Any, message: str) -> Sequence[jax.Array]:
    """`data` and a flag, which both raise `message` if a value is not zero where `dropped`."""
    if jax.sharding.get_abstract_mesh().empty and jnp.issubdtype(data.dtype, jnp.inexact):
        return _with_flag(data, dropped, n_batch=0, message=message)
    # On a mesh the check is a collective, which a lowering rule cannot hold.
    return _checked(data, dropped, message=message)
