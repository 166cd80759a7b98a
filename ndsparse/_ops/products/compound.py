"""Products that are made of other products."""

import operator
from typing import Any

from ndsparse._core.array import SparseArray
from ndsparse._core.operation import operation
from ndsparse._ops.building.create import eye
from ndsparse._ops.common.converted import with_dense_derivative
from ndsparse._ops.common.operands import array_operand, takes_sparse
from ndsparse._ops.elementwise import ufuncs
from ndsparse._ops.products.einsum import kron, tensordot
from ndsparse._ops.products.matmul import matmul
from ndsparse._ops.shape.broadcast import broadcast_to


def _require_square(a: Any, what: str) -> None:
    if a.ndim < 2 or a.shape[-2] != a.shape[-1]:
        raise ValueError(f"{what} takes square matrices, got shape {a.shape}")


@operation
def inner(a: Any, b: Any, *, sparse_output: bool | None = None, nse: int | None = None) -> Any:
    """Sum over the last axes of both, as `numpy.inner`. The options are those of `einsum`."""
    a, b = array_operand(a), array_operand(b)
    if a.ndim == 0 or b.ndim == 0:
        return ufuncs.multiply(a, b)
    return tensordot(a, b, (-1, -1), sparse_output=sparse_output, nse=nse)


@operation
@with_dense_derivative
def vdot(a: Any, b: Any) -> Any:
    """The sum of `conj(a) * b` over all the cells, which must be equally many."""
    a, b = array_operand(a), array_operand(b)
    if a.size != b.size:
        raise ValueError(f"arrays of shapes {a.shape} and {b.shape} have no dot product")
    terms = ufuncs.multiply(ufuncs.conj(a), b.reshape(a.shape))
    return terms.sum(dtype=terms.dtype)


@operation
def kronsum(a: Any, b: Any, format: Any = None, *, nse: int | None = None) -> SparseArray:
    """`kron(eye(len(b)), a) + kron(b, eye(len(a)))`, as in SciPy."""
    a, b = array_operand(a), array_operand(b)
    for x in (a, b):
        _require_square(x, "kronsum")
    first, second = (eye(x.shape[-1], dtype=y.dtype) for x, y in ((b, a), (a, b)))
    result = ufuncs.add(kron(first, a), kron(b, second), nse=nse)
    return result.asformat(format or ("gcxs" if getattr(a, "format", None) == "bcsr" else "bcoo"))


@takes_sparse
def matrix_power(a: SparseArray, n: int, *, nse: int | None = None) -> SparseArray:
    """`a` multiplied by itself `n` times, by squaring. `nse` is the capacity of each product.

    >>> import ndsparse
    >>> matrix_power(ndsparse.asarray([[1, 1], [0, 1]]), 5).todense().tolist()
    [[1, 5], [0, 1]]
    """
    _require_square(a, "matrix_power")
    if (n := operator.index(n)) < 0:
        raise ValueError(
            f"the inverse that power {n} needs is dense: use linalg.solve or linalg.factor"
        )
    if n == 0:
        return broadcast_to(eye(a.shape[-1], dtype=a.dtype, format=a.format), a.shape)
    result = a
    for bit in f"{n:b}"[1:]:
        result = matmul(result, result, nse=nse)
        result = matmul(result, a, nse=nse) if bit == "1" else result
    return result
