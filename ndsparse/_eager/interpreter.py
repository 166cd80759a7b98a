"""Running a JAX function on the host: each primitive in NumPy, each kernel by its CPU handler.

The function sees tracers, as it would under `jit`, so it takes the same decisions. It is given up
with `NeedsCompiler` as soon as it does something that would be slow or inexact here.
"""

import functools
from collections.abc import Callable, Sequence
from types import EllipsisType, NoneType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import set_current_trace

from ndsparse import _compat
from ndsparse._eager import arithmetic, handlers, movement
from ndsparse._kernels import native
from ndsparse._kernels.kernel import Kernel

# Costs are estimates in microseconds. A clock would make the route, and with it the last bits of a
# result, differ between two runs of one script.
_PRIMITIVE_COST, _ELEMENT_COST = 100, 0.002
_HIGHEST_COST = 300_000

# These promise the same bits on every call, so they must not depend on the route.
_REPEATABLE_KERNELS = frozenset(
    [
        "spmm",
        "addmm",
        "sddmm",
        "entry_product",
        "block_product",
        "block_product_transposed",
        "block_sample",
        "convolve",
    ]
)
# The arithmetic whose every bit NumPy and XLA agree on.
_EXACT = frozenset("eq ne lt le gt ge neg abs max min real imag conj is_finite".split())  # noqa: SIM905


class NeedsCompiler(Exception):
    pass


_type_of = functools.lru_cache(maxsize=1024)(jax.core.ShapedArray)
# The dtype and weakness of a primitive's result, by those of its operands and by its parameters.
_result_kinds: dict[Any, tuple[np.dtype, bool]] = {}


