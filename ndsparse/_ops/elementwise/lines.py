"""A function of a sparse array and a broadcast one, such as `A >= A.max(1, keepdims=True)`.

Each cell of the broadcast array stands for a whole line of the result. Where the other array is
absent, that line is constant, and needs no entries if the constant is the result's fill value.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.canonical import along_entries
from ndsparse._core.capacity import ReportedCapacity, affordable
from ndsparse._ops.common.convert import fromdense, todense
from ndsparse._ops.common.split import with_index_dtype
from ndsparse._ops.shape.broadcast import with_sparse_shape
from ndsparse._run import staged


def broadcast_operand(arrays: Sequence[SparseArray], extents: tuple[int, ...]) -> int | None:
    """The position of the one array of two that is broadcast, if a table of its cells is small."""
    narrow = [i for i, x in enumerate(arrays) if x._sparse_shape != extents]
    if len(arrays) != 2 or len(narrow) != 1 or arrays[0].n_dense or 0 in extents:
        return None
    cells = math.prod(arrays[narrow[0]]._sparse_shape)
    return narrow[0] if affordable(cells, arrays[0].nse + arrays[1].nse) else None


@staged
def _compare_lines(
    arrays: Sequence[SparseArray], *, function: Callable[..., Any], narrow: int, fills: bool
) -> tuple[jax.Array, Any]:
    """Which lines differ from the fill value of the result, and that value."""
    lines = arrays[narrow]
    absent = [jnp.broadcast_to(x.fill_value, x._batch_shape) for x in arrays]
    operands = [along_entries(x, lines.ndim) for x in absent]
    operands[narrow] = todense(lines)
    constants = function(*operands)
    if not fills:
        return constants != 0, None
    fill = function(*absent)
    if constants.dtype == bool:
        fill = constants.mean(tuple(range(lines.n_batch, lines.ndim)), "float32") > 0.5
    return constants != along_entries(fill, lines.ndim), fill


def lines_to_store(
    arrays: Sequence[SparseArray],
    function: Callable[..., Any],
    narrow: int,
    fills: bool,
    nse: int | None,
) -> tuple[SparseArray, Any]:
    """An array with an entry at each cell of those lines, and the fill value of the result."""
    full, lines = arrays[1 - narrow], arrays[narrow]
    differ, fill = _compare_lines(arrays, function=function, narrow=narrow, fills=fills)
    length = math.prod(full._sparse_shape) // math.prod(lines._sparse_shape)
    # With room for no line at all, the count could not be checked.
    count = None if nse is None or _jax.is_concrete(differ) else nse // length + 1
    if isinstance(nse, ReportedCapacity) and count:
        needed = differ.sum(range(full.n_batch, differ.ndim), full.indices.dtype)
        most = jnp.iinfo(needed.dtype).max
        nse.holds(jnp.where(needed > most // length, most, needed * min(length, most)), most)
        count = ReportedCapacity(count)
    stored = with_index_dtype(
        fromdense(differ, nse=count, n_batch=full.n_batch), full.indices.dtype
    )
    return with_sparse_shape(stored, full._sparse_shape), fill
