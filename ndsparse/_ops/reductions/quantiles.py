"""Medians and other quantiles, from one sort of the entries."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.checks import depending_on, require
from ndsparse._core.validation import as_buffer, index_dtype_for
from ndsparse._kernels.kernel import accumulator_dtype
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import as_axes
from ndsparse._ops.common.operands import takes_sparse
from ndsparse._ops.elementwise import ufuncs
from ndsparse._ops.reductions.chosen import Chosen, Statistic, reduce_chosen
from ndsparse._ops.reductions.order import by_value
from ndsparse._ops.reductions.reduce import require_cells
from ndsparse._ops.shape.transpose import moveaxis

_METHODS = ("linear", "lower", "higher", "midpoint", "nearest")
# A share is a whole number of steps of this size, and a small rest.
_STEP_BITS = 22


def _in_steps(shares: Any) -> tuple[Any, Any]:
    xp = np if isinstance(shares, np.ndarray) else jnp
    steps = xp.round(shares * 2**_STEP_BITS)
    rest = shares * 2**_STEP_BITS - steps
    return steps.astype(np.int32), rest.astype(jax.dtypes.canonicalize_dtype(float))


def _rank_of(share: tuple[jax.Array, jax.Array], last: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The whole part of `share * last`, and its fraction. A float32 product would miss ranks."""
    steps, rest = share
    estimate = lax.stop_gradient((steps + rest) * 2.0**-_STEP_BITS * last)
    near = jnp.round(estimate).astype(last.dtype)
    # Both terms wrap round, and their difference is small.
    beyond = ((steps * last - (near << _STEP_BITS)) + rest * last) * 2.0**-_STEP_BITS
    # A decimal share has no exact binary form, but often means a whole rank or half of one.
    miss = lax.stop_gradient(beyond - jnp.round(2 * beyond) / 2)
    noise = jnp.finfo(rest.dtype).eps * estimate * (1 if rest.dtype == np.float64 else 2.0**-18)
    beyond -= jnp.where(abs(miss) <= noise, miss, 0)
    return near + jnp.floor(beyond).astype(last.dtype), beyond - jnp.floor(beyond)


def _between(low: jax.Array, high: jax.Array, fraction: jax.Array) -> jax.Array:
    """The first form is exact between equal values, and the second cannot overflow."""
    mixed = jnp.where(fraction > 0, low * (1 - fraction) + high * fraction, low)
    return jnp.where(jnp.isfinite(high - low), low + (high - low) * fraction, mixed)


def _quantiles_of(chosen: Chosen, shares: Any, *, method: str) -> jax.Array:
    """They lie along a last axis."""
    if chosen.fibres is None:
        return chosen.where_any(chosen.fill, math.nan)
    fibres, fill, absent = chosen.fibres, chosen.fill[..., None], chosen.absent[..., None]
    rank, fraction = _rank_of(shares, jnp.maximum(chosen.cells - 1, 0)[..., None])
    up: Any = {
        "lower": False,
        "higher": fraction > 0,
        "nearest": fraction + rank % 2 * 2**-24 > 0.5,
    }
    if method in up:
        rank, fraction = rank + up[method], jnp.zeros_like(fraction)
    elif method == "midpoint":
        fraction = jnp.where(fraction > 0, 0.5, fraction)
    # NaN sorts last.
    keyed = dataclasses.replace(fibres, values=jnp.where(chosen.is_chosen, chosen.values, math.nan))
    ordered = take_entries(chosen.values, by_value(keyed, False, stored_only=True).source)
    count = lambda flags: chosen.reduce(flags.astype(absent.dtype))
    below = count(chosen.values < chosen.spread(chosen.fill))[..., None]

    def value_at(rank: jax.Array) -> jax.Array:
        """The absent cells lie between the entries below the fill value and the others."""
        places = fibres.starts()[..., None] + jnp.where(rank < below, rank, rank - absent)
        flat = places.reshape(*places.shape[:-2], math.prod(places.shape[-2:]))
        values = take_entries(ordered, flat.astype(fibres.slot.dtype)).reshape(places.shape)
        return jnp.where((rank >= below) & (rank < below + absent), fill, values)

    result = _between(value_at(rank), value_at(rank + (fraction > 0)), fraction)
    has_nan = (count(jnp.isnan(chosen.values)) > 0) | jnp.isnan(chosen.fill)
    return chosen.where_any(jnp.where(has_nan[..., None], math.nan, result), math.nan)


