"""Running a function that is written in NumPy on the buffers of concrete arrays on the CPU.

It suits work that only moves entries. The interpreter spends more on tracing that than on doing it,
and a compiled program would serve one number of entries alone.
"""

import contextvars
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ndsparse import _jax
from ndsparse._run import route
from ndsparse._run.arrays import LAYOUT, Layout, checking
from ndsparse._run.host.agreement import NeedsCompiler
from ndsparse._run.replay import RECORDER, is_as_jax_holds_it


def _is_readable(x: Any) -> bool:
    return type(x) is _jax.ConcreteArray and not x.weak_type and is_as_jax_holds_it(x.dtype)


def _run(function: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
    LAYOUT.set(Layout.UNSEALED)
    operands, tree = jax.tree.flatten(args)
    if route.is_in_loop(function, (tree, *options.values()), operands):
        return None
    if not (route.host_may_serve() and all(map(_is_readable, operands))):
        return None
    try:
        device, sharding = route.placement(operands)
    except NeedsCompiler:
        return None
    if device.platform != "cpu" or any(x.device != device for x in operands):
        return None
    views = list(map(_jax.to_host, operands))
    leaves, result = jax.tree.flatten(function(*jax.tree.unflatten(tree, views), **options))
    arrays = dict(zip(map(id, views), operands, strict=True))
    # A view would keep all of its operand alive.
    is_view = lambda x: any(np.may_share_memory(x, view) for view in views) or not x.size
    own = lambda x: _jax.aligned_copy(x) if x.base is not None and is_view(x) else x
    made: dict[int, np.ndarray] = {id(x): own(x) for x in leaves if id(x) not in arrays}
    arrays |= {i: _jax.take_over(x, operands[0], sharding is not None) for i, x in made.items()}
    return jax.tree.unflatten(result, [arrays[id(x)] for x in leaves])


def on_views(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` on NumPy views of its operands. The result is None where that does not suit."""

    @_jax.lenient
    def call(*args: Any, **options: Any) -> Any:
        if _jax.is_tracing() or RECORDER.get() or checking.value:
            return None
        return contextvars.copy_context().run(_run, function, args, options)

    return call
