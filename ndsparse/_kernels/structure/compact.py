"""Moving padding behind the entries, without reordering them."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from ndsparse._kernels.kernel import Kernel, Spec
from ndsparse._kernels.structure.coordinates import Extents, fits_index_handler, gather_or, in_range


def _portable(
    indices: jax.Array, *, extents: Extents, origin: tuple[int, ...]
) -> Sequence[jax.Array]:
    nse = indices.shape[0]
    shifted = indices - jnp.asarray(origin, indices.dtype)
    keep = in_range(shifted, extents)
    target = jnp.where(keep, jnp.cumsum(keep, dtype=indices.dtype) - 1, nse)
    positions = jnp.arange(nse, dtype=indices.dtype)
    source = jnp.full_like(positions, nse).at[target].set(positions, mode="drop")
    return gather_or(shifted, source, jnp.asarray(extents)), source


def _result_types(indices: Spec, **_: object) -> list[Spec]:
    return [indices, Spec(indices.shape[:1], indices.dtype)]


_compact = Kernel("compact", _portable, _result_types, fits=fits_index_handler)


def compact_entries(
    indices: jax.Array, extents: Extents, origin: tuple[int, ...] | None = None
) -> tuple[jax.Array, jax.Array]:
    """Keep the rows of `indices - origin` that lie inside `extents`; `origin` is not negative.

    Returns:
        Coordinates and `source`, as `sort_entries` does.
    """
    origin = origin or (0,) * len(extents)
    kept, source = _compact(indices, n_batch=indices.ndim - 2, extents=extents, origin=origin)
    return kept, source
