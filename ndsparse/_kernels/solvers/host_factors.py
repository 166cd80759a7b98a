"""Ordering, pivoting and factorising one SciPy matrix in double precision, by the best engine.

It may hold several matrices of one size as the blocks of its diagonal.
"""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from ndsparse._kernels.solvers import pardiso
from ndsparse._kernels.solvers.superlu import Renumbered, check_size, splu

ENGINES = ("superlu", "pardiso")

# Past this condition number no digit of a double-precision solution can be trusted.
_SINGULAR_CONDITION = 0.25 / np.finfo(np.float64).eps
# A diagonal entry is a good enough pivot at this share of its column's largest.
_DIAGONAL_SHARE = 0.01
_LARGEST_BACKWARD_ERROR = 1e-14
# A first estimate below this is so far from singular that it needs no second step.
_HARMLESS_CONDITION = 1e6

_log = logging.getLogger("ndsparse.linalg")


class _Order(NamedTuple):
    lines: np.ndarray
    entries: int


class HostFactors(NamedTuple):
    """Those of the matrix with its rows and columns scaled."""

    # None if a pivot is exactly zero, or if the matrix is empty or not finite.
    lu: Any
    # Of the rows, and of the columns.
    scales: tuple[np.ndarray, np.ndarray]
    # For each block. It is 0 beside NaN or infinity, which spread without an error.
    condition: np.ndarray
    # What other values can reuse: PARDISO itself, or a symmetric order.
    analysis: Any = None

    @property
    def engine(self) -> str:
        return "pardiso" if isinstance(self.lu, pardiso.Pardiso) else "superlu"

    @property
    def entries(self) -> int:
        return 0 if self.lu is None else self.lu.nnz

    @property
    def is_singular(self) -> np.ndarray:
        return ~(self.condition < _SINGULAR_CONDITION)

    @property
    def nbytes(self) -> int:
        """At most: each entry of the factors is counted as a complex number and an index."""
        return 2 * self.scales[0].nbytes + 20 * self.entries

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
    is_full = (counts == data.shape[1]).all()
    used = lambda x: x.flatten() if is_full else x[np.arange(x.shape[1]) < counts[:, None]]
    pointers = np.zeros(blocks * size + 1, indptr.dtype)
    np.cumsum(np.diff(indptr), out=pointers[1:])
    values = used(data).astype(np.promote_types(data.dtype, np.float64), copy=False)
    matrix = scipy.sparse.csr_array((values, used(indices), pointers), (blocks * size, size))
    matrix.check_format(full_check=True)
    if blocks > 1:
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


def _has_symmetric_pattern(by_rows: Any, by_columns: Any) -> bool:
    pairs = (by_rows.indptr, by_columns.indptr), (by_rows.indices, by_columns.indices)
    return all(np.array_equal(*pair) for pair in pairs)


def _suits_symmetric_order(by_rows: Any, by_columns: Any) -> bool:
    """Such an order fills in far less, but only while the pivots stay on the diagonal."""
    is_symmetric = _has_symmetric_pattern(by_rows, by_columns)
    return is_symmetric and bool((abs(by_rows.diagonal()) >= _DIAGONAL_SHARE).all())


