"""A matrix as the graph layers' handlers take it: the row and the column of every entry."""

from collections.abc import Sequence

import jax

from ndsparse._kernels.matrix import Matrix
from ndsparse._kernels.structure.coordinates import as_int32
from ndsparse._kernels.structure.expand import expand_indptr

_LONGEST_AXIS = 2**31 - 1


def fits_entry_list(matrix: Matrix, shape: Sequence[int]) -> bool:
    return max(matrix.nse, *shape) <= _LONGEST_AXIS


def entry_list(matrix: Matrix) -> Sequence[jax.Array]:
    """The two int32 operands of an `EntryList` (csrc/common/entry_list.h)."""
    rows = matrix.indices if matrix.is_coo else expand_indptr(matrix.indptr, matrix.nse)
    return as_int32(rows), as_int32(matrix.indices)
