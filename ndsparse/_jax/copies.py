"""Seeing that a traced value only passed through `jit`, `checkpoint`, `stop_gradient` or the like.

What cannot be seen here counts as another value, which costs a merge but changes no result.
"""

from typing import Any

import jax
import numpy as np

from ndsparse._jax.jaxprs import open_jaxpr

_COPIES = ("stop_gradient", "name", "copy", "optimization_barrier")
_CALLS = ("jit", "remat2", "closed_call", "custom_jvp_call", "custom_vjp_call")


def _copied_operand(eqn: Any, result: Any) -> int | None:
    """The position of the operand that the variable `result` of an equation equals."""
    position = next(i for i, var in enumerate(eqn.outvars) if var is result)
    if eqn.primitive.name not in _CALLS:
        return position if eqn.primitive.name in _COPIES else None
    jaxpr, _ = open_jaxpr(eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"])
    inside = jaxpr.outvars[position]
    for step in reversed(jaxpr.eqns):
        if any(var is inside for var in step.outvars):
            if (operand := _copied_operand(step, inside)) is None:
                return None
            inside = step.invars[operand]
    return next((i for i, var in enumerate(jaxpr.invars) if var is inside), None)


def original_of(x: Any) -> tuple[Any, tuple[Any, ...]]:
    """The value that `x` is a copy of, and how each `vmap` takes `x` out of that."""
    if not isinstance(x, jax.core.Tracer):
        return x, ()
    tracer: Any = x
    if type(x).__name__ == "BatchTracer":
        original, mapped = original_of(tracer.val)
        return original, (*mapped, id(tracer._trace.tag), tracer.batch_dim)
    if type(x).__name__ != "DynamicJaxprTracer":
        return x, ()
    if tracer.parent is None:
        # It may stand for a value from outside the trace.
        outside = tracer.full_lower()
        return (x, ()) if outside is x else original_of(outside)
    operand = _copied_operand(tracer.parent, tracer.val)
    return (x, ()) if operand is None else original_of(tracer.parent.in_tracers[operand])


def are_copies(x: Any, y: Any) -> bool:
    """A shortcut only: false does not mean that the values differ."""
    if x is y:
        return True
    (first, mapped), (second, mapped_too) = original_of(x), original_of(y)
    if mapped != mapped_too or first is second:
        return mapped == mapped_too
    # Under `vmap` alone, calls run at once and return new arrays.
    are_known = not any(isinstance(z, jax.core.Tracer) for z in (first, second))
    return bool(mapped) and are_known and np.array_equal(first, second)
