"""Means, spreads and norms, and the reductions that skip NaN."""

import inspect
import math
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._core.canonical import along_entries
from ndsparse._core.operation import Function, operation
from ndsparse._core.validation import requested_dtype
from ndsparse._kernels.kernel import accumulator_dtype
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import as_axes
from ndsparse._ops.common.operands import takes_sparse
from ndsparse._ops.elementwise import ufuncs
from ndsparse._ops.elementwise.apply import combine
from ndsparse._ops.reductions import order, reduce
from ndsparse._ops.reductions.chosen import Chosen, Statistic, reduce_chosen
from ndsparse._ops.reductions.fibres import fibres_to_reduce
from ndsparse._ops.reductions.reduce import Axes, reduce_with, result_dtype


def _squared(x: jax.Array) -> jax.Array:
    return jnp.real(x * jnp.conj(x))


def _root(variance: jax.Array) -> jax.Array:
    """The square root, whose derivative is zero rather than NaN where all cells agree."""
    flat = variance == 0
    return jnp.where(flat, 0, jnp.sqrt(jnp.where(flat, 1, variance)))


def _moment(
    a: SparseArray,
    *,
    axes: Axes,
    dtype: Any,
    wide: Any,
    central: bool,
    stored_only: bool,
    ddof: float,
    skip_nan: bool,
) -> SparseArray:
    """The mean, or the variance in a second pass, which avoids cancellation."""
    fibres = fibres_to_reduce(ufuncs.astype(a, wide), axes, stored_only)
    real = np.finfo(wide).dtype
    values, fill = fibres.values, entries.fill_like_data(fibres.array)
    always, more = fibres.absent()
    absent, counted = float(always) + more.astype(real), jnp.ones(values.shape, bool)
    # Every fibre without entries has the statistics of one that holds only the fill value.
    length = jnp.full(fill.shape, float(fibres.length), real)
    if skip_nan:
        counted, skipped = ~jnp.isnan(values), jnp.isnan(fill)
        absent, length = jnp.where(skipped, 0, absent), jnp.where(skipped, 0, length)
        present = fibres.reduce(counted.astype(fibres.slot.dtype))
    else:
        present = along_entries(fibres.counts(), values.ndim)
    count = present.astype(real) + absent
    values, own_fill = jnp.where(counted, values, 0), jnp.where(absent > 0, fill, 0)
    total = fibres.reduce(values) if skip_nan else fibres.reduce_values("sum")
    result = (total + absent * own_fill) / count
    empty = jnp.where(length > 0, fill, jnp.nan)
    if central:
        centre = jnp.where(count > 0, result, 0)
        spread = fibres.reduce(jnp.where(counted, _squared(values - fibres.spread(centre)), 0))
        spread += jnp.where(absent > 0, absent * _squared(own_fill - centre), 0)
        freedom = jnp.maximum(count - ddof, 0)
        result = jnp.where(freedom > 0, spread / freedom, jnp.nan)
        empty = jnp.where(length > ddof, _squared(fill - fill), jnp.nan)
    batch = fibres.array._batch_shape
    empty = jnp.broadcast_to(empty, batch + (1,) * (values.ndim - len(batch))).reshape(batch)
    is_zero = stored_only or (a._fill is None and fibres.length > ddof)
    return ufuncs.astype(fibres.result(result, None if is_zero else empty), dtype)


def _moment_of(chosen: Chosen, *, central: bool, ddof: float) -> jax.Array:
    count = chosen.cells.astype(np.finfo(chosen.values.dtype).dtype)
    centre = chosen.sum() / jnp.maximum(count, 1)
    if not central:
        return chosen.where_any(centre, math.nan)
    deviations = jnp.where(chosen.is_chosen, chosen.values - chosen.spread(centre), 0)
    spread = chosen.total(_squared(deviations), _squared(chosen.fill - centre))
    is_free = count > ddof
    variance = jnp.where(is_free, spread / jnp.where(is_free, count - ddof, 1), math.nan)
    return chosen.where_any(variance, math.nan)


def _statistic(
    a: SparseArray,
    axis: Any,
    dtype: Any,
    keepdims: bool,
    stored_only: bool,
    where: Any,
    *,
    central: bool,
    ddof: float = 0,
    skip_nan: bool = False,
) -> Any:
    dtype = requested_dtype(dtype or result_dtype(jnp.var if central else jnp.mean, a.dtype))
    wide = accumulator_dtype(jnp.promote_types(result_dtype(jnp.mean, a.dtype), dtype))
    options: Any = {"central": central, "ddof": ddof}
    if where is None:
        options |= {"dtype": dtype, "wide": wide, "skip_nan": skip_nan, "stored_only": stored_only}
        return reduce_with(_moment, a, axis, keepdims, **options)
    statistic = Statistic(
        _moment_of, dtype, tuple(options.items()), skip_nan, keeps_zero=stored_only
    )
    return reduce_chosen(statistic, ufuncs.astype(a, wide), axis, keepdims, stored_only, where)


