"""A few eigenpairs or singular triplets of a large matrix, on the device."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._core.operation import operation
from ndsparse._core.staging import staged
from ndsparse._ops.building.create import eye
from ndsparse._ops.common.operands import array_operand
from ndsparse._ops.elementwise import ufuncs
from ndsparse._ops.linalg.factorise import factor
from ndsparse._ops.linalg.factors import Factors
from ndsparse._ops.linalg.lobpcg import (
    Convergence,
    Problem,
    default_tolerances,
    leading_pairs,
)
from ndsparse._ops.linalg.systems import unless_failed, working_dtype
from ndsparse._ops.products.matmul import matmul

_UNFINISHED = (
    "did not converge: raise maxiter or tol, or pass return_info=True to see how far it got"
)


def _as_operator(x: Any) -> Any:
    return x if x is None or callable(x) else functools.partial(matmul, x)


def _run(function: Any, *operands: Any, **options: Any) -> Any:
    """A function that is no pytree has no lasting identity to compile under."""
    has_function = any(callable(x) and not isinstance(x, Factors) for x in operands)
    return (function.__wrapped__ if has_function else function)(*operands, **options)


@staged
def _largest(a: Any, preconditioner: Any, x: jax.Array, m: Any, tol: Any) -> Any:
    limits = default_tolerances(x) if tol is None else (10 * tol * len(x), 0)
    problem = Problem(_as_operator(a), x.shape[1], m, *limits)
    problem = problem._replace(preconditioner=_as_operator(preconditioner))
    values, vectors, report = leading_pairs(problem, x)
    return values, vectors, report.iterations


def lobpcg_standard(
    A: Any, X: Any, m: int = 100, tol: Any = None, *, M: Any = None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The `k` largest eigenvalues of a Hermitian operator and their vectors, by LOBPCG.

    It runs on the device, under jit and vmap too. It has first derivatives for `A`.

    Args:
        A: a sparse or dense matrix `(n, n)`, or a function that applies one to a block of columns.
        X: `(n, k)`, the starting vectors; random ones do.
        m: the most iterations.
        tol: stop once every `|A v - w v|` is at most `10 * n * tol * (|w| + |A v|)`. By default
            it is the dtype's epsilon over `sqrt(n)`, and a residual of rounding errors passes too.
        M: a preconditioner for the residuals: a matrix, `Factors`, or a function of a block.

    Returns:
        The eigenvalues `(k,)`, descending; orthonormal vectors `(n, k)`; and the number of
        iterations. If that is `m`, the pairs may not have converged.

    >>> import ndsparse
    >>> a = ndsparse.diags(jnp.arange(10.0))
    >>> lobpcg_standard(a, jnp.ones((10, 1)))[0].round(3).tolist()
    [9.0]
    """
    x = jnp.asarray(X)
    if x.ndim != 2 or not 0 < x.shape[1] <= x.shape[0]:
        raise ValueError(f"X must be (n, k) with 0 < k <= n, got shape {x.shape}")
    a = A if callable(A) else array_operand(A)
    if not callable(a) and a.shape != (len(x), len(x)):
        raise ValueError(f"X of shape {x.shape} needs A of shape {(len(x),) * 2}, got {a.shape}")
    dtype = working_dtype(x) if callable(a) else working_dtype(a.dtype, x)
    preconditioner = M if M is None or callable(M) else array_operand(M)
    return _run(_largest, a, preconditioner, x.astype(dtype), m, tol)


