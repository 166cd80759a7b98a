"""Seeing the arrays of a product as CSR matrices, and the resulting matrix as an array."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _compat
from ndsparse._core import canonical
from ndsparse._core.array import SparseArray
from ndsparse._core.capacity import affordable
from ndsparse._core.staging import staged
from ndsparse._core.storage import Buffers
from ndsparse._core.validation import index_dtype_for
from ndsparse._kernels.kernel import map_batch
from ndsparse._kernels.spgemm.portable import TOO_MANY
from ndsparse._kernels.spgemm.primitives import Csr
from ndsparse._kernels.structure.coordinates import in_range
from ndsparse._kernels.structure.expand import expand_indptr
from ndsparse._kernels.structure.sort import group_entries, sort_entries
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common import entries
from ndsparse._ops.common.resize import structure_of
from ndsparse._ops.products.sparse_dense import Labels
from ndsparse._ops.products.sparse_sparse.roles import (
    ENTRY,
    Group,
    Outline,
    Roles,
    Split,
    assign_roles,
)

# The kernels take time and memory for every row and column. Past this many for each entry, only
# the occupied ones are numbered.
_CELLS_PER_ENTRY = 8
_FREE_CELLS = 1024


class Matrix(NamedTuple):
    csr: Csr
    # Where each entry lies in the array's `flatten`ed data; None if they are in the same order.
    source: Any = None


class Numbering(NamedTuple):
    """How the cells of a group of axes are numbered: all of them, or only the occupied ones."""

    size: int
    renumbered: bool = False


class Layout(NamedTuple):
    """All that shapes and splits decide."""

    roles: Roles
    # Of rows, inner positions and columns.
    numberings: tuple[Numbering, ...]
    # For both operands and the result: whether the kernels' buffers are the array's own.
    is_matrix: tuple[bool, ...]
    # Of the result.
    index_dtype: np.dtype
    compressed: bool

    @property
    def columns(self) -> int:
        return self.numberings[2].size


class Listing(NamedTuple):
    """An array's entries, `(*riding, n)` each. Batch and dense axes that do not ride count too."""

    coordinates: dict[int, jax.Array]
    stored: jax.Array


def flatten(x: jax.Array, split: Split, riding: Group) -> jax.Array:
    """Something shaped like an array's data, as `(*riding, n)` after any extra leading axes."""
    own = split.data_axes
    extra = x.ndim - len(own)
    sizes = dict(zip(own, x.shape[extra:], strict=True))
    rest = [label for label in own if label not in riding]
    order = [label for label in (*riding, *rest) if label in own]
    x = x.transpose([*range(extra), *(extra + own.index(label) for label in order)])
    lead = [sizes.get(label, 1) for label in riding]
    return x.reshape(*x.shape[:extra], *lead, math.prod(sizes[label] for label in rest))


def unflatten(x: jax.Array, roles: Roles, nse: int) -> jax.Array:
    """The inverse of `flatten`, for the result's data."""
    own, extra = roles.result.data_axes, x.ndim - 1 - len(roles.riding)
    rest = [label for label in own if label not in roles.riding]
    x = x.reshape(*x.shape[:-1], *(nse if label == ENTRY else roles.sizes[label] for label in rest))
    order = [*roles.riding, *rest]
    return x.transpose([*range(extra), *(extra + order.index(label) for label in own)])


def _folded(split: Split, roles: Roles) -> Group:
    return tuple(label for label in split.batch + split.dense if label not in roles.riding)


def _list_entries(a: SparseArray, split: Split, roles: Roles) -> Listing:
    indices, own, folded = entries.to_bcoo(a).indices, split.data_axes, _folded(split, roles)
    held = (*indices.shape[:-1], *[1] * len(split.dense))
    shape = [roles.sizes[x] if x in folded else size for x, size in zip(own, held, strict=True)]
    spread = lambda x: flatten(jnp.broadcast_to(x.reshape(held), shape), split, roles.riding)
    coordinates = {label: spread(indices[..., axis]) for axis, label in enumerate(split.sparse)}
    for label in folded:
        along = jax.lax.broadcasted_iota(indices.dtype, shape, own.index(label))
        coordinates[label] = flatten(along, split, roles.riding)
    return Listing(coordinates, spread(in_range(indices, a._sparse_shape)))


