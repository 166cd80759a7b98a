"""Products through cuSPARSE and hipSPARSE.

Both libraries trust their indices and know nothing of padding, so every matrix is first rewritten
as valid CSR whose padding lies, as zeros, in spare rows. That is plain JAX, which ROCm runs too.

A strided batch of CSR matrices must share its row pointers, or cuSPARSE silently gives wrong
results. Other batches, and all batches of blocks, go as one block-diagonal matrix.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ndsparse._kernels import native
from ndsparse._kernels.kernel import Spec, accumulator_dtype, map_batch
from ndsparse._kernels.matrix import Matrix, product_rows
from ndsparse._kernels.structure.coordinates import in_range

# Older cuSPARSE wants every batch element on a 16-byte boundary.
_ALIGNMENT = 4
# Padding is spread out, since a row may not repeat a column, and hipSPARSE gives each row to one
# group of lanes.
_LONGEST_SPARE_ROW = 1024


class SafeCsr(NamedTuple):
    columns: jax.Array
    indptr: jax.Array
    is_entry: jax.Array  # Of the original capacity, which `columns` may exceed.


def _aligned(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT


def _pad(x: jax.Array, axis: int, size: int) -> jax.Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, size - x.shape[axis])
    return jnp.pad(x, widths)


def _spare_row_length(shape: tuple[int, int]) -> int:
    return min(_aligned(shape[1]), _LONGEST_SPARE_ROW)


def safe_shape(shape: tuple[int, int], nse: int) -> tuple[int, int]:
    """With enough spare rows for every slot to be padding."""
    spare_rows = -(-_aligned(nse) // _spare_row_length(shape))
    return _aligned(shape[0] + spare_rows), _aligned(shape[1])


def safe_csr(indices: jax.Array, indptr: jax.Array, shape: tuple[int, int]) -> SafeCsr:
    """One batch element as a valid matrix of `safe_shape`, whatever its buffers hold."""
    nse, spare_length = indices.shape[0], _spare_row_length(shape)
    n_slots, (safe_rows, safe_columns) = _aligned(nse), safe_shape(shape, nse)
    n_spare_ends = safe_rows - shape[0] + _ALIGNMENT - 1
    largest = max(safe_rows, safe_columns, n_spare_ends * spare_length)
    index = jnp.int32 if largest < 2**31 else jnp.int64
    if not Matrix(indices, indptr).is_coo:
        ends = lax.cummax(jnp.clip(indptr[1:], 0, nse).astype(index))
        columns = indices
        is_entry = in_range(columns[:, None], shape[1:]) & (jnp.arange(nse, dtype=index) < ends[-1])
    else:
        columns, is_entry = indices[:, 1], in_range(indices, shape)
        rows = jnp.where(is_entry, indices[:, 0], shape[0])
        ends = jnp.zeros(shape[0], index).at[rows].add(1, mode="drop").cumsum(dtype=index)
    used = ends[-1]
    spare_columns = (jnp.arange(n_slots, dtype=index) - used) % spare_length
    spare_counts = jnp.arange(1, n_spare_ends + 1, dtype=index) * spare_length
    columns = _pad(columns.astype(index), 0, n_slots)
    return SafeCsr(
        jnp.where(_pad(is_entry, 0, n_slots), columns, spare_columns),
        jnp.concatenate([jnp.pad(ends, (1, 0)), used + jnp.minimum(spare_counts, n_slots - used)]),
        is_entry,
    )


def _one_batch_axis(
    batch: tuple[int, ...], *arrays: jax.Array, share: bool = True
) -> list[jax.Array]:
    """A strided batch can share these among all its elements or none."""
    n_batch = len(batch)
    if share and all(math.prod(x.shape[:n_batch]) == 1 for x in arrays):
        batch = (1,) * n_batch
    own = [x.shape[n_batch:] for x in arrays]
    return [
        jnp.broadcast_to(x, batch + s).reshape(-1, *s) for x, s in zip(arrays, own, strict=True)
    ]


def _dense(batch: tuple[int, ...], x: jax.Array, n_rows: int) -> jax.Array:
    return _one_batch_axis(batch, _pad(x.astype(accumulator_dtype(x.dtype)), -2, n_rows))[0]


def _safe_batch(matrix: Matrix, shape: tuple[int, int]) -> SafeCsr:
    for_element = functools.partial(safe_csr, shape=shape)
    return map_batch(for_element, matrix.n_batch)(matrix.indices, matrix.indptr)


def _has_one_indptr(matrix: Matrix) -> bool:
    holds_rows = matrix.indices if matrix.is_coo else matrix.indptr
    return math.prod(holds_rows.shape[: matrix.n_batch]) == 1


def _block_diagonal(
    batch: tuple[int, ...], safe: SafeCsr, shape: tuple[int, int]
) -> list[jax.Array]:
    columns, indptr = _one_batch_axis(batch, safe.columns, safe.indptr, share=False)
    count, nse = columns.shape
    index = jnp.int32 if count * max(nse, *shape) < 2**31 else jnp.int64
    element = jnp.arange(count, dtype=index)[:, None]
    ends = (indptr[:, 1 : shape[0] + 1] + element * nse).ravel()
    return [(columns + element * shape[1]).reshape(1, -1), jnp.pad(ends, (1, 0))[None]]


def _stacked(batch: tuple[int, ...], x: jax.Array) -> jax.Array:
    """The batch elements of `x (1 or all, n, ...)`, one below the other."""
    return jnp.broadcast_to(x, (math.prod(batch), *x.shape[1:])).reshape(1, -1, *x.shape[2:])


def spmm(
    result: Spec,
    data: jax.Array,
    x: jax.Array,
    matrix: Matrix,
    shape: tuple[int, int],
    transpose: bool,
) -> jax.Array:
    """The product in the accumulator's dtype."""
    batch, (n_out, width) = result.shape[:-2], result.shape[-2:]
    safe, extents = _safe_batch(matrix, shape), safe_shape(shape, data.shape[-1])
    x = _dense(batch, x, product_rows(extents, not transpose))
    data = _pad(jnp.where(safe.is_entry, data.astype(x.dtype), 0), -1, safe.columns.shape[-1])
    data, *csr = _one_batch_axis(batch, data, safe.columns, safe.indptr)
    if width == 1 and math.prod(batch) > 1 and _has_one_indptr(matrix):
        # A strided batch needs SpMM, which until 2024 gave wrong results for one column.
        x = _pad(x, -1, 2)
    spec = Spec((math.prod(batch), product_rows(extents, transpose), x.shape[-1]), x.dtype)
    if not _has_one_indptr(matrix):
        data, x = _stacked(batch, data), _stacked(batch, x)
        csr = _block_diagonal(batch, safe, extents)
        spec = Spec((1, math.prod(spec.shape[:2]), width), x.dtype)
    (y,) = native.call("vendor_spmm", [spec], data, x, *csr, transpose=transpose)
    return y.reshape(*batch, -1, x.shape[-1])[..., :n_out, :width]


