"""Joining arrays, and cutting them apart."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core import plain
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import coo
from ndsparse._core.bcsr import BCSR
from ndsparse._core.canonical import to_device
from ndsparse._core.capacity import largest
from ndsparse._core.operation import operation
from ndsparse._core.storage import Buffers
from ndsparse._core.validation import as_buffer, as_shape, index_dtype_for, requested_dtype
from ndsparse._kernels.structure.coordinates import pad_unless
from ndsparse._kernels.structure.fused import pick_values
from ndsparse._kernels.structure.join import join_entries
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import as_axis, by_kind, data_axis
from ndsparse._ops.common.convert import store_every_cell
from ndsparse._ops.common.fill import common_fill, without_fill
from ndsparse._ops.common.in_numpy import join_in_numpy
from ndsparse._ops.common.operands import array_operand, takes_sparse
from ndsparse._ops.common.resize import entry_counts, resize_axis, trim
from ndsparse._ops.common.split import common_split, make_sparse
from ndsparse._ops.elementwise.align import on_union
from ndsparse._ops.shape.reshape import Shape, expand_dims, ravel
from ndsparse._ops.shape.slicing import pad_with_absent, slice_axis
from ndsparse._run import staged

# Past this many concrete arrays NumPy joins the buffers, since XLA would compile for each shape.
_MANY_ARRAYS = 8


def _unify(arrays: Sequence[Any], what: str, dtype: Any = None) -> list[SparseArray]:
    """Sparse arrays of one rank, split and dtype."""
    arrays = [array_operand(x) for x in arrays]
    model = next(filter(entries.is_sparse, arrays), None)
    if model is None:
        raise ValueError(f"{what} needs at least one sparse array")
    if ranks := {x.ndim for x in arrays} - {model.ndim}:
        raise ValueError(
            f"{what} needs arrays of one rank, got {model.ndim} and {ranks.pop()} axes"
        )
    dtype = jnp.result_type(
        *{x.dtype for x in arrays} if dtype is None else [requested_dtype(dtype)]
    )

    filled = next((x for x in arrays if getattr(x, "_fill", None) is not None), None)

    def convert(x: Any) -> SparseArray:
        if filled is not None and entries.is_sparse(x) and x.n_sparse == 0:
            x = x.todense()
        if not entries.is_sparse(x):
            x = store_every_cell(x, model if filled is None else filled)
            if filled is not None and x._batch_shape == filled._batch_shape:
                # It has no absent cell, so it can take the fill value of the others.
                x = x._replace(data=x.data.astype(dtype), fill=filled._fill.astype(dtype))
        if x.dtype == dtype:
            return x
        cast = x._buffers.map_values(functools.partial(plain.astype, dtype=dtype))
        return x._wrap(cast, x._sparse_shape)

    return common_split([convert(x) for x in arrays])


def _namespace(arrays: Sequence[SparseArray]) -> tuple[Any, list[Buffers]]:
    buffers = [a._buffers._replace(plan=()) for a in arrays]
    if len(arrays) > _MANY_ARRAYS and _jax.is_concrete(buffers):
        return np, jax.device_get(buffers)
    return jnp, buffers


def _repadded(xp: Any, indices: Any, old: Shape, new: Shape, origin: Any = 0) -> Any:
    """Coordinates moved by `origin` into a larger shape, in which old padding is in range."""
    stored = ((indices >= 0) & (indices < np.asarray(old, indices.dtype))).all(-1, keepdims=True)
    dtype = index_dtype_for(new, indices.dtype)
    return xp.where(
        stored, indices.astype(dtype) + np.asarray(origin, dtype), np.asarray(new, dtype)
    )


def _in(xp: Any, function: Any) -> Any:
    """A staged function, or for NumPy the plain one, which is several times quicker when small."""
    return function.__wrapped__ if xp is np else function


def _join(xp: Any, leaves: Sequence[Any], axis: int, new: bool) -> jax.Array:
    return to_device((xp.stack if new else xp.concatenate)(leaves, axis))


@staged
def _join_structures(
    structures: Any,
    *,
    shapes: Any,
    extents: Shape,
    xp: Any,
    axis: int,
    new: bool,
    n_batch: int,
    nse: int,
) -> Buffers:
    def enlarged(structure: Any, shape: Shape) -> Buffers:
        indices, indptr = structure
        if indptr is not None:
            indptr = resize_axis(indptr, n_batch, extents[0] + 1, indptr[..., -1:], xp)
            return Buffers(None, resize_axis(indices, n_batch, nse, extents[1], xp), indptr)
        indices = _repadded(xp, indices, shape, extents)
        return Buffers(None, resize_axis(indices, n_batch, nse, extents, xp))

    return jax.tree.map(lambda *x: _join(xp, x, axis, new), *map(enlarged, structures, shapes))


@staged
def _join_data(data: Any, *, xp: Any, axis: int, new: bool, n_batch: int, nse: int) -> jax.Array:
    return _join(xp, [resize_axis(x, n_batch, nse, 0, xp) for x in data], axis, new)


@staged
def _join_indices(
    listed: Any, *, xp: Any, shapes: Any, extents: Shape, origins: Any, batch: Shape
) -> jax.Array:
    moved = [
        xp.broadcast_to(_repadded(xp, x, shape, extents, origin), (*batch, *x.shape[-2:]))
        for x, shape, origin in zip(listed, shapes, origins, strict=False)
    ]
    return _join(xp, moved, len(batch), False)


def _join_batches(arrays: Sequence[SparseArray], axis: int, extents: Shape, *, new: bool) -> Any:
    """Along a batch axis, or a `new` one. Smaller sparse shapes grow to `extents`."""
    compressed = all(isinstance(a, BCSR) for a in arrays)
    model, arrays = arrays[0], [(a if compressed else entries.to_bcoo(a)).unshare() for a in arrays]
    xp, parts = _namespace(arrays)
    n_batch, nse = model.n_batch, max(a.nse for a in arrays)
    where = {"xp": xp, "axis": axis, "new": new, "n_batch": n_batch, "nse": nse}

    def fill_of(a: SparseArray, part: Buffers) -> Any:
        return xp.zeros(a._batch_shape, a.dtype) if part.fill is None else part.fill

    structures = [(part.indices, part.indptr) for part in parts]
    shapes = tuple(a._sparse_shape for a in arrays)
    buffers = _in(xp, _join_structures)(structures, shapes=shapes, extents=extents, **where)
    buffers = buffers._replace(data=_in(xp, _join_data)([part.data for part in parts], **where))
    if any(part.fill is not None for part in parts):
        buffers = buffers._replace(fill=_join(xp, list(map(fill_of, arrays, parts)), axis, new))
    return entries.like(model, arrays[0]._wrap(buffers, extents))


@staged
def _in_order(data: Any, indices: Any, fill: Any, *, extents: Shape, n_keys: int) -> SparseArray:
    return entries.reorder(coo(data, indices, extents, fill), indices, extents, n_keys)


@staged
def _join_compressed(arrays: Sequence[Any], fill: Any, *, axes: tuple[int, ...]) -> BCSR:
    heights, widths = zip(*(a._sparse_shape for a in arrays), strict=True)
    height, width = (sum(x) if i in axes else x[0] for i, x in enumerate((heights, widths)))
    nse, n_batch = sum(a.nse for a in arrays), arrays[0].n_batch
    dtype = index_dtype_for([nse, sum(heights), width], arrays[0].indices.dtype)
    own = np.broadcast_shapes(*{a.indices.shape[:n_batch] for a in arrays})
    spread = lambda x: jnp.broadcast_to(x.astype(dtype), (*own, x.shape[-1]))
    counts = [spread(a.indptr)[..., -1] for a in arrays]
    starts = list(itertools.accumulate(counts, initial=jnp.zeros(own, dtype)))
    origins = itertools.accumulate(widths if 1 in axes else [0] * len(arrays), initial=0)
    columns = [spread(a.indices) + origin for a, origin in zip(arrays, origins, strict=False)]
    firsts = jnp.stack(starts[:-1], -1)
    indices, data = join_entries(columns, firsts), join_entries([a.data for a in arrays], firsts)
    pointers = [a.indptr[..., :-1] + x[..., None] for a, x in zip(arrays, starts, strict=False)]
    indptr = jnp.concatenate([*pointers, starts[-1][..., None]], -1)
    if 0 not in axes:
        # Side by side, each row is the same row of every array in turn.
        rows = jnp.arange(sum(heights), dtype=dtype).reshape(len(arrays), height).T.ravel()
        rows = rows[(None,) * n_batch]
        indices, indptr, data = pick_values(indices, indptr, rows, data, columns=width, nse=nse)
        indptr = indptr[..., :: len(arrays)]
    return BCSR._wrap(Buffers(data, indices, indptr, fill), (height, width))


@staged
def _join_along_first(
    arrays: Sequence[SparseArray], fill: Any, *, origins: Any, extents: Shape
) -> Any:
    """For BCOO arrays that follow each other along the first sparse axis, and so stay in order."""
    nse = sum(a.nse for a in arrays)
    dtype = index_dtype_for([nse, *extents], jnp.result_type(*(a.indices for a in arrays)))
    counts = jnp.broadcast_arrays(*(entries.count_by_search(a).astype(dtype) for a in arrays))
    starts = list(itertools.accumulate(counts, initial=jnp.zeros_like(counts[0])))
    firsts = jnp.concatenate(starts[:-1], -1)
    indices = join_entries([a.indices.astype(dtype) for a in arrays], firsts)
    slots = jnp.arange(nse, dtype=dtype)
    for start, step in zip(starts[1:-1], np.diff(np.array(origins, dtype), axis=0), strict=False):
        indices += jnp.where((slots >= start)[..., None], step, 0)
    data = join_entries([a.data for a in arrays], firsts)
    return coo(data, pad_unless(slots < starts[-1], indices, extents), extents, fill)


def _join_sparse_axes(arrays: Sequence[SparseArray], axes: Sequence[int], what: str) -> SparseArray:
    """Place each array after the one before it, along all the given sparse axes at once."""
    model, n_batch = arrays[0], arrays[0].n_batch
    is_plain = lambda a: isinstance(a, BCSR) and 0 < a.nse <= math.prod(a._sparse_shape)
    if len(arrays) <= _MANY_ARRAYS and all(map(is_plain, arrays)):
        return _join_compressed(arrays, common_fill(arrays, what), axes=tuple(axes))
    arrays = [entries.to_bcoo(a) for a in arrays]
    steps = [[n if i in axes else 0 for i, n in enumerate(a._sparse_shape)] for a in arrays]
    origins = [[0] * model.n_sparse, *np.cumsum(np.array(steps, object), 0).tolist()]
    extents = tuple(origins[-1][i] if i in axes else n for i, n in enumerate(model._sparse_shape))
    if axes[0] == 0 and len(arrays) <= _MANY_ARRAYS:
        fill, places = common_fill(arrays, what), tuple(map(tuple, origins))
        return entries.like(model, _join_along_first(arrays, fill, origins=places, extents=extents))
    xp, parts = _namespace(arrays)
    own = np.broadcast_shapes(*{a.indices.shape[:n_batch] for a in arrays})

    indices = _in(xp, _join_indices)(
        [part.indices for part in parts],
        xp=xp,
        shapes=tuple(a._sparse_shape for a in arrays),
        extents=extents,
        origins=tuple(map(tuple, np.asarray(origins).tolist())),
        batch=own,
    )
    data = to_device((np if xp is np else plain).concatenate([x.data for x in parts], axis=n_batch))
    joined = _in_order(data, indices, common_fill(arrays, what), extents=extents, n_keys=axes[0])
    return entries.like(model, joined)


def _require_equal_shapes(arrays: Sequence[SparseArray], free: Sequence[int], hint: str) -> None:
    rest = lambda a: [size for axis, size in enumerate(a.shape) if axis not in free]
    if other := [a for a in arrays if rest(a) != rest(arrays[0])]:
        raise ValueError(f"cannot join shapes {arrays[0].shape} and {other[0].shape}: {hint}")


def concatenate(
    arrays: Sequence[Any], axis: int | None = 0, *, dtype: Any = None, nse: int | None = None
) -> Any:
    """Join arrays along an existing axis. Formats and splits may differ, and some may be dense."""
    if dtype is None and nse is None and (joined := join_in_numpy(arrays, axis)) is not None:
        return joined
    return _concatenate(arrays, axis, dtype, nse)


@operation
def _concatenate(arrays: Sequence[Any], axis: int | None, dtype: Any, nse: int | None) -> Any:
    arrays = [array_operand(x) for x in arrays]
    if nse is None and not any(map(entries.is_sparse, arrays)):
        return jnp.concatenate(arrays, axis, dtype)
    if axis is None:
        arrays, axis = [ravel(x) if entries.is_sparse(x) else jnp.ravel(x) for x in arrays], 0
    arrays = _unify(arrays, "concatenate", dtype)
    model, axis = arrays[0], as_axis(axis, arrays[0].ndim)
    _require_equal_shapes(arrays, [axis], f"they may differ only along axis {axis}")
    if axis < model.n_batch:
        result = _join_batches(arrays, axis, model._sparse_shape, new=False)
    elif axis < model.n_batch + model.n_sparse:
        result = _join_sparse_axes(arrays, [axis - model.n_batch], "concatenate")
    else:
        aligned = on_union(arrays)
        data = plain.concatenate([a.data for a in aligned], axis=data_axis(model, axis))
        fill = common_fill(arrays, "concatenate") if model.n_sparse else None
        result = aligned[0]._replace(data=data, fill=fill)
        # On equal sites, as in a skip connection, the union is no larger than each operand.
        room = max(a.nse for a in arrays)
        if nse is None and result.nse > room and _jax.is_concrete(result.indices):
            nse = room if largest(entry_counts(result)) <= room else None
    return trim(result, nse, "concatenate", floor=result.nse)


@operation
def stack(
    arrays: Sequence[Any],
    axis: int = 0,
    *,
    dtype: Any = None,
    pad: bool = False,
    nse: int | None = None,
    shape: Sequence[int] | None = None,
) -> Any:
    """Join arrays along a new axis, which is a batch axis if it comes before the sparse ones.

    Args:
        arrays: sparse arrays with any numbers of entries.
        axis: where the new axis goes.
        dtype: of the result; by default the operands' are promoted.
        pad: extend smaller arrays with absent entries, at the end of each axis.
        nse: the capacity of the result.
        shape: extend every array to this shape, so that all batches share one compilation.

    >>> import ndsparse
    >>> stack([ndsparse.eye(2), ndsparse.eye(3)], pad=True).shape
    (2, 3, 3)
    """
    arrays = [array_operand(x) for x in arrays]
    if not (pad or any(map(entries.is_sparse, arrays))) and nse is None and shape is None:
        return jnp.stack(arrays, axis, dtype=dtype)
    arrays = _unify(arrays, "stack", dtype)
    model, axis = arrays[0], as_axis(axis, arrays[0].ndim + 1)
    if not pad and shape is None:
        _require_equal_shapes(arrays, (), "pass pad=True to extend them")
    needed = tuple(map(max, zip(*(a.shape for a in arrays), strict=True)))
    shape = needed if shape is None else as_shape(shape)
    if len(shape) != len(needed) or any(map(operator.lt, shape, needed)):
        raise ValueError(f"shape={shape} is for each array, and must hold the largest: {needed}")
    along_batch = axis <= model.n_batch

    def extend(a: SparseArray) -> SparseArray:
        widths = [(0, full - own) for own, full in zip(a.shape, shape, strict=True)]
        if along_batch:
            widths[a.n_batch : a.ndim - a.n_dense] = [(0, 0)] * a.n_sparse
        return pad_with_absent(a, widths=tuple(widths)) if any(map(any, widths)) else a

    arrays = [extend(a) for a in arrays]
    if not along_batch:
        return entries.like(
            model, concatenate([expand_dims(a, axis) for a in arrays], axis, nse=nse)
        )
    result = _join_batches(arrays, axis, by_kind(model, shape)[1], new=True)
    return trim(result, nse, "stack", floor=result.nse)


@operation
def block_diag(*arrays: Any, nse: int | None = None) -> SparseArray:
    """Matrices along the diagonal of a larger one. Takes them one by one, or as one list.

    >>> import ndsparse
    >>> block_diag(ndsparse.eye(2), ndsparse.eye(1, 3)).shape
    (3, 5)
    """
    blocks = arrays[0] if len(arrays) == 1 and isinstance(arrays[0], list | tuple) else arrays
    blocks = [without_fill(a, "block_diag") for a in _unify(blocks, "block_diag")]
    last_two = [as_axis(axis, blocks[0].ndim) for axis in (-2, -1)]
    _require_equal_shapes(blocks, last_two, "they may differ only along the last two axes")
    blocks = [make_sparse(a, last_two) for a in blocks]
    joined = _join_sparse_axes(
        blocks, [axis - blocks[0].n_batch for axis in last_two], "block_diag"
    )
    return trim(joined, nse, "block_diag", floor=joined.nse)


@takes_sparse
def split(a: SparseArray, indices_or_sections: Any, axis: int = 0) -> list[SparseArray]:
    """Cut an axis into equal sections, or at the given indices."""
    axis = as_axis(axis, a.ndim)
    cuts, size = as_buffer(indices_or_sections).tolist(), a.shape[axis]
    if not isinstance(cuts, list):
        if cuts <= 0 or size % cuts:
            raise ValueError(f"an axis of size {size} does not split into {cuts} equal sections")
        cuts = [size // cuts * section for section in range(1, cuts)]
    return [slice_axis(a, axis, slice(*ends)) for ends in itertools.pairwise([0, *cuts, size])]
