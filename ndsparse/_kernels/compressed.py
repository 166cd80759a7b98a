"""Compressed rows: to and from coordinates, and the operations that can skip that detour."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._kernels.backend import Backend
from ndsparse._kernels.backend import backend as use_backend
from ndsparse._kernels.coordinates import Extents
from ndsparse._kernels.expand import expand_indptr
from ndsparse._kernels.index_kernel import IndexKernel
from ndsparse._kernels.kernel import Spec
from ndsparse._kernels.merge import merge_entries, merged_capacity
from ndsparse._kernels.search import count_preceding
from ndsparse._kernels.sort import sort_entries


def decompress(indices: jax.Array, indptr: jax.Array, *, extents: Extents) -> jax.Array:
    """BCSR's buffers as coordinates."""
    rows = expand_indptr(indptr, indices.shape[-1])
    columns = jnp.where(rows < extents[0], indices, extents[1])
    return jnp.stack(jnp.broadcast_arrays(rows, columns), -1)


def compress(coordinates: jax.Array, *, extents: Extents) -> tuple[jax.Array, jax.Array]:
    """Canonical coordinates as BCSR's `indices` and `indptr`."""
    rows = jnp.arange(extents[0] + 1, dtype=coordinates.dtype)
    queries = rows.reshape((1,) * (coordinates.ndim - 2) + (-1, 1))
    return coordinates[..., 1], count_preceding(coordinates, queries, extents)


def _transpose_by_coordinates(
    indices: jax.Array, indptr: jax.Array, *, columns: int
) -> Sequence[jax.Array]:
    extents = (indptr.shape[-1] - 1, columns)
    pairs, source = sort_entries(decompress(indices, indptr, extents=extents), extents, (1, 0), 1)
    return *compress(pairs, extents=extents[::-1]), source


def _merge_by_coordinates(
    *buffers: jax.Array, columns: int, intersect: bool
) -> Sequence[jax.Array]:
    extents = (buffers[1].shape[-1] - 1, columns)
    a, b = decompress(*buffers[:2], extents=extents), decompress(*buffers[2:], extents=extents)
    pairs, source_a, source_b = merge_entries(a, b, extents, intersect=intersect)
    return *compress(pairs, extents=extents), source_a, source_b


def _transpose_types(indices: Spec, indptr: Spec, *, columns: int) -> list[Spec]:
    return [indices, Spec((columns + 1,), indices.dtype), indices]


def _merge_types(
    a: Spec, indptr: Spec, b: Spec, _: Spec, *, columns: int, intersect: bool
) -> list[Spec]:
    entries = Spec((merged_capacity(a.shape[0], b.shape[0], intersect),), a.dtype)
    return [entries, indptr, entries, entries]


def _shortcut(
    name: str, by_coordinates: Callable[..., Any], result_types: Callable[..., Any]
) -> IndexKernel:
    """A kernel with a handler on the CPU. Elsewhere it goes through coordinates."""

    def portable(*operands: jax.Array, **params: Any) -> Any:
        with use_backend("portable"):
            return by_coordinates(*operands, **params)

    def on_cuda(
        platform: str,
        results: Any,
        *operands: jax.Array,
        n_batch: int,
        backend: Backend,
        **params: Any,
    ) -> Any:
        with use_backend(backend.name):
            return by_coordinates(*operands, **params)

    return IndexKernel(name, portable, result_types, {"cuda": on_cuda})


_transpose = _shortcut("transpose_rows", _transpose_by_coordinates, _transpose_types)
_merge = _shortcut("merge_rows", _merge_by_coordinates, _merge_types)


def transpose_rows(indices: jax.Array, indptr: jax.Array, columns: int) -> Sequence[jax.Array]:
    """The `indices` and `indptr` of the transpose, and `source` as in `sort_entries`."""
    return _transpose(indices, indptr, n_batch=indptr.ndim - 1, columns=columns)


def merge_rows(
    a: Sequence[jax.Array], b: Sequence[jax.Array], columns: int, *, intersect: bool = False
) -> Sequence[jax.Array]:
    """`merge_entries` for two canonical pairs `(indices, indptr)` of one dtype.

    Returns:
        `indices`, `indptr`, and each entry's position in `a` and in `b`.
    """
    return _merge(*a, *b, n_batch=a[0].ndim - 1, columns=columns, intersect=intersect)
