"""The CPU's kernels read rows in blocks, and merge them in a way that follows their lengths."""

import numpy as np
import pytest
from helpers import assert_same, sparse_from

import ndsparse as nd

# The larger is shared among threads.
HEIGHTS = [61, 2003]


def uneven(height, seed, dtype="float32"):
    """Rows that are empty, short, long and full, in any order."""
    rng = np.random.default_rng(seed)
    density = rng.choice([0, 0.02, 0.1, 0.5, 1], (height, 1))
    values = rng.choice([-2, -1, 1, 2], (height, 75))
    return (values * (rng.random(values.shape) < density)).astype(dtype)


@pytest.mark.parametrize("height", HEIGHTS)
@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize("name", ["subtract", "multiply"])
def test_merges(name, dtype, height):
    x, y = uneven(height, 0, dtype), uneven(height, 1, dtype)
    got = getattr(nd, name)(nd.BCSR.fromdense(x), nd.BCSR.fromdense(y))
    assert_same(got, getattr(np, name)(x, y))


@pytest.mark.parametrize("spare", [0, 11])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
@pytest.mark.parametrize("name", ["sum", "max", "min"])
def test_reductions_of_rows(name, dtype, spare, x64):
    dense = uneven(61, 2, dtype)
    if dtype.startswith("float"):
        dense[range(20), range(20)] = np.nan
    a = sparse_from(dense, format="bcsr", spare=spare)
    assert_same(getattr(a, name)(1), getattr(dense, name)(1))


@pytest.mark.parametrize("height", HEIGHTS)
def test_coordinates(height):
    dense = uneven(height, 3)
    a = nd.BCSR.fromdense(dense, nse=dense.size)
    np.testing.assert_array_equal(nd.argwhere(a), np.argwhere(dense))
