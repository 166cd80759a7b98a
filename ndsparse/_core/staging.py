"""One program for each operation, which keeps eager calls quick."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np

from ndsparse import _compat
from ndsparse._core import uniform_fills
from ndsparse._core.explicit_mesh import call_with_inferred_shardings
from ndsparse._core.index_work import call_with_early_index_work, has_concrete_indices
from ndsparse._core.invariants import checked_if_debugging
from ndsparse._core.operation import Function
from ndsparse._core.seal import call_unsealed
from ndsparse._eager.route import jit_when_worthwhile


def staged(function: Function, **jit_options: Any) -> Function:
    """jit `function`, with its keyword-only parameters static.

    Inside a trace, what depends on concrete indices alone runs at once, and so stays concrete.
    """
    parameters = inspect.signature(function).parameters.values()
    static = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]

    @functools.wraps(function)
    @_compat.lenient_modes()
    def traced(*args: Any, **options: Any) -> Any:
        call = functools.partial(uniform_fills.inside_jit, function, **options)
        return checked_if_debugging(call_with_inferred_shardings(call, *checked_if_debugging(args)))

    routed = jit_when_worthwhile(traced, static, **jit_options)

    def run(args: Any, options: Any) -> Any:
        if _compat.is_tracing() and has_concrete_indices(args):
            return call_with_early_index_work(routed.jitted, args, options)
        return routed(*args, **options)

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        return call_unsealed(run, args, options)

    return cast(Function, uniform_fills.outside_jit(call))


def _only_gpu(args: Any) -> Any:
    """The sharding of the operands, if they all lie on one GPU and no mesh is in use."""
    leaves = call_unsealed(jax.tree.leaves, args)
    places: set[Any] = {x.sharding for x in leaves if isinstance(x, jax.Array)}
    if len(places) != 1 or isinstance(place := places.pop(), jax.NamedSharding):
        return None
    is_gpu = [device.platform for device in place.device_set] == ["gpu"]
    return place if is_gpu and jax.sharding.get_abstract_mesh().empty else None


def staged_for_host(function: Callable[..., jax.Array]) -> Callable[..., np.ndarray]:
    """`staged`, for concrete operands and a small result, which comes back in NumPy.

    A GPU program writes it to the host's memory itself, in a fraction of the time of a later read.
    """

    @functools.cache
    def program(gpu: Any) -> Any:
        options = {"out_shardings": gpu.with_memory_kind("pinned_host")} if gpu else {}
        return staged(function, **options)

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> np.ndarray:
        return _compat.to_host(_compat.at_trace_time(program(_only_gpu(args)), *args, **options))

    return call
