"""A user's program, for mypy to check. An `ignore` marks a mistake that it must find."""

from typing import Any, assert_type

import jax

import ndsparse as nd
from ndsparse import BCOO, BCSR, Pattern, SparseArray


def program(A: BCSR, B: BCOO, x: jax.Array) -> None:
    assert_type(BCOO(([1.0], [[0, 0]]), shape=(1, 1)), BCOO)
    assert_type(BCSR.fromdense([[1.0]]).with_data(x).astype("float16"), BCSR)
    assert_type(nd.asarray(x), SparseArray)
    assert_type(nd.zeros((2, 2), "int32"), SparseArray)
    for sparse in (A + B, 2 * A, A * x, -A, A > 0, A.T, A.reshape(-1), A.at[0].set(1)):
        assert_type(sparse, SparseArray)
    assert_type(A.swapaxes(0, 1), SparseArray)
    assert_type(A.stored_mask(), jax.Array)
    assert_type(A @ x, jax.Array)
    assert_type(A.sum(), jax.Array)
    assert_type(A.data, jax.Array)
    assert_type(A.sum(1), SparseArray | Any)
    assert_type(A[0], SparseArray | Any)
    assert_type(A @ B, SparseArray | Any)
    assert_type(B.to_bcsr(), BCSR)
    assert_type(A.pattern, Pattern)
    assert_type(A.pattern.with_data(x), SparseArray)
    assert_type(nd.TransposePlan(A)(A), SparseArray)
    assert_type(nd.linalg.factor(A), nd.linalg.Factors)
    A.data = x

    A.sum(axes=1)  # type: ignore[call-overload]
    A.sum().todense()  # type: ignore[attr-defined]
    A[0].to_dense()  # type: ignore[union-attr]
    A.diagonal(offset=0.5)  # type: ignore[arg-type]
    A.compact(nse=0.5)  # type: ignore[arg-type]
