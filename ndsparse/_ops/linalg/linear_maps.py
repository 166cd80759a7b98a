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
from ndsparse._ops.linalg.systems import working_dtype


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
