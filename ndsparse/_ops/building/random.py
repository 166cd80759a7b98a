"""Random arrays."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse._core import canonical, validation
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import coo
from ndsparse._core.capacity import as_capacity
from ndsparse._core.operation import operation
from ndsparse._kernels.structure.compact import compact_entries
from ndsparse._kernels.structure.coordinates import pad_unless, unravel_coordinates
from ndsparse._kernels.structure.segment import segment_reduce
from ndsparse._ops.building.create import value_dtype
from ndsparse._ops.common import entries
from ndsparse._ops.common.resize import resize_axis
from ndsparse._run import staged


def _distinct_cells(key: jax.Array, extents: tuple[int, ...], nse: int, dtype: Any) -> jax.Array:
    cells = math.prod(extents)
    if cells <= 4 * nse:
        chosen = jnp.sort(jax.random.permutation(key, cells)[:nse]).astype(dtype)
        return entries.pack(unravel_coordinates(chosen, extents), chosen >= 0, extents)
    # Axis by axis, so that the cells need not be numbered. At this density, so many draws all but
    # certainly hold `nse` distinct cells; the first `nse` to appear are a uniform sample.
    draws = nse + nse // 3 + 128
    drawn = jax.random.randint(key, (draws, len(extents)), 0, np.asarray(extents, dtype), dtype)
    distinct, source, slot = canonical.plan_assembly(drawn, extents=extents)
    first_draw = segment_reduce(source, slot, draws, "min")
    rank = jnp.cumsum(jnp.zeros(draws, dtype).at[first_draw].set(1, mode="drop"))
    early = rank.at[first_draw].get(mode="clip") <= nse
    return resize_axis(compact_entries(pad_unless(early, distinct, extents), extents)[0], 0, nse)


@staged
def _pattern(key: jax.Array, *, batch: Any, extents: Any, nse: int, dtype: Any) -> jax.Array:
    keys = jax.random.split(key, math.prod(batch))
    indices = jax.vmap(lambda key: _distinct_cells(key, extents, nse, dtype))(keys)
    return indices.reshape(*batch, nse, len(extents))


def _uniform(key: jax.Array, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    if jnp.issubdtype(dtype, jnp.floating):
        return jax.random.uniform(key, shape, dtype)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return jax.lax.complex(*jax.random.uniform(key, (2, *shape), np.finfo(dtype).dtype))
    return jax.random.randint(key, shape, 1, 100).astype(dtype)


@operation
def random(
    key: jax.Array,
    shape: Any,
    *,
    density: float | None = None,
    nse: int | None = None,
    dtype: Any = None,
    generator: Callable[..., jax.Array] = _uniform,
    format: str = "bcoo",
    n_batch: int = 0,
    n_dense: int = 0,
    index_dtype: Any = np.int32,
) -> SparseArray:
    """Entries at uniformly chosen, distinct cells; each batch element has its own.

    Args:
        key: a JAX random key.
        shape: any shape, with any number of cells.
        density: the share of cells that get an entry; 0.01 by default.
        nse: the number of entries in each batch element, in place of `density`.
        dtype: of the values.
        generator: `generator(key, shape, dtype)` draws the values. By default they are uniform:
            from 0 to 1, or from 1 to 99 for integers.
        format: "bcoo" or "bcsr".
        n_batch: the number of batch axes.
        n_dense: the number of dense axes.
        index_dtype: int32 or int64.

    >>> random(jax.random.key(0), (10**5,) * 3, nse=1000).count_stored().item()
    1000
    """
    if not hasattr(key, "dtype"):
        raise TypeError(f"random takes a key first, such as jax.random.key(0), not {key!r}")
    shape = validation.as_shape(shape)
    validation.check_split(len(shape), n_batch, n_dense)
    first_dense = len(shape) - n_dense
    batch, extents, dense = shape[:n_batch], shape[n_batch:first_dense], shape[first_dense:]
    cells = math.prod(extents)
    if density is not None and nse is not None:
        raise ValueError("pass density or nse, not both")
    nse = round(cells * (0.01 if density is None else density)) if nse is None else as_capacity(nse)
    if not 0 <= nse <= cells:
        raise ValueError(f"cannot choose {nse} of {cells} cells: lower density or nse")
    pattern_key, value_key = jax.random.split(key)
    data = generator(value_key, (*batch, nse, *dense), value_dtype(dtype))
    if not extents:
        return entries.to_format(entries.whole(data.sum(n_batch, data.dtype), n_batch), format)
    index_dtype = validation.index_dtype_for((*extents, 2 * nse), index_dtype)
    indices = _pattern(pattern_key, batch=batch, extents=extents, nse=nse, dtype=index_dtype)
    return entries.to_format(coo(data, indices, extents), format)
