"""The product of a few entries with a large array, at the cost of the rows that they meet.

The general kernels pass over every row and column of the large one. Here the terms are listed,
sorted and summed instead, in room for a small multiple of the result.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import coo
from ndsparse._core.bcsr import BCSR
from ndsparse._core.capacity import ReportedCapacity, as_capacity, largest
from ndsparse._kernels.check import most_of_all
from ndsparse._kernels.kernel import accumulator_dtype
from ndsparse._kernels.structure.fused import sum_groups
from ndsparse._kernels.structure.runs import Runs
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import by_kind
from ndsparse._ops.common.resize import fit, structure_of
from ndsparse._ops.common.runs import find_runs
from ndsparse._ops.products.dtypes import kernel_dtype
from ndsparse._ops.products.labels import Labels
from ndsparse._ops.shape.reshape import with_rank
from ndsparse._run import staged

# Sorting a term takes as long as the general kernels spend on this many rows or columns.
_LINES_PER_TERM = 16
# While tracing, the room for terms that a program holds ready, as multiples of `nse`.
_ROOMS = (1, 8)

AllLabels = tuple[Labels, Labels, Labels]


def _affordable_terms(a: SparseArray, b: SparseArray, labels: AllLabels) -> int:
    """Zero unless the leading sparse axes of `b` are summed against `a`, which has few entries."""
    (batch, own, _), (their_batch, theirs, _) = by_kind(a, labels[0]), by_kind(b, labels[1])
    inner, out = [label for label in theirs if label in own], labels[2]
    free = {*own, *theirs} - {*inner}
    is_plain = not (a.n_dense or b.n_dense) and a._fill is None and b._fill is None
    is_aligned = (
        their_batch in ((), batch) and out[: len(batch)] == batch and {*out[len(batch) :]} == free
    )
    if not (is_plain and is_aligned and inner and free and list(theirs[: len(inner)]) == inner):
        return 0
    if any(a.shape[labels[0].index(x)] != b.shape[labels[1].index(x)] for x in inner):
        return 0
    rows, columns = map(math.prod, (b._sparse_shape[: len(inner)], b._sparse_shape[len(inner) :]))
    lines = min(rows, 8 * b.nse) + min(columns, 8 * b.nse) + (0 if isinstance(b, BCSR) else b.nse)
    return lines // _LINES_PER_TERM if 0 < a.nse <= lines // _LINES_PER_TERM and b.nse else 0


@staged
def _rows_met(a: SparseArray, b: SparseArray, *, labels: AllLabels) -> Runs:
    own, theirs = labels[0][a.n_batch :], labels[1][-b.n_sparse :]
    columns = dict(zip(own, entries.coordinates(a), strict=True))
    queries = jnp.stack([columns[label] for label in theirs if label in own], -1)
    starts, lengths = find_runs(with_rank(b, b.ndim + a.n_batch - b.n_batch), queries)
    return Runs.of(starts, jnp.where(entries.stored_mask(a), lengths, 0))


@staged
def _sum_terms(
    a: SparseArray, b: SparseArray, runs: Runs, *, labels: AllLabels, room: int, dtype: Any
) -> SparseArray:
    own, theirs, out = labels[0][a.n_batch :], labels[1][-b.n_sparse :], labels[2][a.n_batch :]
    b, slots = with_rank(b, b.ndim + a.n_batch - b.n_batch), runs.slots(room)
    of_a = take_entries(entries.to_bcoo(a).indices, slots.run)
    of_b = take_entries(b.indices[..., None] if isinstance(b, BCSR) else b.indices, slots.position)
    columns = dict(zip(own, jnp.unstack(of_a, axis=-1), strict=True))
    columns |= zip(theirs[::-1], jnp.unstack(of_b, axis=-1)[::-1], strict=False)
    sizes = dict(zip((*own, *theirs), (*a._sparse_shape, *b._sparse_shape), strict=True))
    extents = tuple(sizes[label] for label in out)
    listed = entries.pack([columns[label] for label in out], slots.used, extents)
    dtype = dtype or jnp.result_type(a.dtype, b.dtype)
    wide = accumulator_dtype(kernel_dtype(jnp.result_type(a.dtype, b.dtype, dtype)))
    factors = (
        take_entries(a.data, jnp.where(slots.used, slots.run, a.nse)),
        take_entries(b.data, slots.position),
    )
    terms = factors[0].astype(wide) * factors[1].astype(wide)
    axes = tuple(range(len(out)))
    indices, sums = sum_groups(listed, terms, extents=extents, axes=axes, n_keys=len(axes))
    return coo(sums.astype(dtype), indices, extents)


def multiply_if_few(
    a: SparseArray,
    b: SparseArray,
    labels: AllLabels,
    dtype: Any,
    nse: int | None,
    otherwise: Callable[[], SparseArray],
) -> SparseArray:
    """The product, which `otherwise` computes if there are too many terms."""
    model = a
    if a.nse > b.nse:
        a, b, labels = b, a, (labels[1], labels[0], labels[2])
    is_known = _jax.is_concrete(a.indices, b.indices)
    # A branch could not report its count.
    room = 0 if nse is None or isinstance(nse, ReportedCapacity) else as_capacity(nse)
    most = _affordable_terms(a, b, labels) if is_known or room else 0
    if not most or a.indices.dtype != b.indices.dtype or 0 in a._batch_shape + b._batch_shape:
        return otherwise()
    runs = _rows_met(structure_of(a), structure_of(b), labels=labels)

    def in_room(room: int) -> SparseArray:
        listed = _sum_terms(a, b, runs, labels=labels, room=room, dtype=dtype)
        return entries.like(model, fit(listed, nse, "a product of two sparse arrays"))

    if is_known:
        terms = largest(runs.total)
        # Few sizes recur, and so are compiled.
        return in_room(1 << terms.bit_length()) if terms <= most else otherwise()
    if not (rooms := [room * factor for factor in _ROOMS if room * factor <= most]):
        return otherwise()
    branches: list[Any] = [*(functools.partial(in_room, room) for room in rooms), otherwise]
    return jax.lax.switch(sum(most_of_all(runs.total) > room for room in rooms), branches)
