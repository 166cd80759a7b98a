"""Solving with SuperLU from inside a compiled program, through a callback to the host."""

import collections
import contextlib
import functools
import hashlib
import math
import threading
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from ndsparse._kernels.kernel import Kernel, Spec, zero_tangent
from ndsparse._kernels.matrix import Matrix
from ndsparse._kernels.solvers.host_batch import HostBatch
from ndsparse._kernels.spmm.primitives import spmm

# A program cannot hold factors whose size it does not know. So a solve that is being differentiated
# leaves them here, by a hash of the matrices, and the solve for its derivative takes them away.
_for_derivatives: collections.OrderedDict[bytes, HostBatch] = collections.OrderedDict()
_lock = threading.Lock()
# A derivative may never run, and one that finds no factors makes them again. Each set has threads.
_MOST_KEPT, _MOST_BYTES = 4, 2**31


def _hash_of(csr: Sequence[np.ndarray]) -> bytes:
    # Axes that vmap adds for a Jacobian have size 1 here, so they must not change the hash.
    places = [i for i in range(csr[0].ndim - 1) if any(x.shape[i] != 1 for x in csr)]
    layout = [(x.dtype, [x.shape[i] for i in [*places, -1]]) for x in csr]
    digest = hashlib.blake2b(repr(layout).encode())
    for x in csr:
        digest.update(x.tobytes())
    return digest.digest()


def _keep(key: bytes, batch: HostBatch) -> None:
    if batch.nbytes > _MOST_BYTES:
        batch.close()
        return
    with _lock:
        # Another device may have solved the same matrices meanwhile.
        if key in _for_derivatives:
            _for_derivatives.pop(key).close()
        _for_derivatives[key] = batch
        kept = _for_derivatives.values()
        while len(kept) > _MOST_KEPT or sum(x.nbytes for x in kept) > _MOST_BYTES:
            _for_derivatives.popitem(last=False)[1].close()


def _solve_each(csr: Sequence[np.ndarray], b: np.ndarray, transpose: bool, role: str) -> Any:
    """`b` is `(count, n, width)`, with one element for each of the matrices."""
    key = b"" if role == "alone" else _hash_of(csr)
    with _lock:
        batch = _for_derivatives.pop(key, None)
    if batch is None:
        shape = np.broadcast_shapes(*(x.shape[:-1] for x in csr))
        whole = (np.broadcast_to(x, shape + x.shape[-1:]) for x in csr)
        batch = HostBatch([x.reshape(len(b), x.shape[-1]) for x in whole])
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(batch.close)
        results = batch.solve(b, transpose, keep_factors=role == "primal")
        if role == "primal":
            cleanup.pop_all()
            _keep(key, batch)
    return results


def _solve_batch(*words: Any, dtypes: Sequence[Any], transpose: bool, role: str) -> Any:
    """Factorise each distinct matrix once, for all the right-hand sides that share it."""
    *csr, b = (np.ascontiguousarray(x).view(dtype) for x, dtype in zip(words, dtypes, strict=True))
    matrices = np.broadcast_shapes(*(x.shape[:-1] for x in csr))
    b = np.broadcast_to(b, np.broadcast_shapes(matrices, b.shape[:-2]) + b.shape[-2:])
    if b.size == 0:
        return b.copy().view(np.uint32), np.zeros(b.shape[:-2], bool)
    # The batch axes that share a matrix become more columns.
    shared = [axis for axis, size in enumerate(matrices) if size == 1]
    last = range(-len(shared), 0)
    columns = np.moveaxis(b, shared, last)
    sides = columns.reshape(math.prod(matrices), b.shape[-2], -1)
    x, singular = _solve_each(csr, sides, transpose, role)
    x = np.ascontiguousarray(np.moveaxis(x.reshape(columns.shape), last, shared))
    return x.view(np.uint32), np.broadcast_to(singular.reshape(matrices), b.shape[:-2])


def from_words(words: jax.Array, dtype: np.dtype) -> jax.Array:
    # A complex `view` multiplies by 1j in older versions of JAX, which spoils infinities.
    parts = words.view(jnp.finfo(dtype).dtype)
    return lax.complex(parts[..., ::2], parts[..., 1::2]) if dtype.kind == "c" else parts


def _portable(*operands: jax.Array, transpose: bool, role: str) -> Sequence[jax.Array]:
    b = operands[-1]
    if b.size == 0:
        return b, jnp.zeros((), bool)
    # A callback may run on a thread outside the caller's `jax.enable_x64` block, where JAX would
    # round 64-bit arguments and results. So they travel as bits.
    words, dtypes = [x.view(np.uint32) for x in operands], [x.dtype for x in operands]
    on_host = functools.partial(_solve_batch, dtypes=dtypes, transpose=transpose, role=role)
    results = Spec(words[-1].shape, np.uint32), Spec((), bool)
    x, singular = jax.pure_callback(on_host, results, *words, vmap_method="expand_dims")
    return from_words(x, b.dtype), singular


_solve = Kernel("superlu", _portable, lambda *operands, **_: [operands[-1], Spec((), bool)])


@_solve.define_jvp
def _jvp(primals: Any, tangents: Any, *, role: str, **params: Any) -> Any:
    (data, indices, indptr, _), (data_dot, _, _, b_dot) = primals, tangents
    x, singular = _solve(*primals, role="primal", **params)
    sides = [] if isinstance(b_dot, ad.Zero) else [jnp.broadcast_to(b_dot, x.shape)]
    if not isinstance(data_dot, ad.Zero):
        shape = (x.shape[-2],) * 2
        sides.append(-spmm(data_dot, x, Matrix(indices, indptr), shape, params["transpose"]))
    x_dot, _ = _solve(data, indices, indptr, sum(sides[1:], sides[0]), role="derivative", **params)
    return [x, singular], [x_dot, zero_tangent(singular)]


@_solve.define_transpose
def _transpose(cotangent: jax.Array, *operands: Any, transpose: bool, **params: Any) -> Any:
    back, _ = _solve(*operands[:3], cotangent, transpose=not transpose, **params)
    return None, None, None, back


def superlu_solve(data: Any, indices: Any, indptr: Any, b: jax.Array) -> Sequence[jax.Array]:
    """Solve `A @ x = b`, and flag the singular matrices.

    `A` is a square CSR matrix and `b` is `(*batch, n, width)`, both of one inexact dtype of 32 bits
    or more.
    """
    return _solve(data, indices, indptr, b, n_batch=b.ndim - 2, transpose=False, role="alone")
