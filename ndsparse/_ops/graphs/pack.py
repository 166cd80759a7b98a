"""Making a packed batch from a list of matrices or from a batched array."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from ndsparse import _jax
from ndsparse._core import canonical, validation
from ndsparse._core.array import SparseArray
from ndsparse._core.bcsr import BCSR
from ndsparse._core.capacity import ReportedCapacity
from ndsparse._core.checks import depending_on, require
from ndsparse._core.operation import operation
from ndsparse._core.storage import Buffers
from ndsparse._ops.building.asarray import asarray
from ndsparse._ops.building.concatenate import stack
from ndsparse._ops.common import entries
from ndsparse._ops.common.fill import without_fill
from ndsparse._ops.common.operands import operand
from ndsparse._ops.common.resize import structure_of
from ndsparse._ops.graphs import blocks, choose
from ndsparse._ops.graphs.packed import PackedBatch, concatenate_values
from ndsparse._run import staged

Asked = tuple[int | None, int | None, int | None]


class _Edges(NamedTuple):
    """One graph's entries in any order. Only `values` may be traced; a row of -1 is padding."""

    rows: np.ndarray
    columns: np.ndarray
    values: Any


def _as_graph(graph: Any, number: int) -> Any:
    """A SciPy matrix, a dense array on the host, or an array with two leading sparse axes."""
    if scipy.sparse.issparse(graph) and graph.ndim == 2:
        return graph
    graph = validation.as_values(graph) if isinstance(graph, list | tuple) else operand(graph)
    if len(shape := getattr(graph, "shape", ())) < 2:
        raise ValueError(f"graph {number} has shape {shape}, but each graph must be a matrix")
    if not entries.is_sparse(graph) and _jax.is_concrete(graph):
        return _jax.to_host(graph)
    if not entries.is_sparse(graph) or (graph.n_batch, graph.n_sparse) != (0, 2):
        graph = asarray(graph, n_batch=0, n_dense=graph.ndim - 2)
    return without_fill(graph, "a packed batch")


def _is_traced(graph: Any) -> bool:
    return entries.is_sparse(graph) and not _jax.is_concrete(graph._base.indices)


def _rows_of(indptr: np.ndarray, nse: int) -> np.ndarray:
    rows = np.full(nse, -1)
    rows[: indptr[-1]] = np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))
    return rows


def _edges_of(graph: Any) -> _Edges:
    if isinstance(graph, np.ndarray):
        rows, columns = np.nonzero((graph != 0).any(tuple(range(2, graph.ndim))))
        return _Edges(rows, columns, graph[rows, columns])
    if scipy.sparse.issparse(graph) and graph.format == "csr":
        # SciPy takes several times as long to check and convert a small matrix.
        validation.check_buffer_shape("indptr", graph.indptr.shape, (), (graph.shape[0] + 1,))
        validation.check_buffer_shape("data", graph.data.shape, (), graph.indices.shape)
        validation.check_compressed(graph.indices, graph.indptr, graph.shape[1])
        return _Edges(_rows_of(graph.indptr, len(graph.indices)), graph.indices, graph.data)
    if scipy.sparse.issparse(graph):
        if hasattr(graph, "check_format"):
            # SciPy's own conversions trust the indices, and crash on bad ones.
            graph = graph.copy()
            graph.check_format(full_check=True)
        # The constructor checks the coordinates.
        graph = scipy.sparse.coo_array(graph)
        return _Edges(graph.row, graph.col, graph.data)
    # A transpose is read from its base, since building it would compile.
    is_swap = graph._base_axes == (1, 0, *range(2, graph.ndim))
    base = graph._base if is_swap else graph
    if isinstance(base, BCSR):
        rows = _rows_of(_jax.to_host(base.indptr), base.nse)
        columns = _jax.to_host(base.indices)
    else:
        rows, columns = _jax.to_host(base.indices).T
    stored = (rows >= 0) & (rows < base.shape[0]) & (columns >= 0) & (columns < base.shape[1])
    rows, columns = (columns, rows) if is_swap else (rows, columns)
    return _Edges(np.where(stored, rows, -1), columns, base.data)


def _starts_of(lengths: Any) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def _padded(numbers: np.ndarray, length: int, spare: int) -> np.ndarray:
    return np.pad(numbers, (0, length - len(numbers)), constant_values=spare)


