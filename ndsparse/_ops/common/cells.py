"""Finding many cells among the entries of an array."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._kernels.structure.coordinates import in_range
from ndsparse._kernels.structure.search import count_preceding
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common import entries


def find_stretches(x: SparseArray, columns: Sequence[jax.Array], length: int) -> jax.Array:
    """The positions in `x` of `length` cells along its last sparse axis, from each given cell on.

    `columns` has coordinates `(*batch, *shape)` for each sparse axis. They broadcast, and may lie
    outside. The result is `(*batch, *shape, length)`, with `x.nse` for absent cells. A stretch
    takes one search, since its entries lie side by side.
    """
    extents, indices = x._sparse_shape, entries.to_bcoo(x).indices.astype(columns[0].dtype)
    cells = jnp.stack(jnp.broadcast_arrays(*columns), -1)
    shape = cells.shape[x.n_batch : -1]
    cells = cells.reshape(*cells.shape[: x.n_batch], math.prod(shape), len(extents))
    along_last = lambda cells, step: cells + step * np.eye(cells.shape[-1], dtype=cells.dtype)[-1]
    are_inside = [in_range(along_last(cells, step), extents) for step in range(length)]
    if math.prod(extents) + length < np.iinfo(indices.dtype).max:
        # One number for each cell makes the queries smaller and the search quicker.
        zero = jnp.zeros((), indices.dtype)
        number = lambda cells: entries.ravel_coordinates(jnp.unstack(cells, axis=-1), extents, zero)
        indices, cells = number(indices), number(cells)[..., None]
        extents = (math.prod(extents),)
        indices = entries.pack([indices], entries.stored_mask(x), extents)
    position, found = count_preceding(indices, cells, extents), []
    for step, is_inside in enumerate(are_inside):
        is_there = (take_entries(indices, position) == along_last(cells, step)).all(-1)
        found.append(jnp.where(is_there & is_inside, jnp.minimum(position, x.nse), x.nse))
        position += is_there
    return jnp.stack(found, -1).reshape(*position.shape[:-1], *shape, length)
