"""Writing by index: `A.at[key].set(values)` and its relatives."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._core import canonical
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import coo
from ndsparse._core.operation import operation
from ndsparse._core.staging import staged
from ndsparse._core.validation import index_dtype_for
from ndsparse._kernels.structure.coordinates import gather_clipped, gather_or
from ndsparse._kernels.structure.search import count_preceding
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import by_kind
from ndsparse._ops.common.fill import without_fill
from ndsparse._ops.common.operands import operand
from ndsparse._ops.common.resize import trim
from ndsparse._ops.common.split import update_layout, widen, with_index_dtype
from ndsparse._ops.elementwise import ufuncs
from ndsparse._ops.elementwise.align import on_union
from ndsparse._ops.elementwise.apply import is_constant
from ndsparse._ops.indexing.keys import NEW, QUERIES, Selection, parse
from ndsparse._ops.indexing.read import getitem
from ndsparse._ops.shape.broadcast import broadcast_to
from ndsparse._ops.shape.slicing import as_slice

# How an update meets the old value, and how updates of one cell meet each other.
_RULES: dict[str, tuple[Any, str]] = {
    "set": (lambda old, new: new, "last"),
    "add": (jnp.add, "sum"),
    "multiply": (jnp.multiply, "prod"),
    "min": (jnp.minimum, "min"),
    "max": (jnp.maximum, "max"),
}


def _queries(selection: Selection, dtype: Any) -> dict[int, jax.Array]:
    shape = selection.query_shape
    return {
        i: jnp.broadcast_to(x, shape).ravel().astype(dtype) for i, x in selection.arrays.items()
    }


def _distinct_queries(a: SparseArray, selection: Selection, values: Any, reduce: str) -> Any:
    """The cells that the index arrays name, and the one update that each gets."""
    extents = tuple(a.shape[axis] for axis in selection.arrays)
    listed = jnp.stack(list(_queries(selection, index_dtype_for(extents)).values()), -1)
    cells, source, slot = canonical.plan_assembly(listed, extents=extents)
    return cells, extents, canonical.assemble(values, source, slot, nse=len(cells), reduce=reduce)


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
    columns = {axis: x[:, None] for axis, x in _queries(selection, dtype).items()}
    for axis, place in zip(
        sliced, entries.unravel_coordinates(jnp.arange(grid[1], dtype=dtype), block), strict=True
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
    """Values as `(queries, *sliced axes)`; sliced axes along which they broadcast keep size 1."""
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
    values = jnp.broadcast_to(
        values.reshape(values.shape[: len(first)] + own), selection.query_shape + own
    )
    return values.reshape(math.prod(selection.query_shape), *own)


def _updated_data(a: SparseArray, selection: Selection, values: jax.Array, op: str) -> jax.Array:
    meet, reduce = _RULES[op]
    cell = entries.cell_coordinates(a)
    hit, query = canonical.along_entries(entries.stored_mask(a), a.data.ndim), 0
    if selection.arrays:
        cells, extents, values = _distinct_queries(a, selection, values, reduce)
        own = jnp.stack(jnp.broadcast_arrays(*(cell[axis] for axis in selection.arrays)), -1)
        flat = own.reshape(math.prod(own.shape[:-1]), len(extents)).astype(cells.dtype)
        query = count_preceding(cells, flat, extents).reshape(own.shape[:-1])  # type: ignore[assignment]
        hit &= (gather_or(cells, query, -1) == own).all(-1)  # type: ignore[arg-type]
    places: list[Any] = []
    for axis, window in selection.windows.items():
        place, inside = _place_in(window, cell[axis])
        places.append(place if values.shape[1 + len(places)] > 1 else 0)
        hit &= inside
    new = gather_clipped(values, (query, *places))
    # Masking the inputs as well keeps NaN in other cells out of the gradients.
    one = jnp.ones((), a.dtype)
    return jnp.where(hit, meet(jnp.where(hit, a.data, one), jnp.where(hit, new, one)), a.data)


@staged
def _update(
    a: SparseArray, arrays: Any, values: Any, *, windows: Any, layout: Any, op: str, grows: bool
) -> Any:
    selection = Selection(dict(windows), arrays, layout)
    values = _by_query_and_window(jnp.asarray(values).astype(a.dtype), selection)
    if 0 in selection.shape:
        return a if grows else a.data
    if not grows:
        return _updated_data(a, selection, values, op)
    selected = _selected_pattern(a, selection)
    a = on_union([with_index_dtype(a, selected.indices.dtype), selected])[0]
    return a._replace(data=_updated_data(a, selection, values, op))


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


def _embed(a: SparseArray, selection: Selection, values: SparseArray, op: str) -> SparseArray:
    """Sparse values at the cells of `a` that they are meant for."""
    values = broadcast_to(without_fill(values, "an update"), selection.shape)
    n_batch, n_dense = _untouched_axes(a, selection, values)
    flat, axes = widen(values, n_batch, n_dense).unshare(), range(n_batch, a.ndim - n_dense)
    dtype, extents = index_dtype_for(a.shape, flat.indices.dtype), a.shape[n_batch : axes.stop]
    own, keep = iter(entries.coordinates(flat, *a.shape)), entries.stored_mask(flat)
    columns: dict[int, jax.Array] = {}
    for part in selection.layout[n_batch : len(selection.layout) - n_dense]:
        places = [next(own) for _ in selection.sizes(part)]
        if part == QUERIES:
            zero = jnp.zeros(keep.shape, dtype)
            query = entries.ravel_coordinates(places, selection.query_shape, zero)
            columns |= {i: gather_or(x, query, -1) for i, x in _queries(selection, dtype).items()}
            if op == "set":
                numbers = jnp.arange(1, math.prod(selection.query_shape) + 1)
                last = _distinct_queries(a, selection, numbers, "last")[2]
                is_last = jnp.zeros(len(numbers) + 1, bool).at[last].set(True)
                keep &= gather_or(is_last, query + 1, False)
        elif part != NEW:
            columns[part] = selection.windows[part].start + places[0] * selection.windows[part].step
    listed = entries.pack([columns[axis] for axis in axes], keep, extents)
    data, indices = canonical.canonicalize(flat.data.astype(a.dtype), listed, extents)
    nse, batch = data.shape[n_batch], a.shape[:n_batch]
    elements = [as_slice(selection.windows[axis]) for axis in range(n_batch)]
    block = [as_slice(selection.windows[axis]) for axis in range(axes.stop, a.ndim)]
    zeros = jnp.zeros((*batch, nse, *a.shape[axes.stop :]), a.dtype)
    padding = jnp.full((*batch, nse, len(extents)), jnp.asarray(extents, indices.dtype))
    embedded = coo(
        zeros.at[*elements, :, *block].set(data), padding.at[*elements].set(indices), extents
    )
    return update_layout(embedded, a.n_batch, a.n_dense, None)


@operation
def _write(a: SparseArray, key: Any, op: str, values: Any, nse: int | None) -> SparseArray:
    values, selection = operand(values), parse(key, a.shape)
    if entries.is_sparse(values):
        if op not in ("set", "add"):
            raise TypeError(f"at[...].{op} takes dense values: pass values.todense()")
        base = _write(a, key, "set", 0, None) if op == "set" else a
        return ufuncs.add(base, _embed(a, selection, values, op), nse=nse)
    keeps_zero = op == "multiply" or (is_constant(values) and values == 0)
    grows = a.n_sparse > 0 and not (keeps_zero and a._fill is None)
    static = {"windows": tuple(selection.windows.items()), "layout": selection.layout}
    result = _update(a, selection.arrays, values, op=op, grows=grows, **static)
    return trim(result if grows else a._replace(data=result), nse, f"at[...].{op}", a.nse)


class At:
    """The selection in `A.at[key]`. Each update returns a new array, and takes `nse=`.

    Repeated indices all count, and the last one wins in `set`. As in JAX, an update at a traced
    index that is out of range is dropped.
    """

    def __init__(self, array: SparseArray, key: Any = ()) -> None:
        self._array, self._key = array, key

    def __getitem__(self, key: Any) -> "At":
        return At(self._array, key)

    def get(self, *, nse: int | None = None) -> Any:
        return getitem(self._array, self._key, nse)

    def set(self, values: Any, *, nse: int | None = None) -> SparseArray:
        return _write(self._array, self._key, "set", values, nse)

    def add(self, values: Any, *, nse: int | None = None) -> SparseArray:
        return _write(self._array, self._key, "add", values, nse)

    def multiply(self, values: Any, *, nse: int | None = None) -> SparseArray:
        return _write(self._array, self._key, "multiply", values, nse)

    def min(self, values: Any, *, nse: int | None = None) -> SparseArray:
        return _write(self._array, self._key, "min", values, nse)

    def max(self, values: Any, *, nse: int | None = None) -> SparseArray:
        return _write(self._array, self._key, "max", values, nse)