def _pack_on_host(graphs: Sequence[Any], asked: Asked) -> PackedBatch:
    """Nothing compiles here, so a loader may pack every batch anew."""
    edges, shapes = [_edges_of(g) for g in graphs], np.array([g.shape[:2] for g in graphs])
    row_starts, column_starts = _starts_of(shapes[:, 0]), _starts_of(shapes[:, 1])
    extents = int(row_starts[-1]), int(column_starts[-1])
    is_square = bool((shapes[:, 0] == shapes[:, 1]).all())

    owner = np.repeat(np.arange(len(graphs)), [len(e.rows) for e in edges])
    rows = np.concatenate([e.rows for e in edges])
    columns = np.concatenate([e.columns for e in edges])
    stored = rows >= 0
    places = (rows + row_starts[owner])[stored], (columns + column_starts[owner])[stored]
    grid = tuple(max(extent, 1) for extent in extents)
    cells, slot_of_stored = np.unique(np.ravel_multi_index(places, grid), return_inverse=True)
    if isinstance(asked[2], ReportedCapacity) and not asked[2].holds(len(cells), len(cells)):
        cells, slot_of_stored, stored = cells[:0], slot_of_stored[:0], np.zeros_like(stored)
    rows, columns = np.unravel_index(cells, grid)

    asked = asked[0], choose.columns_for(asked[0], asked[1], is_square), asked[2]
    height, width, nse = choose.fit_capacity(asked, (*extents, len(cells)), "this batch")
    slot = np.full(len(stored), nse)
    slot[stored] = slot_of_stored
    values = concatenate_values([validation.as_values(e.values) for e in edges])
    if isinstance(values, np.ndarray):
        # Integer duplicates are summed wide, so that a sum that does not fit raises.
        is_narrow = values.dtype.kind in "iu" and values.dtype.itemsize < 8
        data: Any = np.zeros((nse, *values.shape[1:]), np.int64 if is_narrow else values.dtype)
        np.add.at(data, slot_of_stored, values[stored])
        data = validation.checked_cast(data, values.dtype)
    else:
        data = jnp.zeros((nse, *values.shape[1:]), values.dtype).at[slot].add(values, mode="drop")

    wide = [g._base.indices.dtype for g in graphs if entries.is_sparse(g)]
    dtype = validation.index_dtype_for((height, width, nse), max(wide, default=np.int32))
    upload = lambda numbers: canonical.to_device(numbers.astype(dtype))
    pointers = lambda numbers, n: _starts_of(np.bincount(numbers, minlength=n))
    by_column = np.argsort(columns, kind="stable")
    plan = (
        _padded(rows[by_column], nse, height),
        pointers(columns, width),
        _padded(by_column, nse, nse),
    )
    buffers = Buffers(data, _padded(columns, nse, width), pointers(rows, height), None, plan)
    buffers = buffers.map_structure(upload).map_values(canonical.to_device)
    matrix = BCSR._wrap(buffers, (height, width))
    return PackedBatch(matrix, upload(row_starts), None if is_square else upload(column_starts))


@staged
def _holds_entries(batched: BCSR, heights: jax.Array, widths: jax.Array) -> jax.Array:
    """Whether the sizes fit the array, and leave out none of its entries."""
    rows, columns = entries.coordinates(batched)
    inside = (rows < heights[:, None]) & (columns < widths[:, None])
    height, width = batched.shape[1:3]
    fit = (heights >= 0) & (heights <= height) & (widths >= 0) & (widths <= width)
    return fit.all() & (inside | ~entries.stored_mask(batched)).all()


