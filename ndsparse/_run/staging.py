"""`staged`: the one way for an operation to run code, on the host, compiled or while tracing."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar, cast, overload

import jax
import numpy as np

from ndsparse import _jax
from ndsparse._kernels import native
from ndsparse._run import index_work, route, uniform_fills
from ndsparse._run.arrays import LAYOUT, Layout, validated_if_debugging
from ndsparse._run.explicit_mesh import call_with_inferred_shardings
from ndsparse._run.in_numpy import on_views
from ndsparse._run.replay import RECORDER

Function = TypeVar("Function", bound=Callable[..., Any])
Parameters = ParamSpec("Parameters")


class _Call(NamedTuple):
    """The static part of a call."""

    tree: Any
    options: tuple[tuple[str, Any], ...]
    # Of the options, since 1, 1.0 and True are equal.
    types: tuple[type, ...]
    uniform: tuple[int, ...] = ()


@jax.tree_util.register_static
class _Result(NamedTuple):
    """How the outputs of a program make its result."""

    tree: Any
    # For each leaf, its position among the operands and then the outputs. An operand that is
    # returned stays the same object, so that jit does not copy it and a pattern stays shared.
    sources: tuple[int, ...]
    uniform: tuple[int, ...]

    def assemble(self, operands: Sequence[Any], outputs: Sequence[Any]) -> Any:
        known = [*operands, *outputs]
        leaves = [known[i] for i in self.sources]
        for position in self.uniform:
            uniform_fills.note(leaves[position])
        as_array = lambda x: x if isinstance(x, jax.Array) else _jax.as_jax_array(x)
        return self.tree.unflatten(map(as_array, leaves))


class _Program:
    """A function of pytrees, as one of their leaves."""

    def __init__(self, function: Callable[..., Any], at_once: bool, for_host: bool) -> None:
        self._at_once, self._for_host = at_once or for_host, for_host

        def flat(call: _Call, *operands: Any) -> tuple[list[Any], _Result]:
            for position in call.uniform:
                uniform_fills.note(operands[position])
            with _jax.lenient_modes():
                args = validated_if_debugging(call.tree.unflatten(operands))
                bound = functools.partial(function, **dict(call.options))
                result = validated_if_debugging(call_with_inferred_shardings(bound, *args))
            leaves, tree = jax.tree.flatten(result)
            places = {} if for_host else {id(x): i for i, x in enumerate(operands)}
            outputs: list[Any] = []
            sources = []
            for leaf in leaves:
                if (place := places.get(id(leaf))) is None:
                    place = len(operands) + len(outputs)
                    outputs.append(leaf)
                sources.append(place)
            return outputs, _Result(tree, tuple(sources), uniform_fills.noted_among(leaves))

        flat.__name__ = flat.__qualname__ = getattr(function, "__name__", "function")
        self._flat = flat
        self._jitted = jax.jit(flat, static_argnums=0, inline=True)

    def __call__(self, *args: Any, **options: Any) -> Any:
        # A copy of the context cannot be left behind, even by an interrupt.
        return contextvars.copy_context().run(self._run, args, options)

    def _run(self, args: Any, options: dict[str, Any]) -> Any:
        LAYOUT.set(Layout.UNSEALED)
        operands, tree = jax.tree.flatten(args)
        call = _Call(tree, tuple(options.items()), tuple(map(type, options.values())))
        if not _jax.is_tracing():
            return self._run_concrete(call, operands)
        is_known = index_work.known_leaves(args)
        has_indices = any(known and np.ndim(x) for x, known in zip(operands, is_known, strict=True))
        if _jax.is_concrete(operands) and (self._at_once or (has_indices and all(is_known))):
            return _jax.outside_trace(self._run_concrete, call, operands)
        call = call._replace(uniform=uniform_fills.noted_among(operands))
        # A mesh types even constants by device.
        if has_indices and jax.sharding.get_abstract_mesh().empty:
            outputs, result = index_work.split_call(self._jitted, call, args, operands, is_known)
        else:
            outputs, result = self._jitted(call, *operands)
        return result.assemble(operands, outputs)

    def _run_concrete(self, call: _Call, operands: list[Any]) -> Any:
        recorder = RECORDER.get()
        RECORDER.set(None)
        if recorder and self._for_host and not recorder.has_stand_in(operands):
            # The answer is the same in every call, so a replay can do without the question.
            recorder = None
        values = recorder.values_of(operands) if recorder else operands
        (outputs, result), is_compiled = route.run(self._flat, self._jitted, call, values)
        if recorder:
            step = functools.partial(self._jitted, call) if is_compiled else None
            outputs = recorder.add_program(step, operands, outputs)
        if not self._for_host:
            return result.assemble(operands, outputs)
        return recorder.read(outputs[0]) if recorder else np.asarray(native.read(outputs[0]))


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        if _jax.is_tracing() and _jax.is_concrete(args):
            return _jax.outside_trace(function, *args, **options)
        return function(*args, **options)

    return call


@overload
def staged(
    function: Callable[Parameters, Any], *, for_host: Literal[True]
) -> Callable[Parameters, np.ndarray]: ...
@overload
def staged(function: Function, *, at_once: bool = ..., compile: bool = ...) -> Function: ...
@overload
def staged(*, for_host: Literal[True]) -> Callable[[Any], Callable[..., np.ndarray]]: ...
@overload
def staged(*, at_once: bool) -> Callable[[Function], Function]: ...
@overload
def staged(*, in_numpy: Literal[True]) -> Callable[[Any], Callable[..., Any]]: ...
def staged(
    function: Any = None,
    *,
    at_once: bool = False,
    for_host: bool = False,
    compile: bool = True,
    in_numpy: bool = False,
) -> Any:
    """Make `function` one program. Positional arguments are pytrees of arrays; keywords are static.

    Outside a trace it runs on the host while its shapes are new, and is compiled once they recur.
    Inside one, what depends on concrete indices alone runs at once, and so stays concrete.

    Args:
        function: of JAX arrays. Without it, this returns a decorator.
        at_once: inside a trace, run at once on concrete values too.
        for_host: for concrete operands and one small result, such as a size, which comes in NumPy.
        compile: false for code that is no single program, since it reads values or calls other
            staged functions in turn. It runs as it is, and at once on any concrete operands.
        in_numpy: for a second form of some work, written in NumPy. It runs on concrete arrays on
            the CPU, until a loop repeats the call. Otherwise the result is None.
    """
    if function is None:
        return functools.partial(staged, at_once=at_once, for_host=for_host, in_numpy=in_numpy)
    if in_numpy:
        return on_views(function)
    if not compile:
        return _uncompiled(function)
    program = _Program(function, at_once, for_host)
    return cast(Any, functools.update_wrapper(program, function, updated=()))
