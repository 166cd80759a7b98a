"""Running a JAX function on the host: each primitive in NumPy, each kernel by its CPU handler.

The function sees tracers, as it would under `jit`, so it takes the same decisions. It is given up
with `NeedsCompiler` as soon as it does something that would be slow here, or round otherwise.
"""

from collections.abc import Callable, Sequence
from types import EllipsisType, NoneType
from typing import Any, NoReturn

import jax
import numpy as np

from ndsparse import _jax
from ndsparse._kernels.kernel import Kernel
from ndsparse._run.host import agreement, arithmetic, handlers, library, movement
from ndsparse._run.host.agreement import NeedsCompiler, Rounding, is_half, is_inexact

# Costs are estimates in microseconds. A clock would make the route differ between two runs.
_PRIMITIVE_COST, _ELEMENT_COST = 100, 0.002
_HIGHEST_COST = 300_000

# The dtype and weakness of a primitive's result, by those of its operands and by its parameters.
_result_kinds: dict[Any, tuple[np.dtype, bool]] = {}


class _HostTracer(_jax.ValueTracer):
    __slots__ = ("is_constant", "is_uniform", "rounding")

    def __init__(self, trace: Any, value: np.ndarray, is_weak: bool) -> None:
        super().__init__(trace, value, is_weak)
        self.rounding = Rounding.NONE
        self.is_constant = self.is_uniform = False

    def _moved(self, value: np.ndarray) -> "_HostTracer":
        moved = _HostTracer(self.owner, value, self.aval.weak_type)
        moved.rounding = self.rounding
        moved.is_constant, moved.is_uniform = self.is_constant, self.is_uniform
        return moved

    # JAX's own forms of these two spend most of an operation's time on what NumPy does alike.
    # Where NumPy refuses, JAX has its own answer or its own error.
    def reshape(self, *shape: Any, out_sharding: Any = None, **options: Any) -> Any:
        try:
            value = self.value.reshape(*shape, **options)
        except (TypeError, ValueError):
            return self.reshape_by_jax(*shape, **options)
        is_same = value.shape == self.value.shape
        return self if is_same else self._moved(value)

    def __getitem__(self, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        if all(type(item) in (int, slice, EllipsisType, NoneType) for item in items):
            try:
                return self._moved(np.asarray(self.value[key]))
            except (IndexError, TypeError):
                pass
        return self.index_by_jax(key)


def _result_kind(primitive: Any, operands: Sequence[_HostTracer], params: Any) -> Any:
    """Asks JAX once for each choice of dtypes. NumPy finds the shape."""
    dtypes = [x for x in params.values() if isinstance(x, np.dtype | bool)]
    key = primitive, *dtypes, *dict.fromkeys((x.value.dtype, x.aval.weak_type) for x in operands)
    if (kind := _result_kinds.get(key)) is None:
        (aval,) = _jax.result_types(primitive, operands, params)
        kind = _result_kinds[key] = aval.dtype, aval.weak_type
    return kind


def _only_moves(name: str) -> bool:
    return name in movement.RULES and not name.startswith("scatter-")


def _is_uniform(name: str, args: Sequence[_HostTracer], result: np.ndarray) -> bool:
    if name == "select_n" and args[0].is_constant:
        return any(x.is_uniform for x in args[1:])
    is_broadcast = name == "broadcast_in_dim" and args[0].value.size < result.size
    return is_broadcast or all(x.is_uniform or x.value.shape == () != result.shape for x in args)


class HostTrace(_jax.ValueTrace):
    """One run of one function, for arrays that live on `device`."""

    def __init__(self, device: Any) -> None:
        super().__init__()
        self.cost = 0.0
        self._device = device
        self._is_for_cpu = device.platform == "cpu"

    def run(self, function: Callable[..., Any], args: Any) -> Any:
        """The leaves of `function(*args)` as tracers, and their tree."""
        with np.errstate(all="ignore"):
            on_tracers = lambda *args: function(*jax.tree.map(self._stage_argument, args))
            return self.call(on_tracers, args)

    def give_up(self, reason: str) -> NoReturn:
        raise NeedsCompiler(reason)

    def tracer_for(self, x: Any) -> _HostTracer:
        tracer = self._stage_argument(x)
        tracer.is_constant = tracer.is_uniform = True
        return tracer

    def _stage_argument(self, x: Any) -> _HostTracer:
        aval = jax.typeof(x)
        if isinstance(x, jax.core.Tracer) or getattr(aval, "dtype", None) not in handlers.DTYPES:
            raise NeedsCompiler("an operand is no concrete array of numbers")
        if isinstance(x, jax.Array) and x.devices() != {self._device}:
            raise NeedsCompiler("an array lives elsewhere")
        self._spend(aval.size * _ELEMENT_COST)
        tracer = self._wrap(_jax.to_host(x), aval.dtype, aval.weak_type)
        agreement.refuse_subnormals(tracer.value)
        return tracer

    def _wrap(self, value: Any, dtype: Any, is_weak: bool) -> _HostTracer:
        if dtype not in handlers.DTYPES:
            raise NeedsCompiler(f"the dtype is {dtype}")
        return _HostTracer(self, np.asarray(value, dtype), is_weak)

    def _spend(self, cost: float) -> None:
        self.cost += cost
        if self.cost > _HIGHEST_COST:
            raise NeedsCompiler("the work is large")

    def apply(self, primitive: Any, args: list[_HostTracer], params: Any) -> Sequence[Any]:
        if (kernel := Kernel.of_primitive.get(primitive)) is not None:
            specs = kernel.result_specs(*(x.value for x in args), **params)
            if _ELEMENT_COST * sum(spec.size for spec in specs) > _HIGHEST_COST:
                raise NeedsCompiler("the result is large")
            with self.current():
                return list(kernel.expand("cpu", specs, *args, **params))
        try:
            values = self._evaluate(primitive, args, params)
        except NotImplementedError as error:
            raise NeedsCompiler(str(error)) from error
        except (IndexError, TypeError, ValueError) as error:
            if not all(x.value.size for x in args):
                raise NeedsCompiler("NumPy refuses an empty operand") from error
            # If the operands are at fault, JAX words the error. If not, the rule is.
            _jax.result_types(primitive, args, params)
            raise
        if primitive.multiple_results:
            kinds = [(x.dtype, x.weak_type) for x in _jax.result_types(primitive, args, params)]
        else:
            kinds, values = [_result_kind(primitive, args, params)], [values]
        self._spend(_PRIMITIVE_COST + _ELEMENT_COST * sum(map(np.size, values)))
        results = [self._wrap(x, *kind) for x, kind in zip(values, kinds, strict=True)]
        for result in results:
            self._describe(result, primitive.name, args, params)
        return results

    def _evaluate(self, primitive: Any, args: list[_HostTracer], params: Any) -> Any:
        name, operands = primitive.name, [x.value for x in args]
        if name == "ffi_call" and params["target_name"].startswith("ndsparse_"):
            target, op = handlers.target_of(params), dict(params["attributes"]).get("op", "sum")
            is_divided = agreement.needs_pool_size(
                target, args, params["result_avals"], op, self._is_for_cpu
            )
            threads = handlers.pool_size() if is_divided else 1
            try:
                return handlers.call_handler(operands, params, threads, self._is_for_cpu)
            except RuntimeError as error:
                raise NeedsCompiler("the compiled program words this error") from error
        if _only_moves(name):
            return movement.RULES[name](*operands, **params)
        is_complex = any(x.dtype.kind == "c" for x in operands)
        if name in library.NAMES and not is_complex:
            return library.evaluate(primitive, operands, params, self._device)
        rules = arithmetic.COMPLEX_RULES if is_complex else arithmetic.REAL_RULES
        if (rule := rules.get(name) or movement.RULES.get(name)) is None:
            raise NeedsCompiler(f"there is no rule for {name}")
        return rule(*(x.astype(np.float32) if is_half(x) else x for x in operands), **params)

    def _describe(
        self, result: _HostTracer, name: str, args: list[_HostTracer], params: Any
    ) -> None:
        """Note what the compiler would know of `result`, or give up if it might find another."""
        value = result.value
        if name == "ffi_call":
            if not self._is_for_cpu:
                agreement.refuse_subnormals(value)
            return
        result.is_constant = all(x.is_constant for x in args)
        result.is_uniform = result.is_constant or _is_uniform(name, args, value)
        if not (is_inexact(value) or any(is_inexact(x.value) for x in args)):
            return
        if _only_moves(name) and name not in ("sort", "bitcast_convert_type"):
            result.rounding = max((x.rounding for x in args), default=Rounding.NONE)
            return
        if name == "bitcast_convert_type":
            agreement.refuse_subnormals(value)
        hits = lambda: movement.count_terms(*(x.value for x in args), **params)
        result.rounding = agreement.of_arithmetic(name, args, value, params, self._is_for_cpu, hits)