def _pack_batched(batched: SparseArray, sizes: Any, asked: Asked) -> PackedBatch:
    batched = entries.to_bcsr(without_fill(batched, "a packed batch"))
    count, height, width = batched.shape[:3]
    if sizes is None:
        sizes = np.full(count, height) if height == width else np.tile((height, width), (count, 1))
    sizes = validation.as_buffer(sizes)
    if sizes.shape not in ((count,), (count, 2)) or not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise ValueError(
            f"sizes must be integers of shape ({count},), or ({count}, 2) for rows and columns, "
            f"got {sizes.dtype}{list(sizes.shape)}"
        )
    is_square = sizes.ndim == 1
    asked = asked[0], choose.columns_for(asked[0], asked[1], is_square), asked[2]
    bounds = count * height, count * (height if is_square else width), count * batched.nse
    largest = (bounds[0] + count, *bounds[1:], *(n or 0 for n in asked))
    dtype = validation.index_dtype_for(largest, batched.indices.dtype)
    sizes = validation.as_indices(sizes, dtype, "size")
    sizes = _jax.to_host(sizes) if _jax.is_concrete(sizes) else sizes
    heights, widths = (sizes, sizes) if is_square else (sizes[:, 0], sizes[:, 1])
    ok = require(
        _holds_entries(structure_of(batched), heights, widths),
        f"sizes must lie within the shape {(height, width)}, and cover every entry of their graphs",
    )
    indptr = _jax.to_host(batched.indptr) if _jax.is_concrete(batched.indptr) else batched.indptr
    # A shared pattern counts once for each graph.
    stored = indptr[:, -1].sum(dtype=dtype) * (count // max(len(indptr), 1))
    totals = heights.sum(dtype=dtype), widths.sum(dtype=dtype), stored
    capacity, fits = choose.fit_counts(asked, totals, bounds, "this batch")
    heights, widths = (depending_on(ok & fits, x) for x in (heights, widths))
    matrix, row_starts, column_starts = blocks.join_blocks(
        batched, heights, widths, capacity=capacity
    )
    columns = None if is_square else column_starts
    return PackedBatch(matrix.prepare(), row_starts, columns, (height, width))


def _pack_traced(graphs: Sequence[Any], asked: Asked) -> PackedBatch:
    arrays = [asarray(g, format="bcsr", n_batch=0, n_dense=g.ndim - 2) for g in graphs]
    shapes = np.array([g.shape[:2] for g in graphs])
    sizes = shapes[:, 0] if (shapes[:, 0] == shapes[:, 1]).all() else shapes
    nse = sum(a.nse for a in arrays) if asked[2] is None else asked[2]
    batch = _pack_batched(stack(arrays, pad=True), sizes, (*asked[:2], nse))
    return dataclasses.replace(batch, _padded=None)


@operation
def pack(
    graphs: Any,
    *,
    rows: int | None = None,
    nse: int | None = None,
    sizes: Any = None,
    columns: int | None = None,
) -> PackedBatch:
    """Join graphs of unequal size along the diagonal of one matrix, so that none is padded.

    Args:
        graphs: matrices of any library that `asarray` takes, or one batched array
            `(graphs, rows, columns, ...)`. Axes after the columns are edge features.
        rows: the rows of the result; by default, as many as there are nodes.
        nse: its capacity; by default, the number of entries. Too little of either raises.
        sizes: for a batched array, the number of nodes of each graph, or `(graphs, 2)` for its rows
            and columns. An entry beyond them raises.
        columns: like `rows`, if the graphs are not all square.

    >>> import ndsparse
    >>> batch = pack([ndsparse.eye(2, k=1), ndsparse.eye(3, k=1)], rows=6)
    >>> h = batch.matrix @ batch.pack([np.ones(2), np.ones(3)])
    >>> h.tolist(), (batch.members @ h).tolist()
    ([1.0, 0.0, 1.0, 1.0, 0.0, 0.0], [1.0, 2.0])
    """
    asked = rows, columns, nse
    if hasattr(graphs, "shape") or not isinstance(graphs, Iterable):
        batched = operand(graphs)
        if (ndim := len(getattr(batched, "shape", ()))) < 3:
            raise ValueError(
                f"pack takes a list of matrices or an array (graphs, rows, columns, ...), not one "
                f"of {ndim} axes: for a single graph, pass [graph]"
            )
        return _pack_batched(asarray(batched, n_batch=1, n_dense=ndim - 3), sizes, asked)
    if sizes is not None:
        raise ValueError("sizes= is for a batched array: the matrices of a list have their shapes")
    graphs = [_as_graph(graph, number) for number, graph in enumerate(graphs)]
    if not graphs:
        raise ValueError("pack needs at least one graph")
    if len(dense := {graph.shape[2:] for graph in graphs}) > 1:
        raise ValueError(f"the edge features of the graphs differ in shape: {sorted(dense)}")
    if not any(map(_is_traced, graphs)):
        return _pack_on_host(graphs, asked)
    return _pack_traced(graphs, asked)
