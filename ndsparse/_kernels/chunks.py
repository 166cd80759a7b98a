"""Keeping the temporaries of portable rules small, by taking the entries a chunk at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_SMALLEST_CHUNK = 256


def scan_chunks(
    step: Callable[..., Any], carry: Any, arrays: Sequence[jax.Array], width: int, dense_size: int
) -> Any:
    """Scan over chunks of `arrays`, and join any outputs.

    A temporary of `chunk x width` stays under the size of the operands, which is `dense_size`
    beside the entries.
    """
    nse = len(arrays[0])
    chunk = min(nse, max(_SMALLEST_CHUNK, (dense_size + 2 * nse) // (8 * width)))
    whole = nse - nse % chunk
    chunks = [x[:whole].reshape(whole // chunk, chunk, *x.shape[1:]) for x in arrays]
    carry, outputs = lax.scan(step, carry, chunks)
    if outputs is not None:
        outputs = outputs.reshape(whole, *outputs.shape[2:])
    if whole == nse:
        return carry, outputs
    carry, last = step(carry, [x[whole:] for x in arrays])
    return carry, None if outputs is None else jnp.concatenate([outputs, last])
