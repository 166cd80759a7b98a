"""JAX's arithmetic primitives in NumPy, with XLA's results at the edges.

Each rule takes the operands and the primitive's parameters. The caller casts its result.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

Rule = Callable[..., Any]
_SHORT_AXIS = 8


def _without_parameters(function: Rule) -> Rule:
    return lambda *operands, **_: function(*operands)


def _divide(x: Any, y: Any) -> Any:
    if x.dtype.kind not in "iu":
        return x / y
    # XLA rounds towards zero, and sets every bit of a quotient by zero.
    quotient = x // y if x.dtype.kind == "u" else (x - np.fmod(x, y)) // y
    return quotient if y.all() else np.where(y == 0, ~np.zeros((), x.dtype), quotient)


def _remainder(x: Any, y: Any) -> Any:
    return np.fmod(x, y) if x.dtype.kind not in "iu" or y.all() else np.where(y, np.fmod(x, y), x)


def _extremum(choose: Rule, join_signs: Rule) -> Rule:
    """Unlike NumPy, XLA puts minus zero below zero."""

    def rule(x: Any, y: Any) -> Any:
        if x.dtype.kind != "f":
            return choose(x, y)
        bits = f"u{x.itemsize}"
        return np.where(x == y, join_signs(x.view(bits), y.view(bits)).view(x.dtype), choose(x, y))

    return rule


def _shift(shift: Rule, kind: str) -> Rule:
    def rule(x: Any, amount: Any) -> Any:
        typed = np.dtype(f"{kind}{x.itemsize}")
        amount = np.minimum(amount.view(f"u{x.itemsize}"), 8 * x.itemsize).astype(typed)
        return shift(x.view(typed), amount)

    return rule


def _integer_power(x: Any, *, y: int) -> Any:
    result, square, rest = np.ones_like(x), x, abs(y)
    while rest:
        result = result * square if rest % 2 else result
        square, rest = square * square, rest // 2
    return 1 / result if y < 0 else result


def _round(x: Any, *, rounding_method: Any) -> Any:
    if rounding_method.name == "TO_NEAREST_EVEN":
        return np.rint(x)
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _convert(x: Any, *, new_dtype: Any, **_: Any) -> Any:
    if x.dtype.kind == "c" and new_dtype.kind != "c":
        x = x.real
    if new_dtype.kind not in "iu" or not jnp.issubdtype(x.dtype, jnp.floating):
        return x.astype(new_dtype, copy=False)
    # XLA saturates, and takes NaN to zero.
    x, limits = x.astype(np.float64), np.iinfo(new_dtype)
    inside = np.where((x > limits.min) & (x < limits.max), x, 0).astype(new_dtype)
    least, most = np.array([limits.min, limits.max], new_dtype)
    return np.where(x >= limits.max, most, np.where(x <= limits.min, least, inside))


def _extreme(dtype: np.dtype, is_top: bool) -> Any:
    if dtype.kind in "iu":
        return np.iinfo(dtype).max if is_top else np.iinfo(dtype).min
    return is_top if dtype.kind == "b" else np.inf if is_top else -np.inf


def _reduce(ufunc: np.ufunc, x: Any, *, axes: Any, **_: Any) -> Any:
    if x.dtype == bool and tuple(axes) == (x.ndim - 1,) and 0 < x.shape[-1] <= _SHORT_AXIS:
        # As over the coordinates of each entry. NumPy's own loop is slow along a short axis.
        return functools.reduce(ufunc, np.moveaxis(x, -1, 0))
    if ufunc in (np.maximum, np.minimum):
        return ufunc.reduce(x, tuple(axes), initial=_extreme(x.dtype, ufunc is np.minimum))
    return ufunc.reduce(x, tuple(axes), x.dtype)


def _accumulate(ufunc: np.ufunc, x: Any, *, axis: int, reverse: bool) -> Any:
    turn = functools.partial(np.flip, axis=axis) if reverse else np.asarray
    return turn(ufunc.accumulate(turn(x), axis, x.dtype))


_FOR_REAL_NUMBERS: dict[str, Rule] = {
    **{name: getattr(np, name) for name in ("ceil", "floor", "sqrt", "square")},
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "div": _divide,
    "rem": _remainder,
    "max": _extremum(np.maximum, np.bitwise_and),
    "min": _extremum(np.minimum, np.bitwise_or),
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "sign": lambda x: np.where(x == 0, x, np.sign(x)),
    "abs": np.abs,
    "is_finite": np.isfinite,
    "shift_left": _shift(np.left_shift, "u"),
    "shift_right_logical": _shift(np.right_shift, "u"),
    "shift_right_arithmetic": _shift(np.right_shift, "i"),
}
_FOR_ALL_NUMBERS: dict[str, Rule] = {
    "add": np.add,
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "eq": np.equal,
    "ne": np.not_equal,
    "real": np.real,
    "imag": np.imag,
    "conj": np.conjugate,
}
_REDUCTIONS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}

# Complex division, moduli, powers and order differ between NumPy and XLA at the edges.
COMPLEX_RULES: dict[str, Rule] = {
    **{name: _without_parameters(function) for name, function in _FOR_ALL_NUMBERS.items()},
    "convert_element_type": _convert,
    "reduce_sum": functools.partial(_reduce, np.add),
}
REAL_RULES: dict[str, Rule] = {
    **COMPLEX_RULES,
    **{name: _without_parameters(function) for name, function in _FOR_REAL_NUMBERS.items()},
    **{f"reduce_{name}": functools.partial(_reduce, f) for name, f in _REDUCTIONS.items()},
    **{f"cum{name}": functools.partial(_accumulate, f) for name, f in _REDUCTIONS.items()},
    "reduce_and": functools.partial(_reduce, np.bitwise_and),
    "reduce_or": functools.partial(_reduce, np.bitwise_or),
    "argmax": lambda x, *, axes, **_: x.argmax(*axes),
    "argmin": lambda x, *, axes, **_: x.argmin(*axes),
    "integer_pow": _integer_power,
    "round": _round,
}
