"""Writing by index: `A.at[key].set(values)` and its relatives."""

import functools
import itertools
import math
from typing import Any, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core import canonical, plain
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import coo
from ndsparse._core.operation import operation, unreplayed_operation
from ndsparse._core.validation import index_dtype_for
from ndsparse._kernels.structure.coordinates import gather_clipped, gather_or, unravel_coordinates
from ndsparse._kernels.structure.search import count_preceding
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import by_kind
from ndsparse._ops.common.fill import without_fill
from ndsparse._ops.common.operands import operand
from ndsparse._ops.common.resize import structure_of, trim
from ndsparse._ops.common.rows import most_repeats
from ndsparse._ops.common.split import common_split, update_layout, widen, with_index_dtype
from ndsparse._ops.elementwise import ufuncs
from ndsparse._ops.elementwise.align import on_union
from ndsparse._ops.elementwise.apply import apply, is_constant
from ndsparse._ops.elementwise.sites import read_at
from ndsparse._ops.indexing.keys import NEW, QUERIES, Selection, as_mode, parse
from ndsparse._ops.indexing.read import getitem
from ndsparse._ops.shape.broadcast import broadcast_to
from ndsparse._ops.shape.slicing import as_slice
from ndsparse._run import staged

Mode = str | jax.lax.GatherScatterMode | None

# How an update meets the old value, and how updates of one cell meet each other.
_RULES: dict[str, tuple[Any, str]] = {
    "set": (lambda old, new: new, "last"),
    "add": (jnp.add, "sum"),
    "multiply": (jnp.multiply, "prod"),
    "min": (jnp.minimum, "min"),
    "max": (jnp.maximum, "max"),
}


@functools.cache
def _update_where(op: str) -> Any:
    """One object for each `op`, so that its compiled program is found again."""
    return lambda old, mask, value: jnp.where(mask, _RULES[op][0](old, value), old)


def _queries(arrays: dict[int, Any], dtype: Any) -> dict[int, jax.Array]:
    listed = [x.ravel().astype(dtype) for x in jnp.broadcast_arrays(*arrays.values())]
    return dict(zip(arrays, listed, strict=True))


def _distinct_queries(shape: tuple[int, ...], arrays: dict[int, Any]) -> Any:
    """The cells that index arrays name, their extents, and the `source` and `slot` of updates."""
    extents = tuple(shape[axis] for axis in arrays)
    listed = jnp.stack(list(_queries(arrays, index_dtype_for(extents)).values()), -1)
    cells, source, slot = canonical.plan_assembly(listed, extents=extents)
    return cells, extents, source, slot


def _is_last_of_its_cell(shape: tuple[int, ...], arrays: dict[int, Any]) -> jax.Array:
    *_, source, slot = _distinct_queries(shape, arrays)
    numbers = jnp.arange(1, len(source) + 1)
    last = canonical.assemble(numbers, source, slot, nse=len(source), reduce="last")
    return jnp.zeros(len(numbers) + 1, bool).at[last].set(True)[1:]


def _place_in(window: range, coordinate: jax.Array) -> tuple[jax.Array, jax.Array]:
    place, off_grid = jnp.divmod(coordinate - window.start, window.step if len(window) > 1 else 1)
    return place, (off_grid == 0) & (place >= 0) & (place < len(window))


