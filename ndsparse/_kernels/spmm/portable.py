"""Products by gather and scatter, for one batch element, a bounded number of entries at a time.

An entry is a number or a block. `times` multiplies a chunk of them, in the accumulator's dtype.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._kernels.chunks import scan_chunks
from ndsparse._kernels.kernel import accumulator_dtype
from ndsparse._kernels.matrix import Matrix, product_rows
from ndsparse._kernels.structure.coordinates import in_range
from ndsparse._kernels.structure.expand import portable_expand

Times = Callable[[jax.Array, jax.Array], jax.Array]


def rows_and_columns(matrix: Matrix, shape: tuple[int, int]) -> tuple[jax.Array, jax.Array]:
    """Both out of range in the padding."""
    indices = matrix.indices
    if not matrix.is_coo:
        indices = jnp.stack([*portable_expand(matrix.indptr, nse=matrix.nse), indices], -1)
    valid = in_range(indices, shape)
    return jnp.where(valid, indices[:, 0], shape[0]), jnp.where(valid, indices[:, 1], shape[1])


def spmm(
    data: jax.Array,
    x: jax.Array,
    matrix: Matrix,
    *,
    shape: tuple[int, int],
    transpose: bool,
    times: Times = lambda values, rows: values[:, None] * rows,
) -> jax.Array:
    """The product in the accumulator's dtype."""
    wide, block = accumulator_dtype(x.dtype), data.shape[1:]
    result = jnp.zeros((product_rows(shape, transpose), *block[:1], x.shape[-1]), wide)
    if data.size == 0 or x.size == 0:
        return result
    rows, columns = rows_and_columns(matrix, shape)
    targets, sources = (columns, rows) if transpose else (rows, columns)

    def add_chunk(result: jax.Array, chunk: Any) -> Any:
        values, targets, sources = chunk
        terms = times(values.astype(wide), x.at[sources].get(mode="clip").astype(wide))
        return result.at[targets].add(terms, mode="drop"), None

    width = max(block, default=1) * x.shape[-1]
    budget = x.size + result.size + (data.size if block else 0)
    return scan_chunks(add_chunk, result, (data, targets, sources), width, budget)[0]


def scale(x: jax.Array, factor: tuple[float, float]) -> jax.Array:
    return x * jnp.asarray(complex(*factor) if factor[1] else factor[0]).astype(x.dtype)


def scale_and_add(
    product: jax.Array, c: jax.Array, alpha: tuple[float, float], beta: tuple[float, float]
) -> jax.Array:
    total = scale(product, alpha)
    return (total + scale(c.astype(total.dtype), beta) if any(beta) else total).astype(c.dtype)


def sddmm(
    x: jax.Array, y: jax.Array, *operands: Any, times: Times = lambda x, y: (x * y).sum(-1)
) -> list[jax.Array]:
    matrix, shape, wide = Matrix(*operands), (len(x), len(y)), accumulator_dtype(x.dtype)
    if x.size == 0 or y.size == 0:
        return [jnp.zeros((matrix.nse, *x.shape[1:-1], *y.shape[2:]), x.dtype)]

    def sample_chunk(_: None, chunk: Any) -> Any:
        rows, columns = chunk
        left, right = x.at[rows].get(mode="clip"), y.at[columns].get(mode="clip")
        samples = times(left.astype(wide), right.astype(wide))
        is_entry = jnp.expand_dims(rows < shape[0], range(1, samples.ndim))
        return None, jnp.where(is_entry, samples, 0).astype(x.dtype)

    coordinates, width = rows_and_columns(matrix, shape), max(x.size // len(x), y.size // len(y))
    return [scan_chunks(sample_chunk, None, coordinates, width, x.size + y.size)[1]]
