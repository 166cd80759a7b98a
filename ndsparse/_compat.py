"""Every JAX version test and every use of a semi-public JAX interface."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.extend import core as extend_core
from jax.interpreters import batching, mlir


@functools.cache
def ffi_version() -> tuple[int, ...]:
    """The newest FFI version that the installed jaxlib accepts."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))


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


def register_vmappable(
    cls: type, to_element: Callable[..., Any], from_element: Callable[..., Any]
) -> None:
    batching.register_vmappable(cls, int, int, to_element, from_element, None)
