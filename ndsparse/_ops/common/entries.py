"""An array seen as a list of entries: the few moves that every operation is built from."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from ndsparse._core import canonical
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import BCOO, coo
from ndsparse._core.bcsr import BCSR
from ndsparse._core.canonical import along_entries, zero_unless
from ndsparse._core.capacity import affordable
from ndsparse._core.pattern import class_of
from ndsparse._core.storage import Buffers
from ndsparse._core.storage import is_sparse as is_sparse
from ndsparse._core.validation import index_dtype_for
from ndsparse._kernels.structure.compact import compact_entries
from ndsparse._kernels.structure.coordinates import in_range, pad_unless
from ndsparse._kernels.structure.expand import expand_indptr
from ndsparse._kernels.structure.fused import keep_rows
from ndsparse._kernels.structure.search import count_preceding
from ndsparse._kernels.structure.sort import sort_entries
from ndsparse._kernels.structure.take import take_entries

Sparse = TypeVar("Sparse", bound=SparseArray)

# Fewer indices are quicker to read than to search, which takes a kernel of its own.
_FEWEST_TO_SEARCH = 2**10


def to_bcoo(a: SparseArray) -> BCOO:
    if isinstance(a, BCOO):
        return a
    data, indices, indptr, fill, _ = a._buffers
    pairs = canonical.decompress(indices, indptr, extents=a._sparse_shape)
    return coo(data, pairs, a._sparse_shape, fill)


def to_bcsr(a: SparseArray) -> BCSR:
    if isinstance(a, BCSR):
        return a
    class_of("bcsr", a.n_sparse)
    data, pairs, _, fill, _ = a._buffers
    indices, indptr = canonical.compress(pairs, extents=a._sparse_shape)
    return BCSR._wrap(Buffers(data, indices, indptr, fill), a._sparse_shape)


def to_format(a: SparseArray, format: str) -> SparseArray:
    return to_bcsr(a) if class_of(format, a.n_sparse) is BCSR else to_bcoo(a)


def keeps_bcsr(model: SparseArray, extents: Sequence[int]) -> bool:
    """Whether a result with these sparse axes stays BCSR: not if its indptr would dwarf `model`."""
    if not isinstance(model, BCSR) or len(extents) != 2:
        return False
    return affordable(extents[0], model._sparse_shape[0] + model.nse)


def like(model: SparseArray, result: SparseArray) -> SparseArray:
    """`result` in the format of `model`, where it can be."""
    return to_bcsr(result) if keeps_bcsr(model, result._sparse_shape) else result


def stored_mask(a: SparseArray) -> jax.Array:
    """`(*batch, nse)`: false in the padding. Has size 1 where the pattern is shared."""
    if isinstance(a, BCSR):
        return jnp.arange(a.nse, dtype=a.indptr.dtype) < a.indptr[..., -1:]
    return in_range(a.indices, a._sparse_shape)


def count_by_search(a: SparseArray) -> jax.Array:
    """`(*batch, 1)`: where the padding starts, in a BCOO that has a sparse axis."""
    end = jnp.full((1,) * a.indices.ndim, a._sparse_shape[0], a.indices.dtype)
    return count_preceding(a.indices, end, a._sparse_shape)


def searched_mask(a: SparseArray) -> jax.Array:
    """`stored_mask` by a search for where the padding starts, which spares reading the indices."""
    if isinstance(a, BCSR) or a.n_sparse == 0 or a.nse < _FEWEST_TO_SEARCH:
        return stored_mask(a)
    return jnp.arange(a.nse, dtype=a.indices.dtype) < count_by_search(a)


def clean_data(a: SparseArray) -> jax.Array:
    """The data, with zeros in the padding."""
    return zero_unless(stored_mask(a), a.data)


def fill_like_data(a: SparseArray) -> jax.Array:
    """The value of absent entries, shaped to broadcast against the data."""
    return along_entries(jnp.asarray(a.fill_value), a.data.ndim)


def values_at(a: SparseArray, source: jax.Array) -> jax.Array:
    """The data at the positions `source`, and the fill value where they are out of range."""
    taken = take_entries(a.data, source)
    if a._fill is None:
        return taken
    return jnp.where(along_entries(source < a.nse, taken.ndim), taken, fill_like_data(a))


def coordinates(a: SparseArray, *new_sizes: int) -> list[jax.Array]:
    """One `(*batch, nse)` array for each sparse axis, in a dtype that also fits `new_sizes`."""
    indices = to_bcoo(a).indices
    indices = indices.astype(index_dtype_for(new_sizes, indices.dtype))
    return [indices[..., axis] for axis in range(a.n_sparse)]


def coordinate(a: SparseArray, axis: int) -> jax.Array:
    """Along one sparse axis. Unlike in `coordinates`, the padding may hold anything."""
    if isinstance(a, BCSR):
        return a.indices if axis == 1 else expand_indptr(a.indptr, a.nse)
    return a.indices[..., axis]


def cell_coordinates(a: SparseArray) -> list[jax.Array]:
    """One array for each axis, broadcasting against the data; out of range in the padding."""
    ndim = a.data.ndim

    def along(axis: int) -> jax.Array:
        return along_entries(jnp.arange(a.data.shape[axis], dtype=a.indices.dtype), ndim - axis)

    sparse = [along_entries(column, ndim) for column in coordinates(a)]
    return [*map(along, range(a.n_batch)), *sparse, *map(along, range(a.n_batch + 1, ndim))]


def pack(columns: Sequence[jax.Array], keep: jax.Array, extents: Sequence[int]) -> jax.Array:
    """Coordinates side by side, as padding wherever `keep` is false."""
    if not columns:
        return jnp.zeros((*keep.shape, 0), jnp.int32)
    return pad_unless(keep, jnp.stack(jnp.broadcast_arrays(*columns), -1), extents)


def ravel_coordinates(columns: Sequence[Any], extents: Sequence[int], zero: jax.Array) -> jax.Array:
    """The row-major position in a block of shape `extents`; `zero` gives the shape and dtype."""
    position = zero.astype(index_dtype_for([math.prod(extents)], zero.dtype))
    for column, extent in zip(columns, extents, strict=True):
        position = position * extent + column
    return position


def rebuild(a: SparseArray, indices: jax.Array, source: jax.Array, extents: Sequence[int]) -> BCOO:
    """Entries of `a` at new canonical coordinates, in no more capacity than there are cells."""
    cells = math.prod(extents)
    if cells < indices.shape[-2]:
        indices, source = indices[..., :cells, :], source[..., :cells]
    return coo(take_entries(a.data, source), indices, extents, a._fill)


def within_cells(a: Sparse) -> Sparse:
    """`a` in no more capacity than there are cells."""
    used = (*[slice(None)] * a.n_batch, slice(math.prod(a._sparse_shape)))
    return a._replace(data=a.data[used], indices=a.indices[used], plan=())


def keep_in_range(a: SparseArray, indices: jax.Array, extents: Sequence[int]) -> BCOO:
    """Move the entries of `a` to `indices`, which keep their order; drop those out of range."""
    return rebuild(a, *compact_entries(indices, tuple(extents)), extents)


def keep_columns(a: BCSR, columns: jax.Array, width: int) -> BCSR:
    """`keep_in_range` for new `columns (*batch, nse)`, in the same rows."""
    columns = columns.astype(a.indptr.dtype)
    indices, indptr, data = keep_rows(columns, a.indptr, a.data, columns=width)
    buffers = Buffers(data, indices, indptr, a._fill)
    return within_cells(BCSR._wrap(buffers, (a._sparse_shape[0], width)))


def keep_where(a: SparseArray, keep: jax.Array) -> SparseArray:
    if a.n_sparse == 0:
        return a
    if isinstance(a, BCSR):
        return keep_columns(a, jnp.where(keep, a.indices, -1), a._sparse_shape[1])
    indices = pad_unless(keep, a.indices, a._sparse_shape)
    return like(a, keep_in_range(a, indices, a._sparse_shape))


def reorder(
    a: SparseArray, indices: jax.Array, extents: Sequence[int], n_keys: int | None = None
) -> BCOO:
    """Move the entries of `a` to distinct `indices`, which need sorting by their first `n_keys`."""
    if n_keys == 0:
        return keep_in_range(a, indices, extents)
    axes = tuple(range(len(extents)))
    return rebuild(a, *sort_entries(indices, tuple(extents), axes, n_keys or len(axes)), extents)


def sort_keys_for(axes: Sequence[int]) -> int:
    """How many of `axes` a stable sort of canonical entries must compare to order them by all."""
    for n_keys in range(len(axes)):
        rest = list(axes[n_keys:])
        others = [axis for axis in range(max(rest) + 1) if axis not in axes[:n_keys]]
        if rest == others:
            return n_keys
    return len(axes)


def whole(values: jax.Array, n_batch: int) -> BCOO:
    """A dense array as a BCOO without sparse axes, whose one entry is always stored."""
    indices = jnp.zeros((*values.shape[:n_batch], 1, 0), jnp.int32)
    return coo(jnp.expand_dims(values, n_batch), indices, ())


def drop_unit_axes(a: SparseArray) -> BCOO:
    """Remove all sparse axes, which have size 1."""
    first = jnp.zeros((1,) * (a.n_batch + 1), a.indices.dtype)
    source = jnp.where(stored_mask(a).any(-1, keepdims=True), first, a.nse)
    return whole(values_at(a, source).squeeze(a.n_batch), a.n_batch)