def _start(size: int, k: int, dtype: Any, v0: Any) -> jax.Array:
    """A few more columns than are wanted make the last ones converge sooner."""
    block = jax.random.normal(jax.random.key(0), (size, min(k + max(k // 2, 4), size)), dtype)
    given = block[:, :0] if v0 is None else jnp.asarray(v0, dtype).reshape(size, -1)[:, :k]
    return jnp.concatenate([given, block[:, given.shape[1] :]], 1)


def _limits(start: jax.Array, maxiter: Any, tol: Any) -> tuple[Any, ...]:
    relative, floor = default_tolerances(start)
    return 2000 if maxiter is None else maxiter, relative if tol is None else tol / 2, 4 * floor


@staged
def _eigenpairs(
    a: Any,
    preconditioner: Any,
    v0: Any,
    maxiter: Any,
    tol: Any,
    sigma: Any,
    *,
    k: int,
    which: str,
    dtype: Any,
) -> Any:
    """With `sigma`, `a` is the factors of the shifted matrix."""
    sign, start = -1 if which == "SA" else 1, _start(a.shape[0], k, dtype, v0)
    product = a.solve if sigma is not None else lambda x: sign * matmul(a, x)
    problem = Problem(product, k, *_limits(start, maxiter, tol))
    problem = problem._replace(
        by_magnitude=which == "LM", preconditioner=_as_operator(preconditioner)
    )
    values, vectors, report = leading_pairs(problem, start)
    values = sign * values if sigma is None else sigma + 1 / values
    order = jnp.argsort(jax.lax.stop_gradient(values))
    return values[order], vectors[:, order], _reordered(report, order)


def _reordered(report: Convergence, order: Any) -> Convergence:
    return report._replace(converged=report.converged[order], residuals=report.residuals[order])


def _reported(results: Any, report: Convergence, return_info: bool) -> Any:
    if return_info:
        return *results, report
    return tuple(unless_failed(~report.converged.all(), x, _UNFINISHED) for x in results)


def _matrix_and_count(A: Any, k: int, what: str) -> tuple[Any, int]:
    a = array_operand(A)
    if a.ndim != 2:
        raise ValueError(f"{what} takes one matrix, got shape {a.shape}: use vmap for a batch")
    if not 0 < operator.index(k) <= min(a.shape):
        raise ValueError(f"k must be from 1 to {min(a.shape)} for shape {a.shape}, got {k}")
    return a, operator.index(k)


@operation
def eigsh(
    A: SparseArray,
    k: int = 6,
    *,
    which: str = "LM",
    sigma: Any = None,
    v0: Any = None,
    maxiter: int | None = None,
    tol: float | None = None,
    preconditioner: Any = None,
    return_info: bool = False,
) -> Any:
    """`k` eigenvalues of a Hermitian matrix, ascending, and their vectors `(n, k)`.

    Both have first derivatives for `A`, along changes that keep it Hermitian.

    Args:
        A: a real symmetric or complex Hermitian matrix.
        k: how many pairs to find.
        which: "LA" for the largest, "SA" for the smallest, "LM" and "SM" for those of largest and
            smallest magnitude.
        sigma: find those nearest to this number instead, through `factor(A - sigma * I)`.
        v0: starting vectors, `(n,)` or `(n, k)`.
        maxiter: the most iterations; 2,000 by default.
        tol: a residual passes at this share of its eigenvalue, or at the rounding error of `A`.
        preconditioner: for "SA", something near the inverse of `A`, such as `ic0(A)`.
        return_info: also return a `Convergence`. Without it, a failure to converge raises.

    >>> import ndsparse
    >>> eigsh(ndsparse.diags(jnp.arange(20.0)), 2, sigma=7.4)[0].round().tolist()
    [7.0, 8.0]
    """
    a, k = _matrix_and_count(A, k, "eigsh")
    if a.shape[0] != a.shape[1]:
        raise ValueError(f"A must be square, got shape {a.shape}: use svds")
    if which not in ("LA", "SA", "LM", "SM") or (sigma is not None and which != "LM"):
        raise ValueError(
            f"which must be 'LA', 'SA', 'LM' or 'SM', and with sigma 'LM'; got {which!r}"
        )
    dtype = working_dtype(a.dtype)
    which, sigma = ("LM", 0.0) if which == "SM" else (which, sigma)
    if sigma is not None:
        a = factor(ufuncs.subtract(a, ufuncs.multiply(eye(a.shape[0], dtype=dtype), sigma)))
    *results, report = _run(
        _eigenpairs,
        a,
        preconditioner,
        v0,
        maxiter,
        tol or None,
        sigma,
        k=k,
        which=which,
        dtype=dtype,
    )
    return _reported(results, report, return_info)


@staged
def _triplets(a: Any, v0: Any, maxiter: Any, tol: Any, *, k: int) -> Any:
    """Through the eigenpairs of the smaller of the two Gram matrices."""
    is_wide, dtype = a.shape[0] < a.shape[1], working_dtype(a.dtype)
    forward = lambda x: matmul(a.T, x.conj()).conj() if is_wide else matmul(a, x)
    back = lambda y: matmul(a, y) if is_wide else matmul(a.T, y.conj()).conj()
    start = _start(min(a.shape), k, dtype, v0)
    squares, short, report = leading_pairs(
        Problem(lambda x: back(forward(x)), k, *_limits(start, maxiter, tol)), start
    )
    images = forward(short)
    # A norm is more accurate than the root of an eigenvalue, whose derivative is cheaper.
    values = jnp.linalg.norm(jax.lax.stop_gradient(images), axis=0)
    is_zero = values <= np.finfo(dtype).eps * len(images) ** 0.5 * values.max()
    divisors = jnp.where(is_zero, 1, values)
    moves = jnp.where(is_zero, 0, (squares - jax.lax.stop_gradient(squares)) / (2 * divisors))
    completion = jnp.linalg.qr(jax.lax.stop_gradient(images))[0]
    long = jnp.where(is_zero[None], completion, images / (divisors + moves)[None])
    order = jnp.argsort(values)
    u, v = (short, long) if is_wide else (long, short)
    return u[:, order], (values + moves)[order], v[:, order].conj().T, _reordered(report, order)


@operation
def svds(
    A: SparseArray,
    k: int = 6,
    *,
    v0: Any = None,
    maxiter: int | None = None,
    tol: float | None = None,
    return_info: bool = False,
) -> Any:
    """The `k` largest singular values, ascending as in SciPy, as `u (m, k)`, `s` and `vh (k, n)`.

    All have first derivatives for `A`. The options are those of `eigsh`, for `A.conj().T @ A` or
    its smaller twin, so values under the root of the dtype's epsilon times the largest are inexact.

    >>> import ndsparse
    >>> svds(ndsparse.diags(jnp.arange(20.0)), 2)[1].round().tolist()
    [18.0, 19.0]
    """
    a, k = _matrix_and_count(A, k, "svds")
    *results, report = _triplets(a, v0, maxiter, tol or None, k=k)
    return _reported(results, report, return_info)
