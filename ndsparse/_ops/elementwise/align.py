"""Bringing the values of several operands onto one pattern."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import BCOO, coo
from ndsparse._core.bcsr import BCSR
from ndsparse._core.canonical import along_entries
from ndsparse._core.storage import Buffers
from ndsparse._kernels.kernel import map_batch
from ndsparse._kernels.structure.compressed import merge_rows
from ndsparse._kernels.structure.coordinates import gather_clipped, pad_unless
from ndsparse._kernels.structure.merge import merge_entries
from ndsparse._kernels.structure.runs import Runs
from ndsparse._kernels.structure.segment import segment_reduce
from ndsparse._kernels.structure.sort import sort_entries
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import by_kind, inverse
from ndsparse._ops.common.resize import resize, resize_axis, structure_of
from ndsparse._ops.common.runs import capacity_for_runs, checked_slots, find_runs
from ndsparse._ops.common.split import widen
from ndsparse._ops.shape.reshape import with_rank
from ndsparse._ops.shape.transpose import permute
from ndsparse._run import staged


def _values_at(a: SparseArray, source: jax.Array) -> tuple[jax.Array, Any]:
    data = entries.values_at(a, source)
    return data, None if a._fill is None else jnp.broadcast_to(a._fill, data.shape[: a.n_batch])


def _merge_patterns(
    a: SparseArray, b: SparseArray, intersect: bool
) -> tuple[SparseArray, Any, Any]:
    """The merged pattern, in no more capacity than there are cells, and its two sources."""
    extents = a._sparse_shape
    cells, indptr = math.prod(extents), None
    if isinstance(a, BCSR) and isinstance(b, BCSR):
        operands = a.indices, a.indptr, b.indices, b.indptr
        indices, indptr, *found = merge_rows(*operands, columns=extents[1], intersect=intersect)
    else:
        pairs = entries.to_bcoo(a).indices, entries.to_bcoo(b).indices
        indices, *found = merge_entries(*pairs, extents, intersect=intersect)
    indices, in_a, in_b = (
        resize_axis(x, a.n_batch, min(cells, x.shape[a.n_batch])) for x in (indices, *found)
    )
    cls = BCOO if indptr is None else BCSR
    return cls._wrap(Buffers(in_a, indices, indptr), extents), in_a, in_b


@staged
def _merge(arrays: Sequence[SparseArray], *, intersect: bool) -> tuple[SparseArray, list[Any]]:
    pattern, sources = arrays[0], list[jax.Array]()
    for other in arrays[1:]:
        pattern, earlier, latest = _merge_patterns(pattern, other, intersect)
        # Positions are stored plus one, so that a missing one reads zero.
        chained = [take_entries(source + 1, earlier) - 1 for source in sources]
        chained = [jnp.where(x < 0, a.nse, x) for x, a in zip(chained, arrays, strict=False)]
        sources = [*(chained or [earlier]), latest]
    values = [_values_at(a, source) for a, source in zip(arrays, sources, strict=True)]
    return entries.like(arrays[0], pattern._replace(data=values[0][0])), values


def _share(pattern: SparseArray, values: Sequence[Any]) -> list[SparseArray]:
    return [pattern._replace(data=data, fill=fill) for data, fill in values]


@staged
def choose_elements(condition: jax.Array, a: SparseArray, b: SparseArray) -> SparseArray:
    """Whole batch elements of `a` where `condition` holds, else of `b`: nothing is merged."""
    if a.format != b.format:
        a, b = entries.to_bcoo(a), entries.to_bcoo(b)
    if a._fill is not None or b._fill is not None:
        a, b = a.with_fill(a.fill_value), b.with_fill(b.fill_value)
    buffers = [resize(x, True, nse=max(a.nse, b.nse)).unshare()._buffers for x in (a, b)]
    condition = with_rank(jnp.asarray(condition), a.ndim)
    condition = condition.reshape(condition.shape[: a.n_batch])
    choose = lambda x, y: jnp.where(along_entries(condition, x.ndim), x, y)
    return a._wrap(jax.tree.map(choose, *buffers), a._sparse_shape)


def on_union(arrays: Sequence[SparseArray]) -> list[SparseArray]:
    """Arrays of one split and sparse shape, all on the very same index buffers."""
    if arrays[0].n_sparse == 0 or all(map(arrays[0]._has_pattern_of, arrays)):
        return [arrays[0]._replace(data=a.data, fill=a._fill) for a in arrays]
    return _share(*_merge(arrays, intersect=False))


@staged
def _match(a: SparseArray, b: SparseArray, *, common: tuple[int, ...]) -> Runs:
    """For each entry of `a`, the run of `b` that agrees on the axes that lead in `b`."""
    stored = entries.stored_mask(a)
    if common:
        starts, counts = find_runs(
            entries.to_bcoo(b), entries.to_bcoo(a).indices[..., list(common)]
        )
    else:
        counts = entries.stored_mask(b).sum(-1, b.indices.dtype, keepdims=True)
        starts = jnp.zeros_like(counts)
    return Runs.of(*jnp.broadcast_arrays(starts, jnp.where(stored, counts, 0)))


@staged
def _pair_up(
    a: SparseArray, b: SparseArray, runs: Runs, ok: Any, *, nse: int, order: Any, extents: Any
) -> Any:
    slots = checked_slots(runs, ok, nse)
    ours = take_entries(entries.to_bcoo(a).indices, slots.run)
    theirs = take_entries(entries.to_bcoo(b).indices, slots.position)[..., list(inverse(order))]
    # Along an axis that one side broadcasts, its coordinate is zero.
    indices = pad_unless(slots.used, jnp.maximum(ours, theirs), extents)
    axes = tuple(range(len(extents)))
    indices, source = sort_entries(indices, extents, axes, len(axes))
    pairs = zip((a, b), (slots.run, slots.position), strict=True)
    values = [(take_entries(take_entries(x.data, at), source), None) for x, at in pairs]
    return entries.like(a, coo(values[0][0], indices, extents)), values


@staged
def _where_also_stored(a: SparseArray, b: SparseArray) -> Any:
    """The entries of `a` that `b` stores too once it is broadcast. They keep their order."""
    stored = entries.stored_mask(b)
    numbers = jax.lax.broadcasted_iota(b.indices.dtype, stored.shape, b.n_batch) + 1
    pattern = a._replace(data=entries.stored_mask(a), fill=None)
    in_b = sample(b._replace(data=numbers, fill=None), pattern)
    in_b = jnp.broadcast_to(in_b, (*in_b.shape[:-1], a.nse))
    in_a = jax.lax.broadcasted_iota(a.indices.dtype, in_b.shape, a.n_batch)
    kept = entries.keep_where(a._replace(data=in_a, fill=None), in_b > 0)
    source = jnp.where(entries.stored_mask(kept), kept.data, a.nse)
    ours = take_entries(a.data, source)
    theirs = take_entries(b.data, take_entries(in_b, source) - 1)
    return kept._replace(data=ours), [(ours, None), (theirs, None)]


def on_intersection(a: SparseArray, b: SparseArray, nse: int | None) -> list[SparseArray]:
    """Like `on_union`, for the cells that both store. Sparse axes of size 1 broadcast."""
    if a._sparse_shape == b._sparse_shape:
        same = a.n_sparse == 0 or a._has_pattern_of(b)
        return on_union([a, b]) if same else _share(*_merge([a, b], intersect=True))
    extents = jax.lax.broadcast_shapes(a._sparse_shape, b._sparse_shape)
    if b._sparse_shape == extents:
        return on_intersection(b, a, nse)[::-1]
    if a._sparse_shape == extents:
        return _share(*_where_also_stored(a, b))
    common = tuple(i for i, size in enumerate(a._sparse_shape) if size == b._sparse_shape[i])
    order = (*common, *(i for i in range(a.n_sparse) if i not in common))
    batch, _, dense = by_kind(b, range(b.ndim))
    matches = min(b.nse, math.prod(b._sparse_shape[i] for i in order[len(common) :]))
    b = permute(entries.to_bcoo(b), [*batch, *(b.n_batch + i for i in order), *dense])
    runs = _match(structure_of(a), structure_of(b), common=common)
    nse, ok = capacity_for_runs(
        runs.total,
        a.nse if matches == 1 else nse,
        bound=a.nse * matches,
        inputs=a.nse + b.nse,
        what="this product",
        ask="call ndsparse.multiply(a, b, nse=...)",
    )
    return _share(*_pair_up(a, b, runs, ok, nse=nse, order=order, extents=extents))


def _as_table(x: SparseArray) -> jax.Array:
    """Every cell of the sparse axes, with the value and the derivative that a search would find."""
    cells, stored = math.prod(x._sparse_shape), entries.stored_mask(x)
    zero = jnp.zeros(stored.shape, x.indices.dtype)
    places = entries.ravel_coordinates(entries.coordinates(x), x._sparse_shape, zero)
    numbers = jax.lax.broadcasted_iota(zero.dtype, stored.shape, x.n_batch)
    source = segment_reduce(numbers, jnp.where(stored, places, cells), cells, "min")
    values = entries.values_at(x, source)
    return values.reshape(*values.shape[: x.n_batch], *x.shape[x.n_batch :])


def _search_cells(x: SparseArray, pattern: SparseArray) -> jax.Array:
    """`sample`, where some batch or dense axes of `pattern` are sparse in `x`."""
    batch, extents, dense = by_kind(pattern, x.shape)
    searched = dense[: len(dense) - x.n_dense]
    ndim = pattern.n_batch + 1 + len(searched)
    along = lambda size, axis: along_entries(jnp.arange(size, dtype=x.indices.dtype), ndim - axis)
    columns = [along(size, axis) for axis, size in enumerate(batch) if axis >= x.n_batch]
    for axis, size in enumerate(extents):
        columns.append(along_entries(entries.coordinate(pattern, axis) * (size != 1), ndim))
    columns += [along(size, axis) for axis, size in enumerate(searched, pattern.n_batch + 1)]
    queries = with_rank(jnp.stack(jnp.broadcast_arrays(*columns), -1), ndim + 1)
    starts, counts = find_runs(x, jax.lax.collapse(queries, x.n_batch, -1))
    values = entries.values_at(x, jnp.where(counts > 0, starts, x.nse))
    return values.reshape(
        *values.shape[: x.n_batch], *queries.shape[x.n_batch : -1], *x._dense_shape
    )


def sample(x: Any, pattern: SparseArray) -> jax.Array:
    """The cells of `x` at the entries of `pattern`, shaped to broadcast against its data.

    `x` has the rank of `pattern`. Its axes of size 1 broadcast.
    """
    batch, extents, dense = by_kind(pattern, x.shape)
    column = functools.partial(entries.coordinate, pattern)
    if entries.is_sparse(x):
        x = widen(x, pattern.n_batch, pattern.n_dense)
        if x.n_sparse > pattern.n_sparse:
            return _search_cells(x, pattern)
        if not extents:
            return x.data
        if not 0 < math.prod(extents) <= pattern.nse:
            own = [column(axis) * (size != 1) for axis, size in enumerate(extents)]
            starts, counts = find_runs(x, jnp.stack(own, -1))
            return entries.values_at(x, jnp.where(counts > 0, starts, x.nse))
        x = _as_table(x)
    if 0 in extents:
        return jnp.zeros((*batch, 1, *dense), x.dtype)
    varying = [column(axis) for axis, size in enumerate(extents) if size != 1]
    x = x.reshape(*batch, *([size for size in extents if size != 1] or [1]), *dense)
    gather = lambda x, *position: gather_clipped(x, position)
    return map_batch(gather, pattern.n_batch)(x, *varying) if varying else x
