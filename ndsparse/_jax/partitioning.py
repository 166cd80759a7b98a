"""Types that vary over a mesh, and lowering a primitive in a partitioned program."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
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


def vary_like(x: Any, aval: Any) -> Any:
    """Mark `x` as varying over at least the shard_map axes that the type `aval` varies over."""
    wanted = aval.manual_axis_type.varying if isinstance(aval, jax.core.ShapedArray) else None
    missing = wanted and wanted - varying_axes(x)
    return jax.lax.pcast(x, tuple(missing), to="varying") if missing else x


def type_with_shape(x: Any, shape: tuple[int, ...]) -> Any:
    """The type of an unsharded array of this shape, with the dtype and varying axes of `x`."""
    aval = jax.typeof(x)
    return aval.update(shape=shape, sharding=aval.sharding.update(spec=jax.P()), weak_type=False)