@takes_sparse
def mean(
    a: SparseArray,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    stored_only: bool = False,
    where: Any = None,
) -> Any:
    """The mean over axes."""
    if stored_only or where is not None:
        return _statistic(a, axis, dtype, keepdims, stored_only, where, central=False)
    dtype = requested_dtype(dtype or result_dtype(jnp.mean, a.dtype))
    total = reduce.sum(a, axis, accumulator_dtype(dtype), keepdims=keepdims)
    cells = math.prod(a.shape[i] for i in as_axes(axis, a.ndim))
    return ufuncs.astype(combine(jnp.true_divide, total, float(cells)), dtype)


@takes_sparse
def var(
    a: SparseArray,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float | None = None,
    stored_only: bool = False,
    where: Any = None,
) -> Any:
    """The variance over axes. `correction` is the array API's name for `ddof`."""
    ddof = ddof if correction is None else correction
    return _statistic(a, axis, dtype, keepdims, stored_only, where, central=True, ddof=ddof)


@takes_sparse
def nanmean(
    a: SparseArray,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    stored_only: bool = False,
    where: Any = None,
) -> Any:
    """`mean`, ignoring NaN."""
    return _statistic(a, axis, dtype, keepdims, stored_only, where, central=False, skip_nan=True)


@takes_sparse
def nanvar(
    a: SparseArray,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    stored_only: bool = False,
    where: Any = None,
) -> Any:
    """`var`, ignoring NaN."""
    return _statistic(
        a, axis, dtype, keepdims, stored_only, where, central=True, ddof=ddof, skip_nan=True
    )


def _variant_of(model: Function, function: Callable[..., Any], name: str, doc: str) -> Function:
    """`function` as a public operation that has the signature of `model`."""
    function.__signature__ = inspect.signature(model)  # type: ignore[attr-defined]
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return cast(Function, takes_sparse(function))


def _root_of(variance: Function, name: str, doc: str) -> Function:
    def function(a: SparseArray, *args: Any, **options: Any) -> Any:
        return combine(_root, variance(a, *args, **options))

    return _variant_of(variance, function, name, doc)


std = _root_of(var, "std", "The standard deviation over axes; takes the options of `var`.")
nanstd = _root_of(nanvar, "nanstd", "`std`, ignoring NaN.")


def _log_sum_exp(chosen: Chosen) -> jax.Array:
    fill = jnp.where(chosen.absent > 0, chosen.fill, -math.inf)
    top = jax.lax.stop_gradient(jnp.maximum(chosen.reduce(chosen.values, "max", -math.inf), fill))
    top = jnp.where(jnp.isfinite(top), top, 0)
    shifted = jnp.where(chosen.is_chosen, chosen.values - chosen.spread(top), 0)
    total = chosen.total(jnp.exp(shifted), jnp.exp(fill - top))
    # An empty fibre must not put NaN in the gradient.
    return jnp.where(total == 0, -math.inf, top + jnp.log(jnp.where(total == 0, 1, total)))


@takes_sparse
def logsumexp(
    a: SparseArray,
    axis: Any = None,
    *,
    keepdims: bool = False,
    stored_only: bool = False,
    where: Any = None,
) -> Any:
    """`log(sum(exp(a)))` over axes, without overflow. Over no entries alone, it is `-inf`.

    >>> import ndsparse
    >>> logsumexp(ndsparse.asarray([0, 1000.0])).item()
    1000.0
    """
    if a.dtype.kind == "c":
        raise TypeError(f"logsumexp needs real values, not {a.dtype}: take abs or real")
    dtype = jnp.result_type(a.dtype, float)
    a = ufuncs.astype(a, accumulator_dtype(dtype))
    return reduce_chosen(Statistic(_log_sum_exp, dtype), a, axis, keepdims, stored_only, where)


def _nan_as(x: jax.Array, value: Any) -> jax.Array:
    return jnp.where(jnp.isnan(x), value, x)


