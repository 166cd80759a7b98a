"""Tracing only that part of a function which depends on its arguments.

The rest runs as if the function had been called plainly. So a Flax or Haiku layer can make its
parameters there, which `make_jaxpr` would turn into leaked tracers.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import set_current_trace, take_current_trace

from ndsparse._jax.traces import Trace


class _Fork(Trace):
    """Hands an operation to `inner` if it involves a value of that trace, and else to `outer`."""

    def __init__(self, outer: Any, inner: Any) -> None:
        super().__init__()
        self._outer, self._inner, self.requires_low = outer, inner, inner.requires_low
        # These take Python functions, which may close over such values.
        for name in dir(inner):
            if name.startswith("process_") and name != "process_primitive":
                setattr(self, name, getattr(inner, name))

    def _is_inner(self, x: Any) -> bool:
        return isinstance(x, jax.Ref) or getattr(x, "_trace", None) is self._inner

    def stage_value(self, x: Any) -> Any:
        return (self._inner if self._is_inner(x) else self._outer).stage_value(x)

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        with set_current_trace(self._inner if any(map(self._is_inner, args)) else self._outer):
            return primitive.bind(*args, **params)


def program_of(function: Callable[..., Any], *args: Any) -> Any:
    """Like `make_jaxpr`. It traces anew each time, as a closure may have changed."""
    with take_current_trace() as outer:
        pass

    def forked(*args: Any) -> Any:
        with take_current_trace() as inner, set_current_trace(_Fork(outer, inner)):
            return function(*args)

    return jax.make_jaxpr(forked)(*args)
