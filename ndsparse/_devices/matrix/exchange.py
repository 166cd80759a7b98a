"""The two ways in which a device gets the rows of a dense operand that its entries refer to.

All methods run inside `shard_map`, on a device's blocks of entries and its rows of the operand.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._core.array import SparseArray
from ndsparse._devices.matrix.line import DeviceLine
from ndsparse._kernels.structure.coordinates import gather_or
from ndsparse._ops.common import entries
from ndsparse._ops.products.matmul import matmul


def _add_to_rows(x: jax.Array, rows: jax.Array, terms: jax.Array) -> jax.Array:
    add = x.at[rows].max if x.dtype == bool else x.at[rows].add
    return add(terms, mode="drop")


def _row_sums(block: SparseArray, dtype: Any) -> jax.Array:
    return matmul(block, jnp.ones(block.shape[1], dtype))


def _at_entries(vector: jax.Array, block: SparseArray, axis: int) -> jax.Array:
    """The element for each entry's row or column, and 1 in the padding."""
    picked = vector.at[entries.coordinate(block, axis)].get(mode="clip")
    return jnp.where(entries.stored_mask(block), picked, 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Halo:
    """Only the needed rows travel.

    The first block takes the own rows of the operand, and the second those received, end to end.

    Attributes:
        requests: for each distance, the rows that the device so many ranks back needs.
        border: the own row that each row of the second block stands for. Here and in `requests`,
            the padding is out of range.
        distances: from a device to each of those that it receives from.
    """

    requests: tuple[jax.Array, ...]
    border: jax.Array
    distances: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def n_received(self, line: DeviceLine, share: int) -> int:
        return sum(request.shape[-1] for request in self.requests)

    def _received(self, line: DeviceLine, x: jax.Array) -> jax.Array:
        pairs = zip(self.requests, self.distances, strict=True)
        parts = [line.fetch(gather_or(x, request, 0), distance) for request, distance in pairs]
        # Without any, the second block is one column of padding.
        return jnp.concatenate(parts or [x[:1]])

    def product(self, line: DeviceLine, blocks: Any, x: jax.Array) -> jax.Array:
        at_border = matmul(blocks[1], self._received(line, x))
        return _add_to_rows(matmul(blocks[0], x), self.border, at_border)

    def transposed_product(self, line: DeviceLine, blocks: Any, y: jax.Array) -> jax.Array:
        total = matmul(blocks[0].T, y)
        for_others = matmul(blocks[1].T, gather_or(y, self.border, 0))
        for request, distance in zip(self.requests, self.distances, strict=True):
            leaving, for_others = for_others[: len(request)], for_others[len(request) :]
            total = _add_to_rows(total, request, line.fetch(leaving, -distance))
        return total

    def row_sums(self, blocks: Any, dtype: Any) -> jax.Array:
        return _add_to_rows(_row_sums(blocks[0], dtype), self.border, _row_sums(blocks[1], dtype))

    def at_rows(self, blocks: Any, vector: jax.Array) -> list[jax.Array]:
        at_border = gather_or(vector, self.border, 0)
        return [_at_entries(vector, blocks[0], 0), _at_entries(at_border, blocks[1], 0)]

    def at_columns(self, line: DeviceLine, blocks: Any, vector: jax.Array) -> list[jax.Array]:
        received = self._received(line, vector)
        return [_at_entries(vector, blocks[0], 1), _at_entries(received, blocks[1], 1)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Ring:
    """Each device's rows go round in a circle.

    The first block takes the own rows. The second is a batch, with a matrix for each other device
    in the order of their distances. Were the loop over it unrolled, the compiler would fetch the
    rows of all devices ahead.
    """

    def n_received(self, line: DeviceLine, share: int) -> int:
        return (line.size - 1) * share

    def product(self, line: DeviceLine, blocks: Any, x: jax.Array) -> jax.Array:
        def step(state: Any, block: SparseArray) -> Any:
            total, passing = state[0], line.fetch(state[1], 1)
            return (total + matmul(block, passing), passing), None

        return jax.lax.scan(step, (matmul(blocks[0], x), x), blocks[1])[0][0]

    def transposed_product(self, line: DeviceLine, blocks: Any, y: jax.Array) -> jax.Array:
        def step(passing: jax.Array, block: SparseArray) -> Any:
            return line.fetch(passing + matmul(block.T, y), -1), None

        own = matmul(blocks[0].T, y)
        return own + jax.lax.scan(step, jnp.zeros_like(own), blocks[1], reverse=True)[0]

    def row_sums(self, blocks: Any, dtype: Any) -> jax.Array:
        step = lambda total, block: (total + _row_sums(block, dtype), None)
        return jax.lax.scan(step, _row_sums(blocks[0], dtype), blocks[1])[0]

    def at_rows(self, blocks: Any, vector: jax.Array) -> list[jax.Array]:
        return [_at_entries(vector, block, 0) for block in blocks]

    def at_columns(self, line: DeviceLine, blocks: Any, vector: jax.Array) -> list[jax.Array]:
        def step(passing: jax.Array, block: SparseArray) -> Any:
            passing = line.fetch(passing, 1)
            return passing, _at_entries(passing, block, 1)

        return [_at_entries(vector, blocks[0], 1), jax.lax.scan(step, vector, blocks[1])[1]]
