"""A batch of sparse matrices, as the products and the graph layers take it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np


class PreparedTranspose(NamedTuple):
    matrix: "Matrix"
    # For each entry of the transpose, its position among the values of the original.
    source: jax.Array


class Matrix(NamedTuple):
    """Where the entries lie. The values and the shape travel beside it.

    For CSR, `indices` is `(*batch, nse)` and `indptr` is `(*batch, rows + 1)`, of one dtype. For
    COO, `indices` is `(*batch, nse, 2)`, and `indptr` is one unread element that gives both formats
    the same operands.
    """

    indices: Any
    indptr: Any
    transpose: PreparedTranspose | None = None

    @classmethod
    def from_pairs(cls, pairs: jax.Array) -> "Matrix":
        return cls(pairs, np.zeros((1,) * (pairs.ndim - 1), pairs.dtype))

    @classmethod
    def from_operands(cls, indices: Any, indptr: Any, *transpose: Any) -> "Matrix":
        """The inverse of `operands`."""
        if not transpose:
            return cls(indices, indptr)
        *buffers, source = transpose
        return cls(indices, indptr, PreparedTranspose(cls(*buffers), source))

    @property
    def operands(self) -> list[jax.Array]:
        """Every buffer, since a primitive takes only arrays."""
        return jax.tree.leaves(self)

    @property
    def is_coo(self) -> bool:
        return self.indices.ndim > self.indptr.ndim

    @property
    def n_batch(self) -> int:
        return self.indptr.ndim - 1

    @property
    def nse(self) -> int:
        return self.indices.shape[self.n_batch]

    def map(self, function: Callable[[Any], Any]) -> "Matrix":
        return jax.tree.map(function, self)


def product_rows(shape: tuple[int, int], transpose: bool) -> int:
    """The number of rows of `A @ x`, or of `A.T @ x`."""
    return shape[1] if transpose else shape[0]
