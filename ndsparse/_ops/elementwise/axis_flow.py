"""Following one axis of an operand through a jaxpr, to see whether its elements stay apart."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import Literal

from ndsparse import _jax

_CELLWISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi
    digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
    igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic
    lt lt_to max min mul mulhi name ne neg nextafter not one_minus_square or polygamma
    polynomial population_count pow real reduce_precision regularized_incomplete_beta rem round
    rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi
    sqrt square stop_gradient sub tan tanh tanpi xor zeta
"""
# These add or remove only last axes, if any.
_KEEP_AXES = """
    bitcast_convert_type lu_pivots_to_permutation mesh_cast pvary random_bits random_clone
    random_fold_in random_gamma random_seed random_split random_unwrap random_wrap reshard
    sharding_constraint threefry2x32
"""
_ON_MATRICES = """
    cholesky eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd
    triangular_solve tridiagonal
"""
CELLWISE, KEEP_AXES, ON_MATRICES = (
    frozenset(names.split()) for names in (_CELLWISE, _KEEP_AXES, _ON_MATRICES)
)


class Place(NamedTuple):
    """Where the followed axis lies. A reshape may have merged it with others, hence the stride."""

    axis: int
    size: int
    stride: int = 1


class Mixed(NamedTuple):
    """An element may depend on others along the followed axis."""

    by: str


# None for a value that does not depend on the operand.
Flow = Place | Mixed | None


def follow(program: Any, flows: Sequence[Flow]) -> list[Flow]:
    """Where an axis lies in the outputs of `program`, given where it lies in the inputs."""
    jaxpr, _ = _jax.open_jaxpr(program)
    known = dict(zip(jaxpr.invars, flows, strict=True))
    read = lambda atom: None if isinstance(atom, Literal) else known.get(atom)
    for eqn in jaxpr.eqns:
        known.update(zip(eqn.outvars, through(eqn, [*map(read, eqn.invars)]), strict=True))
    return [*map(read, jaxpr.outvars)]


def through(eqn: Any, flows: Sequence[Flow]) -> list[Flow]:
    """`follow`, for one equation."""
    name, params = eqn.primitive.name, eqn.params
    if not any(flows):
        return [None] * len(eqn.outvars)
    if name in ("device_put", "optimization_barrier"):
        return list(flows)
    ranks = {x.aval.ndim for x in eqn.invars} - {0} if name == "jit" else set()
    if len(ranks) == 1 and params["name"] == "gcd":
        # Its loop runs until all elements are done, and leaves those alone that are.
        return [_joined(name, *flows)]
    if name == "scan":
        return _through_scan(eqn, flows)
    if name == "while":
        return _through_while(eqn, flows)
    if name == "cond":
        branches = [follow(branch, flows[1:]) for branch in params["branches"]]
        return [_joined(name, flows[0], *each) for each in zip(*branches, strict=True)]
    if name == "custom_linear_solve":
        lengths = params["const_lengths"]
        first = lengths.matvec + lengths.vecmat
        own = [*flows[first : first + lengths.solve], *flows[sum(lengths) :]]
        return follow(params["jaxprs"].solve, own)
    if (body := body_of(eqn)) is not None:
        return follow(body, flows)
    moved = [_moved(eqn, i, x) if isinstance(x, Place) else x for i, x in enumerate(flows)]
    return [_joined(name, *moved)] * len(eqn.outvars)


def body_of(eqn: Any) -> Any:
    """The jaxpr that an equation merely calls, or None."""
    if eqn.primitive.name in ("jit", "remat2"):
        return eqn.params["jaxpr"]
    if _jax.wraps_a_call(eqn):
        return _jax.custom_derivative_parts(eqn)[0]
    return None


def _joined(name: str, *flows: Flow) -> Flow:
    distinct = list(dict.fromkeys(filter(None, flows)))
    if len(distinct) > 1:
        return next((flow for flow in distinct if isinstance(flow, Mixed)), Mixed(name))
    return distinct[0] if distinct else None


def _through_scan(eqn: Any, flows: Sequence[Flow]) -> list[Flow]:
    n_constants, n_carried = _jax.scan_operand_counts(eqn)
    constants, carry = flows[:n_constants], list(flows[n_constants : n_constants + n_carried])
    scanned = flows[n_constants + n_carried :]
    shifted = lambda x, by: x._replace(axis=x.axis + by) if isinstance(x, Place) else x
    # A step that takes one element keeps it apart, unless it passes something on to the next.
    along = _joined("scan", *(x for x in scanned if isinstance(x, Place) and x.axis == 0))
    one_element = Mixed("scan over it")
    slices = [
        one_element if isinstance(x, Place) and x.axis == 0 else shifted(x, -1) for x in scanned
    ]
    while True:
        results = follow(eqn.params["jaxpr"], [*constants, *carry, *slices])
        grown = [_joined("scan", *pair) for pair in zip(carry, results, strict=False)]
        if grown == carry:
            break
        carry = grown
    is_map = along and not any([*constants, *carry]) and set(scanned) <= {along, None}
    return [*carry, *(along if is_map and y else shifted(y, 1) for y in results[n_carried:])]


def _through_while(eqn: Any, flows: Sequence[Flow]) -> list[Flow]:
    params = eqn.params
    first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    carry = list(flows[last:])
    while True:
        # Under vmap the condition has axes, which lead in every carry.
        (goes_on,) = follow(params["cond_jaxpr"], [*flows[:first], *carry])
        results = follow(params["body_jaxpr"], [*flows[first:last], *carry])
        grown = [_joined("while", *pair, goes_on) for pair in zip(carry, results, strict=True)]
        if grown == carry:
            return carry
        carry = grown