def _selected_pattern(a: SparseArray, selection: Selection) -> SparseArray:
    """Entries for all selected cells, in the batch elements that have any."""
    sparse = by_kind(a, range(a.ndim))[1]
    sliced = [axis for axis in sparse if axis in selection.windows]
    block = [len(selection.windows[axis]) for axis in sliced]
    has_queries = any(axis < a.ndim - a.n_dense for axis in selection.arrays)
    grid = (math.prod(selection.query_shape) if has_queries else 1, math.prod(block))
    dtype = index_dtype_for([math.prod(grid)], a.indices.dtype)
    columns = {axis: x[:, None] for axis, x in _queries(selection.arrays, dtype).items()}
    for axis, place in zip(
        sliced, unravel_coordinates(jnp.arange(grid[1], dtype=dtype), block), strict=True
    ):
        window = selection.windows[axis]
        columns[axis] = window.start + place * (window.step if len(window) > 1 else 1)
    keep = jnp.ones((1,) * a.n_batch + grid, bool)
    for axis, size in enumerate(a._batch_shape):
        element = jnp.arange(size).reshape(size, *[1] * (a.n_batch + 1 - axis))
        if axis in selection.arrays:
            keep &= element == columns[axis]
        elif len(selection.windows[axis]) < size:
            keep &= _place_in(selection.windows[axis], element)[1]
    listed = entries.pack([columns[axis] for axis in sparse], keep, a._sparse_shape)
    listed = listed.reshape(*keep.shape[:-2], math.prod(grid), a.n_sparse)
    indices = canonical.plan_assembly(listed, extents=a._sparse_shape)[0]
    return coo(jnp.zeros(indices.shape[:-1], bool), indices, a._sparse_shape)


