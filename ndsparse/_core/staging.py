"""One cached compiled program per operation, which keeps eager calls quick."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

Function = TypeVar("Function", bound=Callable[..., Any])


def staged(function: Function) -> Function:
    """jit `function`, with its keyword-only parameters static."""
    parameters = inspect.signature(function).parameters.values()
    static = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    return cast(Function, jax.jit(function, static_argnames=static, inline=True))
