"""Compressed rows: to and from coordinates, and the operations that can skip that detour."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._kernels.derived import DerivedKernel
from ndsparse._kernels.kernel import Spec
from ndsparse._kernels.structure.coordinates import Extents, fits_index_handler
from ndsparse._kernels.structure.expand import expand_indptr
from ndsparse._kernels.structure.merge import merge_entries, merged_capacity
from ndsparse._kernels.structure.runs import Runs
from ndsparse._kernels.structure.search import row_pointers
from ndsparse._kernels.structure.sort import sort_entries
from ndsparse._kernels.structure.take import take_entries


def decompress(indices: jax.Array, indptr: jax.Array, *, extents: Extents) -> jax.Array:
    """BCSR's buffers as coordinates."""
    rows = expand_indptr(indptr, indices.shape[-1])
    columns = jnp.where(rows < extents[0], indices, extents[1])
    return jnp.stack(jnp.broadcast_arrays(rows, columns), -1)


def compress(coordinates: jax.Array, *, extents: Extents) -> tuple[jax.Array, jax.Array]:
    """Canonical coordinates as BCSR's `indices` and `indptr`."""
    return coordinates[..., 1], row_pointers(coordinates, extents=extents, n_leading=1)[0]


_index_kernel = functools.partial(DerivedKernel.typed_by, fits=fits_index_handler)


def transposed_types(indices: Spec, _: Spec, data: Spec | None = None, *, columns: int) -> Any:
    return [indices, Spec((columns + 1,), indices.dtype), indices if data is None else data]


@_index_kernel(transposed_types)
def transpose_rows(indices: jax.Array, indptr: jax.Array, *, columns: int) -> Sequence[jax.Array]:
    """The `indices` and `indptr` of the transpose, and `source` as in `sort_entries`."""
    extents = (indptr.shape[-1] - 1, columns)
    pairs, source = sort_entries(decompress(indices, indptr, extents=extents), extents, (1, 0), 1)
    return *compress(pairs, extents=extents[::-1]), source


def _merged_types(a: Spec, indptr: Spec, b: Spec, _: Spec, *, columns: int, intersect: bool) -> Any:
    entries = Spec((merged_capacity(a.shape[0], b.shape[0], intersect),), a.dtype)
    return [entries, indptr, entries, entries]


@_index_kernel(_merged_types)
def merge_rows(*buffers: jax.Array, columns: int, intersect: bool) -> Sequence[jax.Array]:
    """`merge_entries` for the canonical `indices` and `indptr` of two matrices, all of one dtype.

    Returns:
        `indices`, `indptr`, and each entry's position in the first matrix and in the second.
    """
    extents = (buffers[1].shape[-1] - 1, columns)
    a, b = decompress(*buffers[:2], extents=extents), decompress(*buffers[2:], extents=extents)
    pairs, source_a, source_b = merge_entries(a, b, extents, intersect=intersect)
    return *compress(pairs, extents=extents), source_a, source_b


def _within_matrix(rows: jax.Array, indptr: jax.Array) -> jax.Array:
    height = indptr.shape[-1] - 1
    return jnp.where(rows < 0, rows + height, rows).clip(0, height - 1)


def picked_types(indices: Spec, _: Spec, rows: Spec, data: Spec | None = None, **sizes: int) -> Any:
    entries, last = (
        Spec((sizes["nse"],), x.dtype) for x in (indices, indices if data is None else data)
    )
    return [entries, Spec((rows.shape[0] + 1,), indices.dtype), last]


@_index_kernel(picked_types)
def pick_rows(
    indices: jax.Array, indptr: jax.Array, rows: jax.Array, *, columns: int, nse: int
) -> Sequence[jax.Array]:
    """Put the `rows (*batch, q)` end to end; they wrap and clamp as JAX's indices do.

    Returns:
        `indices`, `indptr` and `source`. The `indptr` counts all entries, up to the limit of its
        dtype, so the caller must check that it ends within `nse`.
    """
    rows = _within_matrix(rows, indptr)
    starts = take_entries(indptr, rows)
    runs = Runs.of(starts, take_entries(indptr, rows + 1) - starts)
    position = runs.slots(nse).position
    used = (position >= 0) & (position < indices.shape[-1])
    source = jnp.where(used, position, indices.shape[-1])
    return jnp.where(used, take_entries(indices, source), columns), runs.offsets, source


def count_picked(indptr: jax.Array, rows: jax.Array) -> jax.Array:
    """Where the `indptr` of `pick_rows` ends, for one vector of `rows`."""
    rows = _within_matrix(rows, indptr)
    lengths = jnp.maximum(indptr[..., rows + 1] - indptr[..., rows], 0)
    total, limit = lengths.sum(-1, lengths.dtype), jnp.iinfo(lengths.dtype).max
    # A total that wrapped round is negative, or lies far below its estimate.
    is_beyond = (total < 0) | (lengths.astype(jnp.float32).sum(-1) > 1.5 * limit)
    return jnp.where(is_beyond, limit, total)
