"""Results in which each query yields a run of entries: row gathers, joins and running sums."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.bcsr import BCSR
from ndsparse._core.capacity import affordable, choose_capacity, largest
from ndsparse._core.checks import depending_on
from ndsparse._kernels.structure.runs import Runs, Slots
from ndsparse._kernels.structure.search import count_preceding, find_cells
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common.entries import to_bcoo
from ndsparse._run import staged


@staged
def find_runs(a: SparseArray, queries: jax.Array) -> Sequence[jax.Array]:
    """The start and length of the entries whose leading coordinates equal each query.

    `queries (*batch, q, k)` lie inside the sparse shape.
    """
    queries, depth = queries.astype(a.indices.dtype), queries.shape[-1]
    if isinstance(a, BCSR) and depth == 1:
        starts = take_entries(a.indptr, queries[..., 0])
        return starts, take_entries(a.indptr, queries[..., 0] + 1) - starts
    if isinstance(a, BCSR) and depth == 2:
        found = find_cells(a.indices, a.indptr, queries)
        return found, (found < a.nse).astype(found.dtype)
    indices = to_bcoo(a).indices
    starts = count_preceding(indices, queries, a._sparse_shape)
    if depth == a.n_sparse and a.nse:
        is_there = (starts < a.nse) & (take_entries(indices, starts) == queries).all(-1)
        return starts, is_there.astype(starts.dtype)
    successors = queries.at[..., -1].add(1)
    return starts, count_preceding(indices, successors, a._sparse_shape) - starts


def require_countable(total: Any, what: str) -> None:
    if _jax.is_concrete(total) and largest(total) == np.iinfo(total.dtype).max:
        raise ValueError(f"{what} has more entries than {total.dtype} indices can count")


def capacity_for_runs(
    total: Any, nse: int | None, *, bound: int, inputs: int, what: str, ask: str
) -> tuple[int, Any]:
    """`choose_capacity` for `total` entries.

    `inputs` is the size of the operands. If `bound` dwarfs that, a traced result needs `nse`.
    """
    require_countable(total, what)
    remedy = None if affordable(bound * total.size, inputs * total.size) else ask
    return choose_capacity(total, nse, bound=bound, what=what, ask=remedy)


def checked_slots(runs: Runs, ok: Any, nse: int) -> Slots:
    """The slots of a result whose capacity `capacity_for_runs` chose, tied to its check."""
    return runs._replace(total=depending_on(ok, runs.total)).slots(nse)
