"""Raising an error from inside a compiled program."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ndsparse import _jax
from ndsparse._kernels import native
from ndsparse._kernels.kernel import Kernel, Spec


def _portable(count: jax.Array, *, limit: int, message: str) -> Sequence[jax.Array]:
    def fail(count: Any) -> Any:
        raise ValueError("ndsparse: " + message.replace("{}", str(count), 1))

    call_back = functools.partial(jax.pure_callback, fail, Spec((), count.dtype))
    return (lax.cond(count > limit, call_back, lambda count: count, count),)


def _call_handler(platform: str, results: Any, count: jax.Array, **params: Any) -> Any:
    return native.call("check", results, count, limit=params["limit"], message=params["message"])


class _Check(Kernel):
    def _lower(self, platform: str | None, ctx: Any, *values: Any, **params: Any) -> Any:
        if not _jax.is_partitioned(ctx):
            return super()._lower(platform, ctx, *values, **params)
        # Every device must raise, or the others would wait for it until XLA aborts the process.
        # A handler does run on all of them, and a callback only inside a `shard_map`.
        if self._is_native(platform, ctx.avals_out, ctx.avals_in, params):
            return self._lower_whole(platform, ctx, *values, **params)
        check = functools.partial(self._without_handler, **params)
        everywhere = _jax.on_every_device(check, ctx)
        return _jax.lower_on_plain_types(everywhere, ctx, *values)

    def _batch(self, operands: Any, axes: Any, /, **params: Any) -> Any:
        # A batched `cond` would run the failing branch on valid input too.
        return self(operands[0].max(initial=0), **params), [None]


_check = _Check("check", _portable, lambda count, **_: [count], _call_handler)


def within_limit(counts: jax.Array, limit: int, message: str) -> jax.Array:
    """True, or a run-time error if any count exceeds `limit`; `{}` in `message` is that count.

    The compiler drops a check that nothing depends on, so the caller must use the result.
    """
    largest = lax.stop_gradient(counts).max(initial=0)
    if axes := _jax.axes_that_may_vary(largest):
        # If only some shards raised, the others would wait for them at the next collective.
        largest = lax.pmax(largest, tuple(axes))
    limit = min(limit, jnp.iinfo(largest.dtype).max - 1)
    return _check(largest, n_batch=0, limit=limit, message=message)[0] <= limit
