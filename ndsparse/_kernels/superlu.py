"""Direct solution of sparse systems by SciPy's SuperLU, on the host."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.csgraph
import scipy.sparse.linalg
from jax import lax

from ndsparse._kernels.kernel import Kernel, Spec

# Past this condition number no digit of a double-precision solution can be trusted.
_SINGULAR_CONDITION = 0.25 / np.finfo(np.float64).eps


def _equilibrate(matrix: Any) -> tuple[np.ndarray, np.ndarray]:
    """Scale rows, then columns, in place to a largest entry near 1; returns the factors.

    A change of units then cannot make a matrix look singular. Powers of two round nothing.
    """
    factors = []
    size = matrix.shape[0]
    for line in (np.repeat(np.arange(size), np.diff(matrix.indptr)), matrix.indices):
        largest = np.zeros(size)
        np.maximum.at(largest, line, abs(matrix.data))
        factors.append(np.ldexp(1.0, -np.frexp(largest)[1].clip(-1000, 1000)))
        matrix.data *= factors[-1][line]
    return factors[0], factors[1]


def _factorize(matrix: Any) -> Any:
    """The LU factors, or None if a pivot is exactly zero."""
    # SuperLU is not safe on a matrix whose pattern alone makes it singular.
    if not matrix.diagonal().all():
        matched = scipy.sparse.csgraph.maximum_bipartite_matching(matrix)
        if (matched < 0).any():
            return None
    try:
        return scipy.sparse.linalg.splu(matrix.tocsc())
    except RuntimeError as error:
        if "singular" not in str(error):
            raise
        return None


def _condition(matrix: Any, factors: Any) -> float:
    """An estimate by one step of inverse iteration, which is tight near singularity."""
    probe = factors.solve(np.random.default_rng(0).normal(size=matrix.shape[0]))
    probe = factors.solve(probe / np.linalg.norm(probe), "H")
    return np.linalg.norm(probe) * np.bincount(matrix.indices, abs(matrix.data)).max()


def _solve_one(csr: Sequence[np.ndarray], b: np.ndarray, transpose: bool) -> tuple[Any, bool]:
    """The solution, NaN if there is none; and whether the matrix is singular."""
    data, indices, indptr = csr
    size, used, wide = len(indptr) - 1, indptr[-1], np.promote_types(data.dtype, np.float64)
    if not np.isfinite(data[:used]).all():
        return np.nan, False
    buffers = data[:used].astype(wide), indices[:used], indptr
    matrix = scipy.sparse.csr_array(buffers, (size, size), copy=True)
    # Indices that were promised to be canonical have not been checked yet.
    matrix.check_format(full_check=True)
    matrix.eliminate_zeros()
    by_row, by_column = _equilibrate(matrix)
    before, after = (by_column, by_row) if transpose else (by_row, by_column)
    if (factors := _factorize(matrix)) is None:
        return np.nan, True
    x = after[:, None] * factors.solve(before[:, None] * b, "T" if transpose else "N")
    return x, not _condition(matrix, factors) < _SINGULAR_CONDITION


def _solve_batch(*words: Any, dtypes: Sequence[Any], transpose: bool) -> Any:
    """Factorise each distinct matrix once, for all the right-hand sides that share it."""
    data, indices, indptr, b = (
        np.ascontiguousarray(x).view(dtype) for x, dtype in zip(words, dtypes, strict=True)
    )
    matrices = np.broadcast_shapes(*(x.shape[:-1] for x in (data, indices, indptr)))
    buffers = [np.broadcast_to(x, matrices + x.shape[-1:]) for x in (data, indices, indptr)]
    b = np.broadcast_to(b, np.broadcast_shapes(matrices, b.shape[:-2]) + b.shape[-2:])
    x, singular = np.empty(b.shape, b.dtype), np.empty(b.shape[:-2], bool)
    for element in np.ndindex(matrices):
        sharing = tuple(
            slice(None) if n == 1 else i for i, n in zip(element, matrices, strict=True)
        )
        columns = np.moveaxis(b[sharing], -2, 0)
        with np.errstate(all="ignore"):
            solved, singular[sharing] = _solve_one(
                [buffer[element] for buffer in buffers],
                columns.reshape(len(columns), -1),
                transpose,
            )
            np.moveaxis(x[sharing], -2, 0).flat[:] = solved
    return x.view(np.uint32), singular


def _to_words(x: jax.Array) -> jax.Array:
    """The bits of `x`, with 32-bit words along the last axis."""
    parts = jnp.stack([x.real, x.imag], -1) if jnp.iscomplexobj(x) else x
    words = lax.bitcast_convert_type(parts, np.uint32)
    return words.reshape(*x.shape[:-1], x.shape[-1] * x.dtype.itemsize // 4)


def _from_words(words: jax.Array, like: jax.Array) -> jax.Array:
    real = jnp.finfo(like.dtype).dtype
    parts = words.reshape(*like.shape, -1, *([2] if real.itemsize == 8 else []))
    parts = lax.bitcast_convert_type(parts, real)
    return lax.complex(parts[..., 0], parts[..., 1]) if jnp.iscomplexobj(like) else parts[..., 0]


def _portable(*operands: jax.Array, transpose: bool) -> Sequence[jax.Array]:
    b = operands[-1]
    if b.size == 0:
        return b, jnp.zeros((), bool)
    # A callback may run on a thread outside the caller's `jax.enable_x64` block, where JAX would
    # round 64-bit arguments and results. So they travel as bits.
    words = [_to_words(x) for x in operands]
    on_host = functools.partial(
        _solve_batch, dtypes=[x.dtype for x in operands], transpose=transpose
    )
    results = Spec(words[-1].shape, np.uint32), Spec((), bool)
    x, singular = jax.pure_callback(on_host, results, *words, vmap_method="expand_dims")
    return _from_words(x, b), singular


_solve = Kernel("superlu", _portable, lambda *operands, **_: [operands[-1], Spec((), bool)])


def superlu_solve(
    data: jax.Array, indices: jax.Array, indptr: jax.Array, b: jax.Array, transpose: bool
) -> tuple[jax.Array, jax.Array]:
    """Solve `A @ x = b` or `A.T @ x = b`, and flag the singular matrices.

    `A` is a square CSR matrix and `b` is `(*batch, n, width)`, both of one inexact dtype of 32 bits
    or more.
    """
    x, singular = _solve(data, indices, indptr, b, n_batch=b.ndim - 2, transpose=transpose)
    return x, singular
