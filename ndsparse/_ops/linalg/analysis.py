"""The host's share of a factorisation: from SuperLU's choices to the pattern of the factors."""

from typing import Any

import jax
import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from ndsparse import _jax
from ndsparse._core.bcsr import BCSR
from ndsparse._kernels.solvers import primitives
from ndsparse._kernels.solvers.host_factors import as_scipy
from ndsparse._kernels.solvers.superlu import splu
from ndsparse._ops.linalg.factors import Lines, Structure
from ndsparse._run import staged

_label_rows = staged(primitives.label_rows)


def host_matrices(a: BCSR, data: Any) -> list[Any]:
    """Each batch element in SciPy, with these concrete values."""
    buffers = [_jax.to_host(x) for x in (data, a.indices, a.indptr)]
    batch = np.broadcast_shapes(*(x.shape[:-1] for x in buffers))
    buffers = [np.broadcast_to(x, batch + x.shape[-1:]) for x in buffers]
    return [as_scipy([x[element] for x in buffers]) for element in np.ndindex(batch)]


def stored_cells(matrix: Any) -> Any:
    """True at each entry, stored zeros included."""
    matrix = matrix.tocsr()
    return scipy.sparse.csr_array(
        (np.ones(matrix.nnz, bool), matrix.indices, matrix.indptr), matrix.shape
    )


def labels_of(graph: Any, *, above: bool) -> np.ndarray:
    """`label_rows` of a SciPy matrix. It is sequential work, and so runs on the CPU."""
    with jax.default_device("cpu"):
        buffers = (x.astype(np.int32) for x in (graph.indices, graph.indptr))
        return _jax.to_host(_label_rows(*buffers, above=above))


def in_level_order(matrix: Any, orders: Any, scales: Any, dtype: Any) -> tuple[Any, Structure, Any]:
    """Renumber the pivots so that those which do not depend on each other are neighbours.

    Both triangles stay triangular, and a GPU that starts rows in order seldom waits. `orders` and
    `scales` are those of the rows and of the columns.

    Returns:
        The renumbered factors, their structure in NumPy, and the level of each pivot.
    """
    if matrix.nnz >= 2**31:
        raise ValueError(
            f"the factors have {matrix.nnz} entries, which int32 cannot count: use linalg.solve"
        )
    pattern = stored_cells(matrix)
    levels = labels_of((pattern + pattern.T).tocsr(), above=True)
    pivots = np.argsort(levels, kind="stable")
    lu = matrix.tocsr()[pivots][:, pivots]
    lu.sort_indices()
    numbered = scipy.sparse.csr_array((np.arange(lu.nnz), lu.indices, lu.indptr), lu.shape).tocsc()
    as_index, real = lambda x: x.astype(np.int32), np.finfo(dtype).dtype
    rows, columns = (
        Lines(as_index(order[pivots]), as_index(np.argsort(order[pivots])), scale.astype(real))
        for order, scale in zip(orders, scales, strict=True)
    )
    transposed = tuple(map(as_index, (numbered.indices, numbered.indptr, numbered.data)))
    structure = Structure(as_index(lu.indices), as_index(lu.indptr), transposed, rows, columns)
    return lu, structure, levels[pivots]


def pivot_orders(lu: Any) -> tuple[np.ndarray, np.ndarray]:
    """The row and the column of each of SuperLU's pivots."""
    return np.argsort(lu.perm_r), np.argsort(lu.perm_c)


def with_dominant_entries(pattern: Any) -> Any:
    """Values for a pattern whose own are unknown: the diagonal, or else a matching, dominates."""
    matrix, size = pattern.astype(float), pattern.shape[0]
    chosen = np.arange(size)
    if not pattern.diagonal().all():
        chosen = scipy.sparse.csgraph.maximum_bipartite_matching(pattern, "column")
        if (chosen < 0).any():
            return matrix
    weights = np.diff(pattern.indptr) + np.bincount(pattern.indices, minlength=size)[chosen]
    return (
        matrix + scipy.sparse.csr_array((weights, (np.arange(size), chosen)), pattern.shape)
    ).tocsr()


def filled_pattern(pattern: Any) -> Any:
    """Every cell that elimination down the diagonal can make non-zero, whatever the values.

    SuperLU leaves out the entries that cancel. None do in a barely dominant M-matrix, and a product
    of the triangles restores any that underflow.
    """
    size = pattern.shape[0]
    if size == 0:
        return pattern
    filled = (pattern + scipy.sparse.eye_array(size, dtype=bool)).tocsr()
    weights = scipy.sparse.diags_array(np.diff(filled.indptr) * (1 + 1e-9))
    lu = splu((weights - filled.astype(float)).tocsc(), "NATURAL", 0)
    # SuperLU may still renumber the pivots, in a way that changes no dependency.
    filled = filled + stored_cells(abs(lu.L) + abs(lu.U))[lu.perm_r][:, lu.perm_c]
    while (
        grown := filled + scipy.sparse.tril(filled) @ scipy.sparse.triu(filled)
    ).nnz > filled.nnz:
        filled = grown
    return filled.tocsr()
