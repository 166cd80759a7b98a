"""A few eigenpairs or singular triplets of a large matrix, on the device."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse import _jax
from ndsparse._core.operation import operation
from ndsparse._ops.common.operands import array_operand
from ndsparse._ops.linalg import tolerances
from ndsparse._ops.linalg.eigen_derivatives import with_derivatives
from ndsparse._ops.linalg.factors import Factors
from ndsparse._ops.linalg.lanczos import improved_start
from ndsparse._ops.linalg.linear_maps import apply, as_linear_map, balanced
from ndsparse._ops.linalg.lobpcg import (
    Convergence,
    Pairs,
    Problem,
    iterate,
    lengths,
    orthonormal,
    starting_block,
)
from ndsparse._ops.linalg.multigrid import Multigrid
from ndsparse._ops.linalg.shift_invert import nearest_pairs
from ndsparse._ops.linalg.systems import unless_failed, working_dtype
from ndsparse._ops.products.matmul import matmul
from ndsparse._run import staged

_MOST_ITERATIONS = 2000
# In typical rows.
_HEAVY_ROW = 16
_UNFINISHED = (
    "did not converge. It must be finite, and Hermitian for eigenpairs, with M positive definite. "
    "Allow more iterations, use float64 if its entries differ widely in size, use eigsh(sigma=) "
    "for small eigenvalues, or pass return_info=True to see how far it got"
)


def _as_operator(x: Any) -> Any:
    if isinstance(x, Factors):
        # A preconditioner need not be accurate.
        return functools.partial(x.solve, check=False)
    return x if x is None or callable(x) else functools.partial(matmul, x)


def _run(function: Any, *operands: Any, **options: Any) -> Any:
    """An operand that is a function has no lasting identity, so each such call compiles once."""
    if not any(callable(x) and not isinstance(x, Factors | Multigrid) for x in operands):
        return function(*operands, **options)
    whole = lambda: function.__wrapped__(*operands, **options)
    program, shapes = jax.make_jaxpr(whole, return_shape=True)()
    # As arguments, the arrays that it closes over are not copied into the program.
    jaxpr, constants = _jax.open_jaxpr(program)
    results = staged(lambda constants: jax.core.eval_jaxpr(jaxpr, constants))(list(constants))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


@staged
@jax.default_matmul_precision("highest")
def _outer_pairs(
    a: Any,
    m: Any,
    preconditioner: Any,
    start: jax.Array,
    maxiter: Any,
    tol: Any,
    *,
    k: int,
    which: str,
    lobpcg_only: bool,
) -> Any:
    """The pairs at an end of the spectrum, leading first, and the report."""
    if callable(a):
        sizes = tolerances.magnitudes_by_probing(a, len(start), start.dtype)
    else:
        sizes = tolerances.magnitudes_of(a, start.dtype)
    sign = -1 if which == "SA" else 1
    relative = tolerances.relative_tolerance(len(start), start.dtype, tol)
    unit = sign * sizes.unit
    product = lambda x: apply(a, x) / unit
    mass = None if m is None else functools.partial(apply, m)

    def accepts(pairs: Pairs, residuals: jax.Array) -> jax.Array:
        wanted = pairs.vectors[:, :k], residuals[:, :k]
        passes = tolerances.accepts_eigenpairs(sizes, pairs.values, *wanted, relative)
        return passes & (relative > 0)

    problem = Problem(product, k, maxiter, accepts, which == "LM", _as_operator(preconditioner))
    problem, spent = problem._replace(harmless=4 * sizes.typical_row, mass=mass), 0
    cycles = maxiter
    if preconditioner is None and which != "LM":
        # Heavy rows at the other end of the spectrum, such as penalties and hubs, are damped.
        damping = 1 / jnp.maximum(-sign * sizes.diagonal / sizes.typical_row, 1)
        problem = problem._replace(preconditioner=functools.partial(jnp.multiply, damping))
        start = damping * start
        # Lanczos cannot damp them, and would crawl.
        cycles = jnp.where(damping.min() < 1 / _HEAVY_ROW, 0, maxiter)
    if not lobpcg_only:
        start, spent = improved_start(problem._replace(most_iterations=cycles), start, relative)
    pairs, accepted, count = iterate(problem, start, spent)
    values, vectors = pairs.values[:k], pairs.vectors[:, :k]
    accepted |= tolerances.is_near_enough(values, pairs.own_residuals[:, :k], sizes.rows.max())
    # A fresh product sheds the iteration's rounding, but magnifies the noise in a huge row.
    images = jax.lax.stop_gradient(product(vectors))
    weighted = pairs.right[:, :k]
    quotients = (vectors.conj() * images).real.sum(0) / (vectors.conj() * weighted).real.sum(0)
    blur = tolerances.blur(values, sizes.met_by(vectors))
    allowed = jnp.minimum(blur, tolerances.blur(values, sizes.typical_row))
    values = jnp.where(abs(quotients - values) <= allowed, quotients, values)
    report = Convergence(accepted, lengths(images - weighted * values[None]) * sizes.unit, count)
    values, vectors = with_derivatives(product, values, vectors, blur, mass)
    return values * unit, vectors, report


def lobpcg_standard(
    A: Any,
    X: Any,
    m: int = 100,
    tol: Any = None,
    *,
    M: Any = None,
    return_info: bool = False,
) -> Any:
    """The `k` largest eigenvalues of a Hermitian operator and their vectors, by LOBPCG.

    It runs on the device, under jit and vmap too. It has first derivatives for `A`.

    Args:
        A: a sparse or dense matrix `(n, n)`, or a function that applies one to a block of columns.
        X: `(n, k)`, the starting vectors; random ones do. Noise is added, as to `v0` in `eigsh`.
        m: the most iterations.
        tol: stop once every `|A v - w v|` is at most `20 * n * tol * |w|`, or is rounding error.
            The default is that of `eigsh`. Zero asks for exactly `m` steps from `X` itself, and
            for their result, converged or not.
        M: a preconditioner for the residuals: a matrix, `Factors`, or a function of a block.
        return_info: also return a `Convergence`. Without it, a failure to converge raises.

    Returns:
        The eigenvalues `(k,)`, descending; orthonormal vectors `(n, k)`; and the number of
        iterations.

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
    a = as_linear_map(a, (len(x), len(x)), dtype) if callable(a) else a
    preconditioner = M if M is None or callable(M) else array_operand(M)
    (size, k), counts_steps = x.shape, tol is not None and tol == 0
    start = starting_block(size, k, dtype, x)
    if tol is not None:
        start = start.at[:, :k].set(jnp.where(counts_steps, x, start[:, :k]).astype(dtype))
        tol = 20 * size * tol
    values, vectors, report = _run(
        _outer_pairs, a, None, preconditioner, start, m, tol, k=k, which="LA", lobpcg_only=True
    )
    if return_info:
        return values, vectors, report.iterations, report
    report = report._replace(converged=report.converged | counts_steps)
    return *_reported((values, vectors), report, False), report.iterations


