"""Types that vary over a mesh, and lowering a primitive in a partitioned program."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.sharding import GSPMDSharding
from jax.interpreters import mlir
from jaxlib import xla_client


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


def is_sharding_error(error: Exception) -> bool:
    """Whether JAX could not give a result a sharding. No public class marks those errors."""
    if isinstance(error, ValueError | TypeError | NotImplementedError):
        return any(word in str(error).lower() for word in ("shard", "mesh"))
    return type(error).__name__ == "ShardingTypeError"


def is_partitioned(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether the compiler will split this operation over devices."""
    context: Any = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        manual = context.manual_axes
        return any(size > 1 and axis not in manual for axis, size in context.mesh.shape.items())
    return context.num_devices > 1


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


def on_every_device(function: Any, ctx: Any) -> Any:
    """`function` of whole operands, which each device of a partitioned program runs by itself."""
    context = ctx.module_context.axis_context
    whole: Any = {"in_specs": jax.P(), "out_specs": jax.P(), "check_vma": False}
    if not hasattr(context, "manual_axes"):
        mesh: Any = jax.sharding.AbstractMesh((context.num_devices,), ("devices",))
        if stand_in := with_stand_in_devices(ctx):
            # JAX would put the mesh of a `set_mesh` in the place of an abstract one.
            mesh = jax.sharding.Mesh(stand_in[1], ("devices",))
        return jax.shard_map(function, mesh=mesh, **whole)

    def inside_shard_map(*operands: jax.Array) -> Any:
        mesh, manual = context.mesh.abstract_mesh, jax.sharding.AxisType.Manual
        mesh = mesh.update_axis_types(dict.fromkeys(context.manual_axes, manual))
        with jax.sharding.use_abstract_mesh(mesh):
            others = set(mesh.axis_names) - context.manual_axes
            return jax.shard_map(function, axis_names=others, **whole)(*operands)

    return inside_shard_map


def can_call_partitioned() -> bool:
    """Such a call holds an address, which differs between processes.

    Those that share a compiled program wait for it under its cache key, so that must leave it out.
    """
    config: Any = jax.config
    shares_programs = config.jax_share_binary_between_hosts and jax.process_count() > 1
    return not shares_programs or config.jax_remove_custom_partitioning_ptr_from_cache_key


def call_partitioned(
    function: Callable[..., Any], partition: Any, labels: Any, description: str, operands: Any
) -> Any:
    """`function(*operands)`. `labels` name the axes of operands and results that may be split."""
    mappings = tuple(
        ArrayMapping(*(label or f"whole{i}_{axis}" for axis, label in enumerate(own)))
        for i, own in enumerate(labels)
    )
    rule = SdyShardingRule(mappings[: len(operands)], mappings[len(operands) :])
    # `custom_partitioning` refuses constant arrays, unless they lie inside a jitted function.
    whole = custom_partitioning(lambda *operands: tuple(jax.jit(function)(*operands)))
    whole.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    # The call shows only an address, so a cache on disk could take one kernel for another.
    with set_xla_metadata(ndsparse=description):
        return whole(*operands)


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


def vary_like(x: Any, aval: Any) -> Any:
    """Mark `x` as varying over at least the shard_map axes that the type `aval` varies over."""
    wanted = aval.manual_axis_type.varying if isinstance(aval, jax.core.ShapedArray) else None
    missing = wanted and wanted - varying_axes(x)
    return jax.lax.pcast(x, tuple(missing), to="varying") if missing else x


def type_with_shape(x: Any, shape: tuple[int, ...]) -> Any:
    """The type of an unsharded array of this shape, with the dtype and varying axes of `x`."""
    aval = jax.typeof(x)
    return aval.update(shape=shape, sharding=aval.sharding.update(spec=jax.P()), weak_type=False)
