"""Taking rows, or more generally the entries that have given leading coordinates.

In canonical order those lie side by side. So each function here finds runs of entries, chooses a
capacity for their total, and copies them, at a cost that follows the entries taken.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import coo
from ndsparse._core.bcsr import BCSR
from ndsparse._core.capacity import choose_capacity
from ndsparse._core.checks import depending_on
from ndsparse._core.storage import Buffers
from ndsparse._kernels.structure.compressed import count_picked
from ndsparse._kernels.structure.coordinates import (
    Extents,
    in_range,
    pad_unless,
    unravel_coordinates,
)
from ndsparse._kernels.structure.fused import pick_values
from ndsparse._kernels.structure.runs import Runs
from ndsparse._kernels.structure.search import count_preceding
from ndsparse._kernels.structure.take import take_entries
from ndsparse._kernels.structure.take_runs import take_runs
from ndsparse._ops.common import entries
from ndsparse._ops.common.resize import structure_of
from ndsparse._ops.common.runs import capacity_for_runs, checked_slots, find_runs
from ndsparse._run import staged
from ndsparse._run.replay import decide

_capacity_for_rows = functools.partial(
    capacity_for_runs,
    what="this selection",
    ask="use ndsparse.take(A, indices, axis, nse=...) or A.at[key].get(nse=...)",
)


def clamped(indices: Sequence[Any], sizes: Sequence[int]) -> Sequence[jax.Array]:
    """The nearest cells inside the shape."""
    return jnp.broadcast_arrays(
        *(jnp.clip(x, 0, n - 1) for x, n in zip(indices, sizes, strict=True))
    )


def require_in_range(index: np.ndarray, axis: int, size: int) -> None:
    for extreme in (index.min(), index.max()) if index.size > 2 else index.flat:
        if not -size <= int(extreme) < size:
            raise IndexError(f"index {extreme} is out of range for axis {axis} of size {size}")


def _extremes(index: jax.Array) -> jax.Array:
    """All that `require_in_range` needs of an index array."""
    return jnp.stack([index.min(initial=0), index.max(initial=0)])


read_extremes = staged(_extremes, for_host=True)


def most_repeats(indices: Sequence[Any], sizes: Sequence[int]) -> int:
    """How often indices that broadcast can name one cell."""
    if not _jax.is_concrete(indices):
        return math.prod(np.broadcast_shapes(*(x.shape for x in indices)))
    columns = [_jax.to_host(x) % max(n, 1) for x, n in zip(indices, sizes, strict=False)]
    cells = np.stack([x.ravel() for x in np.broadcast_arrays(*columns)], -1)
    along = 0 if len(columns) > 1 else None
    return int(np.unique(cells, return_counts=True, axis=along)[1].max(initial=0))


def _bound_for_rows(a: SparseArray, indices: Sequence[Any], total: Any, nse: int | None) -> int:
    queries = math.prod(np.broadcast_shapes(*(x.shape for x in indices)))
    bound = queries * min(a.nse, math.prod(a._sparse_shape[len(indices) :]))
    if nse is not None or _jax.is_concrete(total):
        return bound
    return min(bound, a.nse * most_repeats(indices, a._sparse_shape))


def find_rows(a: SparseArray, indices: Sequence[Any]) -> Sequence[jax.Array]:
    """The start and length of each row that `indices` name. One outside the shape is empty."""
    extents = a._sparse_shape[: len(indices)]
    queries = jnp.stack([x.ravel() for x in jnp.broadcast_arrays(*indices)], -1)
    starts, lengths = find_runs(a, queries[(None,) * a.n_batch])
    return starts, jnp.where(in_range(queries, extents), lengths, 0)


_find_rows = staged(lambda a, indices: Runs.of(*find_rows(a, indices)))


@staged
def _copy_rows(
    a: SparseArray, runs: Runs, ok: Any, *, nse: int, depth: int, query_shape: Extents
) -> SparseArray:
    slots, extents = checked_slots(runs, ok, nse), (*query_shape, *a._sparse_shape[depth:])
    if not extents:
        return entries.whole(entries.values_at(a, slots.position).squeeze(a.n_batch), a.n_batch)
    found = take_entries(a.indices, slots.position)
    if isinstance(a, BCSR):
        remaining = [found] if depth == 1 else []
    else:
        remaining = list(jnp.unstack(found[..., depth:], axis=-1))
    columns = [*unravel_coordinates(slots.run, query_shape), *remaining]
    data = take_entries(a.data, slots.position)
    return entries.like(a, coo(data, entries.pack(columns, slots.used, extents), extents, a._fill))


@staged
def _read_cells(a: SparseArray, indices: Sequence[Any], *, query_shape: Extents) -> SparseArray:
    """With an index for every sparse axis, each query finds one entry at most."""
    runs, nse = _find_rows(a, indices), math.prod(query_shape)
    return _copy_rows(a, runs, True, nse=nse, depth=len(indices), query_shape=query_shape)


@staged
def _dense_cells(a: SparseArray, indices: Sequence[Any], *, shape: Extents) -> jax.Array:
    starts, lengths = find_rows(a, indices)
    return entries.values_at(a, jnp.where(lengths > 0, starts, a.nse)).reshape(shape)


def take_rows(a: SparseArray, indices: Sequence[Any], nse: int | None) -> SparseArray:
    """Index the leading sparse axes by arrays that broadcast, counted from the start."""
    query_shape = jax.lax.broadcast_shapes(*(x.shape for x in indices))
    queries, rest = math.prod(query_shape), a._sparse_shape[len(indices) :]
    if not rest:
        cells = _read_cells(a, indices, query_shape=query_shape)
        if _jax.is_concrete(cells.data):
            return cells
        # If `todense` follows, the compiler drops the list of the entries that were found.
        dense = functools.partial(_dense_cells, a._alias(), indices, shape=cells.shape)
        return cells._with_dense_form(dense)
    runs = _find_rows(structure_of(a), indices)
    bound = _bound_for_rows(a, indices, runs.total, nse)
    nse, ok = _capacity_for_rows(runs.total, nse, bound=bound, inputs=a.nse + queries)
    return _copy_rows(a, runs, ok, nse=nse, depth=len(indices), query_shape=query_shape)


@staged
def _find_window(a: SparseArray, starts: Any, *, rows: int) -> tuple[jax.Array, Runs]:
    first = jnp.asarray(starts[a.n_batch]).astype(a.indices.dtype)
    ends = jnp.stack([first, first + rows])[(None,) * a.n_batch]
    if isinstance(a, BCSR):
        bounds = take_entries(a.indptr, ends)
    else:
        bounds = count_preceding(a.indices, ends[..., None], a._sparse_shape)
    return first, Runs.of(bounds[..., :1], jnp.diff(bounds))


@staged
def _copy_window(
    a: SparseArray, first: Any, runs: Runs, ok: Any, *, rows: int, nse: int
) -> SparseArray:
    runs = jax.tree.map(functools.partial(depending_on, ok), runs)
    extents = (rows, *a._sparse_shape[1:])
    data, indices = take_runs(a.data, runs, nse), take_runs(a.indices, runs, nse)
    if not isinstance(a, BCSR):
        indices = pad_unless(runs.slots(nse).used, indices.at[..., 0].add(-first), extents)
        return coo(data, indices, extents, a._fill)
    indptr = jax.lax.dynamic_slice_in_dim(a.indptr, first, rows + 1, -1) - runs.starts
    return BCSR._wrap(Buffers(data, indices, depending_on(ok, indptr), a._fill), extents)


def take_row_window(a: SparseArray, starts: Any, rows: int, nse: int | None = None) -> SparseArray:
    """Consecutive indices of the first sparse axis: one run, however many rows it spans.

    `starts` has a number for each axis, of which only that axis's counts.
    """
    first, runs = _find_window(structure_of(a), starts, rows=rows)
    bound = min(a.nse, rows * math.prod(a._sparse_shape[1:]))
    nse, ok = choose_capacity(runs.total, nse, bound=bound, what="this selection")
    return _copy_window(a, first, runs, ok, rows=rows, nse=nse)


@staged
def _pick_rows(indices: Any, indptr: Any, data: Any, rows: Any, *, columns: int, nse: int) -> Any:
    rows = rows.astype(indices.dtype)[(None,) * (indptr.ndim - 1)]
    return pick_values(indices, indptr, rows, data, columns=columns, nse=nse)


@staged
def _count_picked(indptr: jax.Array, rows: jax.Array) -> jax.Array:
    return count_picked(indptr, rows.astype(indptr.dtype))


@staged(for_host=True)
def _outlier_and_count(indptr: jax.Array, rows: jax.Array) -> jax.Array:
    """A row that is out of range, or else zero; and the most entries. The host waits only once."""
    least, most = _extremes(rows.astype(jnp.promote_types(rows.dtype, np.int32)))
    height = indptr.shape[-1] - 1
    outlier = jnp.where(least < -height, least, jnp.where(most >= height, most, 0))
    return jnp.stack([outlier, _count_picked(indptr, rows).max(initial=0)])


def _count_in_numpy(pointers: np.ndarray, chosen: np.ndarray) -> int:
    """NumPy reads a CPU's buffers in place, in less time than a program takes to change threads."""
    require_in_range(chosen, pointers.ndim - 1, pointers.shape[-1] - 1)
    chosen = chosen.astype(np.intp)
    lengths = pointers[..., 1:].take(chosen, -1) - pointers[..., :-1].take(chosen, -1)
    return int(lengths.sum(-1, np.int64).max(initial=0))


