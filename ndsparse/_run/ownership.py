"""Copies of NumPy operands.

JAX keeps a NumPy buffer, or reads it after a call has returned, when the user may have changed it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ndsparse import _jax

_WRITABLE = frozenset([np.ndarray, np.memmap])
_MAY_HOLD_WRITABLE = _WRITABLE | {list, tuple, dict}


def _frozen(x: np.ndarray) -> np.ndarray:
    """Nobody can write to `bytes`, so one copy serves all the operations that pass it on."""
    if x.dtype.hasobject or not x.size:
        return x
    owner: Any = x
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return x if type(owner) is bytes else np.ndarray(x.shape, x.dtype, x.tobytes())


def _frozen_within(x: Any) -> Any:
    if (kind := type(x)) in _WRITABLE:
        return _frozen(x)
    if kind is dict:
        return dict(zip(x, map(_frozen_within, x.values()), strict=True))
    if kind in _MAY_HOLD_WRITABLE and not _MAY_HOLD_WRITABLE.isdisjoint(map(type, x)):
        return kind(map(_frozen_within, x))
    return x


def with_own_memory(operands: Sequence[Any]) -> Any:
    """The operands, with copies for NumPy arrays, also for those in lists, tuples and dicts."""
    if _MAY_HOLD_WRITABLE.isdisjoint(map(type, operands)) or not _jax.runs_at_once():
        return operands
    return tuple(map(_frozen_within, operands))
