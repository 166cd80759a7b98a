"""NumPy's and SciPy's ways to put an array together from smaller ones."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from ndsparse._core.array import SparseArray
from ndsparse._core.operation import operation
from ndsparse._ops.building.asarray import asarray
from ndsparse._ops.building.concatenate import concatenate
from ndsparse._ops.building.create import diags, eye, zeros
from ndsparse._ops.common.axes import by_kind
from ndsparse._ops.common.entries import is_sparse
from ndsparse._ops.common.keywords import takes_placement
from ndsparse._ops.common.operands import array_operand
from ndsparse._ops.common.split import widen
from ndsparse._ops.shape.broadcast import broadcast_to
from ndsparse._ops.shape.diagonal import diagonal, diagonalize
from ndsparse._ops.shape.reshape import ravel, reshape_kinds
from ndsparse._ops.shape.slicing import pad_with_absent


def _with_leading_axes(x: Any, ndim: int) -> Any:
    """A vector becomes a row of a sparse matrix, not a batch of one vector."""
    x = array_operand(x)
    added = (1,) * (ndim - x.ndim)
    if not (added and is_sparse(x)):
        return x.reshape(added + x.shape) if added else x
    batch, sparse, dense = by_kind(x, x.shape)
    if not (batch or sparse):
        return reshape_kinds(x, (), (), added + dense)
    if batch:
        return reshape_kinds(x, added + batch, sparse, dense)
    return reshape_kinds(x, (), added + sparse, dense)


def _at_least(ndim: int, arrays: Sequence[Any]) -> Any:
    results = tuple(_with_leading_axes(x, ndim) for x in arrays)
    return results[0] if len(results) == 1 else results


@operation
def atleast_1d(*arrays: Any) -> Any:
    """Each array with at least one axis; a tuple if there are several."""
    return _at_least(1, arrays)


@operation
def atleast_2d(*arrays: Any) -> Any:
    """Each array with at least two axes, a vector as one row; a tuple if there are several."""
    return _at_least(2, arrays)


def _stacked(parts: Sequence[Any], axis: int, format: Any, dtype: Any, nse: int | None) -> Any:
    joined = concatenate(parts, axis, dtype=dtype, nse=nse)
    return joined if format is None else asarray(joined).asformat(format)


@operation
def vstack(
    arrays: Sequence[Any], format: Any = None, dtype: Any = None, *, nse: int | None = None
) -> Any:
    """Join along the first axis, with vectors as rows. `format` is as for `A.asformat`."""
    return _stacked([_with_leading_axes(x, 2) for x in arrays], 0, format, dtype, nse)


@operation
def hstack(
    arrays: Sequence[Any], format: Any = None, dtype: Any = None, *, nse: int | None = None
) -> Any:
    """Join along the second axis, or vectors end to end. `format` is as for `A.asformat`."""
    parts = [_with_leading_axes(x, 1) for x in arrays]
    return _stacked(parts, int(any(x.ndim > 1 for x in parts)), format, dtype, nse)


def _leaves(nested: Any, depth: int = 0) -> list[tuple[Any, int]]:
    if not isinstance(nested, list):
        return [(nested, depth)]
    return [leaf for part in nested for leaf in _leaves(part, depth + 1)]


def _without_gaps(rows: list[list[Any]]) -> list[list[Any]]:
    """Each None becomes a block without entries, as high as its row and as wide as its column."""
    given = [[x if x is None else _with_leading_axes(x, 2) for x in row] for row in rows]

    def neighbour(line: Sequence[Any]) -> Any:
        if all(x is None for x in line):
            raise ValueError("a whole row or column of blocks is None, so its size is unknown")
        return next(x for x in line if x is not None)

    def gap(beside: Any, above: Any) -> SparseArray:
        return zeros(
            (*beside.shape[:-1], above.shape[-1]),
            beside.dtype,
            n_batch=getattr(beside, "n_batch", 0),
        )

    columns = list(zip(*given, strict=True))
    return [
        [
            gap(neighbour(row), neighbour(column)) if x is None else x
            for x, column in zip(row, columns, strict=True)
        ]
        for row in given
    ]


@operation
def block(arrays: Any, *, format: Any = None, dtype: Any = None, nse: int | None = None) -> Any:
    """An array from nested lists of blocks, as `numpy.block`. In a grid, None is a block of zeros.

    >>> import ndsparse
    >>> block([[ndsparse.eye(1), None], [2, 3]]).todense().tolist()
    [[1.0, 0.0], [2.0, 3.0]]
    """
    leaves = _leaves(arrays)
    if len(depths := {depth for _, depth in leaves}) != 1:
        raise ValueError("blocks must lie in lists that are nested equally deep, and none is empty")
    (depth,) = depths
    if depth == 2 and any(x is None for x, _ in leaves):
        leaves = _leaves(arrays := _without_gaps(arrays))
    ndim = max(depth, *(array_operand(x).ndim for x, _ in leaves))

    def join(nested: Any, axis: int) -> Any:
        if not isinstance(nested, list):
            return _with_leading_axes(nested, ndim)
        parts = [join(part, axis + 1) for part in nested]
        return (concatenate if any(map(is_sparse, parts)) else jnp.concatenate)(parts, axis)

    joined = asarray(join(arrays, -depth), dtype, nse=nse)
    return joined if format is None else joined.asformat(format)


@operation
def diag(v: Any, k: int = 0) -> SparseArray:
    """The `k`-th diagonal of a matrix, or a matrix with a vector on that diagonal."""
    v = array_operand(v)
    if v.ndim not in (1, 2):
        raise ValueError(f"diag takes a vector or a matrix, got shape {v.shape}")
    if v.ndim == 2:
        return diagonal(asarray(v), k)
    if not is_sparse(v) or v._fill is not None:
        return diags(v, k)
    widths = (max(-k, 0), max(k, 0))
    return pad_with_absent(diagonalize(v), widths=(widths, widths[::-1])) if k else diagonalize(v)


@takes_placement
def identity(n: int, dtype: Any = None, format: str = "bcoo") -> SparseArray:
    """`eye(n)`. `format` is as for `A.asformat`."""
    return eye(n, dtype=dtype).asformat(format)


@operation
def meshgrid(*arrays: Any, indexing: str = "xy") -> tuple[SparseArray, ...]:
    """Each vector repeated along the axes of all the others."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing must be 'xy' or 'ij', got {indexing!r}")
    vectors, axes = [widen(ravel(asarray(x)), 0, 0) for x in arrays], list(range(len(arrays)))
    if indexing == "xy" and len(axes) > 1:
        axes[:2] = 1, 0
    shape = tuple(vectors[axis].size for axis in axes)
    along = lambda axis: tuple(size if i == axis else 1 for i, size in enumerate(shape))
    return tuple(
        broadcast_to(reshape_kinds(x, (), along(axis), ()), shape)
        for x, axis in zip(vectors, axes, strict=True)
    )
