"""From row pointers to the row of every entry."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from ndsparse._kernels.kernel import Kernel, Spec
from ndsparse._kernels.matrix import Matrix
from ndsparse._kernels.structure.coordinates import fits_index_handler


def portable_expand(indptr: jax.Array, *, nse: int) -> Sequence[jax.Array]:
    row_ends = jnp.zeros(nse, indptr.dtype).at[indptr[1:]].add(1, mode="drop")
    return (jnp.cumsum(row_ends, dtype=indptr.dtype),)


def _result_types(indptr: Spec, *, nse: int) -> list[Spec]:
    return [Spec((nse,), indptr.dtype)]


_expand = Kernel("expand", portable_expand, _result_types, fits=fits_index_handler)


def expand_indptr(indptr: jax.Array, nse: int) -> jax.Array:
    """The row of positions `0..nse-1` under `indptr (*batch, rows + 1)`; `rows` past its end."""
    return _expand(indptr, n_batch=indptr.ndim - 1, nse=nse)[0]


def coordinate_pairs(matrix: Matrix) -> jax.Array:
    """The row and the column of each entry, `(*batch, nse, 2)`, from either format."""
    if matrix.is_coo:
        return matrix.indices
    rows = expand_indptr(matrix.indptr, matrix.nse)
    return jnp.stack(jnp.broadcast_arrays(rows, matrix.indices), -1)
