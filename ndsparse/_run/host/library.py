"""The functions that XLA approximates in its own way, which NumPy cannot follow to the last bit.

So XLA computes them, on pieces of one size: a function compiles once, whatever the shapes.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ndsparse import _jax

# Not the functions that XLA expands into formulas, such as `atanh`, whose bits depend on the size
# and on the code around them.
NAMES = frozenset("atan2 cos exp exp2 expm1 log log1p logistic pow rsqrt sin tan tanh".split())  # noqa: SIM905
_PIECE = 2**15


@functools.cache
def _program(primitive: Any, **params: Any) -> Any:
    return jax.jit(functools.partial(primitive.bind, **params))


def evaluate(primitive: Any, operands: Sequence[np.ndarray], params: Any, device: Any) -> Any:
    operands = np.broadcast_arrays(*operands)
    shape, size = operands[0].shape, operands[0].size
    if not size:
        return operands[0]
    pieces = [np.pad(x.ravel(), (0, -size % _PIECE)).reshape(-1, _PIECE) for x in operands]
    with jax.core.eval_context(), jax.disable_jit(False), jax.default_device(device):
        results = list(map(_program(primitive, **params), *pieces))
    return np.concatenate([_jax.to_host(x) for x in results])[:size].reshape(shape)
