"""Small arrays in every split, with NaN in their padding."""

import jax.numpy as jnp
import numpy as np
import pytest

import ndsparse as nd

SPLITS = [(0, 0, "bcoo"), (1, 0, "bcsr"), (0, 1, "bcsr"), (1, 1, "bcoo"), (2, 1, "bcoo")]
splits = pytest.mark.parametrize("split", SPLITS, ids=str)


def sample(rng, split, fill=0.0, nans=0.0):
    """The array, its cells, and which of them are stored. The padding holds NaN."""
    n_batch, n_dense, format = split
    cells = np.float32(rng.integers(-9, 10, (3, 7, 4)) / 4 * (rng.random((3, 7, 4)) < 0.5))
    cells[1, 2] = 0
    cells[rng.random(cells.shape) < nans] = np.nan
    a = nd.asarray(cells, n_batch=n_batch, n_dense=n_dense, format=format)
    a = nd.asarray(a, nse=a.nse + 3) if a.n_sparse else a
    stored = np.asarray(a.with_data(jnp.ones(a.data.shape, bool)).todense())
    is_entry = np.expand_dims(a.stored_mask(), tuple(range(n_batch + 1, a.data.ndim)))
    a = a.with_data(jnp.where(is_entry, a.data, np.nan))
    return a if fill == 0 else a.with_fill(fill), np.where(stored, cells, fill), stored


def assert_close(got, want):
    assert got.shape == np.shape(want)
    np.testing.assert_allclose(nd.todense(got), want, 1e-5, 1e-6)
