"""Choosing, for each call on concrete arrays, between the host and a compiled program.

Compiling takes a tenth of a second and keeps megabytes. So new shapes run on the host, and are
compiled once they keep coming back. The choice follows from the calls so far, never from a clock.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ndsparse import _compat
from ndsparse._eager.agreement import NeedsCompiler
from ndsparse._eager.interpreter import HostTrace
from ndsparse._eager.interrupts import call_safely
from ndsparse._eager.ownership import with_own_memory
from ndsparse._kernels import native
from ndsparse._kernels.backend import Backend, current_backend

# In elements of one operand. Larger work is always compiled; large work from its second call on.
_LARGEST, _LARGE, _SMALL = 2**22, 2**19, 2**15
# In the interpreter's estimated microseconds.
_COST_OF_COMPILING = 100_000
# A signature is in a loop while it comes back within so many calls. It will probably go on, so it
# is compiled after a few repeats, or a few more if it is small.
_LOOP_LENGTH, _LOOP_REPEATS, _SMALL_LOOP_REPEATS = 16, 3, 10
_REMEMBERED_SIGNATURES = 4096

# "host" or "compiled", for tests, which must reach both routes whatever ran before them.
forced: Any = jax.make_user_context(default_value=None)


@dataclasses.dataclass
class _History:
    """The calls of one function with one set of shapes, dtypes and static arguments."""

    is_compiled: bool = False
    cost: float = 0
    last_call: int = -_LOOP_LENGTH
    repeats: int = 0

    def count_call(self, largest: int) -> None:
        number = next(_call_numbers)
        self.repeats = self.repeats + 1 if number - self.last_call <= _LOOP_LENGTH else 0
        self.last_call = number
        self.is_compiled = (
            self.cost >= _COST_OF_COMPILING
            or self.repeats >= (_LOOP_REPEATS if largest > _SMALL else _SMALL_LOOP_REPEATS)
            or largest > (_LARGE if self.cost else _LARGEST)
        )


_call_numbers = itertools.count(1)


@functools.lru_cache(maxsize=_REMEMBERED_SIGNATURES)
def _history_of(signature: int) -> _History:
    """By a hash, so that no static argument is kept alive. A collision only compiles early."""
    return _History()


def _host_may_serve() -> bool:
    return (
        forced.value != "compiled"
        and current_backend() == Backend()
        and native.modules["cpu"].extension is not None
        and not (jax.debug_nans.value or jax.debug_infs.value or jax.config.jax_disable_jit)  # type: ignore[attr-defined]
        and jax.sharding.get_abstract_mesh().empty
    )


def _placement(leaves: Sequence[Any]) -> tuple[Any, Any]:
    """The device of the operands, and the sharding that commits a result to it if `jit` would."""
    arrays = [x for x in leaves if isinstance(x, jax.Array)]
    if any(isinstance(x.sharding, jax.NamedSharding) or len(x.devices()) > 1 for x in arrays):
        raise NeedsCompiler("an operand is sharded")
    committed = {x.sharding for x in arrays if x.committed}
    if not committed:
        return _compat.default_device(), None
    sharding = committed.pop()
    if committed or sharding.memory_kind != "device":
        raise NeedsCompiler("the operands are committed to several places")
    return next(iter(sharding.device_set)), sharding


def _as_value(x: Any) -> Any:
    if not x.aval.weak_type:
        # A view would follow changes to a NumPy operand, or keep a larger array alive.
        return np.array(x.value, order="C")
    if jax.typeof(x.value.item()) != x.aval:
        raise NeedsCompiler("only a Python scalar has a weak type")
    return x.value.item()


def _run_on_host(function: Any, args: Any, history: _History, keeps_operands: bool) -> Any:
    device, sharding = _placement(jax.tree.leaves(args))
    trace = HostTrace(device)
    with _compat.lenient_modes():
        leaves, tree = trace.run(function, args)
        history.cost += trace.cost
        are_new = [not keeps_operands or x.original is None for x in leaves]
        new = iter(jax.device_put([*map(_as_value, itertools.compress(leaves, are_new))], sharding))
    pairs = zip(leaves, are_new, strict=True)
    return tree.unflatten([next(new) if is_new else x.original for x, is_new in pairs])


def _with_own_memory(leaves: list[Any], tree: Any, args: Any) -> Any:
    owned = with_own_memory(leaves)
    return args if owned is leaves else tree.unflatten(owned)


def _on_host_or(
    otherwise: Callable[..., Any], function: Callable[..., Any], key: Any, args: Any, options: Any
) -> Any:
    """`function` on the host, or else `otherwise`. Calls with one `key` share their history."""
    if _compat.is_tracing():
        return otherwise(*args, **options)
    leaves, tree = jax.tree.flatten(args)
    types = [(getattr(x, "shape", None), getattr(x, "dtype", None)) for x in leaves]
    history = _history_of(hash((key, tree, *types, *options.items())))
    if (history.is_compiled and not forced.value) or not _host_may_serve():
        return otherwise(*_with_own_memory(leaves, tree, args), **options)
    history.count_call(max((getattr(x, "size", 1) for x in leaves), default=0))
    if forced.value or not history.is_compiled:
        bound = functools.partial(function, **options)
        # Whatever goes wrong, the compiled program gives the result or the right error.
        with contextlib.suppress(Exception):
            return call_safely(_run_on_host, bound, args, history, otherwise is function)
        history.is_compiled = True
    return call_safely(otherwise, *_with_own_memory(leaves, tree, args), **options)


def jit_when_worthwhile(
    function: Callable[..., Any], static: Sequence[str] = (), **jit_options: Any
) -> Any:
    """Like `jax.jit`, for a function whose keyword arguments are all static.

    The result's `jitted` is the plain jitted function.
    """
    jitted = jax.jit(function, static_argnames=static, inline=True, **jit_options)
    call: Any = lambda *args, **options: _on_host_or(jitted, function, function, args, options)
    call.jitted = jitted
    return call


def eagerly(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of arrays, on the host while its shapes are new, and then called as it is.

    This suits a closure, which `jit` would compile anew each time, and a function that may return
    an operand, which must stay the same object.
    """
    key = getattr(function, "__code__", function)
    return lambda *args, **options: _on_host_or(function, function, key, args, options)