class _HostTracer(jax.core.Tracer):
    __slots__ = ("original", "value")
    aval: Any

    def __init__(self, trace: Any, value: np.ndarray, is_weak: bool) -> None:
        super().__init__(trace, _type_of(value.shape, value.dtype, weak_type=is_weak))
        self.value = value
        # The JAX array that this stands for, if it came from one.
        self.original: jax.Array | None = None

    # JAX's own forms of these two spend most of an operation's time on what NumPy does alike.
    def reshape(self, *shape: Any, **options: Any) -> Any:
        value = self.value.reshape(*shape, **options)
        is_same = value.shape == self.value.shape
        return self if is_same else _HostTracer(self._trace, value, self.aval.weak_type)

    def __getitem__(self, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        if not all(type(item) in (int, slice, EllipsisType, NoneType) for item in items):
            return self.aval._getitem(self, key)
        return _HostTracer(self._trace, np.asarray(self.value[key]), self.aval.weak_type)


def _result_kind(primitive: Any, operands: Sequence[_HostTracer], params: Any) -> Any:
    """Asks JAX once for each choice of dtypes. NumPy finds the shape."""
    dtypes = [x for x in params.values() if isinstance(x, np.dtype | bool)]
    key = primitive, *dtypes, *dict.fromkeys((x.value.dtype, x.aval.weak_type) for x in operands)
    if (kind := _result_kinds.get(key)) is None:
        aval = primitive.abstract_eval(*(x.aval for x in operands), **params)[0]
        kind = _result_kinds[key] = aval.dtype, aval.weak_type
    return kind


def _is_half(x: np.ndarray) -> bool:
    return x.dtype in (np.float16, jnp.bfloat16)


class HostTrace(_compat.Trace):
    """One run of one function, for arrays that live on `device`."""

    def __init__(self, device: Any) -> None:
        super().__init__()
        self.cost = 0.0
        self._device = device
        self._is_for_cpu = device.platform == "cpu"
        self._has_repeatable_kernel = self._has_rounded = False

    def run(self, function: Callable[..., Any], args: Any) -> Any:
        """The leaves of `function(*args)` as tracers, and their tree."""
        try:
            with set_current_trace(self), _compat.through_jit(), np.errstate(all="ignore"):
                results = function(*jax.tree.map(self.stage_value, args))
            if self._has_repeatable_kernel and self._has_rounded:
                raise NeedsCompiler("the result must be repeatable")
            leaves, tree = jax.tree.flatten(results)
            return list(map(self.stage_value, leaves)), tree
        finally:
            self.invalidate()

    def stage_value(self, x: Any) -> Any:
        if isinstance(x, _HostTracer) and x._trace is self:
            return x
        if isinstance(x, jax.Array) and x.devices() != {self._device}:
            raise NeedsCompiler("an array lives elsewhere")
        aval = jax.typeof(x)
        self._spend(aval.size * _ELEMENT_COST)
        tracer = self._wrap(_compat.to_host(x), aval.dtype, aval.weak_type)
        tracer.original = x if isinstance(x, jax.Array) else None
        return tracer

    def _wrap(self, value: Any, dtype: Any, is_weak: bool) -> _HostTracer:
        if dtype not in handlers.DTYPES:
            raise NeedsCompiler(f"the dtype is {dtype}")
        return _HostTracer(self, np.asarray(value, dtype), is_weak)

    def _spend(self, cost: float) -> None:
        self.cost += cost
        if self.cost > _HIGHEST_COST:
            raise NeedsCompiler("the work is large")

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        args = list(map(self.stage_value, args))
        if (expanded := self._expand(primitive, args, params)) is not None:
            return expanded
        if primitive.multiple_results:
            avals = primitive.abstract_eval(*(x.aval for x in args), **params)[0]
            kinds = [(aval.dtype, aval.weak_type) for aval in avals]
        else:
            kinds = [_result_kind(primitive, args, params)]
        flush = native.modules["cpu"].extension.flush_subnormals
        earlier = flush(self._is_for_cpu)
        try:
            values = self._evaluate(primitive.name, [x.value for x in args], params)
            values = values if primitive.multiple_results else [values]
            self._spend(_PRIMITIVE_COST + _ELEMENT_COST * sum(map(np.size, values)))
            results = [self._wrap(x, *kind) for x, kind in zip(values, kinds, strict=True)]
        finally:
            flush(earlier)
        return results if primitive.multiple_results else results[0]

    def _expand(self, primitive: Any, args: Any, params: Any) -> Sequence[Any] | None:
        """The results of a primitive that stands for other primitives."""
        if (kernel := Kernel.of_primitive.get(primitive)) is not None:
            if kernel.name in _REPEATABLE_KERNELS:
                self._has_repeatable_kernel = True
                if not self._is_for_cpu:
                    raise NeedsCompiler("the CPU's kernel rounds in another order")
            specs = kernel.result_specs(*(x.value for x in args), **params)
            if _ELEMENT_COST * sum(spec.size for spec in specs) > _HIGHEST_COST:
                raise NeedsCompiler("the result is large")
            with set_current_trace(self):
                return list(kernel.expand("cpu", specs, *args, **params))
        if primitive.name == "cond":
            index, *args = args
            program = params["branches"][index.value]
        elif primitive.name == "jit":
            program = params["jaxpr"]
        else:
            return None
        with set_current_trace(self):
            return jax.core.eval_jaxpr(*_compat.open_jaxpr(program), *args)

    def _evaluate(self, name: str, operands: list[np.ndarray], params: Any) -> Any:
        if name == "ffi_call":
            threads = handlers.pool_size() if self._has_repeatable_kernel else 1
            return handlers.call_handler(operands, params, threads)
        is_inexact = any(x.dtype.kind in "fcV" for x in operands)
        if name in movement.RULES and not name.startswith("scatter-"):
            return movement.RULES[name](*operands, **params)
        is_complex = any(x.dtype.kind == "c" for x in operands)
        rules = arithmetic.COMPLEX_RULES if is_complex else arithmetic.REAL_RULES
        if (rule := rules.get(name) or movement.RULES.get(name)) is None:
            raise NeedsCompiler(f"there is no rule for {name}")
        if is_inexact:
            self._has_rounded |= name not in _EXACT
            operands = [x.astype(np.float32) if _is_half(x) else x for x in operands]
        return rule(*operands, **params)

    def process_custom_jvp_call(self, _: Any, fun: Any, jvp: Any, args: Any, /, **__: Any) -> Any:
        with set_current_trace(self):
            return fun.call_wrapped(*args)

    def process_custom_vjp_call(
        self, _: Any, fun: Any, fwd: Any, bwd: Any, args: Any, /, **__: Any
    ) -> Any:
        return self.process_custom_jvp_call(_, fun, None, args)
