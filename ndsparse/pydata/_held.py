"""The arrays that pydata's classes hold, seen from NumPy.

A held array is a concrete BCOO or BCSR whose axes are all sparse. Its values may have 64 bits, so
it is only touched inside `in_64_bits`.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np

import ndsparse
from ndsparse import _jax
from ndsparse._core import validation
from ndsparse._core.bcoo import coo
from ndsparse._core.operation import Function
from ndsparse._core.storage import Buffers
from ndsparse._interop import host
from ndsparse._ops.common.in_numpy import entries_before, row_index

Held = ndsparse.SparseArray


def _call_in_64_bits(function: Callable[..., Any], args: Any, options: Any) -> Any:
    with jax.enable_x64(True), _jax.lenient_modes():
        return function(*args, **options)


def in_64_bits(function: Function) -> Function:
    """`function` in JAX's 64-bit mode, for this thread and this call alone."""

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        if jax.enable_x64.value and not _jax.has_strict_modes():
            return function(*args, **options)
        return _jax.call_safely(_call_in_64_bits, function, args, options)

    return cast(Function, call)


def hold(a: Held) -> Held:
    """Any concrete array of ndsparse as a held one."""
    host.require_concrete(a._base, "ndsparse.pydata")
    return a if a.n_sparse == a.ndim else ndsparse.asarray(a, n_batch=0, n_dense=0)


def fill_of(a: Held) -> Any:
    """The fill value as a NumPy scalar. That of an array without axes is its one cell."""
    if not a.ndim:
        return _jax.to_host(a.data)[0]
    fill = a._base._fill
    return a.dtype.type(0) if fill is None else _jax.to_host(fill)[()]


def count_of(a: Held) -> int:
    """The number of entries. An array without axes has none, as its cell is its fill value."""
    a = a._base
    return entries_before(_jax.to_host(row_index(a)), a.shape[0]) if a.ndim else 0


def values_of(a: Held) -> np.ndarray:
    """A read-only view of the values, without the padding."""
    return _jax.to_host(a.data)[: count_of(a)]


def coords_of(a: Held) -> np.ndarray:
    """A read-only view `(ndim, count)` that lines up with `values_of`."""
    return _jax.to_host(a.to_bcoo().indices)[: count_of(a)].T


def dense_of(a: Held) -> np.ndarray:
    """Every cell, in a new NumPy array."""
    fill = fill_of(a)
    cells = np.zeros(a.shape, a.dtype) if _is_plain_zero(fill) else np.full(a.shape, fill)
    if a.ndim:
        coords = coords_of(a._base)
        cells[tuple(coords[axis] for axis in a._base_axes)] = values_of(a._base)
    return cells


def _is_plain_zero(fill: Any) -> bool:
    return not any(fill.tobytes())


def equals(values: Any, fill: Any) -> Any:
    """`==`, except that NaN equals NaN."""
    return values == fill if fill == fill else values != values


def needs_entry(values: np.ndarray, fill: Any) -> Any:
    """Where `fill` cannot stand for `values`. The sign of a zero counts, as it does in pydata."""
    if values.dtype.kind == "c":
        return needs_entry(values.real, fill.real) | needs_entry(values.imag, fill.imag)
    if values.dtype.kind == "f" and fill == 0:
        bits = f"u{values.dtype.itemsize}"
        return values.view(bits) != fill.view(bits)
    return ~equals(values, fill)


def _on_device(x: Any) -> jax.Array:
    return x if isinstance(x, jax.Array) else jax.device_put(x)


def _fill_buffer(fill: Any) -> jax.Array | None:
    return None if _is_plain_zero(fill) else jax.device_put(np.array(fill))


def with_fill(a: Held, fill: Any) -> Held:
    """The entries of `a` beside another fill value, which is cast to their dtype."""
    fill = a.dtype.type(0 if fill is None else fill)
    return a._with_base(a._base._replace(fill=_fill_buffer(fill))) if a.ndim else a


def scalar(value: Any) -> Held:
    """An array without axes."""
    data = np.array(validation.as_values(np.asarray(value))).reshape(1)
    return coo(jax.device_put(data), jax.device_put(np.empty((1, 0), np.int32)), ())


def from_entries(coords: Any, values: np.ndarray, shape: tuple[int, ...], fill: Any) -> Held:
    """From entries in any order, whose duplicates add up."""
    values = validation.as_values(values)
    if not shape:
        return scalar(
            values.sum(dtype=values.dtype) if values.size else values.dtype.type(fill or 0)
        )
    return with_fill(host.from_entries(list(coords), values, shape), fill)


def from_dense(cells: np.ndarray, fill: Any = None) -> Held:
    """Store the cells that differ from `fill`."""
    cells = validation.as_values(cells)
    if not cells.ndim:
        return scalar(cells)
    fill = cells.dtype.type(0 if fill is None else fill)
    places = np.flatnonzero(needs_entry(cells, fill))
    coords = np.unravel_index(places, cells.shape)
    indices = np.stack(coords, -1, dtype=validation.index_dtype_for((*cells.shape, len(places))))
    data, indices = jax.device_put((cells[coords], indices))
    return coo(data, indices, cells.shape, _fill_buffer(fill))


def on_pattern(pattern: Held, values: np.ndarray, fill: Any) -> Held:
    """New values for the entries of `pattern`, less those that `fill` stands for.

    The result takes `values` over, so nothing else may write to them.
    """
    values = validation.as_values(values)
    keep, count = needs_entry(values, fill), len(values)
    _, indices, indptr, *_ = pattern._buffers
    if not keep.all():
        values, indices = values[keep], _jax.to_host(indices)[:count].compress(keep, axis=0)
        if indptr is not None:
            kept_before = np.zeros(count + 1, indptr.dtype)
            np.cumsum(keep, out=kept_before[1:])
            indptr = kept_before[_jax.to_host(indptr)]
    elif count < pattern.nse:
        indices = np.array(_jax.to_host(indices)[:count])
    buffers = Buffers(values, indices, indptr, _fill_buffer(fill))
    return pattern._wrap(jax.tree.map(_on_device, buffers), pattern.shape)


def pruned(a: Held) -> Held:
    """`a` without the entries that its fill value stands for."""
    if not a.ndim:
        return a
    values, fill = values_of(a._base), fill_of(a)
    if needs_entry(values, fill).all():
        return a
    return a._with_base(on_pattern(a._base, values, fill))


def cast_to(dtype: Any, x: Any) -> Any:
    """A held or dense operand in the dtype that NumPy's promotion gives, where JAX's differs."""
    if not isinstance(x, Held):
        return np.asarray(x, dtype)
    return x if x.dtype == dtype else ndsparse.astype(x, dtype)


def promoted(*operands: Any) -> list[Any]:
    dtype = np.result_type(*(x.dtype if isinstance(x, Held) else np.asarray(x) for x in operands))
    return [cast_to(dtype, x) for x in operands]
