"""Reducing the cells that a mask chooses, at the cost of the entries and the mask.

A fibre's chosen cells are some of its entries and a number of copies of the fill value. That
number follows from the mask's own shape, so the mask is never broadcast.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import coo
from ndsparse._core.canonical import along_entries
from ndsparse._core.capacity import affordable
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import as_axes
from ndsparse._ops.common.convert import fromdense, todense
from ndsparse._ops.common.fill import agree
from ndsparse._ops.common.operands import array_operand
from ndsparse._ops.common.resize import trim
from ndsparse._ops.common.split import update_layout, widen
from ndsparse._ops.elementwise import ufuncs
from ndsparse._ops.elementwise.sites import read_at, unrepeated
from ndsparse._ops.reductions.fibres import Fibres, fibres_to_reduce, with_axes_sparse
from ndsparse._ops.shape.reshape import expand_dims, with_rank
from ndsparse._run import staged
from ndsparse._run.replay import decide

Axes = tuple[int, ...]


class Chosen(NamedTuple):
    """The chosen cells of many fibres."""

    # None for fibres without entries. Each of them then has one slot, which is not chosen.
    fibres: Fibres | None
    values: jax.Array  # zero unless chosen
    is_chosen: jax.Array
    cells: jax.Array  # how many are chosen in each fibre
    absent: jax.Array  # how many of those are absent
    fill: jax.Array  # zero where none is
    has_fill: bool
    stored_only: bool

    def reduce(self, per_entry: Any, op: str = "sum", neutral: Any = 0) -> jax.Array:
        """Over the chosen entries."""
        terms = jnp.where(self.is_chosen, per_entry, jnp.asarray(neutral, per_entry.dtype))
        return terms if self.fibres is None else self.fibres.reduce(terms, op)

    def spread(self, per_fibre: jax.Array) -> jax.Array:
        return per_fibre if self.fibres is None else self.fibres.spread(per_fibre)

    def total(self, per_entry: jax.Array, per_absent: jax.Array) -> jax.Array:
        rest = jnp.where(self.absent > 0, per_absent, jnp.zeros_like(per_absent))
        return self.reduce(per_entry) + rest * self.absent.astype(rest.dtype)

    def sum(self) -> jax.Array:
        return self.total(self.values, self.fill) if self.has_fill else self.reduce(self.values)

    def where_any(self, result: jax.Array, otherwise: Any) -> jax.Array:
        """`otherwise` is for fibres without a chosen cell, which give zero with `stored_only`."""
        otherwise = jnp.asarray(0 if self.stored_only else otherwise, result.dtype)
        return jnp.where(along_entries(self.cells > 0, result.ndim), result, otherwise)


class Statistic(NamedTuple):
    """`function(chosen, *operands, **options)` gives a value, or a vector, for each fibre."""

    function: Callable[..., jax.Array]
    dtype: Any  # of the result
    options: tuple[tuple[str, Any], ...] = ()
    skip_nan: bool = False
    # Whether it needs the entries of a fibre side by side, and without dense axes.
    needs_runs: bool = False
    # Whether a fibre without entries gives zero, if there is no fill value.
    keeps_zero: bool = False


def _evaluate(
    statistic: Statistic,
    operands: Any,
    fibres: Fibres | None,
    values: jax.Array,
    is_chosen: jax.Array,
    cells: jax.Array,
    fill: jax.Array | None,
    stored_only: bool,
) -> jax.Array:
    """The compiler drops the counts that a statistic does not read."""
    count = lambda flags: 0 if fibres is None else fibres.reduce(flags.astype(cells.dtype))
    zero = jnp.zeros((), values.dtype)
    has_fill, absent = fill is not None, cells - count(is_chosen)
    fill = zero if fill is None else fill
    if statistic.skip_nan:
        is_chosen, absent = is_chosen & (values == values), jnp.where(fill == fill, absent, 0)
        cells = count(is_chosen) + absent
    values, fill = jnp.where(is_chosen, values, zero), jnp.where(absent > 0, fill, zero)
    chosen = Chosen(fibres, values, is_chosen, cells, absent, fill, has_fill, stored_only)
    result = statistic.function(chosen, *operands, **dict(statistic.options))
    return result.astype(statistic.dtype)


@staged
def _of_fibres_with_entries(
    a: SparseArray,
    mask: Any,
    cells: Any,
    operands: Any,
    *,
    axes: Axes,
    statistic: Statistic,
    stored_only: bool,
) -> tuple[SparseArray, Any]:
    """Also gives the fill value of `a`, for each batch element of the result."""
    if statistic.needs_runs:
        a = widen(a, min(a.n_batch, *axes, a.ndim), 0).unshare()
    flags = a._replace(data=jnp.broadcast_to(read_at(mask, a), a.data.shape), fill=None)
    flags = with_axes_sparse(flags, axes)[0]
    fibres = fibres_to_reduce(a, axes, in_runs=statistic.needs_runs)
    is_chosen = (
        entries.clean_data(flags) if fibres.is_in_order else take_entries(flags.data, fibres.source)
    )
    if stored_only:
        cells = fibres.reduce(is_chosen.astype(cells.dtype))
    else:
        shape = (*fibres.array._batch_shape, fibres.capacity, *fibres.array._dense_shape)
        listed = coo(np.broadcast_to(False, shape), fibres.indices, fibres.extents)
        cells = jnp.broadcast_to(read_at(cells, listed), shape)
    fill = None if a._fill is None else entries.fill_like_data(fibres.array)
    result = _evaluate(
        statistic, operands, fibres, fibres.values, is_chosen, cells, fill, stored_only
    )
    return fibres.result(result, None), fibres.array._fill


@staged(at_once=True)
def _of_absent_cells(
    cells: Any, fill: Any, operands: Any, *, statistic: Statistic, stored_only: bool
) -> jax.Array:
    """For fibres without entries, in which so many cells are chosen."""
    cells, fill = jnp.broadcast_arrays(cells, along_entries(fill, cells.ndim))
    nothing = jnp.zeros(cells.shape, bool)
    return _evaluate(statistic, operands, None, fill, nothing, cells, fill, stored_only)


_with_rank = staged(with_rank, at_once=True)


def as_mask(where: Any, a: SparseArray) -> Any:
    """`where` with the rank of `a`."""
    mask = unrepeated(array_operand(where))
    if mask.dtype != bool:
        raise TypeError(f"where must hold booleans, got {mask.dtype}: compare it with a threshold")
    sizes = zip(mask.shape[::-1], a.shape[::-1], strict=False)
    if mask.ndim > a.ndim or any(own not in (1, full) for own, full in sizes):
        raise ValueError(f"where has shape {mask.shape}, which does not broadcast to {a.shape}")
    return with_rank(mask, a.ndim) if entries.is_sparse(mask) else _with_rank(mask, ndim=a.ndim)


@staged(at_once=True)
def _count_dense(mask: Any, *, axes: Axes, dtype: Any, copies: Any) -> jax.Array:
    return mask.sum(axes, dtype) * np.asarray(copies, dtype)


def _count_chosen(mask: Any, shape: tuple[int, ...], axes: Axes) -> Any:
    """For each fibre, with size 1 where the mask has. Past the integers' range, in floats."""
    dtype = jax.dtypes.canonicalize_dtype(int)
    if math.prod(shape[i] for i in axes) > np.iinfo(dtype).max:
        dtype = jax.dtypes.canonicalize_dtype(float)
    copies = math.prod(shape[i] for i in axes if mask.shape[i] == 1)
    if not entries.is_sparse(mask):
        return _count_dense(mask, axes=axes, dtype=dtype, copies=copies)
    cells = mask.sum(axes, dtype)
    if entries.is_sparse(cells) and not affordable(cells.size, mask.data.size):
        return cells * dtype.type(copies)
    return _count_dense(todense(cells), axes=(), dtype=dtype, copies=copies)