def _quantile(
    a: SparseArray,
    q: Any,
    whole: int,
    axis: Any,
    keepdims: bool,
    stored_only: bool,
    where: Any,
    *,
    method: str = "linear",
    skip_nan: bool,
) -> Any:
    """`q` runs from zero to `whole`."""
    if a.dtype.kind == "c":
        raise TypeError(f"a quantile needs real values, not {a.dtype}: take abs or real")
    if method not in _METHODS:
        raise ValueError(f"unknown method={method!r}: choose one of {_METHODS}")
    require_cells(a, axis, "a quantile")
    if not stored_only:
        # Ranks must be exact.
        index_dtype_for([math.prod(a.shape[i] for i in as_axes(axis, a.ndim))])
    q = as_buffer(q)
    q = _jax.to_host(q).astype(np.float64) if _jax.is_concrete(q) else q
    ok = require((q >= 0) & (q <= whole), f"q must lie between 0 and {whole}")
    shares = _in_steps(depending_on(ok, q.ravel() / whole))
    dtype = jnp.result_type(a.dtype, float)
    statistic = Statistic(_quantiles_of, dtype, (("method", method),), skip_nan, needs_runs=True)
    statistic = statistic._replace(keeps_zero=stored_only or where is None)
    a = ufuncs.astype(a, accumulator_dtype(dtype))
    result = reduce_chosen(statistic, a, axis, keepdims, stored_only, where, shares)
    if not entries.is_sparse(result):
        return result.reshape(q.shape)
    shape = (*q.shape, *result.shape[:-1])
    return entries.like(a, (moveaxis(result, -1, 0) if q.ndim else result).reshape(shape))


def _quantile_function(name: str, whole: int, skip_nan: bool, doc: str) -> Any:
    def function(
        a: SparseArray,
        q: Any,
        axis: Any = None,
        *,
        method: str = "linear",
        keepdims: bool = False,
        stored_only: bool = False,
        where: Any = None,
    ) -> Any:
        options: Any = {"method": method, "skip_nan": skip_nan}
        return _quantile(a, q, whole, axis, keepdims, stored_only, where, **options)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return takes_sparse(function)


quantile = _quantile_function(
    "quantile",
    1,
    False,
    """The quantiles `q`, from 0 to 1, of the cells along axes. NaN propagates.

    The axes of `q` come first in the result. `method` is "linear", "lower", "higher", "midpoint"
    or "nearest", as in NumPy. The cost is one sort of the entries.
    """,
)
percentile = _quantile_function("percentile", 100, False, "`quantile`, for `q` from 0 to 100.")
nanquantile = _quantile_function("nanquantile", 1, True, "`quantile`, ignoring NaN.")
nanpercentile = _quantile_function("nanpercentile", 100, True, "`percentile`, ignoring NaN.")


@takes_sparse
def median(
    a: SparseArray,
    axis: Any = None,
    *,
    keepdims: bool = False,
    stored_only: bool = False,
    where: Any = None,
) -> Any:
    """The middle of the sorted cells along axes, absent ones included. NaN propagates.

    >>> import ndsparse
    >>> median(ndsparse.asarray([0, 5, 0, 1])).item()
    0.5
    """
    return _quantile(a, 1, 2, axis, keepdims, stored_only, where, skip_nan=False)


@takes_sparse
def nanmedian(
    a: SparseArray,
    axis: Any = None,
    *,
    keepdims: bool = False,
    stored_only: bool = False,
    where: Any = None,
) -> Any:
    """`median`, ignoring NaN."""
    return _quantile(a, 1, 2, axis, keepdims, stored_only, where, skip_nan=True)
