"""Matrices that are known only by their products."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse.linalg

from ndsparse._core.validation import as_shape
from ndsparse._kernels.solvers.callback import from_words
from ndsparse._ops.common import entries
from ndsparse._ops.common.convert import todense
from ndsparse._ops.elementwise import ufuncs
from ndsparse._ops.linalg.systems import power_of_two_above, working_dtype
from ndsparse._ops.products.matmul import matmul
from ndsparse._ops.shape.diagonal import diagonal


@dataclasses.dataclass(frozen=True)
class LinearMap:
    """A JAX function of a block of columns."""

    function: Callable[[jax.Array], jax.Array]
    shape: tuple[int, ...]
    dtype: np.dtype

    def __call__(self, x: jax.Array) -> jax.Array:
        y, expected = self.function(x), (self.shape[0], x.shape[1])
        if y.shape != expected or y.dtype != x.dtype:
            raise ValueError(
                f"A maps {x.dtype}{list(x.shape)} to {y.dtype}{list(y.shape)}: it must keep the "
                f"dtype of a block of columns, and give the shape {expected}"
            )
        return y

    def adjoint(self, y: jax.Array) -> jax.Array:
        # A function need only be linear as a whole, so `linear_transpose` might refuse its steps.
        _, pull = jax.vjp(self, jnp.zeros((self.shape[1], y.shape[1]), y.dtype))
        return pull(y.conj())[0].conj()


def _through_host(product: Callable[[Any], Any], x: jax.Array, rows: int) -> jax.Array:
    """The numbers travel as bits, which a thread without 64-bit mode cannot round."""
    dtype, words = x.dtype, x.view(np.uint32)

    def on_host(words: Any) -> np.ndarray:
        return np.ascontiguousarray(product(np.array(words).view(dtype)), dtype).view(np.uint32)

    result = jax.ShapeDtypeStruct((rows, words.shape[1]), np.uint32)
    return from_words(jax.pure_callback(on_host, result, words, vmap_method="sequential"), dtype)


def as_linear_map(function: Any, shape: Any, dtype: Any) -> LinearMap:
    if isinstance(function, scipy.sparse.linalg.LinearOperator):
        own = working_dtype(*(x for x in (function.dtype, dtype) if x is not None))
        rows, columns = function.shape
        product = lambda _, x: _through_host(function.matmat, x, rows)
        transposed = lambda _, y: _through_host(function.rmatmat, y.conj(), columns).conj()
        linear = functools.partial(jax.custom_derivatives.linear_call, product, transposed, ())
        return LinearMap(linear, function.shape, own)
    if shape is None:
        raise TypeError("pass shape= for the matrix that this function stands for")
    return LinearMap(function, as_shape(shape), working_dtype(float if dtype is None else dtype))


def apply(a: Any, x: jax.Array) -> jax.Array:
    return a(x) if callable(a) else matmul(a, x)


def balanced(a: Any, m: Any) -> tuple[jax.Array, Any, Any]:
    """Units `(n, 1)` for the unknowns, in which the diagonal of `m` is near 1; and both in them."""
    size, dtype = a.shape[0], working_dtype(a.dtype, m.dtype)
    if callable(m):
        probe = jax.random.rademacher(jax.random.key(3), (size, 1)).astype(dtype)
        middle = jnp.full(size, (probe * m(probe)).mean())
    else:
        middle = todense(diagonal(m)) if entries.is_sparse(m) else m.diagonal()
    middle = jax.lax.stop_gradient(middle.astype(dtype).real)[:, None]
    units = jnp.where(middle > 0, 1 / power_of_two_above(jnp.sqrt(middle / 2)), jnp.nan)

    def in_units(x: Any) -> Any:
        if callable(x):
            return LinearMap(lambda block: units * x(units * block), x.shape, dtype)
        return ufuncs.multiply(ufuncs.multiply(x.astype(dtype), units), units.T)

    return units, in_units(a), in_units(m)
