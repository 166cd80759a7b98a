"""One cached compiled program per operation, which keeps eager calls quick."""

import functools
import inspect
from typing import Any, cast

import jax

from ndsparse import _compat
from ndsparse._core.index_work import call_with_early_index_work, has_concrete_indices
from ndsparse._core.invariants import checked_if_debugging
from ndsparse._core.operation import Function


def staged(function: Function) -> Function:
    """jit `function`, with its keyword-only parameters static.

    Inside a trace, what depends on concrete indices alone runs at once, and so stays concrete.
    """
    parameters = inspect.signature(function).parameters.values()
    static = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]

    @functools.wraps(function)
    @_compat.lenient_modes()
    def traced(*args: Any, **options: Any) -> Any:
        return checked_if_debugging(function(*checked_if_debugging(args), **options))

    jitted = jax.jit(traced, static_argnames=static, inline=True)

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        if _compat.is_tracing() and has_concrete_indices(args):
            return call_with_early_index_work(jitted, args, options)
        return jitted(*args, **options)

    return cast(Function, call)
