"""The distinct values of an array, and looking values up among others."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.canonical import to_device, zero_unless
from ndsparse._core.capacity import affordable
from ndsparse._core.errors import CapacityError
from ndsparse._core.operation import operation
from ndsparse._core.validation import as_values
from ndsparse._ops.common import entries
from ndsparse._ops.common.bookkeeping import stored_mask
from ndsparse._ops.common.convert import todense
from ndsparse._ops.common.operands import array_operand, operand, takes_sparse
from ndsparse._ops.common.split import widen
from ndsparse._ops.elementwise import ufuncs
from ndsparse._ops.elementwise.apply import Function
from ndsparse._ops.reductions.order import count_below
from ndsparse._ops.shape.reshape import ravel
from ndsparse._run import staged

# Each cell is compared with so many tests, and searched for among more.
_FEW_TESTS = 32


class UniqueCounts(NamedTuple):
    values: jax.Array
    counts: np.ndarray


class UniqueInverse(NamedTuple):
    values: jax.Array
    inverse_indices: Any


class UniqueAll(NamedTuple):
    values: jax.Array
    indices: np.ndarray
    inverse_indices: Any
    counts: np.ndarray


def _tally(a: SparseArray, equal_nan: bool) -> UniqueCounts:
    if not _jax.is_concrete(a):
        raise CapacityError(
            "the number of distinct values is unknown while tracing: call it outside jit"
        )
    stored = _jax.to_host(stored_mask(a))
    found = _jax.to_host(a.data)[stored].ravel()
    block = math.prod(a.shape[a.n_batch :])
    absent = block - np.asarray(stored.sum(-1)).astype(object) * math.prod(a._dense_shape)
    fills = np.broadcast_to(a.fill_value, a._batch_shape)
    values, owner = np.unique(
        np.concatenate([found, fills.ravel()]), return_inverse=True, equal_nan=equal_nan
    )
    # Python integers where the cells outnumber int64.
    counts = np.zeros(len(values), np.int64 if a.size < 2**63 else object)
    np.add.at(counts, owner[: found.size], 1)
    np.add.at(counts, owner[found.size :], np.ravel(absent).astype(counts.dtype))
    values, counts = values[counts > 0], counts[counts > 0]
    if equal_nan:
        return UniqueCounts(to_device(values), counts)
    # No NaN equals another, so each is listed: that of a fill value, once for every absent cell.
    copies = np.where(values != values, counts, 1)
    if not affordable(int(copies.sum()), values.size):
        raise CapacityError(
            "every absent cell reads NaN and so is a value of its own: use nan_to_num first"
        )
    counts = np.where(values != values, 1, counts)
    values, counts = (np.repeat(x, copies.astype(np.int64)) for x in (values, counts))
    return UniqueCounts(to_device(values), counts)


@takes_sparse
def unique_counts(a: SparseArray) -> UniqueCounts:
    """The distinct values, ascending, and how many cells hold each. Not for use under jit."""
    return _tally(a, equal_nan=False)


@takes_sparse
def unique_values(a: SparseArray) -> Any:
    """The distinct values, ascending. Not for use under jit."""
    return unique_counts(a).values


@staged
def _on_all_cells(x: Any, table: Any, *, function: Function, has_fill: bool) -> Any:
    if not entries.is_sparse(x):
        return function(table, x)
    data = zero_unless(entries.stored_mask(x), function(table, x.data))
    absent = jnp.broadcast_to(x.fill_value, x._batch_shape)
    return x._replace(data=data, fill=function(table, absent) if has_fill else None)


_on_zero = staged(lambda table, zero, *, function: function(table, zero), for_host=True)


def _look_up(function: Function, table: Any, x: Any) -> Any:
    """`function(table, cells)` for the cells of `x`. The table is an operand of the program."""
    has_fill = entries.is_sparse(x) and x.n_sparse > 0
    if has_fill and x._fill is None and _jax.is_concrete(table):
        has_fill = bool(_on_zero(table, x.fill_value, function=function))
    return _on_all_cells(x, table, function=function, has_fill=has_fill)


def _place(table: Any, x: Any, *, or_equal: bool) -> jax.Array:
    """`table` is a vector and the indices that sort it, or None."""
    vector, sorter = table
    if not entries.is_sparse(vector):
        return count_below(vector if sorter is None else vector[sorter], x, or_equal=or_equal)
    # The place is a count of cells, so it needs no `sorter`.
    vector = widen(vector, 0, 0)
    fill = jnp.reshape(vector.fill_value, 1)
    stored = jnp.sort(jnp.where(entries.stored_mask(vector), vector.data, fill))
    in_slots, is_past_fill = (count_below(y, x, or_equal=or_equal) for y in (stored, fill))
    return in_slots + (vector.size - vector.nse) * is_past_fill


_PLACES = {side: functools.partial(_place, or_equal=side == "right") for side in ("left", "right")}


def _occurs(tests: jax.Array, x: Any) -> jax.Array:
    x, tests = jnp.asarray(x), jnp.ravel(tests)
    if tests.size <= _FEW_TESTS:
        return (x[..., None] == jnp.expand_dims(tests, range(x.ndim))).any(-1)
    tests = jnp.sort(tests.astype(jnp.result_type(tests, x)))
    return tests.at[count_below(tests, x, or_equal=False)].get(mode="clip") == x


def _inverse(a: SparseArray, values: jax.Array, equal_nan: bool) -> Any:
    """For each cell, the position of its value."""
    positions = searchsorted(values, a)
    if equal_nan or not np.isnan(_jax.to_host(values)).any():
        return positions
    return _with_nans_apart(positions, a)


@staged
def _with_nans_apart(positions: SparseArray, a: SparseArray) -> jax.Array:
    """Each NaN is a value of its own, and the distinct values list them all."""
    is_nan = jnp.isnan(todense(a))
    return todense(positions) + jnp.where(is_nan, is_nan.ravel().cumsum().reshape(a.shape) - 1, 0)


def _first_positions(inverse: Any, count: int) -> np.ndarray:
    """Where in the flattened array each of `0..count-1` first occurs."""
    if not entries.is_sparse(inverse):
        return np.unique(inverse, return_index=True)[1]
    flat = entries.to_bcoo(widen(ravel(inverse), 0, 0))
    used = int(flat.count_stored())
    places, labels = _jax.to_host(flat.indices)[:used, 0], _jax.to_host(flat.data)[:used]
    first = np.full(count, flat.size, np.int64)
    np.minimum.at(first, labels, places)
    if used < flat.size:
        # Entries that sit at their own rank are those before the first absent cell.
        np.minimum.at(first, int(flat.fill_value), (places == np.arange(used)).sum())
    return first


@takes_sparse
def unique_inverse(a: SparseArray) -> UniqueInverse:
    """`unique_values`, and a sparse array of each cell's position among them."""
    return UniqueInverse(*unique(a, return_inverse=True, equal_nan=False))


