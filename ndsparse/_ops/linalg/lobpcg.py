"""The largest eigenpairs of a Hermitian operator."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ndsparse._core.staging import staged
from ndsparse._kernels.kernel import accumulator_dtype
from ndsparse._ops.common.operands import array_operand
from ndsparse._ops.products.matmul import matmul

Operator = Callable[[jax.Array], jax.Array]
Result = tuple[jax.Array, jax.Array, jax.Array]


class _State(NamedTuple):
    values: jax.Array
    vectors: jax.Array
    # The operator applied to `vectors`.
    images: jax.Array
    # The part of `vectors` that the previous ones did not span.
    step: jax.Array
    # A lower bound on the norm of the operator.
    norm: jax.Array
    iterations: jax.Array

    @property
    def residuals(self) -> jax.Array:
        return self.images - self.vectors * self.values[None]


def _best_in_span(
    operator: Operator, directions: jax.Array, k: int, iterations: jax.Array
) -> _State:
    """The Rayleigh-Ritz step. The first `k` directions are the current vectors."""
    # Householder QR stays orthonormal when directions vanish or coincide, as on convergence.
    basis = jnp.linalg.qr(directions)[0]
    images = operator(basis)
    if images.shape != basis.shape or images.dtype != basis.dtype:
        raise ValueError(
            f"A maps {basis.dtype}{list(basis.shape)} to {images.dtype}{list(images.shape)}: it "
            "must keep the shape and dtype of a block of columns"
        )
    values, weights = jnp.linalg.eigh(basis.conj().T @ images)
    norm, values, weights = abs(values).max(), values[::-1][:k], weights[:, ::-1][:, :k]
    step = basis[:, k:] @ weights[k:]
    return _State(values, basis @ weights, images @ weights, step, norm, iterations)


def _iterate(operator: Operator, x: jax.Array, m: Any, tol: Any) -> Result:
    n, k = x.shape
    # Rounding errors add up like the root of n. With n itself, any float32 vector of a million
    # elements would pass for converged.
    eps = jnp.finfo(x.dtype).eps
    relative = 10 * (eps * math.sqrt(n) if tol is None else tol * n)

    def unfinished(state: _State) -> jax.Array:
        limit = relative * (abs(state.values) + jnp.linalg.norm(state.images, axis=0))
        if tol is None:
            # An eigenvalue near zero can never meet a relative limit.
            limit = jnp.maximum(limit, 4 * eps * state.norm)
        return (state.iterations < m) & (jnp.linalg.norm(state.residuals, axis=0) > limit).any()

    def improve(state: _State) -> _State:
        directions = jnp.concatenate([state.vectors, state.residuals, state.step], 1)
        return _best_in_span(operator, directions, k, state.iterations + 1)

    with jax.default_matmul_precision("highest"):
        first = _best_in_span(operator, x, k, jnp.zeros((), jnp.int32))
        last = jax.lax.while_loop(unfinished, improve, first)
    return last.values, last.vectors, last.iterations


@staged
def _iterate_on_matrix(a: Any, x: jax.Array, m: Any, tol: Any) -> Result:
    return _iterate(lambda block: matmul(a, block), x, m, tol)


def lobpcg_standard(A: Any, X: Any, m: int = 100, tol: Any = None) -> Result:
    """The `k` largest eigenvalues of a Hermitian operator and their vectors, by LOBPCG.

    It runs on the device, under jit and vmap too. It has no reverse-mode derivative.

    Args:
        A: a sparse or dense matrix `(n, n)`, or a function that applies one to a block of columns.
        X: `(n, k)`, the starting vectors; random ones do.
        m: the most iterations.
        tol: stop once every `|A v - w v|` is at most `10 * n * tol * (|w| + |A v|)`. By default
            it is the dtype's epsilon over `sqrt(n)`, and a residual of rounding errors passes too.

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
    if callable(A):
        return _iterate(A, x.astype(accumulator_dtype(jnp.result_type(x, float))), m, tol)
    a = array_operand(A)
    if a.shape != (len(x), len(x)):
        raise ValueError(f"X of shape {x.shape} needs A of shape {(len(x),) * 2}, got {a.shape}")
    dtype = accumulator_dtype(jnp.result_type(a.dtype, x, float))
    return _iterate_on_matrix(a, x.astype(dtype), m, tol)