@staged(at_once=True)
def _usual_and_others(values: jax.Array, *, n_batch: int) -> tuple[jax.Array, jax.Array]:
    """One value of each batch element, which is NaN only if all are, and where they differ."""
    flat = values.reshape(*values.shape[:n_batch], math.prod(values.shape[n_batch:]))
    usual = jnp.take_along_axis(flat, (flat == flat).argmax(-1, keepdims=True), -1)
    return usual[..., 0], ~agree(flat, usual).reshape(values.shape)


def _with_other_fibres(listed: SparseArray, others: Any) -> SparseArray:
    """`others`, which broadcasts, holds the result for the fibres that are not listed."""
    if not entries.is_sparse(others):
        usual, differs = _usual_and_others(others, n_batch=listed.n_batch)
        is_known = _jax.is_concrete(differs)
        if usual.size == others.size or (is_known and not decide(np.any, differs)):
            return listed.with_fill(usual)
        nse = None if is_known else others.size // usual.size
        sites = fromdense(differs, "bcoo", nse, listed.indices.dtype, listed.n_batch, 0)
        others = sites.with_data(read_at(others, sites)).with_fill(usual)
    is_listed = listed._replace(data=np.broadcast_to(True, listed.data.shape))
    return ufuncs.where(is_listed, listed, others)


_with_last_axes = staged(lambda x, *, count: x.reshape(x.shape + (1,) * count), compile=False)


def reduce_chosen(
    statistic: Statistic,
    a: SparseArray,
    axis: Any,
    keepdims: bool,
    stored_only: bool,
    where: Any,
    *operands: Any,
) -> Any:
    """Like the other reductions: sparse, or a JAX array if no axis is left.

    A statistic with several values for each fibre gives them along a last axis.
    """
    axes = tuple(sorted(as_axes(axis, a.ndim)))
    mask = as_mask(np.True_ if where is None else where, a)
    # Counts of entries alone always fit the integers.
    cells: Any = (
        np.zeros((1,) * (a.ndim - len(axes)), np.int32)
        if stored_only
        else _count_chosen(mask, a.shape, axes)
    )
    a, kept = a.with_fill(None) if stored_only else a, a.ndim - len(axes)
    how: Any = {"statistic": statistic, "stored_only": stored_only}
    result, fill = _of_fibres_with_entries(a, mask, cells, operands, axes=axes, **how)
    result, more = trim(result), result.shape[kept:]
    if result.n_sparse and result.size and not (fill is None and statistic.keeps_zero):
        fill = np.zeros((), a.dtype) if fill is None else fill
        of_absent = lambda cells: _of_absent_cells(cells, fill, operands, **how)
        others: Any
        if entries.is_sparse(cells):
            cells = update_layout(cells, result.n_batch, 0, None)
            absent = jnp.broadcast_to(cells.fill_value, cells._batch_shape)
            others = cells._replace(data=of_absent(cells.data), fill=of_absent(absent))
        else:
            others = of_absent(cells)
        result = _with_other_fibres(result, _with_last_axes(others, count=len(more)))
    result = expand_dims(result, axes) if keepdims else result
    return entries.like(a, result) if kept or (keepdims and a.ndim) else todense(result)
