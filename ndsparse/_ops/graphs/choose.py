"""From the numbers of some graphs to a mini-batch, and the capacities that this takes."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core import validation
from ndsparse._core.bcsr import BCSR
from ndsparse._core.capacity import ReportedCapacity, affordable, as_capacity
from ndsparse._core.errors import CapacityError
from ndsparse._kernels.check import Limit, within_limits
from ndsparse._kernels.structure.choose_blocks import choose_blocks
from ndsparse._kernels.structure.take import take_entries
from ndsparse._kernels.structure.take_runs import take_runs
from ndsparse._ops.graphs import blocks
from ndsparse._ops.graphs.blocks import Capacity, Choice
from ndsparse._run import staged

_UNITS = ("rows", "columns", "entries")


class Boundaries(NamedTuple):
    """Where each graph starts, and the last one ends."""

    rows: Any
    columns: Any
    indptr: Any

    def sizes_on_host(self, ids: np.ndarray) -> np.ndarray:
        """`(3, len(ids))`: the rows, columns and entries of those graphs."""
        ends = np.stack([ids, ids + 1])
        rows, columns = _jax.to_host(self.rows)[ends], _jax.to_host(self.columns)[ends]
        bounds = np.stack([rows, columns, _jax.to_host(self.indptr)[rows]]).astype(np.int64)
        return bounds[:, 1] - bounds[:, 0]


def overflow_message(what: str, axis: int, capacity: int) -> str:
    name = Capacity._fields[axis]
    return f"{what} needs {{}} {_UNITS[axis]}, but {name}={capacity}: pass a larger {name}"


def fit_capacity(asked: Sequence[int | None], needed: Any, what: str) -> Capacity:
    """The rows, columns and entries that were asked for; where None, those that are needed."""
    sizes = []
    for axis, (size, n) in enumerate(zip(asked, needed, strict=True)):
        sizes.append(int(n) if size is None else as_capacity(size))
        if n > sizes[axis]:
            raise CapacityError(overflow_message(what, axis, sizes[axis]).format(n))
    return Capacity(*sizes)


def checkable(asked: Sequence[Any], bounds: Sequence[int]) -> Capacity:
    """Capacities for the running program to check, where the need may be as high as `bounds`."""
    capacity = Capacity(*map(as_capacity, asked))
    for name, size, bound in zip(Capacity._fields, capacity, bounds, strict=True):
        if size == 0 < bound:
            # The compiler would drop a check that only empty buffers depend on.
            raise CapacityError(f"{name}=0 cannot be checked while tracing: pass a larger {name}")
    return capacity


def fit_counts(
    asked: Sequence[int | None], counts: Sequence[Any], bounds: Sequence[int], what: str
) -> tuple[Capacity, Any]:
    """`fit_capacity` and its flag, for counts that may be traced; those default to `bounds`."""
    sizes, needed, limits = list(asked), list(counts), []
    if isinstance(nse := asked[2], ReportedCapacity):
        ok, others = nse.holds(counts[2], bounds[2]), (*counts[:2], 0)
        capacity, fits = fit_counts((*asked[:2], int(nse)), others, (*bounds[:2], 0), what)
        return capacity, ok & fits
    for axis, (size, count, bound) in enumerate(zip(asked, counts, bounds, strict=True)):
        if not _jax.is_concrete(count):
            sizes[axis] = most = bound if size is None else as_capacity(size)
            needed[axis] = 0
            if most < bound:
                limits.append(Limit(count, most, overflow_message(what, axis, most)))
    capacity = fit_capacity(sizes, needed, what)
    return (checkable(capacity, bounds), within_limits(limits)) if limits else (capacity, True)


def fit_largest(
    boundaries: Boundaries, asked: Sequence[Any], whole: Capacity
) -> tuple[Capacity, Any]:
    """`fit_counts` for room that holds any one graph."""
    count, what = len(boundaries.rows) - 1, "the largest graph"
    if _jax.is_concrete(boundaries):
        needed = boundaries.sizes_on_host(np.arange(count)).max(1, initial=0)
        return fit_counts(asked, needed, whole, what)
    if asked[0] is None:
        raise CapacityError(f"the size of {what} is unknown while tracing: pass shape=")
    bound = min(whole.nse, asked[0] * asked[1])
    if asked[2] is None and not affordable(count * bound, whole.nse):
        raise CapacityError(f"the entries of {what} are unknown while tracing: pass nse=")
    rows, columns, indptr = boundaries
    starts = rows, columns, take_entries(indptr, rows)
    largest = [jnp.diff(x).max(initial=0) for x in starts]
    return fit_counts(asked, largest, whole._replace(nse=bound), what)


def columns_for(rows: int | None, columns: int | None, is_square: bool) -> int | None:
    if is_square and columns not in (None, rows):
        raise ValueError(f"these graphs are square, so rows={rows} sets the columns: drop columns=")
    return rows if is_square else columns


def checked_ids(ids: Any, where: Any, count: int) -> tuple[Any, Any]:
    """`ids` and `where` as vectors. Concrete ones are in range, and counted from the start."""
    ids = validation.as_buffer(ids)
    if ids.size and not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"ids must be integers, got {ids.dtype}; for a mask, use np.flatnonzero")
    if ids.ndim != 1:
        raise ValueError(f"ids must be a vector, got shape {ids.shape}: map over the other axes")
    where = np.ones(ids.shape, bool) if where is None else validation.as_buffer(where)
    if where.shape != ids.shape or where.dtype != bool:
        raise ValueError(f"where must be {len(ids)} booleans, got {where.dtype}{list(where.shape)}")
    dtype = validation.index_dtype_for([count], ids.dtype if ids.size else np.int32)
    if not _jax.is_concrete(ids, where):
        return validation.as_indices(ids, dtype, "id"), where
    ids = np.where(where, _jax.to_host(ids), 0)
    if (outside := _jax.to_host(where) & ((ids < -count) | (ids >= count))).any():
        raise IndexError(f"id {ids[outside][0]} is out of range for {count} graphs")
    ids = ids.astype(dtype)
    return np.where(ids < 0, ids + count, ids), _jax.to_host(where)


@staged(at_once=True)
def count_entries(boundaries: Boundaries, ids: jax.Array, where: jax.Array) -> jax.Array:
    return jnp.where(where, jnp.diff(boundaries.indptr[boundaries.rows])[ids], 0).sum()


def capacity_for(boundaries: Boundaries, batches: int | Sequence[Any], repeats: bool) -> Capacity:
    count = len(boundaries.rows) - 1
    if np.iterable(batches):
        chosen = (checked_ids(ids, None, count)[0] for ids in batches)
        totals = [boundaries.sizes_on_host(ids).sum(1) for ids in chosen]
    elif (length := operator.index(batches)) < 0:  # type: ignore[arg-type]
        raise ValueError(f"a batch size must not be negative, got {length}")
    else:
        descending = np.sort(boundaries.sizes_on_host(np.arange(count)))[:, ::-1]
        totals = [length * descending[:, :1].sum(1) if repeats else descending[:, :length].sum(1)]
    # A capacity of zero cannot be checked while tracing.
    return Capacity(*np.max([(1, 1, 1), *totals], axis=0).tolist())


@staged
def take_graphs(
    matrix: BCSR,
    starts: tuple[jax.Array, jax.Array | None],
    ids: jax.Array,
    where: jax.Array,
    features: tuple[Any, Any],
    *,
    capacity: Capacity,
    check: bool,
) -> tuple[BCSR, tuple[jax.Array, jax.Array | None], tuple[Any, Any]]:
    """The matrix of a mini-batch, with the `starts` and `features` of its rows and its columns."""
    rows, columns = starts
    # The columns of square graphs overflow with their rows, and have no argument of their own.
    axes = (0, 0, 2) if columns is None else (0, 1, 2)
    messages = (
        f"{{}} of the ids are out of range for {len(rows) - 1} graphs",
        *(overflow_message("this mini-batch", axis, capacity[axis]) for axis in axes),
    )
    boundaries = rows, rows if columns is None else columns, matrix.indptr
    choice = Choice(
        *choose_blocks(ids, where, boundaries, tuple(capacity) if check else (), messages)
    )
    if columns is None:
        choice = choice._replace(columns=choice.rows)
    by_row = jax.tree.map(lambda x: take_runs(x, choice.rows, capacity.rows), features[0])
    by_column = jax.tree.map(lambda x: take_runs(x, choice.columns, capacity.columns), features[1])
    starts = choice.rows.offsets, None if columns is None else choice.columns.offsets
    return blocks.take_blocks(matrix, choice, capacity), starts, (by_row, by_column)
