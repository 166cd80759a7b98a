"""JAX's primitives that move or pick values, in NumPy. No rule writes to an operand."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from ndsparse._run.host.agreement import NeedsCompiler
from ndsparse._run.host.arithmetic import Rule


def _broadcast(x: Any, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    own = [1] * len(shape)
    for axis, size in zip(broadcast_dimensions, x.shape, strict=True):
        own[axis] = size
    x = x.reshape(own)
    return x if x.shape == shape else np.broadcast_to(x, shape)


def _reshape(x: Any, *, new_sizes: Any, dimensions: Any, **_: Any) -> Any:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _window(shape: Sequence[int], starts: Sequence[Any], sizes: Sequence[int]) -> Any:
    first = [min(max(int(i), 0), n - size) for i, n, size in zip(starts, shape, sizes, strict=True)]
    return tuple(slice(i, i + size) for i, size in zip(first, sizes, strict=True))


def _update_window(x: Any, update: Any, *starts: Any) -> Any:
    result = x.copy()
    result[_window(x.shape, starts, update.shape)] = update
    return result


def _pad(x: Any, value: Any, *, padding_config: Any) -> Any:
    shape, inside, kept = [], [], []
    for size, (low, high, between) in zip(x.shape, padding_config, strict=True):
        start, length = max(low, 0), size + max(size - 1, 0) * between
        shape.append(start + length + max(high, 0))
        inside.append(slice(start, start + length, between + 1))
        kept.append(slice(start - low, start + length + high))
    result = np.full(shape, value, x.dtype)
    result[tuple(inside)] = x
    return result[tuple(kept)]


def _iota(*, dtype: Any, shape: Any, dimension: int, **_: Any) -> Any:
    numbers = np.arange(shape[dimension], dtype=dtype if dtype.kind in "iu" else None)
    return _broadcast(numbers, shape=shape, broadcast_dimensions=[dimension])


def _select(which: Any, *cases: Any) -> Any:
    if len(cases) == 2 and which.dtype == bool:
        return np.where(which, cases[1], cases[0])
    return np.choose(which, cases, mode="clip")


def _bitcast(x: Any, *, new_dtype: Any) -> Any:
    bits = np.ascontiguousarray(x[..., None] if new_dtype.itemsize <= x.itemsize else x)
    words = bits.view(new_dtype)
    return words if new_dtype.itemsize < x.itemsize else words[..., 0]


def _sort(*operands: Any, dimension: int, num_keys: int, **_: Any) -> Any:
    if any(x.dtype.kind == "c" for x in operands[:num_keys]):
        raise NeedsCompiler("NumPy orders complex numbers in its own way")
    keys = [x.astype(np.float32) if x.dtype.kind == "V" else x for x in operands[:num_keys]]
    order = np.lexsort(keys[::-1], dimension)
    return [np.take_along_axis(x, order, dimension) for x in operands]


def _locate(
    shape: Sequence[int], sizes: Sequence[int], indices: Any, indexed: Any, batch_axes: Any
) -> tuple[list[int], tuple[Any, ...], Any]:
    """Where the windows of a gather or a scatter lie.

    Returns:
        An order for the operand's axes; a key into those that gives the axes of `indices` and then
        every axis of a window; and which windows did not have to be moved to fit, or None if all.
    """
    queries, starts, fits = indices.shape[:-1], {}, None
    for column, axis in enumerate(indexed):
        start, last = indices[..., column], shape[axis] - sizes[axis]
        if start.size and (start.min() < 0 or start.max() > last):
            start = start.astype(np.int64)
            moved = np.clip(start, 0, last)
            fits, start = (moved == start) & (True if fits is None else fits), moved
        starts[axis] = start
    for axis, along in batch_axes:
        starts[axis] = _iota(dtype=np.dtype(np.intp), shape=queries, dimension=along)
    if not starts:
        starts[0] = np.zeros(queries, np.intp)
    key = []
    for place, (axis, start) in enumerate(starts.items()):
        start = start.reshape(*queries, *[1] * len(starts))
        steps = np.arange(sizes[axis]).reshape(-1, *[1] * (len(starts) - place - 1))
        key.append(start if sizes[axis] == 1 else start + steps)
    others = [axis for axis in range(len(shape)) if axis not in starts]
    return [*starts, *others], (*key, *(slice(sizes[axis]) for axis in others)), fits


def _gather(
    x: Any,
    indices: Any,
    *,
    dimension_numbers: Any,
    slice_sizes: Any,
    mode: Any,
    fill_value: Any,
    **_: Any,
) -> Any:
    window_axes, collapsed, indexed, own_batch, their_batch = dimension_numbers
    batch_axes = zip(own_batch, their_batch, strict=True)
    order, key, fits = _locate(x.shape, slice_sizes, indices, indexed, batch_axes)
    windows, n_queries = x.transpose(order)[key], indices.ndim - 1
    if fits is not None and mode == lax.GatherScatterMode.FILL_OR_DROP:
        windows[~fits] = fill_value
    windows = windows.transpose(*range(n_queries), *(n_queries + np.argsort(order)))
    windows = windows.squeeze(tuple(n_queries + axis for axis in (*collapsed, *own_batch)))
    return np.moveaxis(windows, range(n_queries, windows.ndim), window_axes)


def _scatter(
    combine: Any, x: Any, indices: Any, updates: Any, *, dimension_numbers: Any, mode: Any, **_: Any
) -> Any:
    window_axes, inserted, indexed, own_batch, their_batch = dimension_numbers
    n_queries = indices.ndim - 1
    updates = np.moveaxis(updates, window_axes, range(n_queries, updates.ndim))
    updates = np.expand_dims(updates, tuple(n_queries + axis for axis in (*inserted, *own_batch)))
    batch_axes = zip(own_batch, their_batch, strict=True)
    order, key, fits = _locate(x.shape, updates.shape[n_queries:], indices, indexed, batch_axes)
    updates = updates.transpose(*range(n_queries), *(n_queries + axis for axis in order))
    if fits is not None and mode != lax.GatherScatterMode.CLIP:
        key, updates = tuple(k if isinstance(k, slice) else k[fits] for k in key), updates[fits]
    result = x.copy()
    target = result.transpose(order)
    if combine is None:
        target[key] = updates
    elif x.dtype.kind == "c" and combine in (np.minimum, np.maximum):
        raise NeedsCompiler("NumPy orders complex numbers in its own way")
    elif len(key) == 1 and not isinstance(key[0], slice):
        # NumPy's quick loop needs vectors of one dtype.
        places = key[0].reshape(math.prod(updates.shape))
        combine.at(target, places, updates.ravel().astype(target.dtype))
    else:
        combine.at(target, key, updates)
    return result


def count_terms(x: Any, indices: Any, updates: Any, **params: Any) -> Any:
    """How many numbers other than zero a scatter adds up in each cell."""
    start, terms = ((y != 0).astype(np.int32) for y in (x, updates))
    return _scatter(np.add, start, indices, terms, **params)


def _unchanged(x: Any, **_: Any) -> Any:
    return x


RULES: dict[str, Rule] = {
    **dict.fromkeys(["copy", "stop_gradient", "ndsparse_todense"], _unchanged),
    "optimization_barrier": lambda *operands: operands,
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": lambda x, *, dimensions: x.squeeze(tuple(dimensions)),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "rev": lambda x, *, dimensions: np.flip(x, tuple(dimensions)),
    "tile": lambda x, *, reps: np.tile(x, reps),
    "slice": _slice,
    "dynamic_slice": lambda x, *starts, slice_sizes: x[_window(x.shape, starts, slice_sizes)],
    "dynamic_update_slice": _update_window,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "unstack": lambda x, *, axis: list(np.moveaxis(x, axis, 0)),
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes[:-1], dtype=int), axis),
    "pad": _pad,
    "iota": _iota,
    "select_n": _select,
    "sort": _sort,
    "gather": _gather,
    "scatter": functools.partial(_scatter, None),
    "scatter-add": functools.partial(_scatter, np.add),
    "scatter-mul": functools.partial(_scatter, np.multiply),
    "scatter-min": functools.partial(_scatter, np.minimum),
    "scatter-max": functools.partial(_scatter, np.maximum),
}