def _ignoring_nan(reduction: Function, neutral: float, undefined: float | None = None) -> Function:
    """`reduction`, with NaN read as `neutral`. If given, `undefined` is its result for only NaN."""

    def function(a: SparseArray, *args: Any, **options: Any) -> Any:
        if not jnp.issubdtype(a.dtype, jnp.inexact):
            return reduction(a, *args, **options)
        result = reduction(combine(_nan_as, a, neutral), *args, **options)
        if undefined is None or options.pop("initial", None) is not None:
            return result
        # A minimum of flags is `all`, but false where `stored_only` finds no entry.
        every = reduce.min if options.get("stored_only") else reduce.all
        return combine(jnp.where, every(ufuncs.isnan(a), *args, **options), undefined, result)

    name = reduction.__name__
    note = "; -1 where there is nothing else, as in JAX" if undefined == -1 else ""
    return _variant_of(reduction, function, f"nan{name}", f"`{name}`, ignoring NaN{note}.")


nansum = _ignoring_nan(reduce.sum, 0)
nanprod = _ignoring_nan(reduce.prod, 1)
nancumsum = _ignoring_nan(order.cumsum, 0)
nanmax = _ignoring_nan(reduce.max, -math.inf, undefined=math.nan)
nanmin = _ignoring_nan(reduce.min, math.inf, undefined=math.nan)
nanargmax = _ignoring_nan(order.argmax, -math.inf, undefined=-1)
nanargmin = _ignoring_nan(order.argmin, math.inf, undefined=-1)

_NAN_REDUCTIONS = {"add": nansum, "multiply": nanprod, "maximum": nanmax, "minimum": nanmin}


@takes_sparse
def nanreduce(a: SparseArray, method: Any, axis: Any = None, **options: Any) -> Any:
    """Reduce by the function `add`, `multiply`, `maximum` or `minimum`, ignoring NaN.

    The options are those of `sum` or `max`.
    """
    if (name := getattr(method, "__name__", method)) not in _NAN_REDUCTIONS:
        raise ValueError(f"cannot reduce by {name!r}: choose one of {tuple(_NAN_REDUCTIONS)}")
    return _NAN_REDUCTIONS[name](a, axis, **options)  # type: ignore[operator]


@takes_sparse
def vector_norm(
    a: SparseArray,
    *,
    axis: Any = None,
    keepdims: bool = False,
    ord: float = 2,
    stored_only: bool = False,
    where: Any = None,
) -> Any:
    """The `ord`-norm of the vectors along one or more axes."""
    how: Any = {"keepdims": keepdims, "stored_only": stored_only, "where": where}
    dtype = result_dtype(jnp.linalg.norm, a.dtype)
    wide = ufuncs.astype(a, jnp.promote_types(a.dtype, accumulator_dtype(dtype)))
    if ord == 0:
        real = jnp.finfo(wide.dtype).dtype
        result = reduce.sum(ufuncs.astype(a, bool), axis, real, **how)
    elif math.isinf(ord):
        result = (reduce.max if ord > 0 else reduce.min)(ufuncs.abs(wide), axis, **how)
    elif ord == 1:
        result = reduce.sum(ufuncs.abs(wide), axis, **how)
    else:
        is_even = ord == 2 and wide.dtype.kind != "c"
        powers = ufuncs.power(wide if is_even else ufuncs.abs(wide), ord)
        result = ufuncs.power(reduce.sum(powers, axis, **how), 1 / ord)
    return ufuncs.astype(result, dtype)


@takes_sparse
def norm(a: SparseArray, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    """A vector or matrix norm, as `numpy.linalg.norm`, except those made of singular values.

    >>> import ndsparse
    >>> norm(ndsparse.eye(4)).item()
    2.0
    """
    axes = as_axes(axis, a.ndim)
    if ord is None or (ord == "fro" and len(axes) == 2):
        return vector_norm(a, axis=axes, keepdims=keepdims)
    if len(axes) == 1 and not isinstance(ord, str):
        return vector_norm(a, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2 or ord not in (1, -1, math.inf, -math.inf):
        raise ValueError(
            f"no sparse norm of order {ord!r} over {len(axes)} axes: vectors take any number, and "
            "matrices 'fro', 1, -1, inf or -inf"
        )
    summed, compared = axes[::-1] if math.isinf(ord) else axes
    sums = vector_norm(a, axis=summed, keepdims=True, ord=1)
    return (reduce.max if ord > 0 else reduce.min)(sums, (summed, compared), keepdims=keepdims)


@operation
def allclose(
    a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Any:
    """Whether all cells agree within a tolerance."""
    return ufuncs.isclose(a, b, rtol, atol, equal_nan).all()


@operation
def array_equal(a: Any, b: Any) -> Any:
    """Whether two arrays have the same shape and cells."""
    return jnp.asarray(a.shape == b.shape and ufuncs.equal(a, b).all())
