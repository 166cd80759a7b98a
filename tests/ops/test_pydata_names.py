"""Small functions that programs for pydata `sparse` and the array API expect."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from helpers import assert_same, dense_values, sparse_from

import ndsparse as nd

X = dense_values((3, 4))
WITH_NAN = np.where(dense_values((3, 4), seed=1) > 1, np.nan, X)


@pytest.mark.parametrize(
    ("method", "numpys"),
    [
        (np.add, np.nansum),
        (nd.multiply, np.nanprod),
        (jnp.maximum, np.nanmax),
        ("minimum", np.nanmin),
    ],
    ids=["add", "multiply", "maximum", "minimum"],
)
def test_nanreduce(method, numpys):
    assert np.isnan(WITH_NAN).any()
    reduce = jax.jit(lambda a: (nd.nanreduce(a, method, 0, keepdims=True), nd.nanreduce(a, method)))
    want = numpys(WITH_NAN, 0, keepdims=True), numpys(WITH_NAN)
    assert_same(reduce(sparse_from(WITH_NAN)), want, 0)


def test_nanreduce_refuses_other_functions():
    with pytest.raises(ValueError, match="cannot reduce by 'subtract'"):
        nd.nanreduce(sparse_from(X), np.subtract)


@pytest.mark.parametrize("convert", [nd.as_coo, nd.asCOO], ids=["as_coo", "asCOO"])
def test_conversion_to_coordinates(convert):
    for source in (X, scipy.sparse.csr_array(X), sparse_from(X, format="bcsr"), sparse_from(X)):
        got = convert(source)
        assert isinstance(got, nd.BCOO)
        assert_same(got, X, 0)


def test_can_cast():
    a = sparse_from(X)
    assert nd.can_cast(a, np.complex64) and nd.can_cast(np.int8, np.int16)
    assert not nd.can_cast(a, np.float16) and nd.can_cast(a, np.float16, casting="same_kind")
    assert not nd.can_cast(a, np.int32, casting="same_kind")


def test_result_type_follows_jax():
    a = sparse_from(X.astype(np.int8))
    assert nd.result_type(a, np.uint8) == np.int16
    assert nd.result_type(a, 2) == np.int8
    assert nd.result_type(sparse_from(X), a, np.ones(2, np.complex64)) == np.complex64
    # NumPy would give float64.
    assert nd.result_type(sparse_from(X), np.int32) == np.float32


def test_broadcast_arrays_keeps_each_operand_sparse_or_dense():
    column, row = X[:, :1], dense_values((2, 1, 4), np.int32)
    got = nd.broadcast_arrays(sparse_from(column, format="bcsr"), X[0], sparse_from(row, 1))
    assert_same(got, list(np.broadcast_arrays(column, X[0], row)), 0, dense=[1])
    with pytest.raises(ValueError, match="broadcast"):
        nd.broadcast_arrays(sparse_from(X), X.T)