def _probe(matrix: Any, lu: Any, blocks: int, harmless: float = 0) -> tuple[np.ndarray, bool]:
    """For each block the condition number, and whether a solve has a small backward error.

    The first comes from a step of inverse iteration, unless the solve shows it to be `harmless`.
    """
    if lu is None:
        return np.full(blocks, np.inf), False
    size = matrix.shape[0]
    largest = lambda x: abs(x).reshape(blocks, -1).max(1)
    length = lambda x: np.sqrt((abs(x) ** 2).reshape(blocks, -1).sum(1))
    side = np.tile(np.random.default_rng(0).normal(size=size // blocks), blocks)
    x = lu.solve(side)
    sizes = scipy.sparse.csc_array((abs(matrix.data), matrix.indices, matrix.indptr), matrix.shape)
    norm = largest(sizes @ np.ones(size))
    condition = norm * length(x) / length(side)
    if not (condition < harmless).all():
        # Dividing by the largest element first keeps the squares from overflowing.
        unit = x / np.repeat(largest(x), size // blocks)
        condition = norm * length(lu.solve(unit, "H")) / length(unit)
    errors = largest(matrix @ x - side) / (norm * largest(x))
    return condition, bool((errors <= _LARGEST_BACKWARD_ERROR).all())


def _is_singular_by_pattern(matrix: Any) -> bool:
    """Neither engine is safe on such a matrix."""
    return bool((scipy.sparse.csgraph.maximum_bipartite_matching(matrix) < 0).any())


def _by_superlu(matrix: Any, blocks: int, most_bits: int, analysis: Any) -> HostFactors:
    matrix.eliminate_zeros()
    check_size(matrix)
    scales, by_columns = _equilibrate(matrix, most_bits), matrix.tocsc()
    if _suits_symmetric_order(matrix, by_columns):
        # An order that was found while more of the values were zero could fill in badly.
        if isinstance(analysis, _Order) and analysis.entries == matrix.nnz:
            order = analysis.lines
            lu = splu(by_columns[order][:, order], "NATURAL", _DIAGONAL_SHARE)
            lu = lu and Renumbered(lu, order)
        else:
            lu = splu(by_columns, "MMD_AT_PLUS_A", _DIAGONAL_SHARE)
            order = lu and np.argsort(lu.perm_c)
        condition, is_stable = _probe(matrix, lu, blocks)
        if is_stable:
            return HostFactors(lu, scales, condition, _Order(order, matrix.nnz))
    elif _is_singular_by_pattern(matrix):
        return HostFactors(None, scales, np.full(blocks, np.inf))
    lu = splu(by_columns, "COLAMD")
    return HostFactors(lu, scales, _probe(matrix, lu, blocks)[0])


def _may_be_definite(matrix: Any, diagonal: np.ndarray) -> bool:
    if not ((diagonal.real > 0).all() or (diagonal.real < 0).all()):
        return False
    flipped = matrix.tocsc()
    is_symmetric = _has_symmetric_pattern(matrix, flipped)
    return is_symmetric and np.array_equal(flipped.data.conj(), matrix.data)


def _by_pardiso(original: Any, blocks: int, analysis: Any, is_reused: bool) -> HostFactors | None:
    """None where its pivots, which it fixes beforehand, fail. Stored zeros stay in the pattern."""
    diagonal = original.diagonal()
    if not original.has_canonical_format or (
        not diagonal.all() and _is_singular_by_pattern(original != 0)
    ):
        return None
    attempts: list[Any] = [(False, None)]
    if _may_be_definite(original, diagonal):
        attempts.insert(0, (True, None))
    is_known = isinstance(analysis, pardiso.Pardiso) and analysis.fits(original)
    if is_known and analysis.is_cholesky:
        attempts = [(is_cholesky, analysis if is_cholesky else None) for is_cholesky, _ in attempts]
    elif is_known:
        attempts.insert(0, (False, analysis))
    for is_cholesky, lu in attempts:
        buffers = original.data.copy(), original.indices, original.indptr
        matrix = scipy.sparse.csr_array(buffers, original.shape)
        if is_cholesky:
            units = np.ldexp(1.0, -(np.frexp(diagonal.real)[1] // 2))
            scales = units * np.sign(diagonal[0].real), units
            matrix.data *= np.repeat(scales[0], np.diff(matrix.indptr))
            matrix.data *= units.take(matrix.indices)
        else:
            scales = _equilibrate(matrix, np.finfo(np.float64).maxexp - 4)
        lu = lu or pardiso.Pardiso(matrix, is_cholesky, is_reused)
        if not (np.isfinite(matrix.data).all() and lu.factorise(matrix)):
            continue
        for _ in range(2):
            condition, is_stable = _probe(matrix, lu, blocks, _HARMLESS_CONDITION)
            if is_stable:
                return HostFactors(lu, scales, condition, lu)
            lu.refine_solutions()
    return None


def factorise_on_host(
    matrix: Any,
    blocks: int = 1,
    *,
    engine: str | None = None,
    dtype: Any = np.float64,
    analysis: Any = None,
    is_reused: bool = False,
) -> HostFactors:
    """For a matrix from `as_scipy`, which it may overwrite.

    Args:
        matrix: square, in CSR.
        blocks: how many matrices lie along its diagonal.
        engine: by default PARDISO where that repays. SuperLU takes over where PARDISO fails.
        dtype: SuperLU's scales fit it.
        analysis: that of earlier factors of this size. Those are spoilt.
        is_reused: whether more solves or values will come, which repay a better order.
    """
    size = matrix.shape[0]
    if not size or not np.isfinite(matrix.data).all():
        return HostFactors(None, (np.ones(size),) * 2, np.zeros(blocks))
    factors = None
    with np.errstate(all="ignore"):
        if engine == "pardiso" or (
            not engine and pardiso.repays(size // blocks, matrix.nnz // blocks)
        ):
            pardiso.require()
            factors = _by_pardiso(matrix, blocks, analysis, is_reused)
        factors = factors or _by_superlu(matrix, blocks, np.finfo(dtype).maxexp - 4, analysis)
    _log.debug("%s factorised %d unknowns into %d entries", factors.engine, size, factors.entries)
    return factors
