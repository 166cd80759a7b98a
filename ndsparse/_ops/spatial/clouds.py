"""Sets of points as users give them, and as the searches take them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ndsparse._core import validation
from ndsparse._core.checks import require_each
from ndsparse._kernels.kernel import accumulator_dtype
from ndsparse._kernels.spatial.primitives import Search
from ndsparse._ops.common import entries
from ndsparse._ops.graphs.packed import PackedBatch
from ndsparse._ops.spatial.boxes import INVALID_BOX, Box, as_box
from ndsparse._run import staged

_FAULTS = (
    "a point is not finite: leave it out with mask=",
    "an integer coordinate is too large for its floating dtype: subtract an offset, or use float64",
    "a group is negative or has no box: count from 0, and leave points out with mask=",
    INVALID_BOX,
    "the radius must be a number that is not negative",
    "the radius is over half the width of the box, so a point could meet another twice",
)


class Cloud(NamedTuple):
    # `(*batch, n, d)`; and `(*batch, n)` or None.
    points: Any
    mask: Any
    groups: Any


def as_points(points: Any) -> Any:
    if entries.is_sparse(points):
        raise TypeError("the positions of points must be a dense array: use todense")
    points = validation.as_values(points)
    if points.ndim < 2 or points.shape[-1] == 0:
        raise ValueError(
            f"points have the shape (*batch, n, dimensions), got {points.shape}: for positions on "
            "a line, use points[:, None]"
        )
    if points.dtype.kind == "c":
        raise TypeError(f"the positions of points must be real, got {points.dtype}")
    return points


@staged(at_once=True)
def _graph_of_each_row(members: Any) -> tuple[jax.Array, jax.Array]:
    return entries.coordinate(members, 0), entries.stored_mask(members)


def as_cloud(points: Any, mask: Any, groups: Any) -> Cloud:
    points = as_points(points)
    mask = mask if mask is None else validation.as_buffer(mask)
    if isinstance(groups, PackedBatch):
        groups, is_node = _graph_of_each_row(groups.members)
        mask = is_node if mask is None else staged(jnp.logical_and, at_once=True)(mask, is_node)
    elif groups is not None:
        groups = validation.as_indices(validation.as_buffer(groups), np.dtype(np.int32), "group")
    for name, x in (("mask", mask), ("groups", groups)):
        if x is not None and (x.shape[-1:] != points.shape[-2:-1] or x.ndim >= points.ndim):
            raise ValueError(f"{name} of shape {x.shape} does not fit points {points.shape}")
    if mask is not None and mask.dtype != bool:
        raise TypeError(f"a mask of points must be boolean, got {mask.dtype}")
    return Cloud(points, mask, groups)


def floating_dtype(*points: Any) -> np.dtype:
    return jnp.result_type(*(x.dtype for x in points), float)


class Problem(NamedTuple):
    """A search, in units in which no squared distance overflows or vanishes."""

    search: Search
    # `(*batch,)`: the square of the radius.
    limit: Any
    # `(*batch, n)`: up to this squared distance, the images around the box are all that count.
    reach: Any


def _unit(sizes: list[jax.Array], n_batch: int) -> jax.Array:
    """A power of two for each batch element, which so changes no rounding."""
    axes = lambda x: range(n_batch, x.ndim)
    most = sum(abs(x).max(axes(x), where=jnp.isfinite(x), initial=0) / 4 for x in sizes)
    limits, whole = jnp.finfo(sizes[0].dtype), np.dtype(f"i{sizes[0].dtype.itemsize}")
    bias, exponent = limits.maxexp - 1, lax.bitcast_convert_type(most, whole) >> limits.nmant
    exponent = jnp.minimum(bias // 2 - 8 + 2 * bias - exponent, 2 * bias)
    return lax.bitcast_convert_type(exponent << limits.nmant, limits.dtype)


@staged(at_once=True)
def _pose(clouds: list[Cloud], box: Any, radius: Any, *, n_batch: int) -> tuple[Problem, jax.Array]:
    """The problem, and whether each of `_FAULTS` is absent."""
    dtype = accumulator_dtype(floating_dtype(*(x.points for x in clouds)))
    lifted = lambda x, rank: jnp.expand_dims(x, range(n_batch + rank - jnp.ndim(x)))
    positions = [lifted(x.points, 2).astype(dtype) for x in clouds]
    masks = [lifted(True if x.mask is None else x.mask, 1) for x in clouds]
    groups = [lifted(np.int32(0) if x.groups is None else x.groups, 1) for x in clouds]
    positions = [jnp.where(m[..., None], x, 0) for x, m in zip(positions, masks, strict=True)]
    groups = [
        jnp.where(m, x, jnp.full_like(p[..., 0], -1, np.int32))
        for x, m, p in zip(groups, masks, positions, strict=True)
    ]
    radius, dimensions = lifted(jnp.asarray(radius, dtype), 0), positions[0].shape[-1]
    if box is not None:
        box = Box.of(box, positions[0], n_batch, clouds[0].groups is not None)
    end = np.iinfo(np.int32).max if box is None or box.size == 1 else box.size
    whole = [p for p, x in zip(positions, clouds, strict=True) if x.points.dtype.kind in "iu"]
    holds = [
        [jnp.isfinite(x) for x in positions],
        [abs(x) < 2.0 ** (jnp.finfo(dtype).nmant + 1) for x in whole],
        [~m | ((x >= 0) & (x < end)) for x, m in zip(groups, masks, strict=True)],
        [] if box is None else [box.is_valid],
        [radius >= 0],
        [] if box is None else [radius[..., None, None] * (2 - 2**-19) <= box.widths],
    ]
    flags = jnp.stack([jnp.array([x.all() for x in each], bool).all() for each in holds])

    shifts = lifted(jnp.zeros((1, dimensions, 1), dtype), 3)
    width = reach = lifted(jnp.full(1, np.inf, dtype), 1)
    if box is not None:
        positions = [box.of_groups(g).wrapped(x) for x, g in zip(positions, groups, strict=True)]
        shifts, width, own = box.shifts(), box.widths.min(-1), box.of_groups(groups[0])
        reach = own.widths.min(-1, where=own.is_skewed, initial=np.inf)
    unit = _unit([*positions, shifts], n_batch)
    scaled = lambda x: x * jnp.expand_dims(unit, range(n_batch, x.ndim))
    # A faulty problem has no points, so that its error does not wait for a long search.
    sets = [
        (scaled(x), jnp.where(flags.all(), g, -1)) for x, g in zip(positions, groups, strict=True)
    ]
    search = Search(*sets[0], *sets[-1], scaled(shifts), scaled(0.45 * width) ** 2)
    limit = jnp.minimum(scaled(radius) ** 2, jnp.finfo(dtype).max / 2)
    return Problem(search, limit, scaled(0.999 * reach) ** 2), flags


def pose(rows: Cloud, columns: Cloud | None, box: Any, radius: Any = 0) -> tuple[Problem, Any]:
    """The search from `rows` among `columns` or themselves, and the flag of its checks."""
    clouds = [rows] if columns is None else [rows, columns]
    shapes, has_groups = [x.points.shape for x in clouds], rows.groups is not None
    if shapes[0][-1] != shapes[-1][-1]:
        raise ValueError(f"points of shapes {shapes[0]} and {shapes[1]} differ in dimensions")
    if has_groups != (clouds[-1].groups is not None):
        raise ValueError("give both groups= and other_groups=, or neither")
    n_batch, radius = max(map(len, shapes)) - 2, validation.as_values(radius)
    if radius.ndim > n_batch:
        raise ValueError(f"give one radius, or one for each batch element; got {radius.shape}")
    operands = clouds, as_box(box, shapes[0][-1], n_batch + has_groups), radius
    fixed = lambda x: lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x
    problem, flags = _pose(*jax.tree.map(fixed, operands), n_batch=n_batch)
    return problem, require_each(flags, _FAULTS)
