"""The two ways in which a device gets the rows of a dense operand that its entries refer to.

All methods run inside `shard_map`, on a device's blocks of entries and its rows of the operand.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._core.array import SparseArray
from ndsparse._kernels.structure.coordinates import gather_or
from ndsparse._ops.common import entries
from ndsparse._ops.products.matmul import dot_general

# As `DeviceLine.fetch`.
Fetch = Callable[[jax.Array, int], jax.Array]


def _times(block: SparseArray, x: jax.Array) -> jax.Array:
    """In the dtype of `x`. Integers may wrap round: only the sum of all parts has to fit."""
    return dot_general(block, x, (((1,), (0,)), ((), ())), preferred_element_type=x.dtype)


def _add_to_rows(x: jax.Array, rows: jax.Array, terms: jax.Array) -> jax.Array:
    add = x.at[rows].max if x.dtype == bool else x.at[rows].add
    return add(terms, mode="drop")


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

    def _received(self, fetch: Fetch, x: jax.Array) -> jax.Array:
        pairs = zip(self.requests, self.distances, strict=True)
        parts = [fetch(gather_or(x, request, 0), distance) for request, distance in pairs]
        # Without any, the second block is one column of padding.
        return jnp.concatenate(parts or [x[:1]])

    def product(self, fetch: Fetch, blocks: Any, x: jax.Array) -> jax.Array:
        at_border = _times(blocks[1], self._received(fetch, x))
        return _add_to_rows(_times(blocks[0], x), self.border, at_border)

    def transposed_product(self, fetch: Fetch, blocks: Any, y: jax.Array) -> jax.Array:
        total = _times(blocks[0].T, y)
        for_others = _times(blocks[1].T, gather_or(y, self.border, 0))
        for request, distance in zip(self.requests, self.distances, strict=True):
            leaving, for_others = for_others[: len(request)], for_others[len(request) :]
            total = _add_to_rows(total, request, fetch(leaving, -distance))
        return total

    def at_rows(self, blocks: Any, vector: jax.Array) -> list[jax.Array]:
        at_border = gather_or(vector, self.border, 0)
        return [_at_entries(vector, blocks[0], 0), _at_entries(at_border, blocks[1], 0)]

    def at_columns(self, fetch: Fetch, blocks: Any, vector: jax.Array) -> list[jax.Array]:
        received = self._received(fetch, vector)
        return [_at_entries(vector, blocks[0], 1), _at_entries(received, blocks[1], 1)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Ring:
    """Each device's rows go round in a circle.

    The first block takes the own rows. The second is a batch, with a matrix for each other device
    in the order of their distances. Were the loop over it unrolled, the compiler would fetch the
    rows of all devices ahead.
    """

    def product(self, fetch: Fetch, blocks: Any, x: jax.Array) -> jax.Array:
        def step(state: Any, block: SparseArray) -> Any:
            total, passing = state[0], fetch(state[1], 1)
            return (total + _times(block, passing), passing), None

        return jax.lax.scan(step, (_times(blocks[0], x), x), blocks[1])[0][0]

    def transposed_product(self, fetch: Fetch, blocks: Any, y: jax.Array) -> jax.Array:
        def step(passing: jax.Array, block: SparseArray) -> Any:
            return fetch(passing + _times(block.T, y), -1), None

        own = _times(blocks[0].T, y)
        return own + jax.lax.scan(step, jnp.zeros_like(own), blocks[1], reverse=True)[0]

    def at_rows(self, blocks: Any, vector: jax.Array) -> list[jax.Array]:
        return [_at_entries(vector, block, 0) for block in blocks]

    def at_columns(self, fetch: Fetch, blocks: Any, vector: jax.Array) -> list[jax.Array]:
        def step(passing: jax.Array, block: SparseArray) -> Any:
            passing = fetch(passing, 1)
            return passing, _at_entries(passing, block, 1)

        return [_at_entries(vector, blocks[0], 1), jax.lax.scan(step, vector, blocks[1])[1]]
