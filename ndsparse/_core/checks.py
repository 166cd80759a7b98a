"""Checks that raise at once on concrete values, and when the program runs on traced ones.

A check returns a flag `ok`: `True` if it has passed already, and otherwise a traced boolean whose
computation raises on failure. The compiler drops what nothing depends on, so the caller must tie
its result to the flag with `depending_on`. Flags combine with `&`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _compat
from ndsparse._kernels.check import within_limit


def require(holds: Any, message: str) -> Any:
    """The flag of a check that every element of `holds` is true."""
    if not _compat.is_concrete(holds):
        return within_limit((~holds).astype(np.int32), 0, message)
    if not np.all(np.asarray(holds)):
        raise ValueError(message)
    return True


def depending_on(ok: Any, x: Any) -> jax.Array:
    """`x`, tied to a check."""
    return x if ok is True else jnp.where(ok, x, np.zeros((), x.dtype))
