"""Taking rows and, within them, only some columns, at the cost of the entries in those rows."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import coo
from ndsparse._core.bcsr import BCSR
from ndsparse._core.capacity import choose_capacity
from ndsparse._kernels.structure.coordinates import unravel_coordinates
from ndsparse._kernels.structure.matches import count_matches, list_matches
from ndsparse._kernels.structure.runs import Runs
from ndsparse._kernels.structure.sort import sort_entries
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common import entries
from ndsparse._ops.common.resize import structure_of
from ndsparse._ops.common.rows import find_rows, most_repeats
from ndsparse._ops.common.runs import checked_slots, require_countable
from ndsparse._run import staged

# For some sparse axes, counted among those: the coordinates to keep, in an array of any shape.
Lists = dict[int, Any]


def _for_kernel(a: SparseArray, lists: Lists) -> tuple[jax.Array, Lists]:
    """The buffer that holds the coordinates, and the lists by its columns."""
    return (a.indices[..., None], {0: lists[1]}) if isinstance(a, BCSR) else (a.indices, lists)


@staged
def _count(a: SparseArray, leading: Sequence[Any], lists: Lists) -> Any:
    starts, lengths = find_rows(a, leading)
    ascending, sources = {}, {}
    for axis, x in lists.items():
        listed = x.reshape(x.size, 1).astype(a.indices.dtype)
        ordered, sources[axis] = sort_entries(listed, (a._sparse_shape[axis],), (0,), 1)
        ascending[axis] = ordered[:, 0]
    indices, by_column = _for_kernel(a, ascending)
    runs = Runs.of(starts, count_matches(indices, starts, lengths, by_column))
    return runs, lengths, ascending, sources


@staged
def _copy(
    a: SparseArray, counted: Any, ok: Any, *, nse: int, depth: int, shapes: Any
) -> SparseArray:
    """`shapes` has the axes that the leading indices make, then those of each other sparse axis."""
    runs, lengths, ascending, sources = counted
    slots, (indices, by_column) = checked_slots(runs, ok, nse), _for_kernel(a, ascending)
    position, places = list_matches(indices, runs.starts, lengths, by_column, runs.offsets, nse)
    place_of = dict(zip(ascending, jnp.unstack(places, axis=-1), strict=True))
    columns = unravel_coordinates(slots.run, shapes[0])
    for axis, shape in enumerate(shapes[1:], depth):
        if axis in place_of:
            number = take_entries(sources[axis][(None,) * a.n_batch], place_of[axis])
            columns += unravel_coordinates(number, shape)
        else:
            columns.append(take_entries(a.indices, position)[..., axis])
    extents = sum(shapes, ())
    listed = entries.pack(columns, slots.used, extents)
    result = coo(take_entries(a.data, position), listed, extents, a._fill)
    axes = tuple(range(len(extents)))
    ordered, source = sort_entries(listed, extents, axes, len(axes))
    return entries.like(a, result._replace(data=take_entries(result.data, source), indices=ordered))


def _most_matches(a: SparseArray, depth: int, lists: Lists) -> int:
    """A bound on the result's entries in one row, where `depth` sparse axes name the rows."""
    free = [n for axis, n in enumerate(a._sparse_shape[depth:], depth) if axis not in lists]
    return min(a.nse, math.prod(free)) * math.prod(x.size for x in lists.values())


def take_matching(
    a: SparseArray, leading: Sequence[Any], lists: Lists, nse: int | None
) -> SparseArray:
    """`take_rows`, with each later sparse axis in `lists` indexed by its own array.

    An index outside its axis selects absent cells. The matches of a row must fit the index type.
    """
    depth, query_shape = len(leading), jax.lax.broadcast_shapes(*(x.shape for x in leading))
    later = enumerate(a._sparse_shape[depth:], depth)
    shapes = (query_shape, *(lists[axis].shape if axis in lists else (n,) for axis, n in later))
    counted = _count(structure_of(a), leading, lists)
    total, bound = counted[0].total, math.prod(query_shape) * _most_matches(a, depth, lists)
    if not _jax.is_concrete(total):
        repeats = [most_repeats([x], [a._sparse_shape[axis]]) for axis, x in lists.items()]
        bound = min(bound, a.nse * most_repeats(leading, a._sparse_shape) * math.prod(repeats))
    require_countable(total, "this selection")
    nse, ok = choose_capacity(total, nse, bound=bound, what="this selection")
    return _copy(a, counted, ok, nse=nse, depth=depth, shapes=shapes)
