"""Softmax over the stored entries along any axes."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._core.array import SparseArray
from ndsparse._core.canonical import plan_assembly
from ndsparse._core.operation import operation
from ndsparse._core.validation import index_dtype_for
from ndsparse._kernels.kernel import accumulator_dtype
from ndsparse._kernels.layers.softmax import run_log_softmax, run_softmax
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import as_axes, data_axis, inverse, is_sparse_axis
from ndsparse._ops.common.operands import operand
from ndsparse._ops.common.resize import structure_of
from ndsparse._run import staged

Axes = int | Sequence[int] | None


@staged
def _runs(a: SparseArray, *, kept: tuple[int, ...], merged: Any, repeats: int) -> Any:
    """Group entries by their `kept` sparse axes.

    The `merged` batch axes, given with their sizes, join the entry axis, and each entry stands for
    `repeats` values.

    Returns:
        The run of each value in sorted order, and its source or None if nothing moves.
    """
    stored, columns = entries.stored_mask(a), entries.coordinates(a)
    columns, extents = [columns[i] for i in kept], [a._sparse_shape[i] for i in kept]
    axes, count = [axis for axis, _ in merged], math.prod(size for _, size in merged) * a.nse
    zero = jnp.zeros(stored.shape, index_dtype_for([count * repeats], a.indices.dtype))
    if not merged and kept == tuple(range(len(kept))) and math.prod(extents) <= a.nse:
        rows = entries.ravel_coordinates(columns, extents, zero)
        return jnp.repeat(jnp.where(stored, rows, count * repeats), repeats, -1), None
    keys = entries.pack(columns or [zero], stored, extents or [1]).astype(zero.dtype)
    full = [dict(merged).get(axis, size) for axis, size in enumerate(keys.shape)]
    keys = jnp.moveaxis(jnp.broadcast_to(keys, full), axes, range(-2 - len(axes), -2))
    keys = keys.reshape(*keys.shape[: a.n_batch - len(axes)], count, keys.shape[-1])
    _, source, slot = plan_assembly(jnp.repeat(keys, repeats, -2), extents=tuple(extents or [1]))
    return slot, source


@staged
def _normalize(
    data: jax.Array, ids: Any, source: Any, *, joined: tuple[int, ...], most_runs: int, log: bool
) -> jax.Array:
    """Normalise over the runs, once the `joined` axes of `data` are one."""
    dtype = jnp.result_type(data, float)
    others = [axis for axis in range(data.ndim) if axis not in joined]
    n_batch = ids.ndim - 1
    order = [*others[:n_batch], *joined, *others[n_batch:]]
    moved = data.transpose(order).astype(accumulator_dtype(dtype))
    width = math.prod(moved.shape[n_batch + len(joined) :])
    values = moved.reshape(*moved.shape[:n_batch], ids.shape[-1], width)
    function = run_log_softmax if log else run_softmax
    segments = min(most_runs, ids.shape[-1])
    if source is None:
        values = function(values, ids, segments)
    else:
        positions = jnp.broadcast_to(jnp.arange(ids.shape[-1], dtype=ids.dtype), ids.shape)
        nowhere = jnp.full_like(source, ids.shape[-1])
        back = jnp.put_along_axis(nowhere, source, positions, -1, inplace=False, mode="drop")
        values = take_entries(function(take_entries(values, source), ids, segments), back)
    return values.reshape(moved.shape).transpose(inverse(order)).astype(dtype)


def _softmax(a: SparseArray, axis: Axes, log: bool) -> SparseArray:
    a = operand(a)
    if not entries.is_sparse(a):
        raise TypeError(f"expected a sparse array, got {type(a).__name__}: use jax.nn.softmax")
    if jnp.issubdtype(a.dtype, jnp.complexfloating):
        raise TypeError(f"softmax needs real values, not {a.dtype}: take abs or real")
    axes = sorted(as_axes(axis, a.ndim))
    sparse = [axis for axis in range(a.ndim) if is_sparse_axis(a, axis)]
    kept = tuple(axis - a.n_batch for axis in sparse if axis not in axes)
    batch = [axis for axis in axes if axis < a.n_batch]
    dense = [axis for axis in axes if axis >= a.ndim - a.n_dense]
    ids, source = _runs(
        structure_of(a),
        kept=kept,
        merged=tuple((axis, a.shape[axis]) for axis in batch),
        repeats=math.prod(a.shape[axis] for axis in dense),
    )
    joined = (*batch, a.n_batch, *(data_axis(a, axis) for axis in dense))
    most_runs = math.prod(a._sparse_shape[axis] for axis in kept)
    data = _normalize(a.data, ids, source, joined=joined, most_runs=most_runs, log=log)
    return a._replace(data=data, fill=None)


@operation
def softmax(a: SparseArray, axis: Axes = -1) -> SparseArray:
    """Softmax over the stored entries along `axis`, which may be several axes of any kind.

    Absent entries take no part, whatever the fill value, and stay absent; a stored zero takes part.
    A row without entries, or with nothing but -inf, gives zeros.

    >>> import ndsparse
    >>> softmax(ndsparse.BCSR.fromdense(jnp.array([[3.0, 0, 3], [0, 0, 0]]))).todense().tolist()
    [[0.5, 0.0, 0.5], [0.0, 0.0, 0.0]]
    """
    return _softmax(a, axis, log=False)


@operation
def log_softmax(a: SparseArray, axis: Axes = -1) -> SparseArray:
    """The logarithm of each stored entry of `softmax`. Absent entries stay absent and read zero.

    >>> import ndsparse
    >>> log_softmax(ndsparse.BCOO.fromdense(jnp.array([0, 5.0]))).data.tolist()
    [0.0]
    """
    return _softmax(a, axis, log=True)
