"""Keywords that mean the same in every function that has them."""

import numpy as np
import pytest
import scipy.sparse

import ndsparse as nd

X = np.float32([[1, 0, 2], [0, 0, 0], [4, 5, 0]])


def test_sum_and_add_name_the_same_reduction():
    for name in ("sum", "add"):
        assert nd.from_coords(([1, 1],), [2, 3], (2,), reduce=name).todense().tolist() == [0, 5]
        np.testing.assert_array_equal(nd.matmul(nd.asarray(X), X, reduce=name), X @ X)


def test_matmul_takes_sparse_output(cls):
    a = cls.fromdense(X)
    np.testing.assert_array_equal(nd.matmul(a, a, sparse_output=False), X @ X)
    for left, right, expected in [(a, X, X @ X), (X, a, X @ X), (a, X[0], X @ X[0])]:
        result = nd.matmul(left, right, sparse_output=True)
        assert isinstance(result, nd.SparseArray)
        np.testing.assert_array_equal(result.todense(), expected)
    with pytest.raises(ValueError, match="neither"):
        nd.matmul(a, a, sparse_output=True, dense_output=True)


@pytest.mark.parametrize(
    ("grow", "expected"),
    [
        (lambda a, nse: nd.pad(a, 1, nse=nse), np.pad(X, 1)),
        (lambda a, nse: nd.pad(a, 1, "wrap", nse=nse), np.pad(X, 1, "wrap")),
        (lambda a, nse: nd.tile(a, 2, nse=nse), np.tile(X, 2)),
        (lambda a, nse: nd.block_diag(a, a, nse=nse), np.kron(np.eye(2), X)),
    ],
)
def test_operations_that_grow_take_nse(grow, expected):
    result = grow(nd.asarray(X), 20)
    assert result.nse == 20
    np.testing.assert_array_equal(result.todense(), expected)
    with pytest.raises(nd.CapacityError, match="nse=3"):
        grow(nd.asarray(X), 3)


@pytest.mark.parametrize("function", [nd.compact, nd.count_stored, nd.validate])
def test_bookkeeping_takes_scipy_and_refuses_dense(function):
    result = function(scipy.sparse.csr_array(X))
    assert getattr(result, "nse", result) == 4
    with pytest.raises(TypeError, match="asarray"):
        function(X)


def test_pattern_may_be_positional():
    sampled = nd.sampled_matmul(X, X, nd.asarray(X))
    np.testing.assert_array_equal(sampled.todense(), X @ X * (X != 0))


def test_from_coords_takes_index_dtype(x64):
    for dtype in (np.int32, np.int64):
        assert nd.from_coords(([1],), [2], (2,), index_dtype=dtype).indices.dtype == dtype
