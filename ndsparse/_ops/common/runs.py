"""Results in which each query yields a run of entries: row gathers, joins and running sums."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _compat
from ndsparse._core.array import SparseArray
from ndsparse._core.bcsr import BCSR
from ndsparse._core.capacity import affordable, choose_capacity
from ndsparse._core.staging import staged
from ndsparse._kernels.kernel import map_batch
from ndsparse._kernels.structure.expand import expand_indptr
from ndsparse._kernels.structure.search import count_preceding
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common.entries import to_bcoo


class Runs(NamedTuple):
    """For each slot `(*batch, nse)` of a result: its query, its source, and whether it is used."""

    owner: jax.Array
    position: jax.Array
    keep: jax.Array


def _bisect_row(indices: jax.Array, indptr: jax.Array, queries: jax.Array) -> Sequence[jax.Array]:
    def halve(_: int, bounds: Any) -> Any:
        low, high = bounds
        middle = low + (high - low) // 2
        before = (low < high) & (indices.at[middle].get(mode="clip") < queries[:, 1])
        return jnp.where(before, middle + 1, low), jnp.where(before, high, middle)

    start, end = indptr[queries[:, 0]], indptr[queries[:, 0] + 1]
    low, _ = jax.lax.fori_loop(0, len(indices).bit_length(), halve, (start, end))
    found = (low < end) & (indices.at[low].get(mode="clip") == queries[:, 1])
    return low, found.astype(low.dtype)


@staged
def find_runs(a: SparseArray, queries: jax.Array) -> Sequence[jax.Array]:
    """The start and length of the entries whose leading coordinates equal each query.

    `queries (*batch, q, k)` lie inside the sparse shape.
    """
    queries, depth = queries.astype(a.indices.dtype), queries.shape[-1]
    if isinstance(a, BCSR) and depth == 1:
        starts = take_entries(a.indptr, queries[..., 0])
        return starts, take_entries(a.indptr, queries[..., 0] + 1) - starts
    if isinstance(a, BCSR) and depth == 2 and a.nse and 0 not in a._sparse_shape:
        indices, indptr, queries = _compat.vary_alike([a.indices, a.indptr, queries])
        return map_batch(_bisect_row, a.n_batch)(indices, indptr, queries)
    indices = to_bcoo(a).indices
    starts = count_preceding(indices, queries, a._sparse_shape)
    successors = queries + (np.arange(depth) == depth - 1)
    return starts, count_preceding(indices, successors, a._sparse_shape) - starts


@staged
def _offsets(counts: jax.Array) -> tuple[jax.Array, jax.Array]:
    edge = [(0, 0)] * (counts.ndim - 1) + [(1, 0)]
    offsets = jnp.pad(jnp.cumsum(counts, -1, counts.dtype), edge)
    # No count is negative, so a total that wraps round passes through a negative value.
    return offsets, jnp.where((offsets < 0).any(-1), jnp.iinfo(counts.dtype).max, offsets[..., -1])


@staged
def _lay_out(starts: jax.Array, offsets: jax.Array, ok: Any, *, nse: int) -> Runs:
    owner = expand_indptr(offsets, nse)
    position = take_entries(starts - offsets[..., :-1], owner) + jnp.arange(nse, dtype=owner.dtype)
    keep = (owner < starts.shape[-1]) & ok
    return Runs(owner, jnp.where(keep, position, jnp.iinfo(owner.dtype).max), keep)


def lay_out_runs(
    starts: Any, counts: Any, nse: int | None, *, bound: int, inputs: int, what: str, ask: str
) -> Runs:
    """Put the runs end to end. `bound` cannot overflow; `inputs` is the size of the operands."""
    offsets, total = _compat.at_trace_time(_offsets, counts)
    limit = jnp.iinfo(total.dtype).max
    if _compat.is_concrete(total) and np.asarray(total).max(initial=0) == limit:
        raise ValueError(f"{what} has more entries than {total.dtype} indices can count")
    remedy = None if affordable(bound * total.size, inputs * total.size) else ask
    nse, ok = choose_capacity(total, nse, bound=bound, what=what, ask=remedy)
    return _compat.at_trace_time(_lay_out, starts, offsets, ok, nse=nse)