@takes_sparse
def unique_all(a: SparseArray) -> UniqueAll:
    """`unique_counts` and `unique_inverse`, and where each value first occurs when flattened."""
    return UniqueAll(*unique(a, True, True, True, equal_nan=False))


@takes_sparse
def unique(
    a: SparseArray,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    equal_nan: bool = True,
) -> Any:
    """`numpy.unique` of all the cells. The inverse is sparse. Not for use under jit."""
    values, counts = _tally(a, equal_nan)
    inverse = _inverse(a, values, equal_nan) if return_index or return_inverse else None
    extras = [_first_positions(inverse, len(values))] if return_index else []
    extras += [inverse] * return_inverse + [counts] * return_counts
    return (values, *extras) if extras else values


def _table(x: Any) -> Any:
    return as_values(x, may_underflow=True) if isinstance(x, list | tuple) else array_operand(x)


@operation
def isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False
) -> Any:
    """Whether each cell of `element` occurs among `test_elements`. Sparse if `element` is."""
    tests = _table(list(test_elements) if isinstance(test_elements, set) else test_elements)
    if entries.is_sparse(tests):
        tests = _tally(tests, equal_nan=True).values if _jax.is_concrete(tests) else todense(tests)
    found = _look_up(_occurs, tests, operand(element))
    return ufuncs.logical_not(found) if invert else found


@operation
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    """Where each cell of `v` would go in the ascending vector `a`. Sparse if `v` is."""
    a = _table(a)
    if a.ndim != 1:
        raise ValueError(f"searchsorted looks in a vector, got shape {a.shape}")
    if side not in _PLACES:
        raise ValueError(f"side must be 'left' or 'right', got {side!r}")
    sorter = None if sorter is None or entries.is_sparse(a) else todense(sorter)
    return _look_up(_PLACES[side], (a, sorter), operand(v))
