"""Reductions. Absent entries count, as zero or as the fill value."""

import builtins
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import coo
from ndsparse._core.canonical import along_entries
from ndsparse._core.checks import require
from ndsparse._core.validation import index_dtype_for, requested_dtype
from ndsparse._kernels.kernel import accumulator_dtype
from ndsparse._kernels.layers.extremum import identity_of
from ndsparse._kernels.structure.fused import sum_groups
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import as_axes, by_kind, data_axis
from ndsparse._ops.common.convert import todense
from ndsparse._ops.common.fill import after_check
from ndsparse._ops.common.operands import takes_sparse
from ndsparse._ops.common.resize import trim
from ndsparse._ops.common.wrapping import is_narrower_than_numpys, largest_magnitude, unless_wrapped
from ndsparse._ops.elementwise import ufuncs
from ndsparse._ops.reductions.chosen import Chosen, Statistic, as_mask, reduce_chosen
from ndsparse._ops.reductions.fibres import fibres_to_reduce, has_few_fibres
from ndsparse._ops.shape.diagonal import diagonal
from ndsparse._ops.shape.reshape import reshape_kinds
from ndsparse._ops.shape.transpose import transpose
from ndsparse._run import staged

Axes = tuple[int, ...]
_DENSE: dict[str, Callable[..., Any]] = {
    "sum": jnp.sum,
    "prod": jnp.prod,
    "max": jnp.max,
    "min": jnp.min,
}


