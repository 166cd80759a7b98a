"""Ordering, pivoting and factorising one SciPy matrix with SuperLU, in double precision.

It may hold several matrices of one size as the blocks of its diagonal.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph
import scipy.sparse.linalg

# Past this condition number no digit of a double-precision solution can be trusted.
_SINGULAR_CONDITION = 0.25 / np.finfo(np.float64).eps
# A diagonal entry is a good enough pivot at this share of its column's largest.
_DIAGONAL_SHARE = 0.01
_LARGEST_BACKWARD_ERROR = 1e-14
# SuperLU reserves 30 times the entries, and counts that in an int32.
_MOST_ENTRIES = (2**31 - 1) // 30


class HostFactors(NamedTuple):
    """Those of the matrix with its rows and columns scaled."""

    # None if a pivot is exactly zero, or if the matrix is empty or not finite.
    lu: Any
    # Of the rows, and of the columns.
    scales: tuple[np.ndarray, np.ndarray]
    # For each block. It is 0 beside NaN or infinity, which spread without an error.
    condition: np.ndarray

    @property
    def is_singular(self) -> np.ndarray:
        return ~(self.condition < _SINGULAR_CONDITION)

    @property
    def nbytes(self) -> int:
        """At most: each entry of the factors is counted as a complex number and an index."""
        return 2 * self.scales[0].nbytes + (0 if self.lu is None else 20 * self.lu.nnz)

    def solve(self, b: np.ndarray, transpose: bool) -> Any:
        if self.lu is None:
            return np.nan
        before, after = self.scales[::-1] if transpose else self.scales
        return after[:, None] * self.lu.solve(before[:, None] * b, "T" if transpose else "N")


def as_scipy(csr: Sequence[np.ndarray]) -> Any:
    """A copy in double precision of data, indices and indptr. A leading axis gives blocks."""
    data, indices, indptr = np.atleast_2d(*csr)
    blocks, size, counts = len(indptr), indptr.shape[1] - 1, indptr[:, -1]
    # Indices that were promised to be canonical have not been checked yet.
    if indptr[:, 0].any() or not ((counts >= 0) & (counts <= data.shape[1])).all():
        raise ValueError(f"indptr must run from 0 to at most the capacity, {data.shape[1]}")
    is_used = np.arange(data.shape[1]) < counts[:, None]
    pointers = np.zeros(blocks * size + 1, indptr.dtype)
    np.cumsum(np.diff(indptr), out=pointers[1:])
    values = data[is_used].astype(np.promote_types(data.dtype, np.float64))
    matrix = scipy.sparse.csr_array((values, indices[is_used], pointers), (blocks * size, size))
    matrix.check_format(full_check=True)
    matrix.resize(blocks * size, blocks * size)
    matrix.indices += np.repeat(size * np.arange(blocks, dtype=matrix.indices.dtype), counts)
    return matrix


def _equilibrate(matrix: Any, most_bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Scale rows, then columns, in place to a largest entry near 1; returns the factors.

    A change of units then cannot make a matrix look singular. Powers of two round nothing.
    """
    factors = []
    size = matrix.shape[0]
    for line in (np.repeat(np.arange(size), np.diff(matrix.indptr)), matrix.indices):
        largest = np.zeros(size)
        np.maximum.at(largest, line, abs(matrix.data))
        factors.append(np.ldexp(1.0, -np.frexp(largest)[1].clip(-most_bits, most_bits)))
        matrix.data *= factors[-1][line]
    return factors[0], factors[1]


def _suits_symmetric_order(by_rows: Any, by_columns: Any) -> bool:
    """Such an order fills in far less, but only while the pivots stay on the diagonal."""
    pairs = (by_rows.indptr, by_columns.indptr), (by_rows.indices, by_columns.indices)
    is_symmetric = all(np.array_equal(*pair) for pair in pairs)
    return is_symmetric and bool((abs(by_rows.diagonal()) >= _DIAGONAL_SHARE).all())


def _check_size(matrix: Any) -> None:
    if matrix.nnz > _MOST_ENTRIES:
        raise ValueError(
            f"SuperLU takes at most {_MOST_ENTRIES:,} entries, whatever the memory, and this "
            f"matrix has {matrix.nnz:,}: use an iterative solver, as in jax.scipy.sparse.linalg"
        )


def splu(by_columns: Any, order: str, diagonal_share: float = 1) -> Any:
    """The LU factors, or None if a pivot is exactly zero."""
    _check_size(by_columns)
    # Panels narrower than the default's 20 columns stay in the cache.
    options = {"SymmetricMode": diagonal_share < 1, "PanelSize": 6}
    try:
        return scipy.sparse.linalg.splu(by_columns, order, diagonal_share, options=options)
    except RuntimeError as error:
        if "singular" not in str(error):
            raise
        return None


def _probe(matrix: Any, lu: Any, blocks: int) -> tuple[np.ndarray, np.ndarray]:
    """For each block, the condition number and the backward error of a solve.

    The first comes from one step of inverse iteration.
    """
    if lu is None:
        return np.full(blocks, np.inf), np.full(blocks, np.inf)
    size = matrix.shape[0]
    largest = lambda x: abs(x).reshape(blocks, -1).max(1)
    length = lambda x: np.sqrt((abs(x) ** 2).reshape(blocks, -1).sum(1))
    side = np.tile(np.random.default_rng(0).normal(size=size // blocks), blocks)
    x = lu.solve(side)
    norm = largest(np.bincount(matrix.indices, abs(matrix.data), size))
    # Dividing by the largest element first keeps the squares from overflowing.
    unit = x / np.repeat(largest(x), size // blocks)
    condition = norm * length(lu.solve(unit, "H")) / length(unit)
    return condition, largest(matrix @ x - side) / (norm * largest(x))


def factorise_on_host(matrix: Any, dtype: Any = np.float64, blocks: int = 1) -> HostFactors:
    """For a matrix from `as_scipy`, which it overwrites. The scales fit `dtype`."""
    if not matrix.shape[0] or not np.isfinite(matrix.data).all():
        return HostFactors(None, (np.ones(matrix.shape[0]),) * 2, np.zeros(blocks))
    matrix.eliminate_zeros()
    _check_size(matrix)
    scales, by_columns = _equilibrate(matrix, np.finfo(dtype).maxexp - 4), matrix.tocsc()
    with np.errstate(all="ignore"):
        if _suits_symmetric_order(matrix, by_columns):
            lu = splu(by_columns, "MMD_AT_PLUS_A", _DIAGONAL_SHARE)
            condition, error = _probe(matrix, lu, blocks)
            if (error <= _LARGEST_BACKWARD_ERROR).all():
                return HostFactors(lu, scales, condition)
        # SuperLU is not safe on a matrix whose pattern alone makes it singular.
        elif (scipy.sparse.csgraph.maximum_bipartite_matching(matrix) < 0).any():
            return HostFactors(None, scales, np.full(blocks, np.inf))
        lu = splu(by_columns, "COLAMD")
        return HostFactors(lu, scales, _probe(matrix, lu, blocks)[0])
