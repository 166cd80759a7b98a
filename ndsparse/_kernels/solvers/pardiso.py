"""PARDISO from Intel's oneMKL: supernodal, threaded, and there if the package `mkl` is."""

import ctypes
import functools
import importlib.metadata
import math
import os
import weakref
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

_ANALYSE, _FACTORISE, _SOLVE, _FREE = 11, 22, 33, -1
_OUT_OF_MEMORY = -2, -9
# By whether the factors are Cholesky's, and whether they are complex.
_MATRIX_TYPES = {(True, False): 2, (True, True): 4, (False, False): 11, (False, True): 13}
# Places in the array of settings, which MKL's manual calls `iparm`.
_NO_DEFAULTS, _ORDER, _REFINEMENTS, _TINY_PIVOT_DIGITS, _SCALES, _TRANSPOSE = 0, 1, 7, 9, 10, 11
_MATCHES, _TINY_PIVOTS, _ENTRIES, _ZERO_BASED = 12, 13, 17, 34
_MINIMUM_DEGREE, _NESTED_DISSECTION = 0, 3
# Its solve for several sides has a fixed cost of about five single ones.
_FEWEST_FOR_A_BLOCK = 16


@functools.cache
def library() -> Any:
    """None if it is not installed."""
    try:
        files = importlib.metadata.files("mkl") or []
    except importlib.metadata.PackageNotFoundError:
        return None
    paths = [str(x.locate()) for x in files if x.name.startswith("libmkl_rt.so")]
    return next((ctypes.CDLL(path) for path in paths if os.path.exists(path)), None)


def require() -> None:
    if library() is None:
        raise ModuleNotFoundError(
            "PARDISO needs mkl, on x86-64 Linux: pip install 'ndsparse[pardiso]'", name="mkl"
        )


def repays(size: int, entries: int) -> bool:
    """Whether it is installed, and such a matrix is neither small nor a chain or a tree."""
    return size >= 512 and entries >= max(2**13, 3 * size + 1) and library() is not None


def _call(handle: np.ndarray, phase: int, kind: int, settings: Any, csr: Any, *sides: Any) -> bool:
    """Whether it succeeded. The sides are `b` and `x`, with a row for each system."""
    number = lambda value: np.array([value], np.int64)
    data, indptr, indices = csr
    b, x = sides or (number(0),) * 2
    problem = number(kind), number(phase), number(len(indptr) - 1), data, indptr, indices
    unused, error = number(0), number(0)
    arguments = handle, number(1), number(1), *problem, unused, number(len(b)), settings, number(0)
    library().pardiso_64(*(ctypes.c_void_p(a.ctypes.data) for a in (*arguments, b, x, error)))
    if error[0] in _OUT_OF_MEMORY:
        raise MemoryError("the factors do not fit the memory: use an iterative solver")
    return not error[0]


def _width_of(matrix: Any) -> int:
    """The longest queue of a breadth-first search: about the size of a cut through a mesh."""
    start = np.diff(matrix.indptr).argmax()
    graph = scipy.sparse.csr_array((matrix.data.real, matrix.indices, matrix.indptr), matrix.shape)
    visited, parents = scipy.sparse.csgraph.breadth_first_order(graph, start)
    turns = np.empty_like(parents)
    turns[visited] = np.arange(len(visited))
    return int((turns[visited[1:]] - turns[parents[visited[1:]]]).max(initial=1))


def estimated_entries(matrix: Any) -> float:
    """Of L and U together, for a mesh in two or three dimensions."""
    width = _width_of(matrix)
    return 1.2 * matrix.nnz * math.log2(width) + 12 * width**2


def _order_for(matrix: Any, is_reused: bool) -> int:
    """Dissection takes longer to find, and repays that where the cuts are wide."""
    is_wide = _width_of(matrix) ** 3 > (5 if is_reused else 500) * matrix.nnz
    return _NESTED_DISSECTION if is_wide else _MINIMUM_DEGREE


class Pardiso:
    """The analysis of one pattern, and the factors of the last values. It solves as SuperLU does.

    The matrices are canonical CSR in double precision, and not singular by their pattern alone.
    """

    def __init__(self, matrix: Any, is_cholesky: bool, is_reused: bool) -> None:
        self.is_cholesky, self._size = is_cholesky, matrix.shape[0]
        self._dtype, self._pattern = matrix.dtype, (matrix.indptr, matrix.indices)
        self._used: Any = slice(None)
        indptr = matrix.indptr
        if is_cholesky:
            rows = np.repeat(np.arange(self._size, dtype=indptr.dtype), np.diff(indptr))
            self._used = np.flatnonzero(matrix.indices >= rows)
            indptr = np.append(
                np.flatnonzero((matrix.indices == rows)[self._used]), len(self._used)
            )
        indices = matrix.indices[self._used].astype(np.int64)
        self._csr = [matrix.data[self._used], indptr.astype(np.int64), indices]
        self._settings = settings = np.zeros(64, np.int64)
        settings[[_NO_DEFAULTS, _ZERO_BASED, _TINY_PIVOT_DIGITS, _ENTRIES]] = 1, 1, 16, -1
        settings[[_SCALES, _MATCHES]] = not is_cholesky
        settings[_ORDER] = _order_for(matrix, is_reused)
        kind = _MATRIX_TYPES[is_cholesky, matrix.dtype.kind == "c"]
        handle, csr = np.zeros(64, np.int64), self._csr
        self._run = lambda phase, *sides: _call(handle, phase, kind, settings, csr, *sides)
        # At exit another thread may still be solving.
        weakref.finalize(self, self._run, _FREE).atexit = False
        self._is_analysed = self._run(_ANALYSE)

    def fits(self, matrix: Any) -> bool:
        pairs = zip(self._pattern, (matrix.indptr, matrix.indices), strict=True)
        return matrix.dtype == self._dtype and all(np.array_equal(*pair) for pair in pairs)

    def factorise(self, matrix: Any) -> bool:
        """Whether every pivot was good as it stood."""
        self._csr[0] = matrix.data[self._used]
        self._settings[[_REFINEMENTS, _TRANSPOSE]] = 0
        return self._is_analysed and self._run(_FACTORISE) and not self._settings[_TINY_PIVOTS]

    def refine_solutions(self) -> None:
        self._settings[_REFINEMENTS] = 4

    @property
    def nnz(self) -> int:
        """Of L and U together."""
        entries = int(self._settings[_ENTRIES])
        return 2 * entries - self._size if self.is_cholesky else entries

    def solve(self, b: np.ndarray, trans: str = "N") -> np.ndarray:
        if self.is_cholesky and trans == "T" and self._dtype.kind == "c":
            return self.solve(b.conj()).conj()
        self._settings[_TRANSPOSE] = 0 if self.is_cholesky else "NHT".index(trans)
        sides = np.ascontiguousarray(b.reshape(self._size, -1).T, self._dtype)
        x = np.empty_like(sides)
        step = len(x) if len(x) >= _FEWEST_FOR_A_BLOCK else 1
        for first in range(0, len(x), step):
            if not self._run(_SOLVE, sides[first : first + step], x[first : first + step]):
                x[first : first + step] = np.nan
        return x.T.reshape(b.shape)
