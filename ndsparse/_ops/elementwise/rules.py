"""Elementwise functions that need code of their own, and the makers of all the others."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._core.operation import operation, promoting_operation
from ndsparse._core.validation import requested_dtype
from ndsparse._ops.common.convert import todense
from ndsparse._ops.common.entries import is_sparse, like
from ndsparse._ops.common.fill import without_fill
from ndsparse._ops.common.operands import operand
from ndsparse._ops.common.resize import trim
from ndsparse._ops.common.split import common_split
from ndsparse._ops.elementwise.align import choose_elements
from ndsparse._ops.elementwise.apply import (
    Function,
    apply,
    cache_by_constants,
    combine,
    is_dense,
    is_zero_where_absent,
    shape_of,
    varies_only_by_batch,
)
from ndsparse._ops.elementwise.nonzero import nonzero
from ndsparse._ops.shape.broadcast import broadcast_shapes


def _named(wrapper: Function, name: str, summary: str) -> Function:
    wrapper.__name__ = wrapper.__qualname__ = name
    wrapper.__doc__ = f"`jax.numpy.{name}` of every cell. {summary}"
    return wrapper


def exact_exp2(x: Any) -> Any:
    """JAX rounds `x * log(2)` first, which in bfloat16 leaves `2 ** 20` off by 5%."""
    x = jnp.asarray(x, jnp.result_type(x, float))
    return jnp.exp2(x) if x.dtype.kind == "c" else jnp.power(jnp.full_like(x, 2), x)


def exact_log2(x: Any) -> Any:
    """Exact for powers of two, where JAX can fall short of the integer."""
    x = jnp.asarray(x, jnp.result_type(x, float))
    if x.dtype.itemsize < 4:
        # In half precision, JAX can be nearer to the next integer.
        return exact_log2(x.astype("float32")).astype(x.dtype)
    rough = jnp.log2(x)
    if rough.dtype.kind == "c":
        return rough
    fraction, exponent = jnp.frexp(jax.lax.stop_gradient(jnp.asarray(x, rough.dtype)))
    exact = (exponent - 1).astype(rough.dtype)
    return rough + jax.lax.stop_gradient(jnp.where(fraction == 0.5, exact - rough, 0))


def unary(name: str, rule: Function | None = None) -> Callable[[Any], Any]:
    def function(x: Any, /) -> Any:
        return combine(rule or getattr(jnp, name), x)

    return operation(_named(function, name, "The result keeps the pattern."))


def binary(name: str) -> Function:
    def function(x1: Any, x2: Any, /, *, nse: int | None = None) -> Any:
        return combine(getattr(jnp, name), x1, x2, nse=nse)

    return promoting_operation(
        _named(function, name, "The result is dense only if an operand is a dense array.")
    )


def _absorb(function: Function, args: Any, absorbing: tuple[int, ...], nse: int | None) -> Any:
    """`function`, whose result is zero wherever one of the `absorbing` arguments is absent."""
    sparse = [i for i in absorbing if is_sparse(args[i])]
    if sparse and any(map(is_dense, args)) and not varies_only_by_batch(args):
        args[sparse[0]] = without_fill(args[sparse[0]], f"{function.__name__} with a dense array")
    if support := [i for i in sparse if is_zero_where_absent(args[i])]:
        return apply(function, *args, support=support, intersect=len(support) == 2, nse=nse)
    return apply(function, *args, nse=nse) if sparse else combine(function, *args, nse=nse)


def product(name: str) -> Function:
    def function(x1: Any, x2: Any, /, *, nse: int | None = None) -> Any:
        return _absorb(getattr(jnp, name), [operand(x1), operand(x2)], (0, 1), nse)

    return promoting_operation(
        _named(function, name, "The result is absent wherever an operand is, even beside NaN.")
    )


@cache_by_constants
def _with_constants(function: Function, *constants: Any) -> Function:
    """One object for each choice of constants, so that its compiled program is found again."""
    return lambda x: function(x, *constants)


@promoting_operation
def divide(x1: Any, x2: Any, /, *, nse: int | None = None) -> Any:
    """`x1 / x2`. Absent entries of `x1` stay absent, as in a product.

    The exception is a sparse `x2` of the full shape, where NumPy's `0 / 0` becomes the fill value.
    """
    x1, x2 = operand(x1), operand(x2)
    if is_sparse(x2) and x2.shape == broadcast_shapes(shape_of(x1), x2.shape):
        return combine(jnp.true_divide, x1, x2, nse=nse)
    return _absorb(jnp.true_divide, [x1, x2], (0,), nse)


@promoting_operation
def power(x1: Any, x2: Any, /, *, nse: int | None = None) -> Any:
    """`x1 ** x2` of every cell."""
    if isinstance(x2, int):
        return combine(_with_constants(jnp.power, x2), x1, nse=nse)
    return combine(jnp.power, x1, x2, nse=nse)


@operation
def divmod(x1: Any, x2: Any, /) -> tuple[Any, Any]:
    """`(x1 // x2, x1 % x2)`."""
    return combine(jnp.floor_divide, x1, x2), combine(jnp.remainder, x1, x2)


def _part(x: Any, function: Function, which: int) -> Any:
    return function(x)[which]


@operation
def modf(x: Any, /) -> tuple[Any, ...]:
    """The fractional and the integral part of every cell."""
    return tuple(combine(_with_constants(_part, jnp.modf, which), x) for which in (0, 1))


@operation
def frexp(x: Any, /) -> tuple[Any, ...]:
    """The mantissa and the exponent of every cell."""
    return tuple(combine(_with_constants(_part, jnp.frexp, which), x) for which in (0, 1))


def _chooses_whole_elements(condition: Any, x: Any, y: Any) -> bool:
    if is_sparse(condition) or not (is_sparse(x) and is_sparse(y)) or x._has_pattern_of(y):
        return False
    fits = x.shape == y.shape == broadcast_shapes(shape_of(condition), x.shape)
    return fits and varies_only_by_batch([condition, x, y])


@operation
def where(condition: Any, x: Any = None, y: Any = None, /, *, nse: int | None = None) -> Any:
    """`x` where `condition` holds, else `y`. Dense only if absent cells would differ.

    Without `x` and `y` it is `nonzero(condition, size=nse)`.

    >>> import ndsparse
    >>> where(jnp.array([True, False]), ndsparse.eye(2), 0).todense().tolist()
    [[1.0, 0.0], [0.0, 0.0]]
    """
    if x is None and y is None:
        return nonzero(condition, size=nse)
    if x is None or y is None:
        raise ValueError("where takes both x and y, or neither")
    args = [operand(condition), operand(x), operand(y)]
    if _chooses_whole_elements(*args):
        result = like(args[1], choose_elements(args[0], *common_split(args[1:])))
        return trim(result, nse, "where", floor=result.nse)
    for support in ((1, 2), (0, 2)):
        chosen = [args[i] for i in support]
        if any(map(is_sparse, chosen)) and all(map(is_zero_where_absent, chosen)):
            return apply(jnp.where, *args, support=support, nse=nse)
    if any(map(is_sparse, args)) and varies_only_by_batch(args):
        return apply(jnp.where, *args, nse=nse)
    return combine(jnp.where, *args, nse=nse)


@operation
def clip(a: Any, /, min: Any = None, max: Any = None) -> Any:
    """Limit every cell to the range from `min` to `max`."""
    if min is not None and max is not None:
        return combine(jnp.clip, a, min, max)
    if min is None:
        return a if max is None else combine(jnp.minimum, a, max)
    return combine(jnp.maximum, a, min)


@operation
def astype(a: Any, dtype: Any, /, *, copy: bool = False) -> Any:
    """Convert the values. Arrays are immutable, so `copy` changes nothing."""
    dtype = requested_dtype(dtype)
    return a if a.dtype == dtype else combine(_with_constants(jnp.astype, dtype), a)


@operation
def round(a: Any, decimals: int = 0) -> Any:
    """Round every cell to the given number of decimals."""
    return combine(_with_constants(jnp.round, decimals), a)


@operation
def nan_to_num(
    a: Any, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    """Replace NaN and infinities by finite numbers."""
    return combine(_with_constants(jnp.nan_to_num, True, nan, posinf, neginf), a)


@operation
def isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Any:
    """Whether cells agree within a tolerance."""
    return combine(_isclose_nan if equal_nan else jnp.isclose, a, b, rtol, atol)


_isclose_nan = functools.partial(jnp.isclose, equal_nan=True)


@operation
def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    """Interpolate every cell of `x` in the table `xp`, `fp`."""
    xp, fp = todense(xp), todense(fp)
    return combine(lambda v: jnp.interp(v, xp, fp, left, right, period), x, stage=False)
