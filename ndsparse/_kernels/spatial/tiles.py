"""The nearest points in many dimensions, where a tree rules out too few: all pairs, in tiles."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ndsparse._kernels.spatial.distances import sum_of_squares

# The pairs in a tile, and the dimensions that one pass over it takes.
_TILE_PAIRS, _DIMENSIONS_AT_ONCE = 2**22, 16


def nearest_by_tiles(
    queries: Any, query_groups: Any, points: Any, groups: Any, *, is_one_set: bool, k: int
) -> tuple[jax.Array, jax.Array]:
    """`nearest_points` in open space, for one batch element.

    It takes differences. A matrix product would be quicker, but cancels the digits that tell close
    points apart, and rounds differently on each back end.
    """
    count, dimensions = points.shape
    step = min(dimensions, _DIMENSIONS_AT_ONCE)
    in_steps = lambda x: jnp.pad(x, ((0, 0), (0, -dimensions % step))).reshape(len(x), -1, step)
    by_step = jnp.moveaxis(in_steps(points), 0, -1)

    def nearest(query: Any) -> tuple[jax.Array, jax.Array]:
        at, group, index = query
        add = lambda total, x: (
            total + sum_of_squares(x[0][i] - x[1][i] for i in range(step)),
            None,
        )
        distances = lax.scan(add, jnp.zeros_like(points[:, 0]), (at, by_step))[0]
        may_join = (groups == group) & (group >= 0) & (jnp.arange(count) != index)
        # Among equal values, top_k takes the first.
        best, columns = lax.top_k(jnp.where(may_join, -distances, -np.inf), k)
        is_found = best > -np.inf
        return jnp.sort(jnp.where(is_found, columns, count)), (-best).max(where=is_found, initial=0)

    indices = jnp.arange(len(queries)) if is_one_set else jnp.full(len(queries), -1)
    rows = max(_TILE_PAIRS // count, 1)
    return lax.map(nearest, (in_steps(queries), query_groups, indices), batch_size=rows)
