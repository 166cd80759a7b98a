"""Moving padding behind the entries, without reordering them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._kernels import native
from ndsparse._kernels.derived import DerivedKernel
from ndsparse._kernels.kernel import Kernel, Spec
from ndsparse._kernels.structure import workspace
from ndsparse._kernels.structure.coordinates import Extents, fits_index_handler, gather_or, in_range


def _portable(indices: jax.Array, *, extents: Extents) -> Sequence[jax.Array]:
    nse, keep = indices.shape[0], in_range(indices, extents)
    target = jnp.where(keep, jnp.cumsum(keep, dtype=indices.dtype) - 1, nse)
    positions = jnp.arange(nse, dtype=indices.dtype)
    source = jnp.full_like(positions, nse).at[target].set(positions, mode="drop")
    return gather_or(indices, source, jnp.asarray(extents)), source


def _result_types(indices: Spec, **_: object) -> list[Spec]:
    return [indices, Spec(indices.shape[:1], indices.dtype)]


_compact = Kernel(
    "compact",
    _portable,
    _result_types,
    fits=fits_index_handler,
    gpu_workspace=lambda elements, indices, **_: workspace.for_tiles(elements, len(indices)),
)


def compact_entries(indices: jax.Array, extents: Extents) -> tuple[jax.Array, jax.Array]:
    """The rows of `indices` that lie inside `extents`, and `source` as in `sort_entries`."""
    kept, source = _compact(indices, n_batch=indices.ndim - 2, extents=extents)
    return kept, source


def _call_find(_: str, results: Any, mask: jax.Array, *, n_batch: int, **__: Any) -> Any:
    return native.call("find_true", results, mask, n_batch=n_batch)


@DerivedKernel.typed_by(lambda mask, *, size, dtype: [Spec((size,), dtype)], native_rule=_call_find)
def find_true(mask: jax.Array, *, size: int, dtype: Any) -> Sequence[jax.Array]:
    """The first `size` positions at which `mask (*batch, n)` holds; then `n`."""
    source = compact_entries(jnp.where(mask, 0, 1).astype(dtype)[..., None], (1,))[1]
    widths = [(0, 0)] * (mask.ndim - 1) + [(0, max(size - mask.shape[-1], 0))]
    return [jnp.pad(source, widths, constant_values=mask.shape[-1])[..., :size]]
