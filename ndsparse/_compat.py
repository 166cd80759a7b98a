"""What differs between versions of JAX, or leans on behaviour that JAX does not promise."""

import contextlib
import contextvars
import dataclasses
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core as extend_core
from jax.extend import source_info_util
from jax.extend.sharding import GSPMDSharding
from jax.interpreters import batching, mlir, partial_eval
from jaxlib import xla_client


def is_concrete(*trees: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def to_host(x: Any) -> np.ndarray:
    """`x` in NumPy. `np.asarray` alone waits for ever on a buffer whose allocation failed."""
    return np.asarray(x.block_until_ready() if isinstance(x, jax.Array) else x)


def as_jax_array(x: Any) -> jax.Array:
    """`jnp.asarray`, which outside a trace would compile a copy for each shape."""
    if type(x) is np.ndarray and not is_tracing():
        return jax.device_put(x.copy())
    return jax.numpy.asarray(x)


def at_trace_time(function: Callable[..., Any], *args: Any, **static: Any) -> Any:
    """Call `function`; if `args` are concrete the results are too, even inside a trace."""
    if not is_tracing() or not is_concrete(args):
        return function(*args, **static)
    mesh = _concrete_context_mesh()
    with extend_core.set_current_trace(_EVAL_TRACE), jax.sharding.use_abstract_mesh(mesh):
        if not _sees_through_jit.get():
            return function(*args, **static)
        with jax.disable_jit(False):
            return function(*args, **static)


Trace: Any = jax.core.Trace
_sees_through_jit = contextvars.ContextVar("sees_through_jit", default=False)


@contextlib.contextmanager
def through_jit() -> Iterator[None]:
    """Hand the current trace the primitives inside jitted functions, with no jaxpr between."""
    token = _sees_through_jit.set(True)
    try:
        with jax.disable_jit():
            yield
    finally:
        _sees_through_jit.reset(token)


def default_device() -> Any:
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def _concrete_context_mesh() -> jax.sharding.AbstractMesh:
    mesh = jax.sharding.get_abstract_mesh()
    return jax.sharding.AbstractMesh((), ()) if mesh.manual_axes else mesh


def trace_state() -> Any:
    """A token that compares equal only within one trace."""
    try:
        return extend_core.get_opaque_trace_state()
    except AssertionError:  # Between two traces, newer versions have none.
        return object()


def in_trace_of(x: jax.core.Tracer) -> Any:
    """For `tree_flatten`, which JAX may call on the results of a trace that it has just left."""
    return extend_core.set_current_trace(x._trace)


with jax.core.eval_context():
    _NO_TRACE, _EVAL_TRACE = trace_state(), extend_core.find_top_trace(())


def is_tracing() -> bool:
    return trace_state() != _NO_TRACE


# JAX's opt-in checks on the user's code, each with the setting that turns it off.
_STRICT_MODES: list[tuple[Any, str]] = [
    (jax.numpy_rank_promotion, "allow"),
    (jax.numpy_dtype_promotion, "standard"),
    (jax.transfer_guard_host_to_device, "allow"),
    (jax.transfer_guard_device_to_host, "allow"),
    (jax.transfer_guard_device_to_device, "allow"),
]
_LENIENT_VALUES = (None, "allow", "standard")


def has_strict_modes() -> bool:
    return any(mode.value not in _LENIENT_VALUES for mode, _ in _STRICT_MODES)


@contextlib.contextmanager
def lenient_modes() -> Iterator[None]:
    """Allow implicit promotion and transfers, which index arithmetic and sizing rely on."""
    with contextlib.ExitStack() as stack:
        for mode, off in _STRICT_MODES:
            if mode.value not in _LENIENT_VALUES:
                stack.enter_context(mode(off))
        yield


def vmap_axis_of(leaf: Any) -> tuple[int, bool] | None:
    """For use in `tree_unflatten`: the axis other than 0 on which vmap mapped or stacked `leaf`.

    vmap tells neither the leaf nor the pytree, so this looks at the variables of the call to vmap.

    Returns:
        The axis as the user gave it, and whether `leaf` was taken apart rather than stacked.
    """
    is_element = type(leaf).__name__ == "BatchTracer"
    frame: Any = sys._getframe(3)
    for _ in range(12 if is_element else 3):
        if frame is None or frame.f_code.co_name == "vmap_f":
            break
        frame = frame.f_back
    if frame is None or frame.f_code.co_name != "vmap_f":
        return None
    names = frame.f_locals
    if "out_flat" not in names:
        pairs = zip(names.get("args_flat", ()), names.get("in_axes_flat", ()), strict=False)
        found = [axis for x, axis in pairs if is_element and x is leaf.val and axis]
        return (min(found), True) if found else None
    # `jax.jacfwd` stacks every leaf on its last axis, as its result should have it.
    if not any(jax.tree.leaves(names["out_axes"])) or _is_called_by(frame, "jacfun"):
        return None
    tree = names["out_tree"]() if callable(names["out_tree"]) else names["out_tree"]
    is_leaf = lambda x: x is None
    axes = jax.tree.leaves(names["out_axes"], is_leaf)
    prefix: Any = jax.tree.structure(names["out_axes"], is_leaf)
    parts = prefix.flatten_up_to(tree.unflatten(map(id, names["out_flat"])))
    pairs = zip(parts, axes, strict=True)
    found = [axis for part, axis in pairs if axis and id(leaf) in jax.tree.leaves(part)]
    return (min(found), False) if found else None


def _is_called_by(frame: Any, name: str) -> bool:
    """Directly, or through the wrapper that filters JAX's tracebacks."""
    callers = frame.f_back, frame.f_back and frame.f_back.f_back
    return any(caller and caller.f_code.co_name == name for caller in callers)


def varying_axes(x: Any) -> frozenset[Any]:
    """The shard_map axes along which `x` differs between devices."""
    return jax.typeof(x).manual_axis_type.varying


def axes_that_may_vary(x: Any) -> frozenset[Any]:
    """`varying_axes`, or all the axes of a shard_map that does not keep track of them."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if not manual:
        return frozenset()
    is_tracked = varying_axes(jax.lax.axis_index(manual[0]))
    return varying_axes(x) if is_tracked else frozenset(manual)


def vary_alike(operands: Sequence[Any]) -> list[Any]:
    """Mark the operands as varying over the same shard_map axes, so that gradients get summed."""
    own = [varying_axes(x) for x in operands]
    union = frozenset().union(*own)
    return [
        jax.lax.pcast(x, tuple(union - axes), to="varying") if union - axes else x
        for x, axes in zip(operands, own, strict=True)
    ]


def is_partitioned(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether the compiler will split this operation over devices."""
    context: Any = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        manual = context.manual_axes
        return any(size > 1 and axis not in manual for axis, size in context.mesh.shape.items())
    return getattr(context, "num_devices", 1) > 1


def with_stand_in_devices(ctx: Any) -> tuple[Any, Sequence[Any]] | None:
    """A context in which `custom_partitioning` can be lowered, and its devices; None if none can.

    It wants the program's devices, which JAX hides from lowering rules. Shardings only number
    them, so any devices serve. The rule lives in this process, so no export can hold it.
    """
    module = ctx.module_context
    count = getattr(module.axis_context, "num_devices", 0)
    uses_shardy = getattr(jax.config, "jax_use_shardy_partitioner", True)
    if module.lowering_parameters.for_export or not uses_shardy or module.backend is None:
        return None
    devices = tuple(module.backend.devices()[:count])
    if not count or len(devices) < count:
        return None
    axes = dataclasses.replace(module.axis_context, device_assignment=devices, abstract_mesh=None)
    return ctx.replace(module_context=module.replace(axis_context=axes)), devices


def device_tiles(sharding: Any, ndim: int, n_devices: int) -> np.ndarray:
    """The numbers of the devices that hold each tile of an array; copies along a last axis."""
    tiling = sharding._to_xla_hlo_sharding(ndim)
    if not tiling.is_tiled():
        return np.arange(n_devices).reshape(*[1] * ndim, -1)
    shape = tiling.tile_assignment_dimensions()[:ndim]
    return np.reshape(tiling.tile_assignment_devices(), (*shape, -1))


def tiled_sharding(tiles: np.ndarray, devices: Sequence[Any]) -> jax.sharding.Sharding:
    """The inverse of `device_tiles`."""
    copies = [xla_client.OpSharding.Type.REPLICATED]
    tiling = xla_client.HloSharding.subgroup_with_device_ordering(tiles.astype(np.int64), copies)
    return GSPMDSharding(devices, tiling)


def without_mesh() -> Any:
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def lower_on_plain_types(
    function: Callable[..., Any], ctx: mlir.LoweringRuleContext, *operands: Any
) -> Any:
    """Lower `function` as if no mesh existed, so that kernel rules need not think of sharding."""
    with without_mesh():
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
