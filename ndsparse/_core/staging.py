"""One cached compiled program per operation, which keeps eager calls quick."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from ndsparse._core.invariants import checked_if_debugging

Function = TypeVar("Function", bound=Callable[..., Any])


def staged(function: Function) -> Function:
    """jit `function`, with its keyword-only parameters static."""
    parameters = inspect.signature(function).parameters.values()
    static = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]

    @functools.wraps(function)
    def traced(*args: Any, **options: Any) -> Any:
        return checked_if_debugging(function(*checked_if_debugging(args), **options))

    return cast(Function, jax.jit(traced, static_argnames=static, inline=True))
