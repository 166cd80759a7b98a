"""Whether floating-point work on the host gives the bits that the compiled program would.

One addition or multiplication does. But XLA fuses and regroups several, sums in any order, and has
its own ways with subnormal numbers and minus zero. Where that could show, the host gives up.
"""

import enum
from collections.abc import Sequence
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np

from ndsparse._run.host import library


class NeedsCompiler(Exception):
    pass


class Rounding(enum.IntEnum):
    """What last rounded a value. The higher it is, the less may be done with the value."""

    NONE = 0  # Also for what a handler wrote, since XLA cannot look into those.
    SUM = 1
    PRODUCT = 2  # XLA may fuse it with a sum, or regroup it with another product.
    FUNCTION = 3  # XLA may rewrite it with any further arithmetic, as in `log(exp(x))`.
    UNSURE = 4  # The compiled value may have more digits, or another last bit. It is only moved.


class Operand(Protocol):
    value: np.ndarray
    rounding: Rounding
    # What the compiler can tell: that no argument decides it, or that it is that or a broadcast.
    is_constant: bool
    is_uniform: bool


_SUMS = frozenset(["add", "add_any", "sub"])
_PRODUCTS = frozenset(["mul", "div", "square", "integer_pow"])
_LONG_SUMS = frozenset(["reduce_sum", "cumsum", "scatter-add"])
_LONG_PRODUCTS = frozenset(["reduce_prod", "cumprod", "scatter-mul"])
_EXTREMA = frozenset(
    ["reduce_max", "reduce_min", "cummax", "cummin", "scatter-max", "scatter-min", "clamp"]
)
_SIGN_CHANGES = frozenset(["neg", "conj", "real", "imag"])
_ORDERED_SUMS = frozenset(["segment_reduce", "scatter_reduce", "row_reduce"])
_FUSED_SUMS = frozenset(["sum_groups", "sum_by_id"])
_SPARSE_PRODUCTS = frozenset(["spgemm", "spgemm_whole"])
# These move values, combine two or round in one fixed order, so that no
# device or number of threads can change a bit.
_ORDERLESS_HANDLERS = frozenset(
    "take take_runs join pick_values lay_out_rows keep_rows sort_rows transpose_values "  # noqa: SIM905
    "combine_entries combine_rows points_within nearest_points".split()
)
# Up to this many elements, one thread does a sum, however many there are.
_UNDIVIDED = 2**15


def is_inexact(x: np.ndarray) -> bool:
    return x.dtype.kind in "fcV"


def is_half(x: np.ndarray) -> bool:
    return x.dtype in (np.float16, jnp.bfloat16)


def _refuse_if(condition: Any, reason: str) -> None:
    if condition:
        raise NeedsCompiler(reason)


def _parts(x: np.ndarray) -> list[np.ndarray]:
    return [x.real, x.imag] if x.dtype.kind == "c" else [x]


def refuse_subnormals(x: np.ndarray) -> None:
    """XLA takes them for zeros in some operations and on some devices."""
    if is_inexact(x) and x.dtype != np.float16:
        for part in _parts(x):
            size = np.abs(part)
            is_small = size < jnp.finfo(part.dtype).tiny
            _refuse_if(is_small.any() and size[is_small].any(), "a number is subnormal")


def _has_minus_zero(x: np.ndarray) -> bool:
    return any(np.signbit(part[part == 0]).any() for part in _parts(x))


def _sums_exactly(terms: Sequence[np.ndarray], dtype: Any) -> bool:
    """Whether every partial sum fits `dtype`, as those of counts do, so that no order rounds."""
    sizes = np.concatenate([abs(p.astype(np.float64)).ravel() for x in terms for p in _parts(x)])
    total, limits = sizes.sum(), jnp.finfo(dtype)
    if not total < limits.max:
        return False
    steps = np.ldexp(sizes, limits.nmant + 1 - np.frexp(total)[1])
    return bool(((steps == np.rint(steps)) & ((steps > 0) == (sizes > 0))).all())


def _only_scales(x: np.ndarray) -> bool:
    """Whether all are zeros or powers of two, by which a product is exact."""
    if x.dtype.kind == "c":
        return not x.imag.any() and _only_scales(x.real)
    fractions = abs(np.frexp(x)[0])
    return bool(((fractions == 0) | (fractions == 0.5)).all())


def _of_long_sum(name: str, values: list[np.ndarray], count_hits: Any) -> None:
    terms = list(filter(is_inexact, values))
    if name == "scatter-add":
        # As in `todense`, where no cell gets more than one term.
        if count_hits().max(initial=0) <= 1:
            return
    else:
        _refuse_if(_has_minus_zero(terms[0]), "a sum may start from either zero")
    _refuse_if(not _sums_exactly(terms, terms[0].dtype), "the order of this sum matters")


