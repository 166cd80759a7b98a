"""Compares two results cell by cell, whichever libraries hold them."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from peers import GPU, cupy, torch

# Dense results stay on a GPU, where they take gigabytes.
xp = jnp if GPU else np


class Entries(NamedTuple):
    """A sparse result: its values by rising position in the flattened array."""

    positions: np.ndarray
    values: np.ndarray
    size: int


def from_coords(coords, values, shape):
    """Values may have further axes, which end the shape. Zeros are left out."""
    sparse_shape, dense_size = shape[: len(coords)], math.prod(shape[len(coords) :])
    starts = np.ravel_multi_index(tuple(coords), sparse_shape) * dense_size
    positions, values = (starts[:, None] + np.arange(dense_size)).ravel(), values.ravel()
    positions, values = positions[values != 0], values[values != 0]
    if (np.diff(positions) < 0).any():
        order = np.argsort(positions, kind="stable")
        positions, values = positions[order], values[order]
    return Entries(positions, values, math.prod(shape))


def from_bcoo(data, indices, shape):
    """The buffers of a BCOO, in which an index outside the shape marks padding."""
    data, indices = np.asarray(data), np.asarray(indices)
    n_batch, n_sparse = indices.ndim - 2, indices.shape[-1]
    indices = np.broadcast_to(indices, (*data.shape[: n_batch + 1], n_sparse))
    is_entry = ((indices >= 0) & (indices < shape[n_batch:][:n_sparse])).all(-1)
    return from_coords([*is_entry.nonzero()[:-1], *indices[is_entry].T], data[is_entry], shape)


def from_torch(x):
    if x.layout == torch.strided:
        x = x.detach().contiguous()
        return jnp.from_dlpack(x) if GPU else x.double().numpy()
    x = x.to_sparse_coo().coalesce().cpu()
    return from_coords(x.indices().numpy(), x.values().numpy(), x.shape)


def neutral(x):
    """One array of any library, as `Entries` or as a dense array."""
    if isinstance(x, Entries):
        return x
    if torch and isinstance(x, torch.Tensor):
        return from_torch(x)
    if cupy and isinstance(x, cupy.ndarray):
        return jnp.from_dlpack(cupy.ascontiguousarray(x))
    if hasattr(x, "nse"):
        x = x.to_bcoo() if hasattr(x, "indptr") else x
        return from_bcoo(x.data, x.indices, x.shape)
    if hasattr(x, "nnz"):
        x = x.get() if hasattr(x, "get") else x
        x = x.tocoo() if sp.issparse(x) else x
        return from_coords(x.coords, x.data, x.shape)
    return xp.asarray(x)


def arrays(result):
    """The arrays of a result, which may be nested in tuples and lists."""
    if type(result) in (tuple, list):
        return [array for part in result for array in arrays(part)]
    return [neutral(result)]


def as_dense(x):
    if not isinstance(x, Entries):
        return x.ravel()
    return np.bincount(x.positions, x.values, x.size)


def values_at(entries, positions):
    return np.bincount(
        np.searchsorted(positions, entries.positions), entries.values, len(positions)
    )


def aligned(got, want):
    """Two vectors, in which a place means the same cell."""
    if not (isinstance(got, Entries) and isinstance(want, Entries)):
        return as_dense(got), as_dense(want)
    if np.array_equal(got.positions, want.positions):
        return got.values, want.values
    positions = np.union1d(got.positions, want.positions)
    return values_at(got, positions), values_at(want, positions)


def relative_error(got, want):
    """The 2-norm shows small errors in many cells, and the maximum a large error in one."""
    dtype = xp.promote_types(want.dtype, np.float32)
    want = want.astype(dtype)
    difference, tiny = got.astype(dtype) - want, np.finfo(dtype).tiny
    norms = xp.linalg.norm, lambda x: xp.abs(x).max(initial=0)
    return xp.maximum(*(norm(difference) / (norm(want) + tiny) for norm in norms))


def error(got, want):
    """The largest relative error between two lists from `arrays`; NaN or inf if they are unlike."""
    if [x.size for x in got] != [x.size for x in want]:
        return math.inf
    measure = jax.jit(relative_error) if GPU else relative_error
    return float(np.max([float(measure(*aligned(*pair))) for pair in zip(got, want, strict=True)]))
