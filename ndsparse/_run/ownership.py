"""Copies of NumPy operands.

JAX keeps a NumPy buffer, or reads it after a call has returned, when the user may have changed it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ndsparse import _jax

_WRITABLE = frozenset([np.ndarray, np.memmap])
_MAY_HOLD_WRITABLE = _WRITABLE | {list, tuple, dict}


def _frozen(x: Any) -> Any:
    """Nobody can write to `bytes`, so one copy serves all the operations that pass it on."""
    if type(x) not in _WRITABLE or x.dtype.hasobject or not x.size:
        return x
    owner = x
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return x if type(owner) is bytes else np.ndarray(x.shape, x.dtype, x.tobytes())


def _frozen_within(x: Any) -> Any:
    if type(x) is dict:
        return {name: _frozen_within(item) for name, item in x.items()}
    if type(x) in (list, tuple) and not _MAY_HOLD_WRITABLE.isdisjoint(map(type, x)):
        return type(x)(map(_frozen_within, x))
    return _frozen(x)


def with_own_memory(operands: Sequence[Any]) -> Any:
    """The operands, with copies for NumPy arrays, also for those in lists, tuples and dicts."""
    if _MAY_HOLD_WRITABLE.isdisjoint(map(type, operands)) or not _jax.runs_at_once():
        return operands
    return tuple(map(_frozen_within, operands))
