"""Seeing the arrays of a product as CSR matrices, and the resulting matrix as an array."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse._core import canonical
from ndsparse._core.array import SparseArray
from ndsparse._core.capacity import affordable
from ndsparse._core.storage import Buffers
from ndsparse._core.validation import index_dtype_for
from ndsparse._kernels.kernel import map_batch
from ndsparse._kernels.spgemm.portable import TOO_MANY
from ndsparse._kernels.spgemm.primitives import Csr
from ndsparse._kernels.structure.coordinates import in_range, unravel_coordinates
from ndsparse._kernels.structure.expand import expand_indptr
from ndsparse._kernels.structure.sort import group_entries, sort_entries
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common import entries
from ndsparse._ops.common.resize import structure_of
from ndsparse._ops.products.labels import Labels
from ndsparse._ops.products.sparse_sparse.roles import (
    ENTRY,
    Group,
    Outline,
    Roles,
    Split,
    assign_roles,
)
from ndsparse._run import staged

# The kernels take time and memory for every row and column. Past this many for each entry, only
# the occupied ones are numbered.
_CELLS_PER_ENTRY = 8
_FREE_CELLS = 1024

# The three groups of axes in a matrix product.
_ROWS, _INNER, _COLUMNS = range(3)


class CsrForm(NamedTuple):
    """An operand or the result, as the matrix that the kernels see."""

    csr: Csr
    # Where each entry lies in the array's `flatten`ed data; None if they are in the same order.
    source: Any = None


class Numbering(NamedTuple):
    """How the cells of a group of axes are numbered: all of them, or only the occupied ones."""

    size: int
    renumbered: bool = False


class Arrangement(NamedTuple):
    """How the arrays of a product become matrices. It follows from shapes and splits alone."""

    roles: Roles
    # Indexed by _ROWS, _INNER and _COLUMNS.
    numberings: tuple[Numbering, ...]
    # For each operand, then any pattern to sample on: whether its own buffers are its matrix.
    given_as_csr: tuple[bool, ...]
    result_is_csr: bool
    result_is_bcsr: bool
    result_index_dtype: np.dtype

    @property
    def columns(self) -> int:
        return self.numberings[_COLUMNS].size


class Tables(NamedTuple):
    """The cells that the numbers of rows and columns stand for; None unless renumbered."""

    rows: Any = None
    columns: Any = None


class _Placement(NamedTuple):
    """Which of _ROWS, _INNER and _COLUMNS an array's matrix has as its rows and its columns."""

    split: Split
    rows: int
    columns: int

    def uses(self, part: int) -> bool:
        return part in (self.rows, self.columns)


class Listing(NamedTuple):
    """An array's entries, `(*kernel_batch, n)` each, with other batch and dense axes unfolded."""

    coordinates: dict[int, jax.Array]
    stored: jax.Array


def flatten(x: jax.Array, split: Split, kernel_batch: Group) -> jax.Array:
    """What is shaped like an array's data, as `(*kernel_batch, n)` after any new leading axes."""
    own = split.data_axes
    extra = x.ndim - len(own)
    sizes = dict(zip(own, x.shape[extra:], strict=True))
    rest = [label for label in own if label not in kernel_batch]
    order = [label for label in (*kernel_batch, *rest) if label in own]
    x = x.transpose([*range(extra), *(extra + own.index(label) for label in order)])
    lead = [sizes.get(label, 1) for label in kernel_batch]
    return x.reshape(*x.shape[:extra], *lead, math.prod(sizes[label] for label in rest))


def unflatten(x: jax.Array, roles: Roles, nse: int) -> jax.Array:
    """The inverse of `flatten`, for the result's data."""
    own, extra = roles.result.data_axes, x.ndim - 1 - len(roles.kernel_batch)
    rest = [label for label in own if label not in roles.kernel_batch]
    x = x.reshape(*x.shape[:-1], *(nse if label == ENTRY else roles.sizes[label] for label in rest))
    order = [*roles.kernel_batch, *rest]
    return x.transpose([*range(extra), *(extra + order.index(label) for label in own)])


def _folded(split: Split, roles: Roles) -> Group:
    return tuple(label for label in split.batch + split.dense if label not in roles.kernel_batch)


