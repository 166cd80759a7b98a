"""One program for each operation, which keeps eager calls quick."""

import functools
import inspect
from typing import Any, cast

from ndsparse import _compat
from ndsparse._core.explicit_mesh import call_with_inferred_shardings
from ndsparse._core.index_work import call_with_early_index_work, has_concrete_indices
from ndsparse._core.invariants import checked_if_debugging
from ndsparse._core.operation import Function
from ndsparse._eager.route import jit_when_worthwhile


def staged(function: Function) -> Function:
    """jit `function`, with its keyword-only parameters static.

    Inside a trace, what depends on concrete indices alone runs at once, and so stays concrete.
    """
    parameters = inspect.signature(function).parameters.values()
    static = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]

    @functools.wraps(function)
    @_compat.lenient_modes()
    def traced(*args: Any, **options: Any) -> Any:
        call = functools.partial(function, **options)
        return checked_if_debugging(call_with_inferred_shardings(call, *checked_if_debugging(args)))

    routed = jit_when_worthwhile(traced, static)

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        if _compat.is_tracing() and has_concrete_indices(args):
            return call_with_early_index_work(routed.jitted, args, options)
        return routed(*args, **options)

    return cast(Function, call)
