"""Refusing integer results that wrap round in JAX's 32 bits, but not in NumPy's 64."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.checks import depending_on, require_unwrapped
from ndsparse._ops.common import entries
from ndsparse._ops.common.fill import after_check
from ndsparse._ops.common.rows import read_extremes
from ndsparse._run import staged

_as_float32 = staged(lambda v: v.astype(np.float32), at_once=True)
_part = staged(lambda a, *, part: part(a), at_once=True)


def is_narrower_than_numpys(result: np.dtype, requested: Any) -> bool:
    """For a sum or product. In a narrow dtype that was asked for, NumPy's wraps round too."""
    is_wide = requested is None or np.dtype(requested).itemsize == 8
    return result.kind in "iu" and result.itemsize < 8 and is_wide


def largest_magnitude(x: Any) -> int:
    """A bound on the cells of a sparse or dense array of integers or booleans."""
    if x.dtype == bool:
        return 1
    parts = jax.tree.leaves([x._base.data, x._base._fill]) if entries.is_sparse(x) else [x]
    if not _jax.is_concrete(parts):
        return max(-int(jnp.iinfo(x.dtype).min), int(jnp.iinfo(x.dtype).max))
    return max(abs(int(end)) for part in parts for end in read_extremes(part))


def in_float32(x: Any) -> Any:
    if not entries.is_sparse(x):
        return _as_float32(x)
    return x._wrap(x._buffers.map_values(_as_float32), x._sparse_shape)


def _fill_if_read(a: SparseArray) -> jax.Array:
    cells = math.prod(a._sparse_shape)
    is_read = cells > a.nse or entries.stored_mask(a).sum(-1) < cells
    return jnp.where(is_read, a.fill_value, 0)


def unless_wrapped(result: Any, bound: int, estimate: Callable[[], Any], what: str) -> Any:
    """An integer `result`, tied to a check that it did not wrap round.

    Args:
        result: a sparse or dense array.
        bound: on the magnitude of the true result. If that fits, nothing is checked.
        estimate: does the same work in float32, which gives the same pattern.
        what: the result, for the message.
    """
    if bound <= jnp.iinfo(result.dtype).max:
        return result
    rough = estimate()
    if not entries.is_sparse(result):
        return depending_on(require_unwrapped(result, rough, what), result)

    def require_for(part: Callable[[SparseArray], jax.Array]) -> Any:
        exact, close = (_part(x, part=part) for x in (result, rough))
        return require_unwrapped(exact, close, what)

    ok = require_for(entries.clean_data)
    if result._fill is None:
        return after_check(ok, result)
    ok &= require_for(_fill_if_read)
    return after_check(ok, result._replace(fill=depending_on(ok, result._fill)))


def product_unless_wrapped(multiply: Callable[..., Any], *factors: Any, dtype: Any = None) -> Any:
    """`multiply(*factors)`, a sum of products. `dtype` is the one asked for, if any.

    Without 64-bit mode, 32-bit operands may well have been 64-bit ones in NumPy.
    """
    result = multiply(*factors)
    if dtype is not None or result.dtype not in (np.int32, np.uint32) or jax.enable_x64.value:
        return result
    only_entries = entries.is_sparse(factors[0]) and factors[0]._fill is None
    terms = factors[0].data.size if only_entries else factors[0].size
    bound = terms * math.prod(map(largest_magnitude, factors))
    estimate = lambda: multiply(*map(in_float32, factors))
    return unless_wrapped(result, bound, estimate, "an integer product")
