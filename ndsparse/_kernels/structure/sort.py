"""Putting entries in row-major order, and grouping duplicates."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ndsparse._kernels.kernel import Kernel, Spec, map_batch
from ndsparse._kernels.structure import coordinates, workspace
from ndsparse._kernels.structure.coordinates import Extents, fits_index_handler


def _portable_sort(
    indices: jax.Array, *, extents: Extents, axes: tuple[int, ...], n_keys: int
) -> Sequence[jax.Array]:
    nse = indices.shape[0]
    padding = tuple(extents[axis] for axis in axes)
    valid = coordinates.in_range(indices, extents)
    kept = coordinates.pad_unless(valid, indices[:, list(axes)], padding)
    source = jnp.where(valid, jnp.arange(nse, dtype=indices.dtype), nse)
    source = lax.sort((*kept.T[:n_keys], source), num_keys=n_keys + 1)[-1]
    return coordinates.gather_or(kept, source, jnp.asarray(padding)), source


def _portable_group(
    indices: jax.Array, *, extents: Extents, axes: tuple[int, ...], n_keys: int
) -> Sequence[jax.Array]:
    nse = indices.shape[0]
    ordered, source = _portable_sort(indices, extents=extents, axes=axes, n_keys=n_keys)
    differs = (ordered[1:] != ordered[:-1]).any(-1)
    slot = jnp.cumsum(jnp.pad(differs, (1, 0)), dtype=indices.dtype)
    slot = jnp.where(source < nse, slot, nse)
    padding = jnp.asarray([extents[axis] for axis in axes], indices.dtype)
    unique = jnp.broadcast_to(padding, ordered.shape).at[slot].set(ordered, mode="drop")
    return unique, source, slot


def _sort_types(indices: Spec, *, axes: tuple[int, ...], **_: object) -> list[Spec]:
    nse = indices.shape[0]
    return [Spec((nse, len(axes)), indices.dtype), Spec((nse,), indices.dtype)]


def _group_types(indices: Spec, *, axes: tuple[int, ...], **_: object) -> list[Spec]:
    ordered, source = _sort_types(indices, axes=axes)
    return [ordered, source, source]


_kernel = functools.partial(
    Kernel,
    fits=fits_index_handler,
    gpu_workspace=lambda elements, indices, **_: workspace.for_sort(elements, len(indices)),
)
_sort = _kernel("sort", _portable_sort, _sort_types)
_group = _kernel("group", _portable_group, _group_types)


def sort_entries(
    indices: jax.Array, extents: Extents, axes: tuple[int, ...], n_keys: int
) -> tuple[jax.Array, jax.Array]:
    """Stably sort `indices[..., axes]` by its first `n_keys` coordinates, padding last.

    `indices (*batch, nse, d)` may hold padding anywhere: a row with any coordinate outside
    `extents`. `axes` is not empty. The caller knows that the other coordinates end up in order.

    Returns:
        The sorted coordinates `(*batch, nse, len(axes))`, equal to their extents in the padding,
        and `source (*batch, nse)`: where each came from, or `nse` in the padding.
    """
    ordered, source = _sort(
        indices, n_batch=indices.ndim - 2, extents=extents, axes=axes, n_keys=n_keys
    )
    return ordered, source


def group_entries(
    indices: jax.Array, extents: Extents, axes: tuple[int, ...], n_keys: int
) -> Sequence[jax.Array]:
    """Like `sort_entries`, but equal neighbours share one row of the result.

    Returns:
        The distinct coordinates, `source` as in `sort_entries`, and `slot (*batch, nse)`: the row
        that each sorted entry belongs to, or `nse` in the padding.
    """
    return _group(indices, n_batch=indices.ndim - 2, extents=extents, axes=axes, n_keys=n_keys)


def unsorted(x: jax.Array, source: jax.Array, size: int, absent: int) -> jax.Array:
    """`x (*batch, nse)` in the order from before a sort, with `absent` for what that left out."""
    options: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}
    put = lambda x, source: jnp.full(size, absent, x.dtype).at[source].set(x, **options)
    return map_batch(put, x.ndim - 1)(x, source)
