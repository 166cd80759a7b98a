"""The neighbours of points in a few dimensions, through a tree of bounding boxes.

The squared distance from `q` to `p` is the least sum of `((q - p) + shift) ** 2` over the periodic
images. It is rounded step by step in that order, so it is symmetric and the same on every back end.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ndsparse._kernels.kernel import Kernel, Spec
from ndsparse._kernels.spatial import portable

# As in csrc/common/point_tree.h and neighbours.h.
MOST_DIMENSIONS, IMAGES_AT_ONCE = 4, 32


class Search(NamedTuple):
    """Each field starts with the batch axes. Only points of one group are neighbours."""

    # `(n, d)` in float32 or float64, and `(n,)` in int32. A negative group masks its point.
    # A pair whose squared distance overflows is never found. A GPU is quickest if the largest
    # coordinate is just under `2 ** (maxexp // 2 - 6)`.
    queries: jax.Array
    query_groups: jax.Array
    points: jax.Array
    groups: jax.Array
    # `(boxes, d, images)`, with one box or one for each group. The first image is zero, and
    # infinite ones fill their number up to a multiple of `IMAGES_AT_ONCE`, unless it is one.
    shifts: jax.Array
    # `(boxes,)`: an image at a lower squared distance is the nearest.
    surely_nearest: jax.Array


def _workspace(
    elements: int, queries: Spec, _: Spec, points: Spec, *__: Spec, **params: Any
) -> int:
    """A GPU's trees with the keys that order them; and for a radius, the rows that wait."""
    point_bytes, nse = 4 * points.dtype.itemsize + 8, params.get("nse", 0)
    counts = [len(points), len(queries)] if nse and not params["is_one_set"] else [len(points)]
    lanes = lambda count: count + count // 31 + 32 * (count.bit_length() // 5 + 3)
    trees = sum(2 * lanes(count) * point_bytes + 33 * count for count in counts)
    return 2**16 + elements * (trees + 8 * (nse + len(queries) + 1))


def _row_types(queries: Spec, *_: Spec, is_one_set: bool, nse: int) -> list[Spec]:
    return [Spec((nse,), np.int32), Spec((len(queries) + 1,), np.int32)]


def _table_types(queries: Spec, *_: Spec, is_one_set: bool, k: int) -> list[Spec]:
    return [Spec((len(queries), k), np.int32), Spec((len(queries),), queries.dtype)]


_kernel = functools.partial(Kernel, gpu_workspace=_workspace)
_within = _kernel("points_within", portable.points_within, _row_types)
_nearest = _kernel("nearest_points", portable.nearest_points, _table_types)


def points_within(search: Search, limit: Any, is_one_set: bool, nse: int) -> Sequence[jax.Array]:
    """The `indices` and `indptr` of the pairs whose squared distance is at most `limit (*batch,)`.

    With `is_one_set`, the queries are the points, and none is its own neighbour. If the pairs
    exceed `nse`, `indices` is all padding, and `indptr` still counts them, up to int32's limit.
    """
    return _within(*search, limit, n_batch=limit.ndim, is_one_set=is_one_set, nse=nse)


def nearest_points(search: Search, is_one_set: bool, k: int) -> Sequence[jax.Array]:
    """The `k` nearest to each query, of which ties go to the lower index.

    Returns:
        `columns (*batch, n, k)` in ascending order, padded with the number of points; and the
        squared distance `(*batch, n)` of the farthest.
    """
    return _nearest(*search, n_batch=search.groups.ndim - 1, is_one_set=is_one_set, k=k)
