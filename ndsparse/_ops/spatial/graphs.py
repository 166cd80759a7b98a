"""Graphs that join points to their neighbours."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core import validation
from ndsparse._core.bcsr import BCSR
from ndsparse._core.capacity import affordable, as_capacity, choose_capacity, largest
from ndsparse._core.checks import depending_on, require_each
from ndsparse._core.errors import CapacityError
from ndsparse._core.operation import operation
from ndsparse._core.storage import Buffers
from ndsparse._kernels.kernel import map_batch
from ndsparse._kernels.spatial.primitives import MOST_DIMENSIONS, nearest_points, points_within
from ndsparse._kernels.spatial.tiles import nearest_by_tiles
from ndsparse._kernels.structure.fused import keep_rows
from ndsparse._ops.common.resize import resize_axis
from ndsparse._ops.spatial.clouds import (
    TOO_WIDE_A_RANGE,
    Cloud,
    Problem,
    as_cloud,
    floating_dtype,
    pose,
)
from ndsparse._run import staged

_MOST_EDGES = np.iinfo(np.int32).max - 1
# Outside a trace, the first search has room for this many edges from each point.
_LIKELY_DEGREE = 32
_DOUBTS = (
    TOO_WIDE_A_RANGE,
    "a neighbour is farther than the width of this skewed box, so a nearer image may have been "
    "missed: lower k, or give the box with shorter vectors",
)


def _clouds(points: Any, others: Any, masks: Any, groups: Any) -> tuple[Cloud, Cloud | None]:
    if others is None and not (masks[1] is None and groups[1] is None):
        raise ValueError("other_mask= and other_groups= describe `others`, which was not given")
    columns = None if others is None else as_cloud(others, masks[1], groups[1])
    return as_cloud(points, masks[0], groups[0]), columns


def _graph(indices: Any, indptr: Any, ok: Any, columns: int, dtype: Any) -> BCSR:
    indptr = depending_on(ok, indptr)
    is_used = jnp.arange(indices.shape[-1], dtype=indptr.dtype) < indptr[..., -1:]
    indices = indices if ok is True else jnp.where(ok, indices, columns)
    buffers = Buffers(is_used.astype(dtype), indices, indptr)
    return BCSR._wrap(buffers, (indptr.shape[-1] - 1, columns))


@staged(at_once=True)
def _search_within(problem: Problem, *, is_one_set: bool, nse: int) -> Any:
    indices, indptr = points_within(problem.search, problem.limit, is_one_set, nse)
    return indices, indptr, indptr[..., -1]


@staged(at_once=True)
def _resized_graph(
    indices: Any, indptr: Any, ok: Any, *, nse: int, columns: int, dtype: Any
) -> BCSR:
    return _graph(resize_axis(indices, indices.ndim - 1, nse, columns), indptr, ok, columns, dtype)


def _indexable(nse: int, what: str) -> int:
    if nse > _MOST_EDGES:
        raise CapacityError(f"{what} holds at most {_MOST_EDGES} edges, and this one needs more")
    return nse


@operation
def radius_graph(
    points: Any,
    radius: Any,
    others: Any = None,
    *,
    box: Any = None,
    nse: int | None = None,
    mask: Any = None,
    groups: Any = None,
    other_mask: Any = None,
    other_groups: Any = None,
) -> BCSR:
    """A matrix of ones that joins each point to all others at a distance of at most `radius`.

    Args:
        points: `(*batch, n, d)`, in 1 to 4 dimensions. They are the rows.
        radius: a number, or one for each batch element. It may be traced.
        others: `(*batch, m, d)`, for the columns. Without them the columns are `points`, and no
            point is its own neighbour.
        box: makes space periodic. One length, `d` lengths, or the box's vectors as the rows of a
            matrix. Matrices may have the batch axes, and then an axis of groups. An axis of
            length `inf` is open. Points may lie outside the box.
        nse: the capacity. By default it is exact. While tracing, all but small graphs need it.
        mask: `(*batch, n)`; a point has no edges where it is false, and may hold anything.
        groups: `(*batch, n)` integers, or a `PackedBatch`. No edge joins two groups.
        other_mask: `mask` for `others`.
        other_groups: `groups` for `others`.

    >>> radius_graph(jnp.array([[0.0], [1.0], [9.5]]), 1.0, box=10).todense().tolist()
    [[0.0, 1.0, 1.0], [1.0, 0.0, 0.0], [1.0, 0.0, 0.0]]
    """
    rows, columns = _clouds(points, others, (mask, other_mask), (groups, other_groups))
    points, others = rows.points, (columns or rows).points
    (n, dimensions), m = points.shape[-2:], others.shape[-2]
    if dimensions > MOST_DIMENSIONS:
        raise ValueError(
            f"radius_graph takes 1 to {MOST_DIMENSIONS} dimensions, got {dimensions}: for more, "
            "use knn_graph"
        )
    problem, is_valid = pose(rows, columns, box, validation.as_values(radius))
    search = functools.partial(_search_within, problem, is_one_set=columns is None)
    bound, ask = n * (m - (columns is None)), None
    if nse is not None:
        room = min(as_capacity(nse), bound)
    elif _jax.is_concrete(problem) or not affordable(bound, n + m):
        room, ask = min(_LIKELY_DEGREE * n, bound, _MOST_EDGES), "pass nse="
    else:
        room = bound
    indices, indptr, counts = search(nse=_indexable(max(room, 1), "radius_graph"))
    if nse is None and _jax.is_concrete(counts) and (needed := largest(counts)) > room:
        # Rounded up, so that the frames of a sequence share one program.
        room = min(1 << _indexable(needed, "radius_graph").bit_length(), _MOST_EDGES)
        indices, indptr, counts = search(nse=room)
    nse, ok = choose_capacity(counts, nse, bound=bound, what="radius_graph", ask=ask)
    dtype = floating_dtype(points, others)
    return _resized_graph(indices, indptr, ok & is_valid, nse=nse, columns=m, dtype=dtype)


@staged(at_once=True)
def _search_nearest(problem: Problem, *, is_one_set: bool, k: int) -> tuple[jax.Array, Any]:
    """The columns of each row, and whether each of `_DOUBTS` is absent."""
    search, n_batch = problem.search, problem.limit.ndim
    if not (k and search.queries.size):
        batch = jax.lax.broadcast_shapes(*(x.shape[:n_batch] for x in search))
        return jnp.zeros((*batch, search.queries.shape[-2], k), np.int32), jnp.ones(2, bool)
    if search.points.shape[-1] > MOST_DIMENSIONS:
        by_tiles = functools.partial(nearest_by_tiles, is_one_set=is_one_set, k=k)
        table, farthest = map_batch(by_tiles, n_batch)(*search[:4])
    else:
        table, farthest = nearest_points(search, is_one_set, k)
    is_short = table[..., -1] == search.points.shape[-2]
    are_resolved = is_short | (farthest >= problem.faintest[..., None])
    return table, jnp.stack([are_resolved.all(), (farthest <= problem.reach).all()])


@staged(at_once=True)
def _table_graph(table: jax.Array, ok: Any, *, is_full: bool, columns: int, dtype: Any) -> BCSR:
    *batch, n, k = table.shape
    indices = table.reshape(*batch, n * k)
    indptr = jnp.broadcast_to(jnp.arange(n + 1, dtype=table.dtype) * k, (*batch, n + 1))
    if not is_full:
        indices, indptr, _ = keep_rows(
            indices, indptr, jnp.ones_like(indices, float), columns=columns
        )
    return _graph(indices, indptr, ok, columns, dtype)


@operation
def knn_graph(
    points: Any,
    k: int,
    others: Any = None,
    *,
    box: Any = None,
    mask: Any = None,
    groups: Any = None,
    other_mask: Any = None,
    other_groups: Any = None,
) -> BCSR:
    """A matrix of ones whose row `i` has the `k` points that are nearest to point `i`.

    Among points at the same distance, the lower index wins. A row is shorter if there are fewer
    candidates. The other arguments are those of `radius_graph`. Without a box there may be any
    number of dimensions; above four, the time follows the number of all pairs.

    >>> knn_graph(jnp.array([[0.0], [1.0], [2.0], [9.0]]), 1).indices.tolist()
    [1, 0, 1, 2]
    """
    if isinstance(k, jax.core.Tracer):
        raise TypeError("k sets a buffer's size, so it must be a Python integer, not a traced one")
    if (k := operator.index(k)) < 0:
        raise ValueError(f"k must not be negative, got {k}")
    rows, columns = _clouds(points, others, (mask, other_mask), (groups, other_groups))
    points, others = rows.points, (columns or rows).points
    problem, ok = pose(rows, columns, box)
    k = min(k, max(others.shape[-2] - (columns is None), 0))
    _indexable(points.shape[-2] * k, "knn_graph")
    table, flags = _search_nearest(problem, is_one_set=columns is None, k=k)
    ok &= require_each(flags, _DOUBTS)
    is_full = all(x.mask is None and x.groups is None for x in (rows, columns or rows))
    dtype = floating_dtype(points, others)
    return _table_graph(table, ok, is_full=is_full, columns=others.shape[-2], dtype=dtype)
