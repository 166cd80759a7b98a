"""Graphs of unequal size as one block-diagonal matrix."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core import canonical, validation
from ndsparse._core.array import SparseArray
from ndsparse._core.bcsr import BCSR
from ndsparse._core.capacity import ReportedCapacity
from ndsparse._core.checks import depending_on, require
from ndsparse._core.errors import CapacityError
from ndsparse._core.operation import operation
from ndsparse._core.storage import Buffers
from ndsparse._ops.common import entries
from ndsparse._ops.common.fill import without_fill
from ndsparse._ops.common.operands import operand
from ndsparse._ops.common.resize import structure_of
from ndsparse._ops.common.split import with_index_dtype
from ndsparse._ops.graphs import blocks, choose
from ndsparse._ops.graphs.blocks import Capacity
from ndsparse._run import staged


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PackedBatch:
    """Graphs side by side along the diagonal of one matrix: what `pack` returns. It is a pytree.

    A node is a row of the matrix. Rows past the last graph are spare: they hold no entry, belong
    to no graph, and have zeros for features.
    """

    matrix: BCSR
    """The block-diagonal matrix, with any edge features as its dense axes."""
    row_starts: jax.Array
    """The first row of each graph, and then the first spare row."""
    # None if every graph is square.
    _column_starts: jax.Array | None = None
    # The rows and columns of the batched array that was packed, if one was.
    _padded: tuple[int, ...] | None = dataclasses.field(default=None, metadata={"static": True})

    def __len__(self) -> int:
        """The number of graphs."""
        return self.row_starts.shape[-1] - 1

    def __repr__(self) -> str:
        try:
            return f"PackedBatch({len(self)} graphs, {self.matrix})"
        except (AttributeError, IndexError, TypeError):
            # JAX also puts specs and other placeholders in the place of buffers.
            return object.__repr__(self)

    @property
    def sizes(self) -> jax.Array:
        """The number of nodes of each graph."""
        return staged(jnp.diff, compile=False)(self.row_starts)

    @property
    def node_mask(self) -> jax.Array:
        """For each row, whether it is a node rather than spare."""
        return entries.stored_mask(self.members)

    @property
    @operation
    def members(self) -> BCSR:
        """Graphs by rows, with a one for each node: `matmul(members, h, reduce=...)` pools."""
        rows = self.matrix._sparse_shape[0]
        return _members(self.row_starts, rows=rows, dtype=self.matrix.dtype)

    @property
    def T(self) -> "PackedBatch":
        """Every graph transposed. Its `members`, `pack` and `unpack` serve this batch's columns."""
        axis = self.matrix.n_batch
        matrix = entries.to_bcsr(self.matrix.swapaxes(axis, axis + 1))
        padded = self._padded and self._padded[::-1]
        if self._column_starts is None:
            return PackedBatch(matrix, self.row_starts, None, padded)
        return PackedBatch(matrix, self._column_starts, self.row_starts, padded)

    @operation
    def with_matrix(self, matrix: SparseArray) -> Self:
        """These graphs with other edges or edge values, such as `matrix.with_data(values)`.

        An entry that joins two graphs, or lies in a spare row or column, raises.
        """
        own, new = self._single().matrix, operand(matrix)
        if not entries.is_sparse(new) or new.n_batch or new._sparse_shape != own._sparse_shape:
            raise ValueError(
                f"expected a sparse array with no batch axes and sparse axes {own._sparse_shape}, "
                f"got {new if entries.is_sparse(new) else type(matrix).__name__}"
            )
        new = entries.to_bcsr(without_fill(new, "a packed batch"))._alias()
        if new._has_pattern_of(own):
            return dataclasses.replace(self, matrix=new)
        new = entries.to_bcsr(with_index_dtype(new, self.row_starts.dtype))
        inside = blocks.stays_in_blocks(structure_of(new), *self._boundaries[:2])
        ok = require(inside, "an entry of this matrix joins two graphs, or lies in a spare row")
        return dataclasses.replace(self, matrix=new._replace(indptr=depending_on(ok, new.indptr)))

    @operation
    def pack(self, features: Any) -> jax.Array:
        """Node features as one array `(rows, ...)`, with zeros in the spare rows.

        Args:
            features: a list with one array `(nodes, ...)` for each graph, or a padded array
                `(graphs, size, ...)`.
        """
        rows = self._single().matrix.shape[0]
        if len(features) != len(self):
            raise ValueError(f"there are {len(self)} graphs, but features for {len(features)}")
        if isinstance(features, list | tuple):
            return self._pack_list([validation.as_values(x) for x in features], rows)
        padded = validation.as_values(features)
        if padded.ndim < 2:
            raise ValueError(f"padded features are (graphs, size, ...), got shape {padded.shape}")
        starts = self._starts_within(padded.shape[1], "the features are padded to")
        return blocks.join_values(padded, starts, length=rows)

    @operation
    def unpack(self, h: Any, *, size: int | None = None) -> Any:
        """The inverse of `pack`: a list of arrays, or a padded array if one of those was packed.

        Args:
            h: one row for each row of `matrix`.
            size: return an array `(graphs, size, ...)` that is padded with zeros. Under `jit` the
                sizes of the graphs are unknown, so there can be no list.
        """
        h = _with_rows(h, self._single().matrix.shape[0], "rows")
        if size is None and self._padded:
            size = self._padded[0]
        if size is not None:
            (size,) = validation.as_shape(size)
            return blocks.split_values(h, self._starts_within(size, "size is"), length=size)
        if not _jax.is_concrete(self.row_starts):
            raise TypeError("the sizes of the graphs are unknown while tracing: pass size=")
        ends = _jax.to_host(self.row_starts)[1:]
        if not _jax.is_concrete(h):
            return jnp.split(h, ends)[:-1]
        # On the host, since a slice of each new size would compile. The parts may keep the copy.
        return jax.device_put(np.split(_jax.to_host(h).copy(), ends)[:-1])

    @operation
    def to_batched(self, *, shape: Sequence[int] | None = None, nse: int | None = None) -> BCSR:
        """The way back: an array `(graphs, *shape, *dense)`, with each graph at the top left.

        Args:
            shape: the rows and columns of one batch element; by default, those of the batched
                array that was packed, or else the least that suffice.
            nse: its capacity. Too little of either raises.
        """
        matrix, (rows, columns, _) = self._single().matrix, self._boundaries
        extents = (self._padded or (None, None)) if shape is None else validation.as_shape(shape)
        if len(extents) != 2:
            raise ValueError(f"shape is the rows and columns of one graph, got {shape}")
        capacity, ok = choose.fit_largest(self._boundaries, (*extents, nse), self._capacity)
        return blocks.split_blocks(matrix, depending_on(ok, rows), columns, capacity=capacity)

    @operation
    def take(
        self,
        ids: Any,
        *features: Any,
        rows: int | None = None,
        nse: int | None = None,
        where: Any = None,
        columns: int | None = None,
        column_features: Sequence[Any] = (),
    ) -> Any:
        """A mini-batch, made on the device at a cost that follows its own size.

        Args:
            ids: the numbers of the graphs, in any order. They may repeat and be traced. Negative
                ones count from the end, and one that is out of range raises.
            *features: arrays, or pytrees of arrays, with one row for each row of `matrix`.
            rows: the rows of the result.
            nse: its capacity. Tracing needs both, which `capacity` finds. Too little raises.
            where: a boolean for each id; where it is false, the graph is empty. This gives a short
                last batch the shapes of the others.
            columns: like `rows`, if the graphs are not all square.
            column_features: like `features`, with one row for each column of `matrix`.

        Returns:
            A `PackedBatch` of `len(ids)` graphs; with features, a tuple of that and each of them.
        """
        height, width, _ = self._single()._capacity
        ids, where = choose.checked_ids(ids, where, len(self))
        both = (
            jax.tree.map(lambda x: _with_rows(x, height, "rows"), features),
            jax.tree.map(lambda x: _with_rows(x, width, "columns"), tuple(column_features)),
        )
        if isinstance(nse, ReportedCapacity):
            needed = choose.count_entries(self._boundaries, ids, where)
            where = where & nse.holds(needed, len(ids) * self.matrix.nse)
        asked = rows, choose.columns_for(rows, columns, self._column_starts is None), nse
        is_known = _jax.is_concrete(self._boundaries, ids, where)
        if is_known:
            needed = self._boundaries.sizes_on_host(ids[where]).sum(1)
            capacity = choose.fit_capacity(asked, needed, "this mini-batch")
        elif None in asked:
            raise CapacityError(
                "the size of this mini-batch is unknown while tracing: find capacity = "
                "batch.capacity(batch_size) outside jit, and call take(ids, ..., **capacity)"
            )
        else:
            capacity = choose.checkable(asked, self._capacity)
        if max(capacity) >= np.iinfo(self.row_starts.dtype).max:
            raise ValueError(f"{self.row_starts.dtype} indices cannot count to {max(capacity)}")
        starts = self.row_starts, self._column_starts
        matrix, starts, both = choose.take_graphs(
            self.matrix, starts, ids, where, both, capacity=capacity, check=not is_known
        )
        batch = PackedBatch(matrix, *starts, self._padded)
        return (batch, *both[0], *both[1]) if any(both) else batch

    @operation
    def capacity(self, batches: int | Sequence[Any], *, repeats: bool = False) -> dict[str, int]:
        """Capacities that suffice, as keywords for `take`: `take(ids, x, **capacity)`.

        Args:
            batches: a batch size, to hold any choice of that many graphs; or the `ids` of every
                mini-batch to come, to hold just those, which leaves fewer rows spare.
            repeats: with a batch size, allow for one graph being chosen several times.
        """
        if not _jax.is_concrete(self._single()._boundaries, batches):
            raise TypeError("capacities set the sizes of buffers: find them outside jit")
        found = choose.capacity_for(self._boundaries, batches, repeats)._asdict()
        if self._column_starts is None:
            del found["columns"]
        return found

    @property
    def _boundaries(self) -> choose.Boundaries:
        columns = self.row_starts if self._column_starts is None else self._column_starts
        return choose.Boundaries(self.row_starts, columns, self.matrix.indptr)

    @property
    def _capacity(self) -> Capacity:
        rows, columns = self.matrix._sparse_shape
        return Capacity(rows, columns, self.matrix.nse)

    def _single(self) -> Self:
        if self.row_starts.ndim != 1:
            raise ValueError(
                f"this is a stack of {self.row_starts.shape[:-1]} packed batches: use it under "
                "vmap or scan"
            )
        return self

    def _starts_within(self, size: int, what: str) -> jax.Array:
        """`row_starts`, tied to a check that no graph has more than `size` nodes."""
        ok = require(
            staged(lambda sizes: sizes <= size, compile=False)(self.sizes),
            f"{what} {size}, but a graph has more nodes than that",
        )
        return depending_on(ok, self.row_starts)

    def _pack_list(self, parts: Sequence[Any], rows: int) -> jax.Array:
        if len(shapes := {x.shape[1:] if x.ndim else None for x in parts}) != 1 or None in shapes:
            raise ValueError("the features of the graphs must all be (nodes, ...) with equal `...`")
        lengths = np.array([len(x) for x in parts], self.row_starts.dtype)
        ok: Any = True
        if not _jax.is_concrete(self.row_starts):
            ok = require(self.sizes == lengths, "the features of a graph do not match its nodes")
        elif wrong := np.flatnonzero(
            (sizes := np.diff(_jax.to_host(self.row_starts))) != lengths
        ).tolist():
            i = wrong[0]
            raise ValueError(f"graph {i} has {sizes[i]} nodes, but features for {lengths[i]}")
        if lengths.sum() > rows:
            raise ValueError(f"there are {rows} rows, but features for {lengths.sum()} nodes")
        spare = np.zeros((rows - lengths.sum(), *parts[0].shape[1:]), parts[0].dtype)
        return depending_on(ok, canonical.to_device(concatenate_values([*parts, spare])))


@staged
def _members(starts: jax.Array, *, rows: int, dtype: Any) -> BCSR:
    slots = (*starts.shape[:-1], rows)
    nodes = jax.lax.broadcasted_iota(starts.dtype, slots, len(slots) - 1)
    return BCSR._wrap(Buffers(jnp.ones(slots, dtype), nodes, starts), (starts.shape[-1] - 1, rows))


def concatenate_values(parts: Sequence[Any]) -> Any:
    """With JAX's promotion, but on the host where that can be, so that nothing compiles."""
    dtype = jnp.result_type(*{x.dtype for x in parts})
    if _jax.is_concrete(parts):
        return np.concatenate([validation.checked_cast(_jax.to_host(x), dtype) for x in parts])
    return jnp.concatenate(parts, dtype=dtype)


def _with_rows(x: Any, rows: int, unit: str) -> Any:
    x = validation.as_values(x)
    if x.shape[:1] != (rows,):
        raise ValueError(
            f"features of shape {x.shape} do not match the {rows} {unit} of the matrix: make them "
            "with the batch's pack()"
        )
    return x
