"""Operations that depend on the order of cells along an axis."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import coo
from ndsparse._core.canonical import along_entries
from ndsparse._core.capacity import affordable
from ndsparse._core.checks import require
from ndsparse._core.errors import CapacityError
from ndsparse._core.validation import index_dtype_for
from ndsparse._kernels.kernel import accumulator_dtype
from ndsparse._kernels.structure.coordinates import in_range, precedes
from ndsparse._kernels.structure.runs import Runs
from ndsparse._kernels.structure.search import count_preceding
from ndsparse._kernels.structure.segment import segment_scan
from ndsparse._kernels.structure.sort import sort_entries
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import as_axes, as_axis, data_axis
from ndsparse._ops.common.convert import store_every_cell, todense
from ndsparse._ops.common.fill import after_check, without_fill
from ndsparse._ops.common.operands import takes_sparse
from ndsparse._ops.common.resize import structure_of, trim
from ndsparse._ops.common.runs import capacity_for_runs, checked_slots
from ndsparse._ops.common.split import make_sparse, widen
from ndsparse._ops.common.wrapping import in_float32, is_narrower_than_numpys, unless_wrapped
from ndsparse._ops.elementwise import ufuncs
from ndsparse._ops.elementwise.sites import read_at
from ndsparse._ops.reductions import reduce
from ndsparse._ops.reductions.chosen import as_mask
from ndsparse._ops.reductions.fibres import Fibres, fibres_along, fibres_to_reduce
from ndsparse._ops.shape.reshape import ravel
from ndsparse._ops.shape.slicing import flip
from ndsparse._run import staged

DIGIT = 2**16
_OVERFLOWS = {
    jnp.cumsum: ("sum", reduce.bound_on_sums),
    jnp.cumprod: ("product", reduce.bound_on_products),
}


def _arg_extreme(a: SparseArray, *, axes: reduce.Axes, op: str, stored_only: bool) -> SparseArray:
    fibres = fibres_to_reduce(a, axes, stored_only, in_runs=True)
    values, fill = fibres.values, entries.fill_like_data(fibres.array)
    position, (always, more) = fibres.positions(), fibres.absent()
    best = fibres.reduce(values, op)
    wins = (values == fibres.spread(best)) | (values != values)
    first = fibres.reduce(
        jnp.where(wins, along_entries(position, values.ndim), fibres.length), "min"
    )
    # Entries ascend, so those that sit at their own rank are the ones before the first gap.
    gap = along_entries(
        fibres.reduce((position == fibres.ranks()).astype(position.dtype)), values.ndim
    )
    tie = (fill == best) | ((fill != fill) & (best != best))
    beats = (fill > best if op == "max" else fill < best) | ((fill != fill) & (best == best))
    absent_wins = ((more > 0) | (always > 0)) & (beats | (tie & (gap < first)))
    index = jnp.where(absent_wins, gap, first)
    return fibres.result(index.astype(jax.dtypes.canonicalize_dtype(np.int64)), None)


@staged
def _only_chosen(a: SparseArray, mask: Any, *, axes: reduce.Axes) -> SparseArray:
    a = make_sparse(widen(a, a.n_batch, 0), axes)
    return entries.keep_where(a, read_at(mask, a) & entries.stored_mask(a))


def _place_of_extreme(
    op: str, a: SparseArray, axis: Any, keepdims: bool, stored_only: bool, where: Any
) -> Any:
    reduce.require_cells(a, axis, f"arg{op}")
    if where is None:
        return reduce.reduce_with(_arg_extreme, a, axis, keepdims, op=op, stored_only=stored_only)
    mask = as_mask(where, a)
    if not stored_only:
        # Any absent cell could be the first that is chosen.
        if not affordable(a.size, a.data.size + getattr(mask, "nse", mask.size)):
            raise CapacityError(
                f"arg{op} among chosen cells would list all {a.size} of them: pass "
                "stored_only=True, or select them by indexing"
            )
        a = reduce.require_chosen_cells(a, axis, mask, f"arg{op}", "pass stored_only=True")
        a = store_every_cell(todense(a), a)
    chosen = entries.like(a, _only_chosen(a, mask, axes=tuple(as_axes(axis, a.ndim))))
    return reduce.reduce_with(_arg_extreme, chosen, axis, keepdims, op=op, stored_only=True)


@takes_sparse
def argmax(
    a: SparseArray,
    axis: int | None = None,
    *,
    keepdims: bool = False,
    stored_only: bool = False,
    where: Any = None,
) -> Any:
    """The index of the first maximum; in the flattened array if `axis` is None."""
    return _place_of_extreme("max", a, axis, keepdims, stored_only, where)


@takes_sparse
def argmin(
    a: SparseArray,
    axis: int | None = None,
    *,
    keepdims: bool = False,
    stored_only: bool = False,
    where: Any = None,
) -> Any:
    """The index of the first minimum; in the flattened array if `axis` is None."""
    return _place_of_extreme("min", a, axis, keepdims, stored_only, where)


def sort_keys(values: jax.Array) -> jax.Array:
    """Base-65536 digits `(..., digits)` that order as the values do, with NaN last."""
    values = lax.stop_gradient(values)
    if jnp.iscomplexobj(values):
        return jnp.concatenate([sort_keys(values.real), sort_keys(values.imag)], -1)
    if values.dtype.itemsize < 4:
        values = values.astype(
            np.float32 if jnp.issubdtype(values.dtype, jnp.floating) else np.int32
        )
    width = 8 * values.dtype.itemsize
    unsigned = np.dtype(f"uint{width}").type
    sign = unsigned(1 << (width - 1))
    if jnp.issubdtype(values.dtype, jnp.floating):
        bits = lax.bitcast_convert_type(jnp.where(values == 0, 0, values), unsigned)
        bits = jnp.where(
            jnp.isnan(values), ~unsigned(0), jnp.where(bits >= sign, ~bits, bits | sign)
        )
    else:
        bits = values.astype(unsigned) ^ (sign if values.dtype.kind == "i" else unsigned(0))
    digits = [(bits >> unsigned(shift)) % unsigned(DIGIT) for shift in range(width - 16, -1, -16)]
    return jnp.stack(digits, -1).astype(np.int32)


def count_below(ascending: jax.Array, x: jax.Array, *, or_equal: bool) -> jax.Array:
    """For each of `x`, how many of the vector `ascending` come before it in a sort."""
    dtype = jnp.result_type(ascending, x)
    keys, queries = (sort_keys(jnp.ravel(y).astype(dtype)) for y in (ascending, x))
    if or_equal:
        queries = queries.at[:, -1].add(1)
    return count_preceding(keys, queries, (DIGIT,) * keys.shape[-1]).reshape(jnp.shape(x))


class _Ordered(NamedTuple):
    """The entries of each fibre by value, and by position among equal values."""

    source: jax.Array  # among `Fibres.values`
    place: jax.Array  # in the sorted fibre


def by_value(fibres: Fibres, descending: bool, stored_only: bool = False) -> _Ordered:
    directed = lambda x: DIGIT - 1 - sort_keys(x) if descending else sort_keys(x)
    keys = directed(fibres.values).astype(fibres.slot.dtype)
    rows = jnp.concatenate([fibres.slot[..., None], keys], -1)
    extents = (fibres.capacity, *[DIGIT] * keys.shape[-1])
    rows, source = sort_entries(rows, extents, tuple(range(len(extents))), len(extents))
    if stored_only:
        return _Ordered(source, fibres.ranks())
    keys, fill = rows[..., 1:], directed(entries.fill_like_data(fibres.array))
    absent = fibres.length - fibres.spread(fibres.counts())
    # An entry that equals the fill value keeps its turn among the absent cells, and its gradient.
    absent_before = take_entries(fibres.positions() - fibres.ranks(), source)
    passed = jnp.where(precedes(fill, keys), absent, absent_before)
    return _Ordered(source, fibres.ranks() + jnp.where(precedes(keys, fill), 0, passed))


def _place(
    fibres: Fibres, fibre: jax.Array, position: jax.Array, data: Any, length: int, fill: Any
) -> Any:
    """An array from entries that are listed fibre by fibre, with their positions ascending."""
    (axis,) = fibres.axes
    columns = list(jnp.unstack(take_entries(fibres.indices, fibre), axis=-1))
    extents = list(fibres.extents)
    used = take_entries(in_range(fibres.indices, extents), fibre)
    columns.insert(axis, position)
    extents.insert(axis, length)
    listed = coo(data, entries.pack(columns, used, extents), extents, fill)
    n_keys = 0 if axis == len(extents) - 1 else axis + 1
    return entries.reorder(listed, listed.indices, extents, n_keys)


def _scalar_fibres(a: SparseArray, axis: int) -> Fibres:
    """Each batch element and dense cell orders its own values, so none may share coordinates."""
    return fibres_along(widen(a, axis, 0).unshare(), [axis])


@staged
def _sort(a: SparseArray, *, axis: int, descending: bool) -> SparseArray:
    if axis >= a.ndim - a.n_dense:
        return a._replace(data=jnp.sort(a.data, data_axis(a, axis), descending=descending))
    fibres = _scalar_fibres(a, axis)
    source, place = by_value(fibres, descending=False)
    data = take_entries(fibres.values, source)
    result = entries.like(
        a, _place(fibres, fibres.slot, place, data, fibres.length, fibres.array._fill)
    )
    # As in jnp.sort, which decides where the gradients of equal values go.
    return flip(result, axis) if descending else result


@takes_sparse
def sort(
    a: SparseArray, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Any:
    """Sort the cells along an axis, absent ones included. NaN counts as largest.

    The sort is always stable.

    >>> import ndsparse
    >>> sort(ndsparse.asarray(jnp.array([2, 0, -1, 0]))).todense().tolist()
    [-1, 0, 0, 2]
    """
    a, axis = (ravel(a), 0) if axis is None else (a, as_axis(axis, a.ndim))
    return _sort(a, axis=axis, descending=descending)


@staged
def _top_k(a: SparseArray, *, k: int, axis: int) -> tuple[SparseArray, SparseArray]:
    fibres = _scalar_fibres(a, axis)
    nse, slots, extents = fibres.array.nse, fibres.capacity * k, (fibres.capacity, fibres.length)
    ordered, fill = by_value(fibres, descending=True), entries.fill_like_data(fibres.array)
    numbers = jnp.arange(slots, dtype=index_dtype_for([slots], fibres.slot.dtype))
    fibre, place = jnp.divmod(
        jnp.broadcast_to(numbers, (*fibres.slot.shape[:-1], slots)), max(k, 1)
    )

    def search(keys: jax.Array, wanted: jax.Array) -> jax.Array:
        """The first entry of `fibre` whose key is `wanted` or more. Keys ascend in each fibre."""
        pairs = jnp.stack([fibres.slot, keys], -1)
        return count_preceding(pairs, jnp.stack([fibre, wanted], -1).astype(pairs.dtype), extents)

    start, found = (
        jnp.minimum(take_entries(fibres.starts(), fibre), nse),
        search(ordered.place, place),
    )
    is_entry = search(ordered.place, place + 1) > found
    source, positions = take_entries(ordered.source, found), fibres.positions()
    values = jnp.where(is_entry, take_entries(fibres.values, source), fill)
    # The j-th absent cell lies at j plus the number of entries with at most j absent before them.
    j = place - (found - start)
    absent_index = j + search(positions - fibres.ranks(), j + 1) - start
    indices = jnp.where(is_entry, take_entries(positions, source), absent_index)
    return (
        entries.like(a, _place(fibres, fibre, place, values, k, fibres.array._fill)),
        entries.like(a, _place(fibres, fibre, place, indices, k, None)),
    )


@staged
def _with_empty_lines(values: SparseArray, indices: SparseArray, *, axis: int) -> Any:
    """Store the results of `_top_k` for the lines without entries too, whose first cells win."""
    places = jax.lax.broadcasted_iota(indices.dtype, indices.shape, axis)
    is_listed = todense(indices._replace(data=jnp.ones(indices.data.shape, bool)))
    full = store_every_cell(jnp.where(is_listed, todense(indices), places), indices)
    return store_every_cell(todense(values), values)._replace(fill=values._fill), full


@staged
def _top_k_stored(a: SparseArray, *, k: int, axis: int) -> tuple[SparseArray, SparseArray]:
    fibres = _scalar_fibres(a, axis)
    source, place = by_value(fibres, descending=True, stored_only=True)
    values, indices = (
        entries.like(a, _place(fibres, fibres.slot, place, take_entries(x, source), k, None))
        for x in (fibres.values, fibres.positions())
    )
    return values, indices


@takes_sparse
def top_k(
    a: SparseArray, k: int, axis: int = -1, *, stored_only: bool = False
) -> tuple[SparseArray, SparseArray]:
    """The `k` largest cells along an axis and their indices, as `lax.top_k`; both are sparse.

    Every line has `k` indices to store, so this raises if the lines far outnumber the entries. With
    `stored_only`, absent cells take no part, and a line with fewer than `k` entries leaves its last
    places absent.

    >>> import ndsparse
    >>> values, indices = top_k(ndsparse.asarray(jnp.array([-1, 0, 5])), 2)
    >>> values.todense().tolist(), indices.todense().tolist()
    ([5, 0], [2, 1])
    """
    axis = as_axis(axis, a.ndim)
    if not 0 <= k <= a.shape[axis]:
        raise ValueError(f"k={k} must lie between 0 and the size of the axis, {a.shape[axis]}")
    values, indices = (_top_k_stored if stored_only else _top_k)(a, k=k, axis=axis)
    if stored_only or k < 2:
        return trim(values), trim(indices)
    cells = math.prod(indices._sparse_shape)
    slots = a.nse + (a._sparse_shape[0] if a.format == "bcsr" else 0)
    if affordable(cells, max(slots * k, indices.nse)):
        return _with_empty_lines(values, indices, axis=axis)
    # Some line is empty. A jitted program that uses only the values drops this check.
    ok = require(
        jnp.asarray(False),
        f"top_k would store {cells} indices for {a.nse} entries, since empty lines have them too: "
        "pass stored_only=True, or use sort for the values alone",
    )
    return trim(values), after_check(ok, indices)


@staged
def _runs_to_next_entry(a: SparseArray, *, axis: int) -> Runs:
    fibres = fibres_along(a, [axis])
    position = fibres.positions()
    is_last = fibres.ranks() == fibres.spread(fibres.counts()) - 1
    end = jnp.where(is_last, fibres.length, jnp.roll(position, -1, -1))
    return Runs.of(position, jnp.where(fibres.source < a.nse, end - position, 0))


@staged
def _running_sums(a: SparseArray, runs: Runs, ok: Any, *, nse: int, axis: int) -> SparseArray:
    slots = checked_slots(runs, ok, nse)
    fibres = fibres_along(a, [axis])
    sums = segment_scan(jnp.add, fibres.values.astype(accumulator_dtype(a.dtype)), fibres.slot)
    fibre = jnp.where(slots.used, take_entries(fibres.slot, slots.run), fibres.capacity)
    data = take_entries(sums.astype(a.dtype), slots.run)
    return _place(fibres, fibre, slots.position, data, fibres.length, None)


def _cumsum(a: SparseArray, axis: int, nse: int | None) -> SparseArray:
    runs = _runs_to_next_entry(structure_of(a), axis=axis)
    bound = min(a.nse * a.shape[axis], math.prod(a._sparse_shape))
    capacity, ok = capacity_for_runs(
        runs.total, nse, bound=bound, inputs=a.nse, what="cumsum", ask="pass nse="
    )
    return trim(_running_sums(a, runs, ok, nse=capacity, axis=axis), nse, "cumsum")


@staged
def _running_products(a: SparseArray, *, axis: int) -> SparseArray:
    fibres = fibres_along(a, [axis])
    position = fibres.positions()
    # Past the first absent cell every product is absent too.
    is_leading = position == fibres.ranks()
    factors = jnp.where(along_entries(is_leading, fibres.values.ndim), fibres.values, 1)
    products = segment_scan(jnp.multiply, factors.astype(accumulator_dtype(a.dtype)), fibres.slot)
    position = jnp.where(is_leading, position, fibres.length)
    return _place(fibres, fibres.slot, position, products.astype(a.dtype), fibres.length, None)


def _accumulate(
    dense: Callable[..., Any], sparse: Callable[..., Any], a: SparseArray, axis: Any, dtype: Any
) -> Any:
    """`dense` is `jnp.cumsum` or `jnp.cumprod`. `sparse(a, axis)` does that on a sparse axis."""
    a, axis = (ravel(a), 0) if axis is None else (a, as_axis(axis, a.ndim))
    given = without_fill(a, dense.__name__)
    a = ufuncs.astype(given, dtype or reduce.result_dtype(dense, a.dtype))

    def run(a: SparseArray) -> SparseArray:
        if axis >= a.ndim - a.n_dense:
            return a._replace(data=dense(a.data, data_axis(a, axis), a.dtype))
        return entries.like(a, sparse(make_sparse(a, [axis]), axis))

    result = run(a)
    if not is_narrower_than_numpys(a.dtype, dtype):
        return result
    what, bound_on = _OVERFLOWS[dense]
    bound = bound_on(reduce.as_integers(given, a.dtype), a.shape[axis])
    return unless_wrapped(result, bound, lambda: run(in_float32(a)), f"an integer {what}")


@takes_sparse
def cumsum(
    a: SparseArray, axis: int | None = None, dtype: Any = None, *, nse: int | None = None
) -> Any:
    """Running sums along an axis. Every cell from the first entry on is stored."""
    return _accumulate(jnp.cumsum, functools.partial(_cumsum, nse=nse), a, axis, dtype)


@takes_sparse
def cumprod(a: SparseArray, axis: int | None = None, dtype: Any = None) -> Any:
    """Running products along an axis. They are absent from the first absent cell on."""
    products = lambda a, axis: trim(_running_products(a, axis=axis))
    return _accumulate(jnp.cumprod, products, a, axis, dtype)


_argsort = staged(jnp.argsort)


@takes_sparse
def argsort(
    a: SparseArray, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> jax.Array:
    """The indices that sort along an axis. No two in a line are equal, so the result is dense."""
    return _argsort(todense(a), axis=axis, descending=descending)
