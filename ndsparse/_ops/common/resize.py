"""Counting entries, and changing the room that an array has for them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.bcsr import BCSR
from ndsparse._core.capacity import choose_capacity, room_for
from ndsparse._core.checks import depending_on
from ndsparse._core.validation import index_dtype_for
from ndsparse._kernels.structure.coordinates import pad_unless
from ndsparse._ops.common.entries import count_by_search, fill_like_data, keep_where, stored_mask
from ndsparse._ops.common.in_numpy import entries_before, row_index
from ndsparse._run import staged
from ndsparse._run.replay import decide


@staged
def _count(a: SparseArray, *, batch: tuple[int, ...]) -> jax.Array:
    counts = a.indptr[..., -1] if isinstance(a, BCSR) else stored_mask(a).sum(-1, a.indices.dtype)
    return jnp.broadcast_to(counts, batch)


def structure_of(a: SparseArray) -> Any:
    """`a` without values: concrete whenever its indices are, even if the values are traced."""
    buffers = a._buffers
    nothing = np.zeros((*buffers.indices.shape[: a.n_batch], a.nse, 0), bool)
    return a._replace(data=nothing, fill=None, plan=())


def entry_counts(a: SparseArray) -> jax.Array:
    return _count(structure_of(a), batch=a._batch_shape)


def resize_axis(x: Any, axis: int, size: int, padding: Any = 0, xp: Any = jnp) -> Any:
    """Cut or extend one axis. `padding` broadcasts against the axes after it."""
    if size <= x.shape[axis]:
        return x[(slice(None),) * axis + (slice(size),)]
    extra = (*x.shape[:axis], size - x.shape[axis], *x.shape[axis + 1 :])
    return xp.concatenate([x, xp.broadcast_to(xp.asarray(padding, x.dtype), extra)], axis)


@staged
def resize(a: SparseArray, ok: Any, *, nse: int) -> SparseArray:
    """Set the capacity. Entries past it are lost, unless computing the flag `ok` raises first."""
    dtype = index_dtype_for([nse], a.indices.dtype)
    buffers = a._buffers._replace(plan=()).map_structure(lambda x: x.astype(dtype))
    data = depending_on(ok, resize_axis(a.data, a.n_batch, nse))
    if isinstance(a, BCSR):
        indices = depending_on(ok, resize_axis(buffers.indices, a.n_batch, nse, a._sparse_shape[1]))
        buffers = buffers._replace(indptr=depending_on(ok, jnp.minimum(buffers.indptr, nse)))
    else:
        indices = resize_axis(buffers.indices, a.n_batch, nse, a._sparse_shape)
        indices = pad_unless(jnp.asarray(ok), indices, a._sparse_shape)
    return a._wrap(buffers._replace(data=data, indices=indices), a._sparse_shape)


def fit(a: SparseArray, nse: int | None, what: str) -> SparseArray:
    """Give `a` the capacity `nse`; if that is None, the exact count of concrete indices."""
    if a.n_sparse == 0 or (type(nse) is int and nse == a.nse):
        return a
    nse, ok = choose_capacity(entry_counts(a), nse, bound=a.nse, what=what)
    return a if nse == a.nse else resize(a, ok, nse=nse)


@staged(for_host=True)
def _trimmed_size(a: SparseArray, *, floor: int) -> jax.Array:
    """Chosen here, so that calls with unlike counts but one outcome share their replay."""
    count = (a.indptr[..., -1] if isinstance(a, BCSR) else count_by_search(a)).max()
    return jnp.where(count <= max(floor, a.nse // 2), jnp.maximum(count, floor), a.nse)


def _size_after_trimming(a: SparseArray, floor: int) -> int:
    if a.n_batch or jax.default_backend() != "cpu":
        return int(_trimmed_size(structure_of(a), floor=floor)) if all(a._batch_shape) else floor
    nse, rows = a.nse, a.shape[0]

    # NumPy reads a CPU's buffers in place, in less time than any program takes.
    def choose(index: np.ndarray) -> int:
        count = entries_before(index, rows)
        return room_for(max(count, floor), nse) if count <= max(floor, nse // 2) else nse

    return decide(choose, row_index(a))


def trim(a: Any, nse: int | None = None, what: str = "", floor: int = 0) -> Any:
    """Honour `nse`; without it, size a concrete result exactly if half of it would be padding.

    A result that fits the capacity `floor` gets that capacity, so that it stays the same in a loop.
    """
    if not isinstance(a, SparseArray) or a.n_sparse == 0:
        return a
    if nse is not None:
        return fit(a, nse, what)
    if a.nse <= floor or not _jax.is_concrete(a.indices):
        return a
    size = _size_after_trimming(a, floor)
    return a if size == a.nse else resize(a, True, nse=size)


@staged
def drop_fill_entries(a: SparseArray) -> SparseArray:
    differs = a.data != fill_like_data(a)
    keep = differs.any(range(a.n_batch + 1, a.data.ndim))
    shared = [axis for axis in range(a.n_batch) if a.indices.shape[axis] != a.shape[axis]]
    keep = keep.any(shared, keepdims=True)
    return keep_where(a, keep)
