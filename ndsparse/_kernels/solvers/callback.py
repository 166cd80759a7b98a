"""Solving on the host from inside a compiled program, through a callback."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from ndsparse import _jax
from ndsparse._kernels.kernel import Kernel, Spec, zero_tangent
from ndsparse._kernels.matrix import Matrix
from ndsparse._kernels.solvers import dense_batch, kept
from ndsparse._kernels.spmm.primitives import spmm

_REPORT = Spec((), bool), Spec(kept.NO_TICKET.shape, np.uint32)


def solve_in_numpy(csr: Sequence[np.ndarray], tickets: Any, b: np.ndarray, **options: Any) -> Any:
    """Factorise each distinct matrix once, for all the right-hand sides that share it."""
    matrices = np.broadcast_shapes(*(x.shape[:-1] for x in csr))
    batch = np.broadcast_shapes(matrices, tickets.shape[:-1], b.shape[:-2])
    b, count = np.broadcast_to(b, batch + b.shape[-2:]), math.prod(matrices)
    if not math.prod(b.shape[:-1]):
        return b.copy(), np.zeros(batch, bool), np.broadcast_to(tickets, batch + _REPORT[1].shape)
    # The batch axes that share a matrix become more columns.
    shared = [axis for axis, size in enumerate(matrices) if size == 1]
    last = range(-len(shared), 0)
    columns = np.moveaxis(b, shared, last)
    sides = columns.reshape(count, b.shape[-2], b.size // (count * b.shape[-2]))
    tickets = np.broadcast_to(tickets, batch + tickets.shape[-1:])[tuple(map(slice, matrices))]
    *csr, tickets = (
        np.broadcast_to(x, matrices + x.shape[-1:]).reshape(count, x.shape[-1])
        for x in (*csr, tickets)
    )
    if csr[0].dtype.kind != "c":
        # A real matrix takes the two parts of a complex column as two columns.
        sides = np.ascontiguousarray(sides).view(sides.real.dtype)
    x, *report = kept.solve(csr, tickets, sides, **options)
    x = x.view(b.dtype)
    x = np.ascontiguousarray(np.moveaxis(x.reshape(columns.shape), last, shared))
    spread = lambda y: np.broadcast_to(y.reshape(matrices + y.shape[1:]), batch + y.shape[1:])
    return x, *map(spread, report)


def _solve_words(*words: Any, dtypes: Sequence[Any], **options: Any) -> Any:
    if any(x.dtype not in (dtype, np.uint32) for x, dtype in zip(words, dtypes, strict=True)):
        raise ValueError("this solve was compiled in 64-bit mode, which is now off: turn it on")
    *csr, tickets, b = (np.ascontiguousarray(x).view(y) for x, y in zip(words, dtypes, strict=True))
    x, *report = solve_in_numpy(csr, tickets, b, **options)
    return x.view(np.uint32), *report


def from_words(words: jax.Array, dtype: np.dtype) -> jax.Array:
    # A complex `view` multiplies by 1j in older versions of JAX, which spoils infinities.
    parts = words.view(jnp.finfo(dtype).dtype)
    return lax.complex(parts[..., ::2], parts[..., 1::2]) if dtype.kind == "c" else parts


def _portable(*operands: jax.Array, **options: Any) -> Sequence[jax.Array]:
    tickets, b = operands[-2:]
    if b.size == 0 and options["role"] != "new":
        return b, jnp.zeros((), bool), tickets
    # A callback may run on a thread outside the caller's `jax.enable_x64` block, where JAX would
    # round 64-bit arguments and results. So they travel as bits, unless that mode is on everywhere.
    is_safe = lambda x: x.dtype.itemsize == 4 or _jax.is_x64_on_in_every_thread()
    words = [x if is_safe(x) else x.view(np.uint32) for x in operands[:-1]]
    words, dtypes = [*words, b.view(np.uint32)], [x.dtype for x in operands]
    on_host = functools.partial(_solve_words, dtypes=dtypes, **options)
    results = Spec(words[-1].shape, np.uint32), *_REPORT
    x, *report = jax.pure_callback(on_host, results, *words, vmap_method="expand_dims")
    return from_words(x, b.dtype), *report


class _Solver(Kernel):
    def expand(
        self, platform: str | None, results: Sequence[Spec], /, *operands: Any, **params: Any
    ) -> Sequence[jax.Array]:
        """A GPU tries a batch of small systems itself."""
        on_host = functools.partial(super().expand, platform, results, *operands, **params)
        csr, b = operands[:3], jnp.broadcast_to(operands[-1], results[0].shape)
        is_free = platform not in (None, "cpu") and params["role"] not in ("new", "kept")
        if not (is_free and dense_batch.suits(csr, b)):
            return on_host()
        x, is_accurate = dense_batch.solve(csr, b, params["transpose"])
        report = [jnp.zeros(spec.shape, spec.dtype) for spec in results[1:]]
        return lax.cond(is_accurate, lambda: (x, *report), lambda: tuple(on_host()))


_solve = _Solver("host_solve", _portable, lambda *operands, **_: [operands[-1], *_REPORT])


@_solve.define_jvp
def _jvp(primals: Any, tangents: Any, *, role: str, **params: Any) -> Any:
    csr, data_dot, b_dot = primals[:3], tangents[0], tangents[-1]
    x, *report = _solve(*primals, role="primal", **params)
    sides = [] if isinstance(b_dot, ad.Zero) else [jnp.broadcast_to(b_dot, x.shape)]
    if not isinstance(data_dot, ad.Zero):
        shape = (x.shape[-2],) * 2
        sides.append(-spmm(data_dot, x, Matrix(*csr[1:]), shape, params["transpose"]))
    x_dot = _solve(*csr, report[1], sum(sides[1:], sides[0]), role="derivative", **params)[0]
    return [x, *report], [x_dot, *map(zero_tangent, report)]


@_solve.define_transpose
def _transpose(cotangent: jax.Array, *operands: Any, transpose: bool, **params: Any) -> Any:
    back = _solve(*operands[:4], cotangent, transpose=not transpose, **params)[0]
    return None, None, None, None, back


def host_solve(
    *operands: Any, transpose: bool = False, role: kept.Role = "alone", engine: str | None = None
) -> Sequence[jax.Array]:
    """The `x` with `A @ x = b`, flags for the singular matrices, and tickets for the factors.

    The operands are `data`, `indices` and `indptr` of square matrices, their tickets, and
    `b (*batch, n, width)`. The values are inexact, of 32 bits or more, and `b` is no narrower.
    """
    n_batch = operands[-1].ndim - 2
    return _solve(*operands, n_batch=n_batch, transpose=transpose, role=role, engine=engine)