def _checked_count(indptr: Any, rows: Any) -> Any:
    """The entries in `rows`, of each batch element or the fullest. Concrete rows must fit."""
    if _jax.is_concrete(indptr, rows) and jax.default_backend() == "cpu":
        return np.int64(decide(_count_in_numpy, indptr, rows))
    axis, height = indptr.ndim - 1, indptr.shape[-1] - 1
    is_too_wide = isinstance(rows, np.ndarray) and rows.dtype.itemsize > indptr.dtype.itemsize
    if _jax.is_concrete(rows) and (is_too_wide or not _jax.is_concrete(indptr)):
        require_in_range(_jax.to_host(rows), axis, height)
    if not _jax.is_concrete(indptr, rows):
        return _count_picked(indptr, rows)
    both = _outlier_and_count(indptr, rows)
    require_in_range(both[:1], axis, height)
    return both[1].astype(indptr.dtype)


def take_compressed_rows(a: SparseArray, rows: Any, nse: int | None) -> BCSR:
    """`take_rows` for BCSR and one vector of rows, through the kernel that fuses its steps.

    Mini-batches do this often and it is quick, so every Python step counts.
    """
    data, indices, indptr, fill, _ = a._buffers
    columns = a._sparse_shape[1]
    total = _checked_count(indptr, rows)
    if nse is None and isinstance(total, np.ndarray | np.integer):
        nse, ok = int(total.max(initial=0)), True
    else:
        bound = _bound_for_rows(a, [rows], total, nse)
        nse, ok = _capacity_for_rows(total, nse, bound=bound, inputs=a.nse + len(rows))
    if (nse + 1).bit_length() >= 8 * indices.dtype.itemsize:
        raise ValueError(f"this selection has more entries than {indices.dtype} indices can count")
    rows = depending_on(ok, rows)
    indices, indptr, data = _pick_rows(indices, indptr, data, rows, columns=columns, nse=nse)
    return BCSR._wrap(Buffers(data, indices, indptr, fill), (len(rows), columns))
