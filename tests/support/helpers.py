"""Random sparse arrays with a dense twin, and the check that every result must pass."""

import inspect
import itertools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np

import ndsparse as nd
from ndsparse._ops.elementwise import ufuncs


def dense_values(shape, dtype=np.float32, density=0.5, seed=0):
    rng = np.random.default_rng(seed)
    values = rng.integers(1, 5, shape) * rng.choice([-1, 1], shape)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        values = values + 1j * rng.integers(-2, 3, shape)
    elif jnp.issubdtype(dtype, jnp.unsignedinteger):
        values = abs(values)
    return np.where(rng.random(shape) < density, values, 0).astype(dtype)


def sparse_from(dense, n_batch=0, n_dense=0, format="bcoo", spare=2):
    """Built with NumPy alone, with `spare` extra slots and junk in all the padding."""
    dense = np.asarray(dense)
    first_dense = dense.ndim - n_dense
    batch, extents = dense.shape[:n_batch], dense.shape[n_batch:first_dense]
    if not extents:
        return nd.BCOO.fromdense(dense, n_batch=n_batch, n_dense=n_dense)
    stored = (dense != 0).any(tuple(range(first_dense, dense.ndim)))
    nse = stored.sum(tuple(range(n_batch, first_dense))).max(initial=0) + spare
    junk = np.nan if jnp.issubdtype(dense.dtype, jnp.inexact) else 7
    data = np.full((*batch, nse, *dense.shape[first_dense:]), junk).astype(dense.dtype)
    indices = np.full((*batch, nse, len(extents)), extents, np.int32)
    for element in np.ndindex(batch):
        cells = np.argwhere(stored[element])
        indices[element][: len(cells)] = cells
        data[element][: len(cells)] = dense[element][stored[element]]
    if format == "bcoo" or len(extents) != 2:
        return nd.BCOO((data, indices), shape=dense.shape)
    indptr = (indices[..., None, :, 0] < np.arange(extents[0] + 1)[:, None]).sum(-1, np.int32)
    return nd.BCSR((data, indices[..., 1], indptr), shape=dense.shape)


def layouts(ndim):
    """Every (n_batch, n_dense, format) for an array of this rank."""
    splits = [(b, d) for b in range(ndim + 1) for d in range(ndim + 1 - b)]
    return [
        (b, d, f) for b, d in splits for f in ("bcoo", "bcsr") if f == "bcoo" or b + d == ndim - 2
    ]


def stored_cells(a):
    """{batch element: [coordinates, ...]}, read with NumPy alone; fails unless canonical."""
    batch, extents = a.shape[: a.n_batch], a.shape[a.n_batch : a.ndim - a.n_dense]
    spread = lambda x: np.broadcast_to(x, batch + x.shape[a.n_batch :])
    indices, found = spread(np.asarray(a.indices)), {}
    assert indices.dtype in (np.int32, np.int64)
    for element in np.ndindex(batch):
        if isinstance(a, nd.BCSR):
            indptr = spread(np.asarray(a.indptr))[element]
            assert indptr[0] == 0 and indptr[-1] <= a.nse and indptr.dtype == indices.dtype
            rows = np.repeat(np.arange(extents[0]), np.diff(indptr))
            cells = list(zip(rows.tolist(), indices[element][: len(rows)].tolist(), strict=True))
            assert all(0 <= column < extents[1] for _, column in cells)
        else:
            listed = [tuple(cell) for cell in indices[element].tolist()]
            valid = [all(0 <= i < n for i, n in zip(c, extents, strict=True)) for c in listed]
            assert valid == sorted(valid, reverse=True), "padding must come last"
            cells = listed[: sum(valid)]
            assert set(listed[len(cells) :]) <= {extents}, "a constructor must know the padding"
        assert all(p < q for p, q in itertools.pairwise(cells)), "entries must ascend"
        assert extents or len(cells) == 1
        found[element] = cells
    return found


def to_numpy(a):
    if not isinstance(a, nd.SparseArray):
        return np.asarray(a)
    assert math.prod(a.shape) < 10**8
    data, fill = np.asarray(a.data), np.broadcast_to(a.fill_value, a.shape[: a.n_batch])
    assert fill.dtype == data.dtype
    dense = np.empty(a.shape, data.dtype)
    for element, cells in stored_cells(a).items():
        dense[element] = fill[element]
        for position, cell in enumerate(cells):
            dense[element + cell] = data[(*element, position)]
    return dense


def assert_same(got, want, tolerance=1e-5, *, dense=False, dtype=None):
    """Equal cells, shape and dtype, and canonical form; for pytrees too.

    Every result with axes must be sparse, unless `dense` is True or lists its position among the
    leaves; then it must be dense. Give `dtype` where `want` was computed in another. Outside 64-bit
    mode, a result may have the 32-bit form of the dtype.
    """
    is_sparse = lambda x: isinstance(x, nd.SparseArray)
    pairs = zip(jax.tree.leaves(got, is_sparse), jax.tree.leaves(want, is_sparse), strict=True)
    for position, (result, expected) in enumerate(pairs):
        x, y = to_numpy(result), to_numpy(expected)
        assert x.shape == y.shape, f"result {position} has shape {x.shape}, not {y.shape}"
        if x.ndim:
            is_dense = dense if isinstance(dense, bool) else position in dense
            kind = "dense" if is_dense else "sparse"
            assert is_sparse(result) != is_dense, f"result {position} is not {kind}"
        wanted = y.dtype if dtype is None else np.dtype(dtype)
        allowed = (wanted, jax.dtypes.canonicalize_dtype(wanted))
        assert x.dtype in allowed, f"result {position} has dtype {x.dtype}, not {wanted}"
        x, y = x.astype(np.complex128), y.astype(np.complex128)
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance)


def elementwise_names(arity):
    """The functions of one or two arrays that the package makes from their namesakes in JAX."""
    factories = "unary" if arity == 1 else ("binary", "product")
    code = lambda f: inspect.unwrap(f).__code__
    made = lambda f: inspect.isfunction(f) and code(f).co_qualname.startswith(factories)
    return [name for name, f in vars(ufuncs).items() if made(f) and name[0] != "_"]


def compiled_text(function, *args):
    return jax.jit(function).lower(*args).compile().as_text()


def collectives(text):
    kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    return set(re.findall(rf" ({kinds})(?:-start)?\(", text))
