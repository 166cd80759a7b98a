"""PRNG keys as arrays that JAX moves like any other, but that nobody can compute with."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import numpy as np
from jax.extend.random import unsafe_rbg_prng_impl

_ARITHMETIC_METHODS = (
    *("all", "any", "astype", "clip", "conj", "conjugate", "cumsum", "dot"),
    *("max", "mean", "min", "prod", "round", "std", "sum", "var"),
)


def key_kind(remedy: str) -> Any:
    """Equal to one of JAX's own kinds of key, since `jax.export` and Orbax can store no others."""

    class Tag(str):
        """JAX prints the tag of a key's dtype when it refuses one."""

        def __format__(self, _: str) -> str:
            return f"{self!s}, {remedy}"

        def __reduce__(self) -> Any:
            return str, (str(self),)

    return unsafe_rbg_prng_impl._replace(tag=Tag(unsafe_rbg_prng_impl.tag))


def inert_keys(words: jax.Array, kind: Any, refuse: Callable[..., NoReturn]) -> jax.Array:
    """Keys whose arithmetic methods call `refuse`. Nothing made from them has `is_untouched`."""
    keys = jax.random.wrap_key_data(words, impl=kind)
    # NumPy and pickle refuse keys. They get float0, which holds nothing and refuses arithmetic too.
    on_host = np.zeros(keys.shape, jax.dtypes.float0)
    vars(keys).update(
        dict.fromkeys(_ARITHMETIC_METHODS, refuse),
        __array__=lambda *_, **__: on_host,
        __reduce_ex__=on_host.__reduce_ex__,
        is_untouched=True,
    )
    return keys
