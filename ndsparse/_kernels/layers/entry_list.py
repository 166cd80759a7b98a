"""A matrix as the graph layers' handlers take it: the row and the column of every entry."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse._kernels.structure.expand import expand_indptr

_LONGEST_AXIS = 2**31 - 1


def rows_and_columns(indices: jax.Array, indptr: jax.Array, n_batch: int) -> Sequence[jax.Array]:
    """Two arrays `(*batch, nse)`, from a matrix as `products` describes it."""
    if indices.ndim == n_batch + 2:
        return indices[..., 0], indices[..., 1]
    return expand_indptr(indptr, indices.shape[-1]), indices


def fits_entry_list(indices: jax.Array, n_batch: int, shape: Sequence[int]) -> bool:
    return max(indices.shape[n_batch], *shape) <= _LONGEST_AXIS


def entry_list(indices: jax.Array, indptr: jax.Array, n_batch: int) -> Sequence[jax.Array]:
    """The two int32 operands of an `EntryList` (csrc/common/entry_list.h)."""
    is_coo = indices.ndim == n_batch + 2
    operands = (indices, indices) if is_coo else rows_and_columns(indices, indptr, n_batch)
    if indices.dtype == np.int32:
        return operands
    return [jnp.clip(x, -1, _LONGEST_AXIS).astype(np.int32) for x in operands]
