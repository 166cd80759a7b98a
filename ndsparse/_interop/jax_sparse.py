"""From `jax.experimental.sparse`. The buffers are reused, and may be traced."""

from typing import Any

import jax.numpy as jnp

from ndsparse._core.bcoo import BCOO
from ndsparse._core.bcsr import BCSR
from ndsparse._interop.optional import is_instance
from ndsparse._run import staged

_MODULE = "jax.experimental.sparse"


def from_jax_sparse(x: Any) -> Any:
    # Its flags for sorted and unique indices are not passed on: nothing there enforces them.
    if is_instance(x, _MODULE, "BCOO"):
        return BCOO((x.data, x.indices), shape=x.shape)
    if is_instance(x, _MODULE, "BCSR") or is_instance(x, _MODULE, "CSR"):
        return BCSR((x.data, x.indices, x.indptr), shape=x.shape)
    if is_instance(x, _MODULE, "CSC"):
        return BCSR((x.data, x.indices, x.indptr), shape=x.shape[::-1]).T
    if is_instance(x, _MODULE, "COO"):
        indices = staged(jnp.stack, compile=False)([x.row, x.col], axis=-1)
        return BCOO((x.data, indices), shape=x.shape)
    return NotImplemented
