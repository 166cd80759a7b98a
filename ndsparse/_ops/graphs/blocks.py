"""Moving the blocks of a block-diagonal matrix about on the device.

The rows, the columns and the entries of a block each form one run of positions. So a choice of
blocks is three `Runs`, and every buffer of the result is one gather plus a shift for each block.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ndsparse._core.bcsr import BCSR
from ndsparse._core.storage import Buffers
from ndsparse._kernels.structure.choose_blocks import end_to_end
from ndsparse._kernels.structure.runs import Runs
from ndsparse._kernels.structure.take import take_entries
from ndsparse._kernels.structure.take_runs import renumber_runs, take_runs
from ndsparse._run import staged


class Capacity(NamedTuple):
    rows: int
    columns: int
    nse: int


class Choice(NamedTuple):
    """Where the chosen blocks lie in their source, and where they go."""

    rows: Runs
    columns: Runs
    entries: Runs


def _shifts(runs: Runs) -> jax.Array:
    return runs.offsets[:-1] - runs.starts


def take_blocks(matrix: BCSR, choice: Choice, capacity: Capacity) -> BCSR:
    """The chosen blocks of a block-diagonal matrix, along a new diagonal."""
    data, indices, indptr, _, plan = matrix._buffers
    rows, columns, entries = choice
    height, width, nse = capacity
    pointers = lambda old, runs, n: renumber_runs(old, runs, n + 1, _shifts(entries), entries.total)
    per_entry = lambda old, runs, spare: renumber_runs(old, entries, nse, _shifts(runs), spare)
    if plan:
        transposed_indices, transposed_indptr, source = plan
        # A block's entries fill the same run of the transpose, so that needs no new sort.
        plan = (
            per_entry(transposed_indices, rows, height),
            pointers(transposed_indptr, columns, width),
            per_entry(source, entries, nse),
        )
    indices, indptr = per_entry(indices, columns, width), pointers(indptr, rows, height)
    buffers = Buffers(take_runs(data, entries, nse), indices, indptr, None, plan)
    return BCSR._wrap(buffers, (height, width))


@staged(at_once=True)
def join_blocks(
    batched: BCSR, heights: jax.Array, widths: jax.Array, *, capacity: Capacity
) -> tuple[BCSR, jax.Array, jax.Array]:
    """The top left corners of a batch along one diagonal, and their first rows and columns."""
    data, indices, indptr, *_ = batched.unshare()._buffers
    graph = jnp.arange(len(batched), dtype=heights.dtype)
    rows = end_to_end(graph * indptr.shape[1], heights)
    columns = end_to_end(jnp.zeros_like(graph), widths)
    entries = end_to_end(graph * batched.nse, indptr[:, -1].astype(graph.dtype))
    height, width, nse = capacity
    indices, indptr = (x.ravel().astype(graph.dtype) for x in (indices, indptr))
    buffers = Buffers(
        take_runs(lax.collapse(data, 0, 2), entries, nse),
        renumber_runs(indices, entries, nse, columns.offsets[:-1], width),
        renumber_runs(indptr, rows, height + 1, entries.offsets[:-1], entries.total),
    )
    return BCSR._wrap(buffers, (height, width)), rows.offsets, columns.offsets


@staged
def split_values(values: jax.Array, starts: jax.Array, *, length: int) -> jax.Array:
    """`values[starts[i]:starts[i + 1]]` for each `i`, padded with zeros to one length."""
    position = starts[:-1, None] + jnp.arange(length, dtype=starts.dtype)[None]
    position = jnp.where(position < starts[1:, None], position, len(values))
    return take_entries(values, position.ravel()).reshape(*position.shape, *values.shape[1:])


@staged
def join_values(padded: jax.Array, starts: jax.Array, *, length: int) -> jax.Array:
    """The inverse of `split_values`."""
    firsts = jnp.arange(len(padded), dtype=starts.dtype) * padded.shape[1]
    return take_runs(lax.collapse(padded, 0, 2), Runs(firsts, starts, starts[-1]), length)


@staged
def split_blocks(
    matrix: BCSR, row_starts: jax.Array, column_starts: jax.Array, *, capacity: Capacity
) -> BCSR:
    """The inverse of `join_blocks`; `capacity` is that of one batch element."""
    height, width, nse = capacity
    entry_starts = take_entries(matrix.indptr, row_starts)
    rows = row_starts[:-1, None] + jnp.arange(height + 1, dtype=row_starts.dtype)[None]
    indptr = matrix.indptr[jnp.minimum(rows, row_starts[1:, None])] - entry_starts[:-1, None]
    used = jnp.arange(nse, dtype=indptr.dtype)[None] < indptr[:, -1:]
    indices = split_values(matrix.indices, entry_starts, length=nse) - column_starts[:-1, None]
    data = split_values(matrix.data, entry_starts, length=nse)
    return BCSR._wrap(Buffers(data, jnp.where(used, indices, width), indptr), (height, width))


@staged
def stays_in_blocks(matrix: BCSR, row_starts: jax.Array, column_starts: jax.Array) -> jax.Array:
    entry_starts = take_entries(matrix.indptr, row_starts)
    block, _, used = Runs(entry_starts[:-1], entry_starts, entry_starts[-1]).slots(matrix.nse)
    first, end = take_entries(column_starts, block), take_entries(column_starts[1:], block)
    inside = (first <= matrix.indices) & (matrix.indices < end)
    return (inside | ~used).all() & (entry_starts[-1] == matrix.indptr[-1])
