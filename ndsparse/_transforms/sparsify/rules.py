"""Rules that translate one first-order primitive into our operations.

A rule takes the operands and the parameters of an equation that has a sparse operand. It returns
NotImplemented for a use of the primitive that it does not cover.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ndsparse._kernels.dense_marker import marker
from ndsparse._ops.building.concatenate import concatenate, split, stack
from ndsparse._ops.building.create import zeros
from ndsparse._ops.building.pad_repeat_diff import pad
from ndsparse._ops.common.axes import inverse
from ndsparse._ops.common.entries import is_sparse
from ndsparse._ops.common.split import make_sparse
from ndsparse._ops.elementwise import ufuncs
from ndsparse._ops.indexing.take import unstack
from ndsparse._ops.layers.conv import conv
from ndsparse._ops.layers.pool import pool
from ndsparse._ops.products.matmul import dot_general
from ndsparse._ops.reductions import order, reduce
from ndsparse._ops.shape.broadcast import tile
from ndsparse._ops.shape.reshape import expand_dims, reshape, squeeze
from ndsparse._ops.shape.slicing import flip, slice_axes, slice_axis, window_at
from ndsparse._ops.shape.transpose import transpose
from ndsparse._transforms import lax_forms
from ndsparse._transforms.sparsify.deferred import (
    build,
    build_dense,
    core_of,
    holds_sparse,
    is_zero,
)

Rule = Callable[..., Any]


def _on_arrays(rule: Rule) -> Rule:
    return lambda *operands, **params: rule(*map(build, operands), **params)


def _reshape(a: Any, *, new_sizes: Any, dimensions: Any, **_: Any) -> Any:
    return reshape(a if dimensions is None else transpose(a, dimensions), new_sizes)


def _slice(a: Any, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Any:
    return slice_axes(a, list(map(range, start_indices, limit_indices, strides or [1] * a.ndim)))


def _split(a: Any, *, sizes: Sequence[int], axis: int, **_: Any) -> Any:
    return split(a, list(itertools.accumulate(sizes))[:-1], axis)


def _join(join: Rule, operands: Sequence[Any], axis: int) -> Any:
    model = core_of(next(filter(holds_sparse, operands)))
    layout = {"format": model.format, "n_batch": model.n_batch, "n_dense": model.n_dense}
    arrays = [zeros(x.shape, x.dtype, **layout) if is_zero(x) else build(x) for x in operands]
    return join(arrays, axis)


def _pad(a: Any, value: Any, *, padding_config: Any, **_: Any) -> Any:
    def pad_axis(x: Any, axis: int, before: int, after: int) -> Any:
        widths = [(before, after) if i == axis else (0, 0) for i in range(x.ndim)]
        return pad(x, widths, constant_values=value) if before or after else x

    for axis, (before, after, gap) in enumerate(padding_config):
        if gap and a.shape[axis] > 1:
            shape = (*a.shape[:axis], a.shape[axis] * (gap + 1), *a.shape[axis + 1 :])
            cells = make_sparse(expand_dims(a, axis + 1), [axis, axis + 1])
            a = slice_axis(reshape(pad_axis(cells, axis + 1, 0, gap), shape), axis, slice(-gap))
        a = pad_axis(a, axis, max(before, 0), max(after, 0))
        a = slice_axis(a, axis, slice(max(-before, 0), a.shape[axis] + min(after, 0)))
    return a


def _dot_general(lhs: Any, rhs: Any, *, dimension_numbers: Any, **params: Any) -> Any:
    return dot_general(lhs, rhs, dimension_numbers, None, params["preferred_element_type"])


def _conv(lhs: Any, rhs: Any, **params: Any) -> Any:
    # The kernel is small, and our convolution takes it dense.
    rhs = build_dense(rhs)
    if not is_sparse(lhs):
        return lax.conv_general_dilated_p.bind(lhs, rhs, **params)
    channels_last = lambda spec: (spec[0], *spec[2:], spec[1])
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    dtype = params["preferred_element_type"] or lhs.dtype
    x = ufuncs.astype(transpose(lhs, channels_last(lhs_spec)), dtype)
    kernel = jnp.transpose(rhs, (*rhs_spec[2:], rhs_spec[1], rhs_spec[0])).astype(dtype)
    convolve = functools.partial(
        conv,
        strides=params["window_strides"],
        padding=params["padding"],
        dilation=params["rhs_dilation"],
        input_dilation=params["lhs_dilation"],
        feature_group_count=params["feature_group_count"],
    )
    groups = params["batch_group_count"]
    parts = list(map(convolve, split(x, groups, 0), jnp.split(kernel, groups, -1)))
    result = concatenate(parts, -1) if groups > 1 else parts[0]
    return transpose(result, inverse(channels_last(out_spec)))


def _reduce_window(how: str, a: Any, **params: Any) -> Any:
    if any(step != 1 for step in (*params["base_dilation"], *params["window_dilation"])):
        return NotImplemented
    window, strides = params["window_dimensions"], params["window_strides"]
    return pool(a, window, how, strides=strides, padding=params["padding"])


def _reduce_logical(function: Rule, a: Any, *, axes: Any, **_: Any) -> Any:
    return function(a, axes) if a.dtype == bool else NotImplemented


def _arg_extreme(function: Rule, a: Any, *, axes: Any, index_dtype: Any, **_: Any) -> Any:
    return ufuncs.astype(function(a, axes[0]), index_dtype)


def _cumsum(a: Any, *, axis: int, reverse: bool, **_: Any) -> Any:
    turn = lambda x: flip(x, axis) if reverse else x
    return turn(order.cumsum(turn(a), axis, a.dtype))


def _sort(*arrays: Any, dimension: int, **_: Any) -> Any:
    return [order.sort(arrays[0], dimension)] if len(arrays) == 1 else NotImplemented


def _gather(a: Any, indices: Any, **params: Any) -> Any:
    indices = build_dense(indices)
    if not is_sparse(a):
        return lax.gather_p.bind(a, indices, **params)
    options = {"mode": params["mode"], "fill_value": params["fill_value"]}
    return lax_forms.gather(
        a, indices, params["dimension_numbers"], params["slice_sizes"], **options
    )


def _write(a: Any, indices: Any, updates: Any, numbers: Any, op: str, mode: Any) -> Any:
    if not holds_sparse(a):
        a = zeros(a.shape, a.dtype)
    values = build(updates) if core_of(updates).shape else core_of(updates)
    if op == "subtract":
        op, values = "add", -values
    return lax_forms.scatter(
        build(a), indices, values, numbers, updates_shape=updates.shape, op=op, mode=mode
    )


def _scatter(primitive: Any, op: str, a: Any, indices: Any, updates: Any, **params: Any) -> Any:
    indices = build_dense(indices)
    stays_sparse = is_zero(a) and holds_sparse(updates) and op in ("set", "add", "subtract")
    if not holds_sparse(a) and not stays_sparse:
        return primitive.bind(build(a), indices, build_dense(updates), **params)
    if op == "set" and _applies_function(params["update_jaxpr"]):
        return NotImplemented
    return _write(a, indices, updates, params["dimension_numbers"], op, params["mode"])


def _applies_function(update: Any) -> bool:
    """`at[...].apply` shares its primitive with `set`."""
    return update is not None and (update.eqns or update.outvars[0] is not update.invars[1])


def _dynamic_update_slice(a: Any, update: Any, *starts: Any, **_: Any) -> Any:
    if not holds_sparse(a) and not is_zero(a):
        return lax.dynamic_update_slice_p.bind(build(a), build_dense(update), *starts)
    axes = tuple(range(len(starts)))
    xp: Any = np if all(isinstance(start, np.generic) for start in starts) else jnp
    numbers = lax.ScatterDimensionNumbers(axes, (), axes)
    return _write(a, xp.stack(starts), update, numbers, "set", "clip")


def _device_put(*arrays: Any, devices: Any, **_: Any) -> Any:
    return list(arrays) if all(device is None for device in devices) else NotImplemented


_ON_ARRAYS: dict[str, Rule] = {
    "reshape": _reshape,
    "squeeze": lambda a, *, dimensions, **_: squeeze(a, dimensions),
    "transpose": lambda a, *, permutation, **_: transpose(a, permutation),
    "rev": lambda a, *, dimensions, **_: flip(a, dimensions),
    "tile": lambda a, *, reps, **_: tile(a, reps),
    "slice": _slice,
    "dynamic_slice": lambda a, *starts, slice_sizes, **_: window_at(a, starts, slice_sizes),
    "gather": _gather,
    "split": _split,
    "unstack": lambda a, *, axis, **_: unstack(a, axis=axis),
    "pad": _pad,
    "dot_general": _dot_general,
    "conv_general_dilated": _conv,
    "reduce_sum": lambda a, *, axes, **_: reduce.sum(a, axes, a.dtype),
    "reduce_prod": lambda a, *, axes, **_: reduce.prod(a, axes, a.dtype),
    "reduce_max": lambda a, *, axes, **_: reduce.max(a, axes),
    "reduce_min": lambda a, *, axes, **_: reduce.min(a, axes),
    "reduce_or": functools.partial(_reduce_logical, reduce.any),
    "reduce_and": functools.partial(_reduce_logical, reduce.all),
    "reduce_window_sum": functools.partial(_reduce_window, "sum"),
    "reduce_window_max": functools.partial(_reduce_window, "max"),
    "reduce_window_min": functools.partial(_reduce_window, "min"),
    "argmax": functools.partial(_arg_extreme, order.argmax),
    "argmin": functools.partial(_arg_extreme, order.argmin),
    "cumsum": _cumsum,
    "sort": _sort,
    "top_k": lambda a, *, k, axis, **_: order.top_k(a, k, axis),
}

RULES: dict[str, Rule] = {name: _on_arrays(rule) for name, rule in _ON_ARRAYS.items()} | {
    marker.name: build_dense,
    "concatenate": lambda *operands, dimension, **_: _join(concatenate, operands, dimension),
    "stack": lambda *operands, axis, **_: _join(stack, operands, axis),
    "device_put": _device_put,
    "dynamic_update_slice": _dynamic_update_slice,
    "scatter": functools.partial(_scatter, lax.scatter_p, "set"),
    "scatter-add": functools.partial(_scatter, lax.scatter_add_p, "add"),
    "scatter-sub": functools.partial(_scatter, lax.scatter_sub_p, "subtract"),
    "scatter-mul": functools.partial(_scatter, lax.scatter_mul_p, "multiply"),
    "scatter-min": functools.partial(_scatter, lax.scatter_min_p, "min"),
    "scatter-max": functools.partial(_scatter, lax.scatter_max_p, "max"),
}