def _moved(eqn: Any, operand: int, place: Place) -> Flow:
    name, shape = eqn.primitive.name, eqn.invars[operand].aval.shape
    if name == "reshape" and eqn.params["dimensions"] is None:
        stride, new = place.stride * math.prod(shape[place.axis + 1 :]), eqn.params["new_sizes"]
        for axis, size in enumerate(new):
            inner = math.prod(new[axis + 1 :])
            if inner and stride and stride % inner == 0 == inner * size % (stride * place.size):
                return Place(axis, place.size, stride // inner)
        return Mixed(name)
    moved = _new_axis(eqn, operand, place.axis) if eqn.outvars else None
    return Mixed(name) if moved is None else place._replace(axis=moved)


def _without(axis: int, removed: Sequence[int]) -> int | None:
    return None if axis in removed else axis - sum(other < axis for other in removed)


def _new_axis(eqn: Any, operand: int, axis: int) -> int | None:
    """What an axis of an operand becomes. None if the equation works along it, or is unknown."""
    name, params = eqn.primitive.name, eqn.params
    shape, result = eqn.invars[operand].aval.shape, eqn.outvars[0].aval.shape
    unless = lambda is_along: None if is_along else axis
    if name in CELLWISE or name in KEEP_AXES:
        return unless(axis >= len(result))
    if name in ON_MATRICES:
        return unless(axis >= len(shape) - 2)
    if name.startswith("scatter"):
        return axis if operand == 0 else _scattered_axis(eqn, operand, axis)
    match name:
        case "broadcast_in_dim":
            return params["broadcast_dimensions"][axis]
        case "transpose":
            return params["permutation"].index(axis)
        case "squeeze" | "reduce":
            return _without(axis, params["dimensions"])
        case "unstack":
            return _without(axis, [params["axis"]])
        case "stack":
            return axis + (axis >= params["axis"])
        case (
            "argmax" | "argmin" | "reduce_and" | "reduce_max" | "reduce_min" | "reduce_or"
            | "reduce_prod" | "reduce_sum" | "reduce_xor"
        ):  # fmt: skip
            return _without(axis, params["axes"])
        case "cumsum" | "cumprod" | "cummax" | "cummin" | "cumlogsumexp" | "split" | "top_k":
            return unless(axis == params.get("axis", -1) % len(shape))
        case "sort" | "concatenate":
            return unless(axis == params["dimension"])
        case "rev":
            return unless(axis in params["dimensions"])
        case "fft":
            return unless(axis >= len(shape) - len(params["fft_lengths"]))
        case "pad":
            return unless(any(params["padding_config"][axis]))
        case "slice" | "dynamic_slice" | "dynamic_update_slice" | "tile":
            return unless(shape[axis] != result[axis])
        case "reduce_window" | "reduce_window_sum" | "reduce_window_max" | "reduce_window_min":
            is_padded = any(params["padding"][axis]) or shape[axis] != result[axis]
            return unless(is_padded or params["window_dimensions"][axis] > 1)
        case "conv_general_dilated":
            numbers = params["dimension_numbers"]
            is_batch = (operand, axis, params["batch_group_count"]) == (0, numbers.lhs_spec[0], 1)
            return numbers.out_spec[0] if is_batch else None
        case "dot_general":
            return _multiplied_axis(eqn, operand, axis)
        case "gather":
            return _gathered_axis(eqn, operand, axis)
    return None


def _multiplied_axis(eqn: Any, operand: int, axis: int) -> int | None:
    summed, batch = eqn.params["dimension_numbers"]
    if axis in batch[operand]:
        return list(batch[operand]).index(axis)
    position = _without(axis, [*summed[operand], *batch[operand]])
    before = eqn.invars[0].aval.ndim - len(summed[0]) if operand else len(batch[0])
    return None if position is None else before + position


def _gathered_axis(eqn: Any, operand: int, axis: int) -> int | None:
    numbers, shape = eqn.params["dimension_numbers"], eqn.invars[operand].aval.shape
    of_indices = [i for i in range(eqn.outvars[0].aval.ndim) if i not in numbers.offset_dims]
    if operand:
        return of_indices[axis] if axis < len(of_indices) else None
    if axis in (batch := numbers.operand_batching_dims):
        return of_indices[numbers.start_indices_batching_dims[batch.index(axis)]]
    position = _without(axis, [*numbers.collapsed_slice_dims, *batch])
    is_whole = position is not None and eqn.params["slice_sizes"][axis] == shape[axis]
    return numbers.offset_dims[position] if is_whole else None


def _scattered_axis(eqn: Any, operand: int, axis: int) -> int | None:
    """For an axis of the indices or of the updates."""
    numbers, result = eqn.params["dimension_numbers"], eqn.outvars[0].aval.shape
    window, batch = numbers.update_window_dims, numbers.scatter_indices_batching_dims
    if operand == 2 and axis in window:
        lacking = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        target = [i for i in range(len(result)) if i not in lacking][window.index(axis)]
        return target if eqn.invars[2].aval.shape[axis] == result[target] else None
    position = _without(axis, window if operand == 2 else ())
    return numbers.operand_batching_dims[batch.index(position)] if position in batch else None
