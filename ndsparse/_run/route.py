"""Choosing, for each call on concrete arrays, between the host and a compiled program.

Compiling takes a tenth of a second and keeps megabytes. So new shapes run on the host, and are
compiled once they keep coming back. The choice follows from the calls so far, never from a clock.
"""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ndsparse import _jax
from ndsparse._jax import call_safely
from ndsparse._kernels import native
from ndsparse._kernels.backend import Backend, current_backend
from ndsparse._run.host.agreement import NeedsCompiler
from ndsparse._run.host.interpreter import HostTrace
from ndsparse._run.ownership import with_own_memory

# In elements of one array. Larger work is always compiled; large work once it comes back soon.
_LARGEST, _LARGE, _SMALL = 2**22, 2**19, 2**15
# In the interpreter's estimated microseconds.
_COST_OF_COMPILING = 100_000
# A signature is in a loop while it comes back within so many calls. It will probably go on, so it
# is compiled after a few repeats, or a few more if it is small.
_LOOP_LENGTH, _LOOP_REPEATS, _SMALL_LOOP_REPEATS = 16, 3, 10
# What takes longer to come back is rather one of many chunks, each with shapes of its own.
_LONG_LOOP_LENGTH = 64
_REMEMBERED_SIGNATURES = 4096

# "host" or "compiled", for tests, which must reach both routes whatever ran before them.
forced: Any = jax.make_user_context(default_value=None)
# If so, one repeat shows a loop, and what does not repeat depends on the entries of one call.
shapes_recur = contextvars.ContextVar("shapes_recur", default=False)


@dataclasses.dataclass
class _History:
    """The calls of one function with one set of shapes, dtypes and static arguments."""

    is_compiled: bool = False
    cost: float = 0
    last_call: int = -_LOOP_LENGTH
    repeats: int = 0
    largest_result: int = 0

    def count_repeat(self, largest: int) -> bool:
        """Whether this call shows a loop."""
        number = next(_call_numbers)
        self.repeats = self.repeats + 1 if number - self.last_call <= _LOOP_LENGTH else 0
        self.last_call = number
        return self.repeats >= (_LOOP_REPEATS if largest > _SMALL else _SMALL_LOOP_REPEATS)

    def count_call(self, largest: int) -> None:
        largest, previous = max(largest, self.largest_result), self.last_call
        is_looping = self.count_repeat(largest)
        is_back_soon = self.cost > 0 and self.last_call - previous <= _LONG_LOOP_LENGTH
        if shapes_recur.get():
            is_looping = is_back_soon = self.repeats > 0
        self.is_compiled = (
            is_looping
            or self.cost >= _COST_OF_COMPILING
            or largest > (_LARGE if is_back_soon else _LARGEST)
        )


_call_numbers = itertools.count(1)


def with_recurring_shapes(function: Callable[[], Any]) -> Any:
    """Call `function`, which works on one of many chunks and pads them to common capacities."""
    context = contextvars.copy_context()
    context.run(shapes_recur.set, True)
    return context.run(function)


@functools.lru_cache(maxsize=_REMEMBERED_SIGNATURES)
def _history_of(signature: int) -> _History:
    """By a hash, so that no static argument is kept alive. A collision only compiles early."""
    return _History()


def _history_for(function: Any, static: Any, operands: Sequence[Any]) -> _History:
    types = [(getattr(x, "shape", None), getattr(x, "dtype", None)) for x in operands]
    return _history_of(hash((function, static, *types)))


def _largest(operands: Sequence[Any]) -> int:
    return max((getattr(x, "size", 1) for x in operands), default=0)


def is_in_loop(function: Any, static: Any, operands: Sequence[Any]) -> bool:
    """Count a call of a function in NumPy. True once it recurs so that programs would pay."""
    if forced.value or shapes_recur.get():
        return False
    return _history_for(function, static, operands).count_repeat(_largest(operands))


def host_may_serve() -> bool:
    return (
        forced.value != "compiled"
        and current_backend() == Backend()
        and native.modules["cpu"].extension is not None
        and not (jax.debug_nans.value or jax.debug_infs.value or jax.config.jax_disable_jit)  # type: ignore[attr-defined]
        and jax.sharding.get_abstract_mesh().empty
    )


def placement(leaves: Sequence[Any]) -> tuple[Any, Any]:
    """The device of the operands, and the sharding that commits a result to it if `jit` would."""
    arrays = [x for x in leaves if isinstance(x, jax.Array)]
    if any(isinstance(x.sharding, jax.NamedSharding) or len(x.devices()) > 1 for x in arrays):
        raise NeedsCompiler("an operand is sharded")
    committed = {x.sharding for x in arrays if x.committed}
    if not committed:
        return _jax.default_device(), None
    sharding = committed.pop()
    if committed or sharding.memory_kind != "device":
        raise NeedsCompiler("the operands are committed to several places")
    return next(iter(sharding.device_set)), sharding


def _as_value(x: Any) -> Any:
    if not x.aval.weak_type:
        # A view would follow changes to a NumPy operand, or keep a larger array alive.
        return _jax.aligned_copy(x.value)
    if x.value.ndim or jax.typeof(x.value.item()) != x.aval:
        raise NeedsCompiler("only a Python scalar has a weak type")
    return x.value.item()


def _run_on_host(function: Any, operands: Sequence[Any], history: _History) -> Any:
    device, sharding = placement(operands)
    trace = HostTrace(device)
    with _jax.lenient_modes():
        leaves, tree = trace.run(function, operands)
        history.cost += trace.cost
        history.largest_result = max((x.size for x in leaves), default=0)
        return tree.unflatten(jax.device_put(list(map(_as_value, leaves)), sharding))


def run(function: Any, jitted: Any, static: Any, operands: Sequence[Any]) -> tuple[Any, bool]:
    """`function(static, *operands)` for concrete arrays, and whether `jitted` is what ran."""
    history = _history_for(function, static, operands)
    if (history.is_compiled and not forced.value) or not host_may_serve():
        return jitted(static, *with_own_memory(operands)), True
    history.count_call(_largest(operands))
    if forced.value or not history.is_compiled:
        bound = functools.partial(function, static)
        with contextlib.suppress(NeedsCompiler):
            return call_safely(_run_on_host, bound, operands, history), False
        history.is_compiled = True
    return call_safely(jitted, static, *with_own_memory(operands)), True