def _by_query_and_window(values: jax.Array, selection: Selection) -> jax.Array:
    """Values as `(*groups of queries, *sliced axes)`, with size 1 where they broadcast."""
    shape = selection.shape
    extra = values.ndim - len(shape)
    if math.prod(values.shape[: max(extra, 0)]) != 1 or any(
        own not in (1, full) for own, full in zip(values.shape[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(f"values of shape {values.shape} do not fit the selection's shape {shape}")
    values = values.reshape((1,) * -extra + values.shape[max(extra, 0) :])
    parts = [part for part in selection.layout for _ in selection.sizes(part)]
    first = [i for i, part in enumerate(parts) if part == QUERIES]
    values = jnp.moveaxis(values, first, range(len(first)))
    others = [part for part in parts if part != QUERIES]
    own = tuple(
        n for n, part in zip(values.shape[len(first) :], others, strict=True) if part != NEW
    )
    values, groups = values.reshape(values.shape[: len(first)] + own), selection.groups
    order = [axis for group in groups for axis in group.query_axes]
    full: list[tuple[int, ...]] = []
    for group in groups:
        varies = any(values.shape[axis] != 1 for axis in group.query_axes)
        full.append(selection.group_shape(group) if varies else (1,) * len(group.query_axes))
    values = jnp.moveaxis(values, order, range(len(order)))
    values = jnp.broadcast_to(values, (*itertools.chain(*full), *own))
    return values.reshape(*map(math.prod, full), *own)


def _updated_data(
    a: SparseArray, selection: Selection, values: jax.Array, op: str, repeats_matter: bool
) -> jax.Array:
    meet, reduce = _RULES[op]
    cell = entries.cell_coordinates(a)
    hit = canonical.along_entries(entries.stored_mask(a), a.data.ndim)
    places: list[Any] = [] if selection.arrays else [0]
    for i, group in enumerate(selection.groups if selection.arrays else ()):
        cells, extents, source, slot = _distinct_queries(a.shape, selection.group_arrays(group))
        own = jnp.stack(jnp.broadcast_arrays(*(cell[axis] for axis in group.axes)), -1)
        flat = own.reshape(math.prod(own.shape[:-1]), len(extents)).astype(cells.dtype)
        query = count_preceding(cells, flat, extents).reshape(own.shape[:-1])
        hit &= (gather_or(cells, query, -1) == own).all(-1)
        if values.shape[i] > 1 or repeats_matter:
            values = jnp.moveaxis(values, i, 0)
            values = jnp.broadcast_to(values, (len(cells), *values.shape[1:]))
            values = canonical.assemble(values, source, slot, nse=len(cells), reduce=reduce)
            values = jnp.moveaxis(values, 0, i)
        places.append(query if values.shape[i] > 1 else 0)
    for axis, window in selection.windows.items():
        place, inside = _place_in(window, cell[axis])
        places.append(place if values.shape[len(places)] > 1 else 0)
        hit &= inside
    new = gather_clipped(values, tuple(places))
    # Masking the inputs as well keeps NaN in other cells out of the gradients.
    one = jnp.ones((), a.dtype)
    return jnp.where(hit, meet(jnp.where(hit, a.data, one), jnp.where(hit, new, one)), a.data)


@staged
def _update(
    a: SparseArray,
    arrays: Any,
    values: Any,
    *,
    windows: Any,
    layout: Any,
    op: str,
    grows: bool,
    repeats_matter: bool,
) -> Any:
    selection = Selection(dict(windows), arrays, layout)
    values = _by_query_and_window(jnp.asarray(values).astype(a.dtype), selection)
    if 0 in selection.shape:
        return a if grows else a.data
    if not grows:
        return _updated_data(a, selection, values, op, repeats_matter)
    selected = _selected_pattern(a, selection)
    a = on_union([with_index_dtype(a, selected.indices.dtype), selected])[0]
    return a._replace(data=_updated_data(a, selection, values, op, repeats_matter))


def _untouched_axes(a: SparseArray, selection: Selection, values: SparseArray) -> tuple[int, int]:
    """How many batch and dense axes `values` can keep on its way into `a`.

    Making them sparse and back would multiply a traced capacity by their size.
    """
    layout, n_batch, n_dense = selection.layout, 0, 0
    while n_batch < min(a.n_batch, values.n_batch, a.ndim - 1) and layout[n_batch] == n_batch:
        n_batch += 1
    most = min(a.n_dense, values.n_dense, a.ndim - 1 - n_batch)
    while n_dense < most and layout[-1 - n_dense] == a.ndim - 1 - n_dense:
        n_dense += 1
    return n_batch, n_dense


@staged
def _targets(
    arrays: Any, flat: SparseArray, *, shape: Any, axes: range, windows: Any, layout: Any, op: str
) -> jax.Array:
    """For each entry of the values, its coordinates along `axes` of an array of `shape`."""
    selection, dtype = (
        Selection(dict(windows), arrays, layout),
        index_dtype_for(shape, flat.indices.dtype),
    )
    n_batch, n_dense, extents = axes.start, len(shape) - axes.stop, shape[axes.start : axes.stop]
    own, keep = iter(entries.coordinates(flat, *shape)), entries.stored_mask(flat)
    columns: dict[int, jax.Array] = {}
    for part in selection.layout[n_batch : len(selection.layout) - n_dense]:
        places = [next(own) for _ in selection.sizes(part)]
        if part == QUERIES:
            for group in selection.groups:
                arrays, along = selection.group_arrays(group), [places[i] for i in group.query_axes]
                zero = jnp.zeros(keep.shape, dtype)
                query = entries.ravel_coordinates(along, selection.group_shape(group), zero)
                columns |= {i: gather_or(x, query, -1) for i, x in _queries(arrays, dtype).items()}
                if op == "set":
                    keep &= gather_or(_is_last_of_its_cell(shape, arrays), query, False)
        elif part != NEW:
            columns[part] = selection.windows[part].start + places[0] * selection.windows[part].step
    return entries.pack([columns[axis] for axis in axes], keep, extents)


@staged
def _in_whole_array(part: SparseArray, *, windows: Any, shape: tuple[int, ...]) -> SparseArray:
    """`part` holds the selected windows of the batch and dense axes."""
    batch, dense = shape[: part.n_batch], shape[len(shape) - part.n_dense :]
    elements = [as_slice(window) for axis, window in windows if axis < part.n_batch]
    block = [as_slice(window) for axis, window in windows if axis >= len(shape) - part.n_dense]
    extents = jnp.asarray(part._sparse_shape, part.indices.dtype)
    data = jnp.zeros((*batch, part.nse, *dense), part.dtype).at[*elements, :, *block].set(part.data)
    indices = jnp.full((*batch, part.nse, part.n_sparse), extents).at[*elements].set(part.indices)
    return coo(data, indices, part._sparse_shape)


def _embed(a: SparseArray, selection: Selection, values: SparseArray, op: str) -> SparseArray:
    """Sparse values at the cells of `a` that they are meant for."""
    values = broadcast_to(without_fill(values, "an update"), selection.shape)
    n_batch, n_dense = _untouched_axes(a, selection, values)
    flat, windows = (
        widen(values, n_batch, n_dense).unshare(),
        tuple(sorted(selection.windows.items())),
    )
    how: Any = {"windows": windows, "layout": selection.layout, "op": op}
    axes = range(n_batch, a.ndim - n_dense)
    listed = _targets(selection.arrays, structure_of(flat), shape=a.shape, axes=axes, **how)
    extents, reduce = a.shape[n_batch : a.ndim - n_dense], "sum" if op == "set" else _RULES[op][1]
    data, indices = canonical.canonicalize(
        plain.astype(flat.data, dtype=a.dtype), listed, extents, reduce
    )
    embedded = _in_whole_array(coo(data, indices, extents), windows=windows, shape=a.shape)
    return update_layout(embedded, a.n_batch, a.n_dense, None)


def _may_repeat(a: SparseArray, selection: Selection) -> bool:
    """Worth knowing only for several groups, whose cells far outnumber their indices."""
    groups = [selection.group_arrays(group) for group in selection.groups]
    repeats = lambda arrays: most_repeats([*arrays.values()], [a.shape[i] for i in arrays])
    return len(groups) < 2 or any(repeats(arrays) > 1 for arrays in groups)


def _lists_no_cells(key: Any, a: SparseArray) -> bool:
    """Whether `key` is a sparse mask of the whole array that is traced, or true where absent."""
    if not (entries.is_sparse(key) and key.dtype == bool and key.shape == a.shape):
        return False
    return not _jax.is_concrete(key) or bool(_jax.to_host(key.fill_value).any())


def _write_where(a: SparseArray, mask: SparseArray, op: str, value: Any, nse: int | None) -> Any:
    if entries.is_sparse(value) or jnp.ndim(value):
        raise ValueError(
            "a sparse mask that is traced, or true where absent, takes one value for all its "
            "cells: pass a scalar, or use where(mask, values, A)"
        )
    keeps_zero = a._fill is None and (op == "multiply" or (is_constant(value) and value == 0))
    value = np.asarray(value).astype(a.dtype)[()] if is_constant(value) else value.astype(a.dtype)
    return apply(_update_where(op), a, mask, value, support=[0] if keeps_zero else None, nse=nse)


@operation
def _updated(a: SparseArray, arrays: Any, values: Any, nse: int | None, **how: Any) -> SparseArray:
    result = _update(a, arrays, values, **how)
    result = result if how["grows"] else a._replace(data=result)
    return trim(result, nse, f"at[...].{how['op']}", a.nse)


def _write_dense(
    a: SparseArray, selection: Selection, values: Any, op: str, nse: int | None, grows: bool
) -> SparseArray:
    return _updated(
        a,
        selection.arrays,
        values,
        nse,
        windows=tuple(selection.windows.items()),
        layout=selection.layout,
        op=op,
        grows=grows,
        repeats_matter=op in ("add", "multiply") and _may_repeat(a, selection),
    )


@staged
def _meet(a: SparseArray, updates: Any, stored: Any, aimed: Any, *, op: str) -> SparseArray:
    meet = _RULES[op][0]
    data = jnp.where(stored > 0, meet(a.data, updates), a.data)
    return a._replace(data=jnp.where(aimed > stored, meet(data, jnp.zeros_like(data)), data))


def _meet_sparse_values(
    a: SparseArray, selection: Selection, values: SparseArray, op: str, nse: int | None
) -> SparseArray:
    """A cell also meets a zero if more updates aim at it than are stored."""
    counting = lambda x, count: x._replace(
        data=np.broadcast_to(np.int32(count), x.data.shape), fill=None
    )
    updates = _embed(a, selection, values, op)
    stored = _embed(counting(a, 0), selection, counting(values, 1), "add")
    if a._fill is not None and a.n_sparse:
        a = _write_dense(a, selection, 0, "add", None, grows=True)
    floor, (a, updates) = a.nse, on_union(common_split([a, updates]))
    aimed = _write_dense(counting(a, 0), selection, 1, "add", None, grows=False)
    result = _meet(a, updates.data, read_at(stored, a), aimed.data, op=op)
    return trim(result, nse, f"at[...].{op}", floor)


@unreplayed_operation
def _write(
    a: SparseArray, key: Any, op: str, values: Any, nse: int | None, mode: Mode, wraps: bool
) -> SparseArray:
    mode = as_mode(mode)
    if _lists_no_cells(key, a):
        return _write_where(a, key, op, operand(values), nse)
    values, selection = operand(values), parse(key, a.shape, mode=mode, wraps=wraps)
    if entries.is_sparse(values):
        if op not in ("set", "add"):
            return _meet_sparse_values(a, selection, values, op, nse)
        base = _write(a, key, "set", 0, None, mode, wraps) if op == "set" else a
        return ufuncs.add(base, _embed(a, selection, values, op), nse=nse)
    keeps_zero = op == "multiply" or (is_constant(values) and values == 0)
    grows = a.n_sparse > 0 and not (keeps_zero and a._fill is None)
    return _write_dense(a, selection, values, op, nse, grows)


class Options(TypedDict, total=False):
    """JAX's keywords for `at[]`, and the capacity. Its two promises change nothing here."""

    nse: int | None
    mode: Mode
    wrap_negative_indices: bool
    indices_are_sorted: bool
    unique_indices: bool


def _read_options(
    nse: int | None = None,
    mode: Mode = None,
    wrap_negative_indices: bool = True,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
) -> tuple[int | None, Mode, bool]:
    return nse, mode, wrap_negative_indices


class At:
    """The selection in `A.at[key]`. Each update returns a new array, and takes `nse=`.

    Repeated indices all count, and the last one wins in `set`. An index out of range raises, under
    jit too, unless `mode` is one of JAX's: "clip" takes the nearest cell, "drop" or "fill" leaves
    the update out, and "promise_in_bounds" spares traced indices the run-time check. With
    `wrap_negative_indices=False`, a negative index is out of range.
    """

    def __init__(self, array: SparseArray, key: Any = ()) -> None:
        self._array, self._key = array, key

    def __getitem__(self, key: Any) -> "At":
        return At(self._array, key)

    def get(self, *, fill_value: Any = None, **options: Unpack[Options]) -> Any:
        """In the mode "fill", cells outside the array read `fill_value`, or else are absent."""
        nse, mode, wraps = _read_options(**options)
        return getitem(self._array, self._key, nse, mode, fill_value, wraps)

    def set(self, values: Any, **options: Unpack[Options]) -> SparseArray:
        return _write(self._array, self._key, "set", values, *_read_options(**options))

    def add(self, values: Any, **options: Unpack[Options]) -> SparseArray:
        return _write(self._array, self._key, "add", values, *_read_options(**options))

    def multiply(self, values: Any, **options: Unpack[Options]) -> SparseArray:
        return _write(self._array, self._key, "multiply", values, *_read_options(**options))

    def min(self, values: Any, **options: Unpack[Options]) -> SparseArray:
        return _write(self._array, self._key, "min", values, *_read_options(**options))

    def max(self, values: Any, **options: Unpack[Options]) -> SparseArray:
        return _write(self._array, self._key, "max", values, *_read_options(**options))