def _list_entries(a: SparseArray, split: Split, roles: Roles) -> Listing:
    indices, own, folded = entries.to_bcoo(a).indices, split.data_axes, _folded(split, roles)
    held = (*indices.shape[:-1], *[1] * len(split.dense))
    shape = [roles.sizes[x] if x in folded else size for x, size in zip(own, held, strict=True)]
    spread = lambda x: flatten(jnp.broadcast_to(x.reshape(held), shape), split, roles.kernel_batch)
    coordinates = {label: spread(indices[..., axis]) for axis, label in enumerate(split.sparse)}
    for label in folded:
        along = jax.lax.broadcasted_iota(indices.dtype, shape, own.index(label))
        coordinates[label] = flatten(along, split, roles.kernel_batch)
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
) -> CsrForm:
    pairs, source = entries.pack(numbers, stored, shape), None
    if n_keys:
        pairs, source = sort_entries(pairs, shape, (0, 1), n_keys)
    return CsrForm(Csr(*canonical.compress(pairs, extents=shape)), source)


def _sort_keys(split: Split, rows: Group, columns: Group, roles: Roles) -> int:
    """Whether entries need no sort, a stable one by row, or one by row and column."""
    long = lambda labels: [x for x in labels if x not in roles.kernel_batch and roles.sizes[x] != 1]
    own, rest = long(split.axes), long(label for label in columns if label not in rows)
    if own == long(rows) + rest and roles.cells(_folded(split, roles)) == 1:
        return 0
    return 1 if rest == [label for label in own if label in rest] else 2


def _placements(roles: Roles) -> list[_Placement]:
    return [
        _Placement(roles.left, _ROWS, _INNER),
        _Placement(roles.right, _INNER, _COLUMNS),
        _Placement(roles.result, _ROWS, _COLUMNS),
    ]


@staged
def _arrange(
    arrays: Sequence[SparseArray], *, arrangement: Arrangement
) -> tuple[list[CsrForm | None], Tables]:
    roles, numberings = arrangement.roles, arrangement.numberings
    placements = _placements(roles)[: len(arrays)]
    groups = (roles.rows, roles.inner, roles.columns)
    listings = [_list_entries(a, x.split, roles) for a, x in zip(arrays, placements, strict=True)]
    numbers, tables = {}, []
    for part, (group, numbering) in enumerate(zip(groups, numberings, strict=True)):
        users = [i for i, placement in enumerate(placements) if placement.uses(part)]
        numbered, table = _number([listings[i] for i in users], group, roles, numbering)
        numbers.update({(i, part): number for i, number in zip(users, numbered, strict=True)})
        tables.append(table)
    forms: list[CsrForm | None] = []
    for i, (split, row, column) in enumerate(placements):
        if arrangement.given_as_csr[i]:
            forms.append(None)
            continue
        shape = (numberings[row].size, numberings[column].size)
        n_keys = _sort_keys(split, groups[row], groups[column], roles)
        form = _as_matrix((numbers[i, row], numbers[i, column]), listings[i].stored, shape, n_keys)
        is_result = (row, column) == (_ROWS, _COLUMNS)
        if is_result and form.source is not None:
            # Values move the other way for the result: from the matrix to the array.
            count = form.source.shape[-1]
            places = jnp.broadcast_to(jnp.arange(count, dtype=np.int32), form.source.shape)
            form = form._replace(source=_scatter(places, form.source, count))
        forms.append(form)
    return forms, Tables(tables[_ROWS], tables[_COLUMNS])


def _is_csr(
    a: Outline, placement: _Placement, roles: Roles, numberings: Sequence[Numbering]
) -> bool:
    (split, row, column), groups = placement, (roles.rows, roles.inner, roles.columns)
    return (
        a.format == "bcsr"
        and a.index_dtype == np.int32
        and split == Split(roles.kernel_batch, groups[row] + groups[column], ())
        and len(groups[row]) == 1
        and not (numberings[row].renumbered or numberings[column].renumbered)
    )


