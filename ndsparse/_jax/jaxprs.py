"""Reading and running jaxprs, whose classes and parameters differ between versions."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core as extend_core
from jax.extend import source_info_util
from jax.interpreters import partial_eval

from ndsparse._jax.partitioning import vary_like


def replace_in_partial_eval(primitive: Any, function: Callable[..., Any]) -> None:
    """Where JAX splits a program into known and unknown parts, have it split `function` instead."""

    def rule(trace: Any, *operands: Any, **params: Any) -> Any:
        with extend_core.set_current_trace(trace):
            return function(*operands, **params)

    partial_eval.custom_partial_eval_rules[primitive] = rule


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants. Closed jaxprs have their own class only in older versions."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def bind_equation(eqn: Any, *operands: Any) -> list[Any]:
    """Run one equation of a jaxpr on dense operands."""
    typed = [vary_like(x, var.aval) for x, var in zip(operands, eqn.invars, strict=True)]
    scope = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=scope),
        eqn.ctx.manager,
    ):
        result = eqn.primitive.bind(*typed, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def source_line(eqn: Any) -> str:
    """The user's line behind an equation; empty inside JAX's own functions."""
    return source_info_util.summarize(eqn.source_info)


def hide_from_source_lines(path: str) -> None:
    source_info_util.register_exclusion(path)


def scan_operand_counts(eqn: Any) -> tuple[int, int]:
    """How many operands of a scan are constants, and how many after those are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carry, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carry)


def wraps_a_call(eqn: Any) -> bool:
    """Whether `custom_derivative_parts` can open this equation."""
    return "call_jaxpr" in eqn.params or "_prim" in eqn.params


def custom_derivative_parts(eqn: Any) -> tuple[Any, bool]:
    """The jaxpr of a call that has a derivative rule, and whether that is for reverse mode only."""
    if "call_jaxpr" in eqn.params:
        return eqn.params["call_jaxpr"], "vjp" in eqn.primitive.name
    primitive = eqn.params["_prim"]
    expand = lambda *leaves: primitive.expand(*primitive.in_tree.unflatten(leaves))
    jaxpr = jax.make_jaxpr(expand)(*(var.aval for var in eqn.invars))
    return jaxpr, "VJP" in type(primitive).__name__
