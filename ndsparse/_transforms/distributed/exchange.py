"""The two ways in which a device gets the rows of a dense operand that its entries refer to.

All methods run inside `shard_map`, on a device's blocks of entries and its rows of the operand.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._core.array import SparseArray
from ndsparse._ops.common import entries
from ndsparse._ops.products.matmul import matmul
from ndsparse._transforms.distributed.line import DeviceLine


def at_entries(vector: jax.Array, block: SparseArray, axis: int) -> jax.Array:
    """The element for each entry's row or column, and 1 in the padding."""
    picked = vector.at[entries.coordinate(block, axis)].get(mode="clip")
    return jnp.where(entries.stored_mask(block), picked, 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Halo:
    """Only the needed rows travel. The one block's columns are the own rows, then those received.

    Attributes:
        requests: for each distance, the rows that the device so many ranks back needs. The padding
            is out of range.
        distances: from a device to each of those that it receives from.
    """

    requests: tuple[jax.Array, ...]
    distances: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def n_received(self, line: DeviceLine, share: int) -> int:
        return sum(request.shape[-1] for request in self.requests)

    def _with_received(self, line: DeviceLine, x: jax.Array) -> jax.Array:
        received = [
            line.fetch(x.at[request].get(mode="fill", fill_value=0), distance)
            for request, distance in zip(self.requests, self.distances, strict=True)
        ]
        return jnp.concatenate([x, *received])

    def product(self, line: DeviceLine, blocks: Any, x: jax.Array) -> jax.Array:
        return matmul(blocks[0], self._with_received(line, x))

    def transposed_product(self, line: DeviceLine, blocks: Any, y: jax.Array) -> jax.Array:
        sums = matmul(blocks[0].T, y)
        start = len(sums) - sum(map(len, self.requests))
        total = sums[:start]
        for request, distance in zip(self.requests, self.distances, strict=True):
            returned = line.fetch(sums[start : start + len(request)], -distance)
            add = total.at[request].max if total.dtype == bool else total.at[request].add
            total, start = add(returned, mode="drop"), start + len(request)
        return total

    def at_columns(self, line: DeviceLine, blocks: Any, vector: jax.Array) -> list[jax.Array]:
        return [at_entries(self._with_received(line, vector), blocks[0], 1)]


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

    def at_columns(self, line: DeviceLine, blocks: Any, vector: jax.Array) -> list[jax.Array]:
        def step(passing: jax.Array, block: SparseArray) -> Any:
            passing = line.fetch(passing, 1)
            return passing, at_entries(passing, block, 1)

        return [at_entries(vector, blocks[0], 1), jax.lax.scan(step, vector, blocks[1])[1]]