def _reordered(report: Convergence, order: Any) -> Convergence:
    return report._replace(converged=report.converged[order], residuals=report.residuals[order])


def _reported(results: Any, report: Convergence, return_info: bool) -> Any:
    if return_info:
        return *results, report
    return tuple(unless_failed(~report.converged.all(), x, _UNFINISHED) for x in results)


def _matrix_and_count(A: Any, k: int, shape: Any, dtype: Any, what: str) -> tuple[Any, int]:
    if not callable(A) and (shape is not None or dtype is not None):
        raise ValueError("shape and dtype describe a function: leave them out for a matrix")
    a = as_linear_map(A, shape, dtype) if callable(A) else array_operand(A)
    if len(a.shape) != 2:
        raise ValueError(f"{what} takes one matrix, got shape {a.shape}: use vmap for a batch")
    if not 0 < operator.index(k) <= min(a.shape):
        raise ValueError(f"k must be from 1 to {min(a.shape)} for shape {a.shape}, got {k}")
    return a, operator.index(k)


@operation
def eigsh(
    A: Any,
    k: int = 6,
    *,
    M: Any = None,
    which: str = "LM",
    sigma: Any = None,
    v0: Any = None,
    maxiter: int | None = None,
    tol: float | None = None,
    preconditioner: Any = None,
    shape: tuple[int, int] | None = None,
    dtype: Any = None,
    return_info: bool = False,
) -> Any:
    """`k` eigenvalues of a Hermitian matrix, ascending, and their vectors `(n, k)`.

    Both have first derivatives for `A` and `M`, along changes that keep them Hermitian.

    Args:
        A: a real symmetric or complex Hermitian matrix; or an operator, which is a linear JAX
            function of a block of columns, or SciPy's `LinearOperator`.
        k: how many pairs to find.
        M: a Hermitian positive definite matrix or operator, to solve `A v = w M v`. The vectors
            are then orthonormal in its inner product.
        which: "LA" for the largest, "SA" for the smallest, "LM" and "SM" for those of largest and
            smallest magnitude.
        sigma: find those nearest to this number instead, through the factors of `A - sigma * M`.
            It may be an eigenvalue itself.
        v0: starting vectors, `(n,)` or `(n, k)`. Noise is added, so that they hide no eigenvalue.
        maxiter: the most iterations; 2,000 by default.
        tol: a residual on `A` passes at this share of its eigenvalue, by default `10 * sqrt(n)`
            epsilons, or at the rounding error of the entries that its vector meets.
        preconditioner: for "SA", something near the inverse of `A`, such as `ic0(A)`.
        shape: of the matrix that a function stands for.
        dtype: of that matrix; by default JAX's float.
        return_info: also return a `Convergence`. Without it, a failure to converge raises.

    >>> import ndsparse
    >>> eigsh(ndsparse.diags(jnp.arange(20.0)), 2, sigma=7.4)[0].round().tolist()
    [7.0, 8.0]
    """
    a, k = _matrix_and_count(A, k, shape, dtype, "eigsh")
    if a.shape[0] != a.shape[1]:
        raise ValueError(f"A must be square, got shape {a.shape}: use svds")
    if which not in ("LA", "SA", "LM", "SM") or (sigma is not None and which != "LM"):
        raise ValueError(
            f"which must be 'LA', 'SA', 'LM' or 'SM', and with sigma 'LM'; got {which!r}"
        )
    maxiter, tol = _MOST_ITERATIONS if maxiter is None else maxiter, tol or None
    is_shifted = sigma is not None or which == "SM"
    if is_shifted and (callable(a) or callable(M)):
        raise TypeError("a shift needs a matrix to factorise: for an operator, use which='SA'")
    pencil: Any = a, None
    if M is not None:
        m = as_linear_map(M, a.shape, a.dtype) if callable(M) else array_operand(M)
        if m.shape != a.shape:
            raise ValueError(f"M must have the shape of A, {a.shape}, got {m.shape}")
        units, *pencil = balanced(a, m)
        v0 = None if v0 is None else jnp.asarray(v0).reshape(len(units), -1) / units
        if (given := _as_operator(preconditioner)) is not None:
            preconditioner = lambda x: given(x / units) / units
    if is_shifted:
        found = nearest_pairs(
            pencil[0], pencil[1], 0.0 if sigma is None else sigma, v0, maxiter, tol, k
        )
    else:
        start = starting_block(a.shape[0], k, working_dtype(pencil[0].dtype), v0)
        options = {"k": k, "which": which, "lobpcg_only": preconditioner is not None}
        found = _run(_outer_pairs, *pencil, preconditioner, start, maxiter, tol, **options)
    values, vectors, report = _ascending(*found)
    if M is not None:
        vectors = vectors * units
        residuals = jax.lax.stop_gradient(apply(a, vectors) - apply(m, vectors) * values[None])
        report = report._replace(residuals=lengths(residuals))
    return _reported((values, vectors), report, return_info)


