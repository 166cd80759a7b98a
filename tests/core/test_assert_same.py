"""The check that most tests rest on can fail."""

import numpy as np
import pytest
from helpers import assert_same, dense_values, sparse_from

X = dense_values((2, 3))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: X, {}, "is not sparse"),
        (lambda: sparse_from(X), {"dense": [0]}, "is not dense"),
        (lambda: sparse_from(X.astype(np.int32)), {}, "has dtype int32"),
        (lambda: sparse_from(X), {"dtype": np.float16}, "has dtype float32"),
        (lambda: sparse_from(X[None]), {}, "has shape"),
        (lambda: sparse_from(X * np.float32(1.001)), {}, "Not equal"),
    ],
)
def test_a_difference_is_found(make, options, message):
    with pytest.raises(AssertionError, match=message):
        assert_same(make(), X, **options)
