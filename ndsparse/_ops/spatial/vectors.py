"""The vectors along the edges of a graph of points."""

from typing import Any

import jax
import jax.numpy as jnp

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.checks import depending_on, require_each
from ndsparse._core.operation import operation
from ndsparse._core.pattern import Pattern
from ndsparse._kernels.kernel import accumulator_dtype
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common import entries
from ndsparse._ops.common.resize import resize, resize_axis, structure_of
from ndsparse._ops.elementwise.sites import sites_of
from ndsparse._ops.shape.patterns import dummy_array
from ndsparse._ops.shape.reshape import with_rank
from ndsparse._ops.spatial.boxes import INVALID_BOX, Box, as_box
from ndsparse._ops.spatial.clouds import as_cloud, as_points, floating_dtype
from ndsparse._run import staged

_FAULTS = (INVALID_BOX, "a group is negative or has no box: count from 0")


@staged
def _vectors(a: SparseArray, points: Any, others: Any, box: Any, groups: Any) -> Any:
    dtype = floating_dtype(points, others)
    rows, columns = entries.coordinates(a)
    lifted = lambda x: with_rank(jnp.asarray(x, accumulator_dtype(dtype)), a.n_batch + 2)
    vectors = take_entries(lifted(others), columns) - take_entries(lifted(points), rows)
    if box is None:
        return vectors.astype(dtype), None
    boxes = own = Box.of(box, vectors, a.n_batch, groups is not None)
    has_box: Any = True
    if boxes.size > 1:
        groups = take_entries(with_rank(jnp.asarray(groups), a.n_batch + 1), rows)
        own, has_box = boxes.of_groups(groups), ((groups >= 0) & (groups < boxes.size)).all()
    nearest = own.nearest_images(vectors, may_be_skewed=box.ndim >= 2)
    return nearest.astype(dtype), jnp.stack([boxes.is_valid.all(), has_box])


@staged
def _first_slots(vectors: jax.Array, ok: Any, *, nse: int) -> jax.Array:
    return depending_on(ok, resize_axis(vectors, vectors.ndim - 2, nse))


@operation
def edge_vectors(
    graph: SparseArray | Pattern,
    points: Any,
    others: Any = None,
    *,
    box: Any = None,
    groups: Any = None,
) -> SparseArray:
    """For each entry `(i, j)` of `graph`, the vector from `points[i]` to `others[j]`.

    In a box, it goes to the nearest image. The result lies on the index buffers of `graph`, with
    the vectors along a dense axis, and has derivatives of any order for the points and the box. The
    arguments are those of `radius_graph`; `groups` only choose among boxes.

    >>> import ndsparse
    >>> points = jnp.array([[0.0], [9.5]])
    >>> edge_vectors(ndsparse.radius_graph(points, 1.0, box=10), points, box=10).data.tolist()
    [[-0.5], [0.5]]
    """
    points, _, groups = as_cloud(points, None, groups)
    others, a = points if others is None else as_points(others), dummy_array(graph)
    extents, dimensions = (points.shape[-2], others.shape[-2]), points.shape[-1]
    if a._sparse_shape != extents or others.shape[-1] != dimensions:
        raise ValueError(
            f"a graph whose sparse axes are {a._sparse_shape} does not fit points of shapes "
            f"{points.shape} and {others.shape}"
        )
    batch = jax.lax.broadcast_shapes(a._batch_shape, points.shape[:-2], others.shape[:-2])
    box = as_box(box, dimensions, len(batch) + (groups is not None))
    a = sites_of(graph, (*batch, *extents, dimensions), 1)
    sites = structure_of(a)
    if box is not None and not _jax.is_tracing():
        # Each frame has a capacity of its own, and this arithmetic would compile for every one.
        sites = resize(sites, True, nse=1 << a.nse.bit_length())
    vectors, flags = _vectors(sites, points, others, box, groups)
    ok = True if flags is None else require_each(flags, _FAULTS)
    return a._replace(data=_first_slots(vectors, ok, nse=a.nse))
