"""Every JAX version test and every use of a semi-public JAX interface."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core as extend_core
from jax.extend import source_info_util
from jax.interpreters import batching, mlir, partial_eval


def is_concrete(*trees: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def at_trace_time(function: Callable[..., Any], *args: Any, **static: Any) -> Any:
    """Call `function`; if `args` are concrete the results are too, even inside a trace."""
    if not is_concrete(args):
        return function(*args, **static)
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(_concrete_context_mesh()):
        return function(*args, **static)


def _concrete_context_mesh() -> jax.sharding.AbstractMesh:
    mesh = jax.sharding.get_abstract_mesh()
    return jax.sharding.AbstractMesh((), ()) if mesh.manual_axes else mesh


def trace_state() -> Any:
    """A token that compares equal only within one trace."""
    return extend_core.get_opaque_trace_state()


def varying_axes(x: Any) -> frozenset[Any]:
    """The shard_map axes along which `x` differs between devices."""
    return jax.typeof(x).manual_axis_type.varying


def vary_alike(operands: Sequence[Any]) -> list[Any]:
    """Mark the operands as varying over the same shard_map axes, so that gradients get summed."""
    own = [varying_axes(x) for x in operands]
    union = frozenset().union(*own)
    return [
        jax.lax.pcast(x, tuple(union - axes), to="varying") if union - axes else x
        for x, axes in zip(operands, own, strict=True)
    ]


def is_partitioned(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether the compiler will split this operation over devices, which a custom call defeats."""
    context: Any = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        manual = context.manual_axes
        return any(size > 1 and axis not in manual for axis, size in context.mesh.shape.items())
    return getattr(context, "num_devices", 1) > 1


def lower_on_plain_types(
    function: Callable[..., Any], ctx: mlir.LoweringRuleContext, *operands: Any
) -> Any:
    """Lower `function` as if no mesh existed, so that kernel rules need not think of sharding."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        plain = lambda avals: [jax.core.ShapedArray(a.shape, a.dtype) for a in avals]
        ctx = ctx.replace(avals_in=plain(ctx.avals_in), avals_out=plain(ctx.avals_out))
        return mlir.lower_fun(function, multiple_results=True)(ctx, *operands)


def replace_in_partial_eval(primitive: Any, function: Callable[..., Any]) -> None:
    """Where JAX splits a program into known and unknown parts, have it split `function` instead."""

    def rule(trace: Any, *operands: Any, **params: Any) -> Any:
        with extend_core.set_current_trace(trace):
            return function(*operands, **params)

    partial_eval.custom_partial_eval_rules[primitive] = rule


def register_vmappable(
    cls: type, to_element: Callable[..., Any], from_element: Callable[..., Any]
) -> None:
    batching.register_vmappable(cls, int, int, to_element, from_element, None)


def vary_like(x: Any, aval: Any) -> Any:
    """Mark `x` as varying over at least the shard_map axes that the type `aval` varies over."""
    wanted = aval.manual_axis_type.varying if isinstance(aval, jax.core.ShapedArray) else None
    missing = wanted and wanted - varying_axes(x)
    return jax.lax.pcast(x, tuple(missing), to="varying") if missing else x


def type_with_shape(x: Any, shape: tuple[int, ...]) -> Any:
    """The type of an unsharded array of this shape, with the dtype and varying axes of `x`."""
    aval = jax.typeof(x)
    return aval.update(shape=shape, sharding=aval.sharding.update(spec=jax.P()), weak_type=False)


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


def custom_derivative_parts(eqn: Any) -> tuple[Any, bool]:
    """The jaxpr of a call that has a derivative rule, and whether that is for reverse mode only."""
    if "call_jaxpr" in eqn.params:
        return eqn.params["call_jaxpr"], "vjp" in eqn.primitive.name
    primitive = eqn.params["_prim"]
    expand = lambda *leaves: primitive.expand(*primitive.in_tree.unflatten(leaves))
    jaxpr = jax.make_jaxpr(expand)(*(var.aval for var in eqn.invars))
    return jaxpr, "VJP" in type(primitive).__name__
