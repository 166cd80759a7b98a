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

TOO_WIDE_A_RANGE = (
    "the points span too many orders of magnitude for their dtype to tell the nearest apart: leave "
    "out far ones with mask=, or use float64"
)
_FAULTS = (
    "a point is not finite: leave it out with mask=",
    "an integer coordinate is too large for its floating dtype: subtract an offset, or use float64",
    "a group is negative or has no box: count from 0, and leave points out with mask=",
    INVALID_BOX,
    "the radius must be a number that is not negative",
    "the radius is over half the width of the box, so a point could meet another twice",
    "a point lies so far outside the box that its place within is lost: leave it out with mask=",
    TOO_WIDE_A_RANGE,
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
    """A search, in units that keep squared distances within the range of their dtype."""

    search: Search
    # `(*batch,)`: the square of the radius.
    limit: Any
    # `(*batch, n)`: up to this squared distance, the images around the box are all that count.
    reach: Any
    # `(*batch,)`: a squared distance below this may have vanished.
    faintest: Any


def _largest(x: jax.Array, n_batch: int) -> jax.Array:
    return abs(x).max(range(n_batch, x.ndim), where=jnp.isfinite(x), initial=0)


def _unit_for(size: Any) -> jax.Array:
    """The power of two that brings `size` well under the root of the largest float."""
    limits, whole = jnp.finfo(size.dtype), np.dtype(f"i{size.dtype.itemsize}")
    bias, exponent = limits.maxexp - 1, lax.bitcast_convert_type(size, whole) >> limits.nmant
    exponent = jnp.minimum(bias // 2 - 8 + 2 * bias - exponent, 2 * bias)
    return lax.bitcast_convert_type(exponent << limits.nmant, limits.dtype)


def _in_units(positions: list[jax.Array], shifts: jax.Array, radius: jax.Array) -> Any:
    """A function that scales lengths without rounding them, and `Problem.faintest`."""
    n_batch, limits = radius.ndim, jnp.finfo(radius.dtype)
    unit = _unit_for(sum(_largest(x, n_batch) / 4 for x in (*positions, shifts)))
    # Distances beyond a radius may overflow, if that keeps the radius itself from vanishing.
    needed = _unit_for(abs(radius)) * 2.0 ** (-3 * limits.maxexp // 4)
    larger = jnp.minimum(needed, unit * 2.0 ** (limits.maxexp // 2))
    unit = jnp.where(radius > 0, jnp.maximum(unit, larger), unit)
    scaled = lambda x: x * jnp.expand_dims(unit, range(n_batch, x.ndim))
    # Larger coordinates that differ at all differ by enough.
    faintest = float(limits.tiny / limits.eps)
    is_small = lambda x: (x != 0) & (abs(scaled(x)) < faintest**0.5 / float(limits.eps))
    small = sum(is_small(x).any((-2, -1)).astype(np.int32) for x in positions)
    return scaled, jnp.where(small > 0, jnp.full_like(unit, faintest), 0)


@staged(at_once=True)
def _pose(clouds: list[Cloud], box: Any, radius: Any, *, n_batch: int) -> tuple[Problem, jax.Array]:
    """The problem, and whether each of `_FAULTS` is absent."""
    dtype = accumulator_dtype(floating_dtype(*(x.points for x in clouds)))
    limits, has_radius = jnp.finfo(dtype), radius is not None
    lifted = lambda x, rank: jnp.expand_dims(x, range(n_batch + rank - jnp.ndim(x)))
    masks = [lifted(True if x.mask is None else x.mask, 1) for x in clouds]
    positions, groups = [], []
    for cloud, mask in zip(clouds, masks, strict=True):
        positions.append(jnp.where(mask[..., None], lifted(cloud.points, 2).astype(dtype), 0))
        own = lifted(np.int32(0) if cloud.groups is None else cloud.groups, 1)
        groups.append(jnp.where(mask, own, jnp.full_like(positions[-1][..., 0], -1, np.int32)))
    radius = lifted(jnp.asarray(radius if has_radius else 0, dtype), 0)

    wrapped, cells, n_groups = positions, [], np.iinfo(np.int32).max
    shifts = lifted(jnp.zeros((1, positions[0].shape[-1], 1), dtype), 3)
    width = reach = lifted(jnp.full(1, np.inf, dtype), 1)
    if box is not None:
        box = Box.of(box, positions[0], n_batch, clouds[0].groups is not None)
        boxes, n_groups = [box.of_groups(x) for x in groups], box.size if box.size > 1 else n_groups
        cells = list(map(Box.cells_of, boxes, positions))
        wrapped = list(map(Box.moved_back, boxes, positions, cells))
        shifts, width = box.shifts(), box.widths.min(-1)
        reach = boxes[0].widths.min(-1, where=boxes[0].is_skewed, initial=np.inf)
    scaled, faintest = _in_units(wrapped, shifts, radius)
    limit = jnp.minimum(scaled(radius) ** 2, limits.max / 2)

    whole = [p for p, x in zip(positions, clouds, strict=True) if x.points.dtype.kind in "iu"]
    holds = [
        [jnp.isfinite(x) for x in positions],
        [abs(x) < 2.0 ** (limits.nmant + 1) for x in whole],
        [~m | ((x >= 0) & (x < n_groups)) for x, m in zip(groups, masks, strict=True)],
        [] if box is None else [box.is_valid],
        [radius >= 0],
        [radius[..., None] * (2 - 2**-19) <= width],
        [abs(x) < 2.0 ** (limits.nmant - 3) for x in cells],
        [limit >= faintest] * has_radius,
    ]
    flags = jnp.stack([jnp.array([x.all() for x in each], bool).all() for each in holds])
    # A faulty problem has no points, so that its error does not wait for a long search.
    sets = [
        (scaled(x), jnp.where(flags.all(), g, -1)) for x, g in zip(wrapped, groups, strict=True)
    ]
    search = Search(*sets[0], *sets[-1], scaled(shifts), scaled(0.45 * width) ** 2)
    return Problem(search, limit, scaled(0.999 * reach) ** 2, faintest), flags


def pose(rows: Cloud, columns: Cloud | None, box: Any, radius: Any = None) -> tuple[Problem, Any]:
    """The search from `rows` among `columns` or themselves, and the flag of its checks."""
    clouds = [rows] if columns is None else [rows, columns]
    shapes, has_groups = [x.points.shape for x in clouds], rows.groups is not None
    if shapes[0][-1] != shapes[-1][-1]:
        raise ValueError(f"points of shapes {shapes[0]} and {shapes[1]} differ in dimensions")
    if has_groups != (clouds[-1].groups is not None):
        raise ValueError("give both groups= and other_groups=, or neither")
    n_batch = max(map(len, shapes)) - 2
    if np.ndim(radius) > n_batch:
        raise ValueError(f"give one radius, or one for each batch element; got {radius.shape}")
    operands = clouds, as_box(box, shapes[0][-1], n_batch + has_groups), radius
    fixed = lambda x: lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x
    problem, flags = _pose(*jax.tree.map(fixed, operands), n_batch=n_batch)
    return problem, require_each(flags, _FAULTS)
