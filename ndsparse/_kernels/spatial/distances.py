"""Distances that every back end rounds alike, so that all of them find the same neighbours."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp


def sum_of_products(pairs: Iterable[tuple[Any, Any]]) -> jax.Array:
    """From first to last. The minimum keeps the compiler from fusing a product with its sum."""
    products = (a * b for a, b in pairs)
    return functools.reduce(
        operator.add, (jnp.minimum(x, jnp.finfo(x.dtype).max) for x in products)
    )


def sum_of_squares(terms: Iterable[jax.Array]) -> jax.Array:
    return sum_of_products((x, x) for x in terms)