def _number(
    listings: Sequence[Listing], group: Group, roles: Roles, numbering: Numbering
) -> tuple[list[jax.Array], Any]:
    """Each entry's number within `group`, in row-major order; and, if renumbered, their cells."""
    extents = roles.shape_of(group)
    columns = [[listing.coordinates[label] for label in group] for listing in listings]
    if not numbering.renumbered:
        zeros = [jnp.zeros(listing.stored.shape, np.int32) for listing in listings]
        cells = map(entries.ravel_coordinates, columns, [extents] * len(zeros), zeros)
        return [number.astype(np.int32) for number in cells], None
    packed = [
        entries.pack(own, x.stored, extents) for own, x in zip(columns, listings, strict=True)
    ]
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in packed))
    joined = jnp.concatenate([jnp.broadcast_to(x, batch + x.shape[-2:]) for x in packed], -2)
    table, source, slot = group_entries(joined, extents, tuple(range(len(group))), len(group))
    numbers = _scatter(slot, source, numbering.size).astype(np.int32)
    return jnp.split(numbers, np.cumsum([x.shape[-2] for x in packed[:-1]], dtype=int), -1), table


def _scatter(values: jax.Array, targets: jax.Array, absent: int) -> jax.Array:
    place = lambda values, targets: (
        jnp.full_like(values, absent).at[targets].set(values, mode="drop")
    )
    return map_batch(place, targets.ndim - 1)(values, targets)


def _as_matrix(
    numbers: Sequence[jax.Array], stored: jax.Array, shape: tuple[int, int], n_keys: int
) -> Matrix:
    pairs, source = entries.pack(numbers, stored, shape), None
    if n_keys:
        pairs, source = sort_entries(pairs, shape, (0, 1), n_keys)
    return Matrix(Csr(*canonical.compress(pairs, extents=shape)), source)


def _sort_keys(split: Split, rows: Group, columns: Group, roles: Roles) -> int:
    """Whether entries need no sort, a stable one by row, or one by row and column."""
    long = lambda labels: [x for x in labels if x not in roles.riding and roles.sizes[x] != 1]
    own, rest = long(split.axes), long(label for label in columns if label not in rows)
    if own == long(rows) + rest and roles.cells(_folded(split, roles)) == 1:
        return 0
    return 1 if rest == [label for label in own if label in rest] else 2


def _sides(roles: Roles) -> list[tuple[Split, int, int]]:
    """For each array, its split and its two groups among rows, inner positions and columns."""
    return [(roles.left, 0, 1), (roles.right, 1, 2), (roles.result, 0, 2)]


@staged
def _arrange(
    arrays: Sequence[SparseArray], *, layout: Layout
) -> tuple[list[Matrix | None], list[Any]]:
    roles, numberings = layout.roles, layout.numberings
    sides, groups = _sides(roles)[: len(arrays)], (roles.rows, roles.inner, roles.columns)
    listings = [_list_entries(a, side[0], roles) for a, side in zip(arrays, sides, strict=True)]
    numbers, tables = {}, []
    for part, (group, numbering) in enumerate(zip(groups, numberings, strict=True)):
        users = [i for i, side in enumerate(sides) if part in side[1:]]
        own, table = _number([listings[i] for i in users], group, roles, numbering)
        numbers.update({(i, part): number for i, number in zip(users, own, strict=True)})
        tables.append(table)
    matrices: list[Matrix | None] = []
    for i, (split, row, column) in enumerate(sides):
        if layout.is_matrix[i]:
            matrices.append(None)
            continue
        shape = (numberings[row].size, numberings[column].size)
        n_keys = _sort_keys(split, groups[row], groups[column], roles)
        pair = numbers[i, row], numbers[i, column]
        matrix = _as_matrix(pair, listings[i].stored, shape, n_keys)
        if i == 2 and matrix.source is not None:
            # Values move the other way for the result: from the matrix to the array.
            count = matrix.source.shape[-1]
            places = jnp.broadcast_to(jnp.arange(count, dtype=np.int32), matrix.source.shape)
            matrix = matrix._replace(source=_scatter(places, matrix.source, count))
        matrices.append(matrix)
    return matrices, tables[::2]


def _is_matrix(
    a: Outline, side: tuple[Split, int, int], roles: Roles, numberings: Sequence[Numbering]
) -> bool:
    (split, row, column), groups = side, (roles.rows, roles.inner, roles.columns)
    return (
        a.format == "bcsr"
        and a.index_dtype == np.int32
        and split == (roles.riding, groups[row] + groups[column], ())
        and len(groups[row]) == 1
        and not (numberings[row].renumbered or numberings[column].renumbered)
    )


