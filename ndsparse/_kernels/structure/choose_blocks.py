"""Finding chosen blocks of a block-diagonal matrix, and checking that they fit their capacities."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ndsparse import _jax
from ndsparse._kernels import native
from ndsparse._kernels.check import Limit, within_limits
from ndsparse._kernels.derived import DerivedKernel
from ndsparse._kernels.kernel import Spec
from ndsparse._kernels.structure.coordinates import is_native_index
from ndsparse._kernels.structure.runs import Runs
from ndsparse._kernels.structure.take import take_entries

# The GPU handler is one thread block.
_MOST_IDS = 2048


def end_to_end(starts: jax.Array, lengths: jax.Array) -> Runs:
    """`Runs.of` for a vector of lengths whose sum is known to fit."""
    offsets = jnp.cumsum(jnp.pad(lengths, (1, 0)), dtype=lengths.dtype)
    return Runs(starts, offsets, offsets[-1])


def _saturating_sum(lengths: jax.Array) -> jax.Array:
    """The sum of non-negative integers, which stops at their largest value rather than wrap."""
    largest = np.asarray(jnp.iinfo(lengths.dtype).max, lengths.dtype)
    add = lambda a, b: a + jnp.minimum(b, largest - a)
    return lax.reduce(lengths, np.zeros((), lengths.dtype), add, (0,))


def _by_gathers(
    ids: jax.Array,
    where: jax.Array,
    rows: jax.Array,
    columns: jax.Array,
    indptr: jax.Array,
    *,
    capacities: Sequence[int],
    messages: Sequence[str],
) -> Sequence[jax.Array]:
    count = len(rows) - 1
    ids = jnp.where(ids < 0, ids + count, ids)
    is_chosen = where & (ids >= 0) & (ids < count)
    # A block that is left out starts and ends at zero.
    first = jnp.where(is_chosen, ids, 0).astype(rows.dtype)
    ends = first, first + is_chosen.astype(rows.dtype)
    spans = [[take_entries(starts, end) for end in ends] for starts in (rows, columns)]
    spans.append([take_entries(indptr, end) for end in spans[0]])
    lengths = [end - start for start, end in spans]
    if capacities:
        counts = (where & ~is_chosen).sum(dtype=rows.dtype), *map(_saturating_sum, lengths)
        ok = within_limits(list(map(Limit, counts, (0, *capacities), messages)))
        lengths = [jnp.where(ok, x, 0) for x in lengths]
    runs = map(end_to_end, (start for start, _ in spans), lengths)
    return [x for starts, offsets, _ in runs for x in (starts, offsets)]


def _result_types(ids: Spec, where: Spec, rows: Spec, *_: Spec, **__: Any) -> list[Spec]:
    return [Spec(ids.shape, rows.dtype), Spec((ids.shape[0] + 1,), rows.dtype)] * 3


def _call_handler(platform: str, results: Sequence[Spec], *operands: Any, **params: Any) -> Any:
    totals = Spec((32,), np.uint8)
    limits = {"capacities": params["capacities"], "messages": "\n".join(params["messages"])}
    return native.call("choose_blocks", [totals, *results], *operands, **limits)[1:]


def _fits(platform: str, ids: jax.Array, where: Any, rows: jax.Array, *_: Any, **__: Any) -> bool:
    return len(ids) <= _MOST_IDS and is_native_index(ids) and is_native_index(rows)


class _Choose(DerivedKernel):
    """It has no batch axes: under vmap, it gives way to its definition."""

    def _batch(self, operands: Any, axes: Any, /, **params: Any) -> Any:
        limits = {name: params[name] for name in ("capacities", "messages")}
        results = jax.vmap(lambda *x: _by_gathers(*x, **limits), tuple(axes))(*operands)
        return results, [0] * len(results)


_choose = _Choose("choose_blocks", _by_gathers, _result_types, _call_handler, fits=_fits)


def choose_blocks(
    ids: jax.Array,
    where: jax.Array,
    boundaries: Sequence[jax.Array],
    capacities: tuple[int, ...],
    messages: tuple[str, ...],
) -> list[Runs]:
    """The runs of rows, of columns and of entries of the blocks `ids`; empty unless `where`.

    Args:
        ids: a vector, in which negative numbers count from the end.
        where: a boolean for each id.
        boundaries: the first row of each block and one past the last, the same for columns, and
            the `indptr` of the matrix.
        capacities: the most rows, columns and entries. If empty, nothing is checked.
        messages: the errors for ids out of range and for each capacity, as in a `Limit`.
    """
    operands = ids, where, *boundaries
    # Shards must agree on whether to raise, which takes a collective.
    if capacities and not any(map(_jax.axes_that_may_vary, operands)):
        found = _choose(*operands, n_batch=0, capacities=capacities, messages=messages)
    else:
        found = _by_gathers(*operands, capacities=capacities, messages=messages)
    pairs = zip(found[::2], found[1::2], strict=True)
    return [Runs(starts, offsets, offsets[-1]) for starts, offsets in pairs]