def as_number(count: int, dtype: Any) -> Any:
    """A count of any size in `dtype`; integers wrap, as their sums do."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.asarray(float(count), dtype)
    if dtype.kind == "b":
        return np.asarray(count > 0)
    return np.asarray(count % 2**64, np.uint64).astype(dtype)


def _power(base: jax.Array, exponent: int) -> jax.Array:
    result = jnp.ones_like(base)
    for bit in bin(exponent)[2:]:
        result = result * result * (base if bit == "1" else jnp.ones_like(base))
    return result


def _repeated(op: str, value: Any, count: int) -> Any:
    """The reduction of `count` copies of `value`."""
    if op == "sum":
        return value * as_number(count, value.dtype) if count else jnp.zeros_like(value)
    return _power(value, count) if op == "prod" else value


def _reduce_fibres(a: SparseArray, axes: Axes, op: str) -> SparseArray:
    fibres = fibres_to_reduce(a, axes, in_runs=op == "prod")
    if op == "sum" and a._fill is None:
        return fibres.sums()
    a, stored = fibres.array, fibres.reduce_values(op)
    fill, (always, more) = entries.fill_like_data(a), fibres.absent()
    if op == "sum":
        # A fibre without absent cells must not meet an infinite fill value.
        rest = jnp.where(more > 0, fill, jnp.zeros_like(fill)) * more.astype(a.dtype)
        total = stored + (_repeated(op, fill, always) + rest)
    elif op == "prod":
        total = stored * _power(fill, always)
        for bit in range(builtins.min(fibres.length, a.nse).bit_length()):
            total = total * jnp.where((more >> bit) & 1, fill, jnp.ones_like(fill))
            fill = fill * fill
    else:
        best = jnp.maximum if op == "max" else jnp.minimum
        total = jnp.where((more > 0) | (always > 0), best(stored, fill), stored)
    if a._fill is None and fibres.length:
        return fibres.result(total, None)
    empty = jnp.broadcast_to(a.fill_value, a._batch_shape)
    return fibres.result(total, _repeated(op, empty, fibres.length))


def _sum_sparse_axes(a: SparseArray, axes: Axes) -> SparseArray:
    """Over some of the sparse axes, where absent entries add nothing."""
    kept = tuple(axis for axis in range(a.n_sparse) if a.n_batch + axis not in axes)
    extents = [a._sparse_shape[axis] for axis in kept]
    indices, n_keys = entries.to_bcoo(a).indices, entries.sort_keys_for(kept)
    indices, data = sum_groups(indices, a.data, extents=a._sparse_shape, axes=kept, n_keys=n_keys)
    return entries.within_cells(coo(data, indices, extents))


def _reduce_in_place(a: SparseArray, op: str, axes: Axes) -> SparseArray:
    """Over dense axes, and batch axes that share the pattern: the entries stay where they are."""
    options = {"dtype": a.dtype} if op in ("sum", "prod") else {}
    batch = tuple(axis for axis in axes if axis < a.n_batch)
    copies = math.prod(a.shape[axis] for axis in axes if axis >= a.n_batch)
    data = _DENSE[op](entries.clean_data(a), [data_axis(a, axis) for axis in axes], **options)
    fill = a._fill
    if fill is not None or (op == "prod" and math.prod(a.shape[axis] for axis in axes) == 0):
        per_element = _repeated(op, jnp.broadcast_to(a.fill_value, a._batch_shape), copies)
        fill = _DENSE[op](per_element, batch, **options)
    buffers = a._buffers.map_structure(lambda x: x.squeeze(batch))
    return a._wrap(buffers._replace(data=data, fill=fill), a._sparse_shape)


def _sum_batches_with_fill(a: SparseArray, axes: Axes) -> SparseArray:
    """The fill values must be equal, but each keeps its own derivative."""
    held = jax.lax.stop_gradient(a._fill)
    # Zeros that carry those derivatives. They are added to every cell, so entries lose them first.
    moves = jnp.where(jnp.isfinite(held), a._fill - held, 0)
    a = a._replace(data=a.data - along_entries(moves, a.data.ndim), fill=held)
    total, moves = _reduce_fibres(a, axes, "sum"), moves.sum(axes)
    data = total.data + along_entries(moves, total.data.ndim)
    return total._replace(data=data, fill=total._fill + moves)


def _reduce(a: SparseArray, *, op: str, axes: Axes, dtype: Any) -> SparseArray:
    result = ufuncs.astype(a, accumulator_dtype(dtype))
    batch, sparse, dense = (
        tuple(i for i in kind if i in axes) for kind in by_kind(a, range(a.ndim))
    )
    if dense:
        result = _reduce_in_place(result, op, dense)
    # Sorting and summing in one kernel also beats a table with nearly a cell for each entry.
    must_sort = not has_few_fibres(result, [axis - a.n_batch for axis in sparse], entries_each=2)
    if op == "sum" and result._fill is None and 0 < len(sparse) < a.n_sparse and must_sort:
        result = _sum_sparse_axes(result, sparse)
    elif sparse:
        result = _reduce_fibres(result, sparse, op)
    if batch and result.n_sparse == 0:
        result = entries.whole(todense(result), result.n_batch)
        shared = np.zeros((1,) * (result.n_batch + 1) + (0,), np.int32)
        result = _reduce_in_place(result._replace(indices=shared), op, batch).unshare()
    elif batch and builtins.all(result.indices.shape[axis] == 1 for axis in batch):
        result = _reduce_in_place(result, op, batch)
    elif batch and op == "sum" and result._fill is not None and jnp.issubdtype(dtype, jnp.inexact):
        result = _sum_batches_with_fill(result, batch)
    elif batch:
        result = _reduce_fibres(result, batch, op)
    return ufuncs.astype(result, dtype)


def _reduce_stored(a: SparseArray, *, op: str, axes: Axes, dtype: Any) -> SparseArray:
    """Like `_reduce`, without the absent cells."""
    result = ufuncs.astype(a.with_fill(None), accumulator_dtype(dtype))
    if dense := tuple(axis for axis in axes if axis >= a.ndim - a.n_dense):
        result = _reduce_in_place(result, op, dense)
    others = [axis for axis in axes if axis not in dense]
    fibres = fibres_to_reduce(result, others, stored_only=True, in_runs=op == "prod")
    result = fibres.result(fibres.reduce_values(op), None)
    if op == "prod":
        is_used = entries.stored_mask(result) if result.n_sparse else fibres.counts() > 0
        empty = along_entries(~is_used, result.data.ndim)
        result = result._replace(data=jnp.where(empty, jnp.ones_like(result.data), result.data))
        result = result.with_fill(1) if result.n_sparse else result
    return ufuncs.astype(result, dtype)


@staged
def _reduce_and_arrange(
    a: SparseArray, *, core: Callable[..., SparseArray], axes: Axes, keepdims: bool, **static: Any
) -> Any:
    result = core(a, axes=axes, **static)
    if keepdims:
        shape = tuple(1 if i in axes else size for i, size in enumerate(a.shape))
        result = reshape_kinds(result, *by_kind(a, shape))
    return entries.like(a, result) if result.ndim else todense(result)


def reduce_with(
    core: Callable[..., SparseArray], a: Any, axis: Any, keepdims: bool, **static: Any
) -> Any:
    """Run `core(a, axes=...)`, which removes the axes. A result without axes is a JAX scalar."""
    axes = tuple(sorted(as_axes(axis, a.ndim)))
    result = _reduce_and_arrange(a, core=core, axes=axes, keepdims=bool(keepdims), **static)
    return result if {*by_kind(a, range(a.ndim))[1]} <= {*axes} else trim(result)


def require_cells(a: SparseArray, axis: Any, what: str) -> None:
    if builtins.any(a.shape[i] == 0 for i in as_axes(axis, a.ndim)):
        raise ValueError(f"{what} of an empty axis of shape {a.shape} has no value")


def _product_of(chosen: Chosen) -> jax.Array:
    one = jnp.ones((), chosen.fill.dtype)
    rest = jnp.where(chosen.absent > 0, chosen.fill, one)
    if rest.dtype != bool and chosen.absent.dtype.kind == "i":
        square = lambda bit, state: (
            state[0] * jnp.where((chosen.absent >> bit) & 1, state[1], one),
            jnp.where(chosen.absent >> bit > 1, state[1], one) ** 2,
        )
        bits = 8 * chosen.absent.dtype.itemsize - 1
        rest = jax.lax.fori_loop(0, bits, square, (jnp.ones_like(rest), rest))[0]
    return chosen.reduce(chosen.values, "prod", 1) * rest


def _extreme_of(chosen: Chosen, initial: Any, *, op: str) -> jax.Array:
    best, worst = jnp.maximum if op == "max" else jnp.minimum, identity_of(op, chosen.fill.dtype)
    rest = jnp.where(chosen.absent > 0, chosen.fill, worst)
    result = best(chosen.reduce(chosen.values, op, worst), rest)
    return chosen.where_any(result, 0) if initial is None else best(result, initial)


def require_chosen_cells(a: SparseArray, axis: Any, where: Any, what: str, advice: str) -> Any:
    """`a`, tied to a check that `where` leaves a cell in each fibre."""
    require_cells(a, axis, what)
    is_chosen = as_mask(where, a).any(tuple(as_axes(axis, a.ndim))).all()
    return after_check(require(is_chosen, f"where leaves no cell for a {what}: {advice}"), a)


def _extreme(
    op: str, a: SparseArray, axis: Any, keepdims: bool, stored_only: bool, where: Any, initial: Any
) -> Any:
    if where is None and initial is None:
        require_cells(a, axis, op)
        return _reduction(op, a, axis, keepdims, None, stored_only)
    if initial is None and not stored_only:
        a = require_chosen_cells(a, axis, where, op, "pass initial=")
    statistic = Statistic(_extreme_of, a.dtype, (("op", op),), keeps_zero=initial is None)
    initial = None if initial is None else jnp.asarray(initial, a.dtype)
    wide = ufuncs.astype(a, accumulator_dtype(a.dtype))
    return reduce_chosen(statistic, wide, axis, keepdims, stored_only, where, initial)


def _reduction(
    op: str,
    a: SparseArray,
    axis: Any,
    keepdims: bool,
    dtype: Any = None,
    stored_only: bool = False,
    where: Any = None,
) -> Any:
    """`where` is for sums and products."""
    dtype = requested_dtype(dtype) if dtype else result_dtype(_DENSE[op], a.dtype)
    if where is not None:
        statistic = Statistic(Chosen.sum, dtype, keeps_zero=True)
        if op == "prod":
            statistic = Statistic(_product_of, dtype, needs_runs=True)
            if a._fill is not None and dtype.kind != "b" and not stored_only:
                # A power of the fill value needs the exact count.
                index_dtype_for([math.prod(a.shape[i] for i in as_axes(axis, a.ndim))])
        wide = ufuncs.astype(a, accumulator_dtype(dtype))
        return reduce_chosen(statistic, wide, axis, keepdims, stored_only, where)
    if a._base is not a:
        axes = [a._base_axes[i] for i in as_axes(axis, a.ndim)]
        result = _reduction(op, a._base, axes, keepdims, dtype, stored_only)
        # The result has the kept axes in ascending order, and `a` shows them in this one.
        kept = [i for i in a._base_axes if keepdims or i not in axes]
        return transpose(result, [sorted(kept).index(i) for i in kept]) if kept else result
    if stored_only and op == "sum":
        a, stored_only = a.with_fill(None), False
    return reduce_with(
        _reduce_stored if stored_only else _reduce, a, axis, keepdims, op=op, dtype=dtype
    )


def bound_on_sums(a: SparseArray, cells: int) -> int:
    """On the magnitude of a sum over so many cells of an integer array."""
    terms = builtins.min(cells, a._base.data.size) if a._base._fill is None else cells
    return terms * largest_magnitude(a)


def bound_on_products(a: SparseArray, cells: int) -> int:
    """Like `bound_on_sums`, but any number past 2^64 stands for a larger one."""
    return largest_magnitude(a) ** builtins.min(cells, 65)


def as_integers(a: SparseArray, dtype: np.dtype) -> SparseArray:
    """The terms of a reduction in the integer `dtype`."""
    return a if a.dtype.kind in "iub" else ufuncs.astype(a, dtype)


def result_dtype(reduction: Callable[..., Any], dtype: Any) -> np.dtype:
    return _result_dtype(reduction, dtype, jax.enable_x64.value)


@functools.cache
def _result_dtype(reduction: Callable[..., Any], dtype: Any, x64: bool) -> np.dtype:
    return jax.eval_shape(reduction, jax.ShapeDtypeStruct((1,), dtype)).dtype


@takes_sparse
def sum(
    a: SparseArray,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    stored_only: bool = False,
    where: Any = None,
) -> Any:
    """The sum over axes: sparse, or a JAX scalar if no axis is left.

    With `stored_only`, here and in the other reductions, absent cells take no part. Where there is
    no entry the result is zero, or one for `prod` and `all`. `where`, a dense or sparse mask
    that broadcasts, leaves out the cells where it is false. An integer result that wraps round
    raises, unless `dtype` names a type in which NumPy's would too.

    >>> import ndsparse
    >>> sum(ndsparse.eye(3) + 1, axis=0).todense().tolist()
    [4.0, 4.0, 4.0]
    """
    a = a.with_fill(None) if stored_only else a
    total = _reduction("sum", a, axis, keepdims, dtype, where=where)
    is_count = a.dtype == bool and total.dtype.kind in "iu" and total.dtype.itemsize >= 4
    if not is_count and not is_narrower_than_numpys(total.dtype, dtype):
        return total
    a, cells = as_integers(a, total.dtype), math.prod(a.shape[i] for i in as_axes(axis, a.ndim))
    estimate = lambda: _reduction("sum", a, axis, keepdims, np.float32, where=where)
    what = "a count" if is_count else "an integer sum"
    return unless_wrapped(total, bound_on_sums(a, cells), estimate, what)


@takes_sparse
def prod(
    a: SparseArray,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    stored_only: bool = False,
    where: Any = None,
) -> Any:
    """The product over axes."""
    total = _reduction("prod", a, axis, keepdims, dtype, stored_only, where)
    if not is_narrower_than_numpys(total.dtype, dtype):
        return total
    a, cells = as_integers(a, total.dtype), math.prod(a.shape[i] for i in as_axes(axis, a.ndim))
    estimate = lambda: _reduction("prod", a, axis, keepdims, np.float32, stored_only, where)
    return unless_wrapped(total, bound_on_products(a, cells), estimate, "an integer product")


@takes_sparse
def max(
    a: SparseArray,
    axis: Any = None,
    *,
    keepdims: bool = False,
    stored_only: bool = False,
    where: Any = None,
    initial: Any = None,
) -> Any:
    """The maximum over axes, and `initial`. Without that, `where` must leave a cell for each."""
    return _extreme("max", a, axis, keepdims, stored_only, where, initial)


@takes_sparse
def min(
    a: SparseArray,
    axis: Any = None,
    *,
    keepdims: bool = False,
    stored_only: bool = False,
    where: Any = None,
    initial: Any = None,
) -> Any:
    """The minimum over axes; see `max`."""
    return _extreme("min", a, axis, keepdims, stored_only, where, initial)


@takes_sparse
def any(
    a: SparseArray,
    axis: Any = None,
    *,
    keepdims: bool = False,
    stored_only: bool = False,
    where: Any = None,
) -> Any:
    """Whether some cell is non-zero."""
    return _reduction(
        "sum", ufuncs.astype(a, bool), axis, keepdims, np.dtype(bool), stored_only, where
    )


@takes_sparse
def all(
    a: SparseArray,
    axis: Any = None,
    *,
    keepdims: bool = False,
    stored_only: bool = False,
    where: Any = None,
) -> Any:
    """Whether every cell is non-zero."""
    return _reduction(
        "prod", ufuncs.astype(a, bool), axis, keepdims, np.dtype(bool), stored_only, where
    )


@takes_sparse
def count_nonzero(
    a: SparseArray,
    axis: Any = None,
    *,
    keepdims: bool = False,
    stored_only: bool = False,
    where: Any = None,
) -> Any:
    """The number of non-zero cells."""
    return sum(
        ufuncs.astype(a, bool), axis, keepdims=keepdims, stored_only=stored_only, where=where
    )


@takes_sparse
def trace(
    a: SparseArray, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None
) -> Any:
    """The sum along a diagonal."""
    return sum(diagonal(a, offset, axis1, axis2), -1, dtype)