def _of_product(name: str, args: Sequence[Operand], result: Any, is_cpu: bool) -> Rounding:
    values = [x.value for x in args]
    if name == "mul" and result.dtype.kind == "c":
        _refuse_if(all(x.imag.any() for x in values), "a complex product has sums in it")
    if name == "div" and (args[1].is_uniform or values[1].size < result.size):
        _refuse_if(not _only_scales(values[1]), "XLA multiplies by the reciprocal")
    if name == "div" and not is_cpu:
        return Rounding.UNSURE
    factors = values if name == "mul" else values[1:]
    is_exact = any(x.size and _only_scales(x.flat[:8]) and _only_scales(x) for x in factors)
    return Rounding.NONE if is_exact and np.isfinite(result).all() else Rounding.PRODUCT


def _of_sum(args: Sequence[Operand], earlier: Rounding) -> Rounding:
    for x, other in (args, args[::-1]):
        if not other.value.any():
            _refuse_if(_has_minus_zero(x.value), "XLA may leave out a sum with zero")
            return earlier
    _refuse_if(earlier > Rounding.NONE, "XLA may fuse or regroup this sum")
    return Rounding.SUM


def _of_conversion(x: np.ndarray, result: np.ndarray, earlier: Rounding) -> Rounding:
    if is_inexact(result) and not np.can_cast(x.dtype, result.dtype):
        refuse_subnormals(result)
        # XLA drops a narrowing that a widening follows.
        if is_half(result) and (result.astype(x.dtype) != x).any():
            return Rounding.UNSURE
    return earlier


def of_arithmetic(
    name: str, args: Sequence[Operand], result: np.ndarray, params: Any, is_cpu: bool, hits: Any
) -> Rounding:
    """The rounding of a primitive's `result`. `hits()` counts the terms of a scatter's cells."""
    earlier = max(x.rounding for x in args)
    if name in _SIGN_CHANGES:
        return earlier
    _refuse_if(earlier == Rounding.UNSURE, "an operand may differ from the compiled one")
    values = [x.value for x in args]
    if name == "convert_element_type":
        return _of_conversion(values[0], result, earlier)
    if not is_inexact(result):
        return Rounding.NONE
    if name in _SUMS:
        rounding = _of_sum(args, earlier)
    elif name in _PRODUCTS:
        # A function over a plain divisor, as in a softmax, is left as it is.
        is_kept = name == "div" and args[0].rounding == Rounding.FUNCTION
        regrouped = args[1].rounding if is_kept else earlier
        _refuse_if(regrouped > Rounding.SUM, "XLA may regroup this product")
        if name == "integer_pow" and params["y"] != 2:
            _refuse_if(is_half(result), "XLA rounds each step of this power")
            _refuse_if(params["y"] < 0 and not is_cpu, "a GPU has its own reciprocal")
        rounding = max(_of_product(name, args, result, is_cpu), earlier)
    elif name in _LONG_SUMS:
        _refuse_if(earlier > Rounding.SUM, "XLA may fuse this sum")
        _of_long_sum(name, values, hits)
        return earlier
    elif name in _LONG_PRODUCTS:
        is_plain = all(np.isin(x, (-1, 0, 1)).all() for x in filter(is_inexact, values))
        _refuse_if(not is_plain, "the order of this product matters")
        return earlier
    elif name in library.NAMES or name == "sqrt":
        _refuse_if(earlier > Rounding.SUM, "XLA may merge this function with its operand")
        _refuse_if(any(x.is_constant for x in args), "XLA has other formulas for constants")
        rounding = Rounding.UNSURE if name == "sqrt" and not is_cpu else Rounding.FUNCTION
    else:
        if name in _EXTREMA:
            _refuse_if(any(map(_has_minus_zero, values)), "NumPy does not order the zeros")
        _refuse_if(name == "rem" and not is_cpu, "a GPU has its own remainder")
        return earlier
    refuse_subnormals(result)
    # XLA keeps single precision between operations in half precision.
    return Rounding.UNSURE if is_half(result) else rounding


def _require_same_on_gpu(target: str, values: list[np.ndarray], op: str) -> None:
    """A GPU's kernels take their terms in another order than the CPU's."""
    if target in _ORDERED_SUMS and op in ("max", "min"):
        is_same = not _has_minus_zero(values[0])
    elif target in _ORDERED_SUMS | _FUSED_SUMS:
        is_same = op == "sum" and _sums_exactly(values, np.float64)
    else:
        # With no cancellation, this differs no more than two runs of the GPU's atomic additions.
        is_same = target in _SPARSE_PRODUCTS and not any((x < 0).any() for x in values)
    _refuse_if(not is_same, "the CPU's kernel rounds in another order")


def needs_pool_size(
    target: str, args: Sequence[Operand], results: Sequence[Any], op: str, is_cpu: bool
) -> bool:
    """Whether a handler must divide its work as on XLA's threads. Gives up if that won't do."""
    values = [x.value for x in args if is_inexact(x.value)]
    _refuse_if(any(x.rounding == Rounding.UNSURE for x in args), "an operand may differ")
    if not values or target in _ORDERLESS_HANDLERS:
        return False
    if not is_cpu:
        _require_same_on_gpu(target, values, op)
        return False
    if target in _ORDERED_SUMS | _FUSED_SUMS:
        size = sum(x.value.size for x in args) + sum(x.size for x in results)
        return size >= _UNDIVIDED and target != "row_reduce"
    return target not in _SPARSE_PRODUCTS