def sddmm(result: Spec, x: jax.Array, y: jax.Array, matrix: Matrix, can_stride: bool) -> jax.Array:
    batch, nse, shape = result.shape[:-1], result.shape[-1], (x.shape[-2], y.shape[-2])
    safe, extents = _safe_batch(matrix, shape), safe_shape(shape, nse)
    x, y = _dense(batch, x, extents[0]), _dense(batch, y, extents[1])
    if can_stride and _has_one_indptr(matrix):
        csr = _one_batch_axis(batch, safe.columns, safe.indptr, share=False)
    else:
        x, y, csr = _stacked(batch, x), _stacked(batch, y), _block_diagonal(batch, safe, extents)
    (samples,) = native.call("vendor_sddmm", [Spec(csr[0].shape, x.dtype)], x, y, *csr)
    return jnp.where(safe.is_entry, samples.reshape(*batch, -1)[..., :nse], 0).astype(result.dtype)


def takes_blocks(blocks: Spec | jax.Array, shape: tuple[int, int], batch: int, width: int) -> bool:
    """Whether `blocks (..., nse, p, q)` are square, and within the limits of cuSPARSE's BSR."""
    nse, height, side = blocks.shape[-3:]
    rows, columns = (batch * n for n in safe_shape(shape, nse))
    sizes = batch * _aligned(nse) * side**2, max(rows, columns) * side * (width + side)
    fits_grid = rows <= (524_272 if side <= 8 else 65_534) and width <= 262_136
    return height == side > 1 and fits_grid and max(sizes) < 2**31


def samples_blocks(blocks: Spec) -> bool:
    return blocks.dtype.kind != "c" and blocks.shape[-1] in (2, 4, 8, 16, 32, 64, 128)


def _stacked_blocks(batch: tuple[int, ...], x: jax.Array, count: int) -> jax.Array:
    """From `(*batch, n, side, width)` to `(1, batch * count, side, width)`, padded with zeros."""
    padded = _pad(x.astype(accumulator_dtype(x.dtype)), -3, count)
    return _stacked(batch, *_one_batch_axis(batch, padded))


def block_spmm(result: Spec, data: jax.Array, x: jax.Array, matrix: Matrix) -> jax.Array:
    """For `data (*batch, nse, side, side)` and `x (*batch, n, side, width)`."""
    batch, (n_rows, side, width) = result.shape[:-3], result.shape[-3:]
    shape = n_rows, x.shape[-3]
    safe, extents = _safe_batch(matrix, shape), safe_shape(shape, matrix.nse)
    data = jnp.where(safe.is_entry[..., None, None], data, 0)
    data = _stacked_blocks(batch, data, safe.columns.shape[-1])
    x = _stacked_blocks(batch, x, extents[1]).reshape(1, -1, width)
    spec = Spec((1, math.prod(batch) * extents[0] * side, width), x.dtype)
    (y,) = native.call("vendor_block_spmm", [spec], data, x, *_block_diagonal(batch, safe, extents))
    return y.reshape(*batch, -1, side, width)[..., :n_rows, :, :].astype(result.dtype)


def block_sddmm(result: Spec, x: jax.Array, y: jax.Array, matrix: Matrix) -> jax.Array:
    """For `x (*batch, m, side, width)` and `y (*batch, n, side, width)`."""
    batch, (nse, side, _) = result.shape[:-3], result.shape[-3:]
    # cuSPARSE sums over whole blocks only.
    shape, width = (x.shape[-3], y.shape[-3]), -(-x.shape[-1] // side) * side
    safe, extents = _safe_batch(matrix, shape), safe_shape(shape, nse)
    x = _stacked_blocks(batch, _pad(x, -1, width), extents[0]).reshape(1, -1, width)
    y = _stacked_blocks(batch, _pad(y, -1, width), extents[1]).reshape(1, -1, width)
    csr = _block_diagonal(batch, safe, extents)
    spec = Spec((*csr[0].shape, side, side), x.dtype)
    (blocks,) = native.call("vendor_block_sddmm", [spec], x, y, *csr)
    blocks = blocks.reshape(*batch, -1, side, side)[..., :nse, :, :]
    return jnp.where(safe.is_entry[..., None, None], blocks, 0).astype(result.dtype)
