"""The union or intersection of two canonical patterns."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from ndsparse._kernels.kernel import Kernel, Spec
from ndsparse._kernels.structure import workspace
from ndsparse._kernels.structure.coordinates import Extents, fits_index_handler, gather_or, in_range
from ndsparse._kernels.structure.search import portable_search


def merged_capacity(nse_a: int, nse_b: int, intersect: bool) -> int:
    return min(nse_a, nse_b) if intersect else nse_a + nse_b


def _portable(
    a: jax.Array, b: jax.Array, *, extents: Extents, intersect: bool
) -> Sequence[jax.Array]:
    nse_a, nse_b = a.shape[0], b.shape[0]
    nse = merged_capacity(nse_a, nse_b, intersect)
    own_a, own_b = jnp.arange(nse_a, dtype=a.dtype), jnp.arange(nse_b, dtype=a.dtype)
    valid_a = in_range(a, extents)
    (b_before,) = portable_search(b, a, extents=extents)
    in_both = valid_a & (gather_or(b, b_before, -1) == a).all(-1)
    matches_before = jnp.pad(jnp.cumsum(in_both, dtype=a.dtype), (1, 0))

    def place(target: jax.Array, keep: jax.Array, source: jax.Array, absent: int) -> jax.Array:
        return (
            jnp.full(nse, absent, a.dtype).at[jnp.where(keep, target, nse)].set(source, mode="drop")
        )

    if intersect:
        source_a = place(matches_before[:-1], in_both, own_a, nse_a)
        source_b = place(matches_before[:-1], in_both, b_before, nse_b)
    else:
        (a_before,) = portable_search(a, b, extents=extents)
        source_a = place(own_a + b_before - matches_before[:-1], valid_a, own_a, nse_a)
        target_b = own_b + a_before - matches_before[a_before]
        source_b = place(target_b, in_range(b, extents), own_b, nse_b)
    from_b = gather_or(b, source_b, jnp.asarray(extents))
    return gather_or(a, source_a, from_b), source_a, source_b


def _result_types(a: Spec, b: Spec, *, extents: Extents, intersect: bool) -> list[Spec]:
    nse = merged_capacity(a.shape[0], b.shape[0], intersect)
    return [Spec((nse, len(extents)), a.dtype), Spec((nse,), a.dtype), Spec((nse,), a.dtype)]


_merge = Kernel(
    "merge",
    _portable,
    _result_types,
    fits=fits_index_handler,
    gpu_workspace=lambda elements, a, b, **_: workspace.for_tiles(elements, len(a) + len(b)),
)


def merge_entries(
    a: jax.Array, b: jax.Array, extents: Extents, *, intersect: bool = False
) -> Sequence[jax.Array]:
    """Merge canonical `a (*batch, nse_a, d)` and `b (*batch, nse_b, d)` of one dtype, `d >= 1`.

    Returns:
        Canonical coordinates of capacity `nse_a + nse_b`, or `min(nse_a, nse_b)` for the
        intersection, and each one's position in `a` and in `b`: `nse_a` or `nse_b` where absent.
    """
    return _merge(a, b, n_batch=a.ndim - 2, extents=extents, intersect=intersect)