@functools.lru_cache(maxsize=1024)
def choose_arrangement(
    labels: tuple[Labels, Labels, Labels], outlines: tuple[Outline, ...], dense_output: bool
) -> Arrangement:
    """`outlines` are those of the operands, then of the pattern to sample on, if there is one."""
    roles = assign_roles(labels, outlines)
    arrays = list(zip(outlines, _placements(roles), strict=False))
    listed = [a.nse * roles.cells(_folded(placement.split, roles)) for a, placement in arrays]
    held = sum(listed) + sum(a.shape[a.n_batch] for a in outlines if a.format == "bcsr")
    numberings = []
    for part, group in enumerate((roles.rows, roles.inner, roles.columns)):
        cells = roles.cells(group)
        if cells <= _CELLS_PER_ENTRY * held + _FREE_CELLS or (dense_output and part != _INNER):
            numberings.append(Numbering(cells))
        else:
            users = [n for n, (_, x) in zip(listed, arrays, strict=True) if x.uses(part)]
            numberings.append(Numbering(sum(users), renumbered=True))
    if (largest := max(*listed, *(x.size for x in numberings))) >= TOO_MANY:
        raise ValueError(
            "a product of two sparse arrays takes under 2**31 entries and occupied rows in each "
            f"batch element, not {largest}: multiply blocks of rows one at a time"
        )
    given_as_csr = tuple(_is_csr(a, placement, roles, numberings) for a, placement in arrays)
    first, extents = outlines[0], roles.shape_of(roles.result.sparse)
    dtype = index_dtype_for(extents, max(a.index_dtype for a in outlines))
    is_bcsr = (
        first.format == "bcsr"
        and len(extents) == 2
        and affordable(extents[0], first.shape[first.n_batch] + first.nse)
    )
    result = first._replace(index_dtype=dtype)
    is_csr = is_bcsr and _is_csr(result, _placements(roles)[-1], roles, numberings)
    return Arrangement(roles, tuple(numberings), given_as_csr, is_csr, is_bcsr, dtype)


def arrange(
    arrays: Sequence[SparseArray], arrangement: Arrangement
) -> tuple[list[CsrForm], Tables]:
    """The operands, and any pattern to sample on, as matrices: concrete if their indices are."""
    made: list[CsrForm | None] = [None] * len(arrays)
    tables = Tables()
    if not all(arrangement.given_as_csr):
        structures = [structure_of(a) for a in arrays]
        made, tables = _arrange(structures, arrangement=arrangement)
    pairs = zip(made, arrays, strict=True)
    return [form or CsrForm(Csr(a.indices, a._buffers.indptr)) for form, a in pairs], tables


@staged
def _to_structure(csr: Csr, tables: Tables, *, arrangement: Arrangement) -> tuple[Buffers, Any]:
    (indices, indptr), roles = csr, arrangement.roles
    is_plain = roles.result == (roles.kernel_batch, roles.rows + roles.columns, ())
    is_plain &= len(roles.rows) == len(roles.columns) == 1 and all(x is None for x in tables)
    if is_plain and not arrangement.result_is_bcsr:
        pairs = canonical.decompress(indices, indptr, extents=roles.shape_of(roles.result.sparse))
        return Buffers(None, pairs.astype(arrangement.result_index_dtype)), None
    rows = expand_indptr(indptr, indices.shape[-1])
    coordinates: dict[int, jax.Array] = {}
    for group, numbers, table in zip(
        (roles.rows, roles.columns), (rows, indices), tables, strict=True
    ):
        if table is None:
            columns = unravel_coordinates(numbers, roles.shape_of(group))
        else:
            columns = list(jnp.moveaxis(take_entries(table, numbers), -1, 0))
        coordinates.update(zip(group, columns, strict=True))
    sparse, source = roles.result.sparse, None
    extents = roles.shape_of(sparse)
    columns = [coordinates[label].astype(arrangement.result_index_dtype) for label in sparse]
    packed = entries.pack(columns, rows < indptr.shape[-1] - 1, extents)
    axes = [(roles.rows + roles.columns).index(label) for label in sparse]
    if n_keys := entries.sort_keys_for(axes):
        packed, source = sort_entries(packed, extents, tuple(range(len(sparse))), n_keys)
    packed = packed.squeeze(range(len(roles.result.batch), len(roles.kernel_batch)))
    structure = (
        canonical.compress(packed, extents=extents) if arrangement.result_is_bcsr else (packed,)
    )
    return Buffers(None, *structure), source


def to_structure(csr: Csr, tables: Tables, arrangement: Arrangement) -> tuple[Buffers, Any]:
    """The result's index buffers from its matrix, and the `source` of its entries in the matrix."""
    if arrangement.result_is_csr:
        return Buffers(None, *csr), None
    return _to_structure(csr, tables, arrangement=arrangement)
