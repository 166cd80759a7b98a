"""Products by gather and scatter, for one batch element, a bounded number of entries at a time."""

from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._kernels.chunks import scan_chunks
from ndsparse._kernels.kernel import accumulator_dtype
from ndsparse._kernels.matrix import Matrix, product_rows
from ndsparse._kernels.structure.coordinates import in_range
from ndsparse._kernels.structure.expand import portable_expand


def rows_and_columns(matrix: Matrix, shape: tuple[int, int]) -> tuple[jax.Array, jax.Array]:
    """Both out of range in the padding."""
    indices = matrix.indices
    if not matrix.is_coo:
        indices = jnp.stack([*portable_expand(matrix.indptr, nse=matrix.nse), indices], -1)
    valid = in_range(indices, shape)
    return jnp.where(valid, indices[:, 0], shape[0]), jnp.where(valid, indices[:, 1], shape[1])


def spmm(
    data: jax.Array, x: jax.Array, matrix: Matrix, *, shape: tuple[int, int], transpose: bool
) -> jax.Array:
    """The product in the accumulator's dtype."""
    wide = accumulator_dtype(x.dtype)
    result = jnp.zeros((product_rows(shape, transpose), x.shape[1]), wide)
    if data.size == 0 or x.size == 0:
        return result
    rows, columns = rows_and_columns(matrix, shape)
    targets, sources = (columns, rows) if transpose else (rows, columns)

    def add_chunk(result: jax.Array, chunk: Any) -> Any:
        values, targets, sources = chunk
        terms = values[:, None].astype(wide) * x.at[sources].get(mode="clip").astype(wide)
        return result.at[targets].add(terms, mode="drop"), None

    return scan_chunks(
        add_chunk, result, (data, targets, sources), x.shape[1], x.size + result.size
    )[0]


def scale(x: jax.Array, factor: tuple[float, float]) -> jax.Array:
    return x * jnp.asarray(complex(*factor) if factor[1] else factor[0]).astype(x.dtype)


def scale_and_add(
    product: jax.Array, c: jax.Array, alpha: tuple[float, float], beta: tuple[float, float]
) -> jax.Array:
    total = scale(product, alpha)
    return (total + scale(c.astype(total.dtype), beta) if any(beta) else total).astype(c.dtype)


def sddmm(x: jax.Array, y: jax.Array, matrix: Matrix) -> jax.Array:
    if x.size == 0 or y.size == 0:
        return jnp.zeros(matrix.nse, x.dtype)
    shape, wide = (x.shape[0], y.shape[0]), accumulator_dtype(x.dtype)

    def sample_chunk(_: None, chunk: Any) -> Any:
        rows, columns = chunk
        left, right = x.at[rows].get(mode="clip"), y.at[columns].get(mode="clip")
        dots = (left.astype(wide) * right.astype(wide)).sum(-1)
        return None, jnp.where(rows < shape[0], dots, 0).astype(x.dtype)

    coordinates = rows_and_columns(matrix, shape)
    return scan_chunks(sample_chunk, None, coordinates, x.shape[1], x.size + y.size)[1]
