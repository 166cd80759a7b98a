"""Between a matrix and the array of its dense blocks, which other libraries call BSR."""

import operator
from typing import Any

import numpy as np
import scipy.sparse

from ndsparse._core.array import SparseArray
from ndsparse._core.operation import operation
from ndsparse._interop import host, pytorch
from ndsparse._ops.common import entries
from ndsparse._ops.common.operands import as_operand, takes_sparse
from ndsparse._ops.common.split import make_sparse, update_layout
from ndsparse._ops.shape.reshape import reshape
from ndsparse._ops.shape.transpose import permute


def _own_blocks(matrix: Any) -> SparseArray | None:
    """The blocks that another library's matrix is stored in, if any."""
    if not (scipy.sparse.issparse(matrix) and matrix.format == "bsr"):
        return pytorch.blocks_of(matrix)
    grid = [size // block for size, block in zip(matrix.shape, matrix.blocksize, strict=True)]
    used = slice(matrix.indptr[-1])
    shape = (*grid, *matrix.blocksize)
    return host.from_csr(matrix.data[used], matrix.indices[used], matrix.indptr, shape)


def _swap_middle_axes(a: SparseArray) -> SparseArray:
    return permute(a, [*range(a.ndim - 3), a.ndim - 2, a.ndim - 3, a.ndim - 1])


@operation
def to_blocks(matrix: Any, block_shape: Any = None, *, nse: int | None = None) -> SparseArray:
    """Cut `(..., M, N)` into `(..., M / p, N / q, p, q)`, whose last two axes are dense.

    A block is stored if it holds an entry. `einsum("ijab,jb->ia", blocks, x)` multiplies by it.

    Args:
        matrix: a sparse array of any library.
        block_shape: `(p, q)`, or one size for both. By default, a BSR matrix of SciPy or torch
            keeps the blocks that it has.
        nse: the number of blocks to make room for.

    >>> import ndsparse
    >>> blocks = to_blocks(ndsparse.eye(6), 3)
    >>> blocks.shape, blocks.nse
    ((2, 2, 3, 3), 2)
    """
    own = _own_blocks(matrix)
    if block_shape is None and own is None:
        raise TypeError(f"{type(matrix).__name__} has no blocks of its own: pass block_shape")
    sizes = own.shape[-2:] if own is not None and block_shape is None else block_shape
    sizes = tuple(map(operator.index, sizes if np.iterable(sizes) else (sizes, sizes)))
    if own is not None and sizes == own.shape[-2:]:
        return own if nse is None else own.compact(nse)
    if not entries.is_sparse(a := as_operand(matrix)):
        raise TypeError(f"to_blocks takes a sparse array, not {type(matrix).__name__}: use asarray")
    is_pair = a.ndim >= 2 and len(sizes) == 2 and min(sizes) > 0
    if not is_pair or a.shape[-2] % sizes[0] or a.shape[-1] % sizes[1]:
        raise ValueError(f"blocks of shape {sizes} do not tile the last two axes of {a.shape}")
    (*stacking, rows, columns), (height, width) = a.shape, sizes
    cut = (*stacking, rows // height, height, columns // width, width)
    tiles = _swap_middle_axes(reshape(make_sparse(a, [a.ndim - 2, a.ndim - 1]), cut))
    n_batch = min(a.n_batch, a.ndim - 2)
    return entries.like(a, update_layout(tiles, n_batch, 2, None, nse))


@takes_sparse
def from_blocks(blocks: SparseArray) -> SparseArray:
    """The inverse of `to_blocks`. Every cell of a stored block is an entry, zeros included.

    >>> import ndsparse
    >>> from_blocks(to_blocks(ndsparse.eye(6), 3)).shape
    (6, 6)
    """
    if blocks.ndim < 4:
        raise ValueError(f"blocks have shape (..., rows, columns, p, q), not {blocks.shape}")
    *stacking, rows, columns, height, width = blocks.shape
    cells = _swap_middle_axes(make_sparse(blocks, [blocks.ndim - 4, blocks.ndim - 1]))
    return entries.like(blocks, reshape(cells, (*stacking, rows * height, columns * width)))
