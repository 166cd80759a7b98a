"""Binary search among canonical entries."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ndsparse._kernels.derived import DerivedKernel
from ndsparse._kernels.kernel import Kernel, Spec
from ndsparse._kernels.structure import coordinates, workspace
from ndsparse._kernels.structure.coordinates import Extents, fits_index_handler


def portable_search(
    indices: jax.Array, queries: jax.Array, *, extents: Extents
) -> Sequence[jax.Array]:
    nse = indices.shape[0]

    def halve(_: int, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        entry = indices.at[middle].get(mode="clip")
        before = coordinates.in_range(entry, extents) & coordinates.precedes(
            entry[:, : queries.shape[1]], queries
        )
        before &= low < high
        return jnp.where(before, middle + 1, low), jnp.where(before, high, middle)

    low = jnp.zeros(queries.shape[0], indices.dtype)
    return (lax.fori_loop(0, nse.bit_length(), halve, (low, low + nse))[0] if nse else low,)


def _result_types(indices: Spec, queries: Spec, **_: object) -> list[Spec]:
    return [Spec(queries.shape[:1], indices.dtype)]


_search = Kernel(
    "search",
    portable_search,
    _result_types,
    fits=fits_index_handler,
    gpu_workspace=lambda elements, a, b, **_: workspace.for_search(elements, len(a), len(b)),
)


def count_preceding(indices: jax.Array, queries: jax.Array, extents: Extents) -> jax.Array:
    """For each query, the number of entries whose leading coordinates come before it.

    `indices (*batch, nse, d)` is canonical. `queries (*batch, q, k)` has `k <= d`, the same dtype,
    and any values.
    """
    return _search(indices, queries, n_batch=indices.ndim - 2, extents=extents)[0]


def _pointer_types(indices: Spec, *, extents: Extents, n_leading: int) -> list[Spec]:
    return [Spec((math.prod(extents[:n_leading]) + 1,), indices.dtype)]


@DerivedKernel.typed_by(_pointer_types, rank=2, fits=fits_index_handler)
def row_pointers(indices: jax.Array, *, extents: Extents, n_leading: int) -> Sequence[jax.Array]:
    """The `indptr` of canonical `indices (*batch, nse, d)`, with the leading axes as its rows."""
    leading = extents[:n_leading]
    count = math.prod(leading) + 1
    numbers = jnp.arange(count, dtype=np.int64 if count > 2**31 else indices.dtype)
    cells = jnp.stack(coordinates.unravel_coordinates(numbers, leading), -1).astype(indices.dtype)
    return [count_preceding(indices, cells[(None,) * (indices.ndim - 2)], extents)]


def _bisect_rows(indices: jax.Array, indptr: jax.Array, cells: jax.Array) -> Sequence[jax.Array]:
    nse, rows, columns = len(indices), cells[:, 0], cells[:, 1]
    if nse == 0:
        return (jnp.zeros_like(rows),)

    def halve(_: int, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        before = (low < high) & (indices.at[middle].get(mode="clip") < columns)
        return jnp.where(before, middle + 1, low), jnp.where(before, high, middle)

    start, end = (
        coordinates.gather_or(indptr, rows, nse),
        coordinates.gather_or(indptr[1:], rows, 0),
    )
    low, _ = lax.fori_loop(0, nse.bit_length(), halve, (start, end))
    return (jnp.where((low < end) & (indices.at[low].get(mode="clip") == columns), low, nse),)


def _found_types(indices: Spec, indptr: Spec, cells: Spec) -> list[Spec]:
    return [Spec(cells.shape[:1], indices.dtype)]


_find = Kernel("find_cells", _bisect_rows, _found_types, fits=fits_index_handler)


def find_cells(indices: jax.Array, indptr: jax.Array, cells: jax.Array) -> jax.Array:
    """The position in compressed rows of each of `cells (*batch, q, 2)`, or `nse` if absent."""
    return _find(indices, indptr, cells, n_batch=indptr.ndim - 1)[0]
