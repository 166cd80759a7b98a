"""Indexing several sparse axes in one pass, as `A[np.ix_(i, j)]` does.

Looking up every cell would cost the cells. One axis after another would cost the entries, but while
tracing the first step would need room for the whole array.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.validation import index_dtype_for
from ndsparse._ops.common.axes import is_sparse_axis
from ndsparse._ops.common.matching import take_matching
from ndsparse._ops.common.rows import take_row_window, take_rows
from ndsparse._ops.indexing.keys import QUERIES, Selection
from ndsparse._ops.shape.transpose import permute


class Part(NamedTuple):
    """Indices that vary together, by axis, and the names of the result's axes that they make."""

    arrays: dict[int, Any]
    names: list[Any]


def _groups(selection: Selection) -> list[Part]:
    arrays = {axis: x for axis, x in selection.arrays.items() if x.ndim}
    selection = selection._replace(arrays=arrays)
    return [
        Part(selection.group_arrays(group), [(QUERIES, i) for i in group.query_axes])
        for group in (selection.groups if arrays else ())
    ]


def parts_of(a: SparseArray, selection: Selection, nse: int | None) -> list[Part]:
    """What to index by in one pass, with the part that names the rows first; or else nothing.

    Integers and slices join in where that lets `nse` bound every step of a traced result.
    """
    is_bounded = nse is not None and not _jax.is_concrete(a._base.indices, selection.arrays)
    if not is_bounded and sum(x.ndim > 0 for x in selection.arrays.values()) < 2:
        return []
    parts = _groups(selection)
    if 0 in selection.shape or not all(is_sparse_axis(a, i) for x in parts for i in x.arrays):
        return []
    windows, first = selection.windows, a.n_batch
    cut = [i for i in windows if is_sparse_axis(a, i) and windows[i] != range(a.shape[i])]
    if is_bounded := is_bounded and (first in cut or first in selection.arrays):
        picks = [i for i, x in selection.arrays.items() if is_sparse_axis(a, i) and not x.ndim]
        if cut == [first] and windows[first].step == 1 and not (parts or picks):
            return [Part({first: windows[first]}, [first])]
        parts += [Part({i: selection.arrays[i]}, []) for i in picks]
        for axis in cut:
            if len(window := windows[axis]) > a.nse:
                return []
            listed = np.arange(
                window.start, window.stop, window.step, dtype=index_dtype_for(a.shape)
            )
            parts.append(Part({axis: listed}, [axis]))
    parts.sort(key=lambda part: (len(part.arrays) == 1, min(part.arrays)))
    if len(parts) < (1 if is_bounded else 2) or any(len(x.arrays) > 1 for x in parts[1:]):
        return []
    indexed = {axis for part in parts for axis in part.arrays}
    free = [size for axis, size in enumerate(a._sparse_shape, first) if axis not in indexed]
    n_listed = math.prod(x.size for part in parts[1:] for x in part.arrays.values())
    can_count_a_row = min(a.nse, math.prod(free)) * n_listed < 2**31 - 1
    return parts if can_count_a_row and (free or any(part.names for part in parts)) else []


def take_parts(
    a: SparseArray, names: list[Any], parts: list[Part], nse: int | None
) -> tuple[SparseArray, list[Any]]:
    """The selection and the names of its axes. Those of `a` have `names`, by which `parts` go."""
    (leading, made), first = parts[0], a.n_batch
    if isinstance(window := leading.get(names[first]), range):
        starts = np.full(a.ndim, window.start, index_dtype_for(a.shape))
        return take_row_window(a, starts, len(window), nse), names
    later = [name for name in names[first:] if name not in leading]
    a = permute(a, [names.index(name) for name in (*names[:first], *leading, *later)])
    others = {axis: (x, part.names) for part in parts[1:] for axis, x in part.arrays.items()}
    lists = {len(leading) + later.index(axis): x for axis, (x, _) in others.items()}
    rows = list(leading.values())
    result = take_matching(a, rows, lists, nse) if lists else take_rows(a, rows, nse)
    renamed = [new for name in later for new in (others[name][1] if name in others else [name])]
    return result, [*names[:first], *made, *renamed]