@staged
def _ascending(values: jax.Array, vectors: jax.Array, report: Convergence) -> Any:
    order = jnp.argsort(jax.lax.stop_gradient(values))
    return values[order], vectors[:, order], _reordered(report, order)


@staged
@jax.default_matmul_precision("highest")
def _triplets(a: Any, v0: Any, maxiter: Any, tol: Any, *, k: int) -> Any:
    """Through the eigenpairs of the smaller of the two Gram matrices."""
    is_wide, dtype = a.shape[0] < a.shape[1], working_dtype(a.dtype)
    if callable(a):
        sizes = tolerances.magnitudes_by_probing(a if is_wide else a.adjoint, max(a.shape), dtype)
        direct, adjoint = (lambda x: a(x) / sizes.unit), (lambda x: a.adjoint(x) / sizes.unit)
    else:
        sizes = tolerances.magnitudes_of(a.T if is_wide else a, dtype)
        direct = lambda x: matmul(a, x) / sizes.unit
        adjoint = lambda x: matmul(a.T, x.conj()).conj() / sizes.unit
    forward, back = (adjoint, direct) if is_wide else (direct, adjoint)
    gram = lambda x: back(forward(x))
    relative = tolerances.relative_tolerance(min(a.shape), dtype, tol)

    def accepts(pairs: Pairs, residuals: jax.Array) -> jax.Array:
        wanted = pairs.vectors[:, :k], residuals[:, :k]
        return tolerances.accepts_singular_vectors(sizes, pairs.values, *wanted, relative)

    problem, start = Problem(gram, k, maxiter, accepts), starting_block(min(a.shape), k, dtype, v0)
    pairs, accepted, count = iterate(problem, *improved_start(problem, start, relative))
    squares, short = pairs.values[:k], pairs.vectors[:, :k]
    norm = jnp.sqrt(abs(squares)) * jnp.sqrt(abs(squares[0]))
    accepted |= tolerances.is_near_enough(squares, pairs.own_residuals[:, :k], norm)
    # Taking the images in turn frees each from the rounding errors of the larger ones.
    images = jax.lax.stop_gradient(forward(short))
    long = orthonormal(images)
    values = lengths(images - long @ jnp.triu(long.conj().T @ images, 1))
    residuals = lengths(jax.lax.stop_gradient(back(long)) - short * values[None])
    report = Convergence(accepted, residuals * sizes.unit, count)

    noise = tolerances.blur(values, lengths(sizes.times(abs(short))))
    moving_squares, short = with_derivatives(gram, squares, short, noise * (2 * values + noise))
    inverses = jnp.where(values > noise, 1 / values, 0)
    moves = (moving_squares - squares) * inverses / 2
    moving_images = forward(short)
    moving_images -= jax.lax.stop_gradient(moving_images)
    long += (moving_images - long * moves[None]) * inverses[None]
    order = jnp.argsort(values)
    u, v = (short, long) if is_wide else (long, short)
    values = (values + moves) * sizes.unit
    return u[:, order], values[order], v[:, order].conj().T, _reordered(report, order)


@operation
def svds(
    A: Any,
    k: int = 6,
    *,
    v0: Any = None,
    maxiter: int | None = None,
    tol: float | None = None,
    shape: tuple[int, int] | None = None,
    dtype: Any = None,
    return_info: bool = False,
) -> Any:
    """The `k` largest singular values, ascending as in SciPy, as `u (m, k)`, `s` and `vh (k, n)`.

    All have first derivatives for `A`. The options are those of `eigsh`, for `A.conj().T @ A` or
    its smaller twin.

    >>> import ndsparse
    >>> svds(ndsparse.diags(jnp.arange(20.0)), 2)[1].round().tolist()
    [18.0, 19.0]
    """
    a, k = _matrix_and_count(A, k, shape, dtype, "svds")
    maxiter = _MOST_ITERATIONS if maxiter is None else maxiter
    *results, report = _run(_triplets, a, v0, maxiter, tol or None, k=k)
    return _reported(results, report, return_info)
