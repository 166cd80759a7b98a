"""SciPy's SuperLU, the engine that is always there."""

from typing import Any

import numpy as np
import scipy.sparse.linalg

# It reserves 30 times the entries, and counts that in an int32.
_MOST_ENTRIES = (2**31 - 1) // 30


def check_size(matrix: Any) -> None:
    if matrix.nnz > _MOST_ENTRIES:
        raise ValueError(
            f"SuperLU takes at most {_MOST_ENTRIES:,} entries, whatever the memory, and this "
            f"matrix has {matrix.nnz:,}: install ndsparse[pardiso], or use an iterative solver"
        )


def splu(by_columns: Any, order: str, diagonal_share: float = 1) -> Any:
    """The LU factors, or None if a pivot is exactly zero."""
    check_size(by_columns)
    # Panels narrower than the default's 20 columns stay in the cache.
    options = {"SymmetricMode": diagonal_share < 1, "PanelSize": 6}
    try:
        return scipy.sparse.linalg.splu(by_columns, order, diagonal_share, options=options)
    except RuntimeError as error:
        if "singular" not in str(error):
            raise
        return None


class Renumbered:
    """The factors `lu` of `matrix[order][:, order]`, as those of the matrix."""

    def __init__(self, lu: Any, order: np.ndarray) -> None:
        self._lu, self._order, self.nnz = lu, order, lu.nnz

    def solve(self, b: np.ndarray, trans: str = "N") -> np.ndarray:
        solved = self._lu.solve(b[self._order], trans)
        x = np.empty_like(solved)
        x[self._order] = solved
        return x
