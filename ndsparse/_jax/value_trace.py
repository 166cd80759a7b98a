"""A trace whose tracers hold NumPy values, and which sees every primitive as it is bound."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax.extend.core import set_current_trace

from ndsparse._jax.jaxprs import open_jaxpr
from ndsparse._jax.traces import Trace, through_jit

_type_of = functools.lru_cache(maxsize=1024)(jax.core.ShapedArray)


class ValueTracer(jax.core.Tracer):
    __slots__ = ("value",)
    aval: Any

    def __init__(self, trace: Any, value: np.ndarray, is_weak: bool) -> None:
        super().__init__(trace, _type_of(value.shape, value.dtype, weak_type=is_weak))
        self.value = value

    @property
    def owner(self) -> Any:
        return self._trace

    def index_by_jax(self, key: Any) -> Any:
        return self.aval._getitem(self, key)

    def reshape_by_jax(self, *shape: Any, **options: Any) -> Any:
        return self.aval.reshape.fun(self, *shape, **options)


def result_types(primitive: Any, args: Sequence[ValueTracer], params: Any) -> list[Any]:
    """Raises as JAX does for operands that do not suit the primitive."""
    avals = primitive.abstract_eval(*(x.aval for x in args), **params)[0]
    return list(avals) if primitive.multiple_results else [avals]


class ValueTrace(Trace):
    """Good for one `call`. Derivative rules are passed over, since nothing outside it is traced."""

    def tracer_for(self, x: Any) -> Any:
        """For a value that is not of this trace."""
        raise NotImplementedError

    def apply(self, primitive: Any, args: list[Any], params: Any) -> Sequence[Any]:
        """A tracer for each result."""
        raise NotImplementedError

    def give_up(self, reason: str) -> NoReturn:
        raise NotImplementedError

    def current(self) -> Any:
        """A context, for `apply` to bind other primitives in."""
        return set_current_trace(self)

    def call(self, function: Callable[..., Any], args: Any) -> tuple[list[Any], Any]:
        """The leaves of `function(*args)` as tracers, and their tree."""
        try:
            with self.current(), through_jit():
                results = function(*args)
            leaves, tree = jax.tree.flatten(results)
            return list(map(self.stage_value, leaves)), tree
        except ValueError as error:
            if "disable_jit" in str(error):
                self.give_up("a scan of no steps needs jit")
            raise
        finally:
            self.invalidate()

    def stage_value(self, x: Any) -> Any:
        return x if isinstance(x, ValueTracer) and x._trace is self else self.tracer_for(x)

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        args = list(map(self.stage_value, args))
        if primitive.name == "cond":
            return self._run_jaxpr(params["branches"][args[0].value], args[1:])
        if primitive.name in ("jit", "remat2"):
            return self._run_jaxpr(params["jaxpr"], args)
        results = self.apply(primitive, args, params)
        return results if primitive.multiple_results else results[0]

    def _run_jaxpr(self, jaxpr: Any, args: Sequence[Any]) -> Any:
        with self.current():
            return jax.core.eval_jaxpr(*open_jaxpr(jaxpr), *args)

    def process_custom_jvp_call(self, _: Any, fun: Any, *rules_then_args: Any, **__: Any) -> Any:
        with self.current():
            return fun.call_wrapped(*rules_then_args[-1])

    process_custom_vjp_call = process_custom_jvp_call

    def process_call(self, primitive: Any, *_: Any, **__: Any) -> NoReturn:
        self.give_up(f"there is no rule for {primitive.name}")

    process_shard_map = process_call