@functools.lru_cache(maxsize=1024)
def choose_layout(
    labels: tuple[Labels, Labels, Labels], outlines: tuple[Outline, ...], dense_output: bool
) -> Layout:
    """`outlines` are those of the operands, then of the pattern to sample on, if there is one."""
    roles = assign_roles(labels, outlines)
    arrays = list(zip(outlines, _sides(roles), strict=False))
    listed = [a.nse * roles.cells(_folded(side[0], roles)) for a, side in arrays]
    held = sum(listed) + sum(a.shape[a.n_batch] for a in outlines if a.format == "bcsr")
    numberings = []
    for part, group in enumerate((roles.rows, roles.inner, roles.columns)):
        cells = roles.cells(group)
        if cells <= _CELLS_PER_ENTRY * held + _FREE_CELLS or (dense_output and part != 1):
            numberings.append(Numbering(cells))
        else:
            users = [n for n, (_, side) in zip(listed, arrays, strict=True) if part in side[1:]]
            numberings.append(Numbering(sum(users), renumbered=True))
    if (largest := max(*listed, *(x.size for x in numberings))) >= TOO_MANY:
        raise ValueError(
            "a product of two sparse arrays takes under 2**31 entries and occupied rows in each "
            f"batch element, not {largest}: multiply blocks of rows one at a time"
        )
    ready = [_is_matrix(a, side, roles, numberings) for a, side in arrays]
    first, extents = outlines[0], roles.shape_of(roles.result.sparse)
    dtype = index_dtype_for(extents, max(a.index_dtype for a in outlines))
    compressed = (
        first.format == "bcsr"
        and len(extents) == 2
        and affordable(extents[0], first.shape[first.n_batch] + first.nse)
    )
    result = first._replace(index_dtype=dtype)
    ready.append(compressed and _is_matrix(result, _sides(roles)[2], roles, numberings))
    return Layout(roles, tuple(numberings), tuple(ready[:3]), dtype, compressed)


def arrange(arrays: Sequence[SparseArray], layout: Layout) -> tuple[list[Matrix], list[Any]]:
    """The operands, and the pattern to sample on if there is one, as matrices.

    Returns:
        The matrices, which are concrete if the indices are, and the cells that renumbered rows and
        columns stand for.
    """
    made, tables = [None] * len(arrays), [None, None]
    if not all(layout.is_matrix[: len(arrays)]):
        structures = [structure_of(a) for a in arrays]
        made, tables = _compat.at_trace_time(_arrange, structures, layout=layout)
    own = lambda a: Matrix(Csr(a.indices, a.indptr))
    return [matrix or own(a) for matrix, a in zip(made, arrays, strict=True)], tables


@staged
def _to_structure(csr: Csr, tables: Sequence[Any], *, layout: Layout) -> tuple[Buffers, Any]:
    (indices, indptr), roles = csr, layout.roles
    is_plain = roles.result == (roles.riding, roles.rows + roles.columns, ())
    is_plain &= len(roles.rows) == len(roles.columns) == 1 and all(x is None for x in tables)
    if is_plain and not layout.compressed:
        pairs = canonical.decompress(indices, indptr, extents=roles.shape_of(roles.result.sparse))
        return Buffers(None, pairs.astype(layout.index_dtype)), None
    rows = expand_indptr(indptr, indices.shape[-1])
    coordinates: dict[int, jax.Array] = {}
    for group, numbers, table in zip(
        (roles.rows, roles.columns), (rows, indices), tables, strict=True
    ):
        if table is None:
            columns = entries.unravel_coordinates(numbers, roles.shape_of(group))
        else:
            columns = list(jnp.moveaxis(take_entries(table, numbers), -1, 0))
        coordinates.update(zip(group, columns, strict=True))
    sparse, source = roles.result.sparse, None
    extents = roles.shape_of(sparse)
    columns = [coordinates[label].astype(layout.index_dtype) for label in sparse]
    packed = entries.pack(columns, rows < indptr.shape[-1] - 1, extents)
    axes = [(roles.rows + roles.columns).index(label) for label in sparse]
    if n_keys := entries.sort_keys_for(axes):
        packed, source = sort_entries(packed, extents, tuple(range(len(sparse))), n_keys)
    packed = packed.squeeze(range(len(roles.result.batch), len(roles.riding)))
    structure = canonical.compress(packed, extents=extents) if layout.compressed else (packed,)
    return Buffers(None, *structure), source


def to_structure(csr: Csr, tables: Sequence[Any], layout: Layout) -> tuple[Buffers, Any]:
    """The result's index buffers from its matrix, and the `source` of its entries in the matrix."""
    if layout.is_matrix[2]:
        return Buffers(None, *csr), None
    return _compat.at_trace_time(_to_structure, csr, tables, layout=layout)
