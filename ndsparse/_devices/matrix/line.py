"""The devices of one mesh axis, and passing host arrays between their processes.

Every process must make the same calls in the same order, since each may be a collective.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ndsparse import _jax


@dataclasses.dataclass(frozen=True)
class DeviceLine:
    """Devices in the order of a mesh axis. A device's *rank* is its position in that order."""

    mesh: jax.sharding.Mesh
    axis_name: str

    def __post_init__(self) -> None:
        if self.mesh.shape.get(self.axis_name) != self.mesh.size:
            raise ValueError(
                f"all devices must lie along the axis {self.axis_name!r}, but the mesh has the "
                f"axes {dict(self.mesh.shape)}"
            )

    @property
    def size(self) -> int:
        return self.mesh.size

    @property
    def own_ranks(self) -> list[int]:
        devices = enumerate(self.mesh.devices.flat)
        return [rank for rank, device in devices if device.process_index == jax.process_index()]

    @property
    def sharding(self) -> jax.NamedSharding:
        return jax.NamedSharding(self.mesh, jax.P(self.axis_name))

    def map(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`shard_map` over the first axis of every operand and result."""
        spec = jax.P(self.axis_name)
        return jax.shard_map(function, mesh=self.mesh, in_specs=spec, out_specs=spec)

    def fetch(self, x: jax.Array, distance: int) -> jax.Array:
        """Inside `map`: the `x` of the device that is `distance` ranks further on, in a circle."""
        pairs = [((rank + distance) % self.size, rank) for rank in range(self.size)]
        return jax.lax.ppermute(x, self.axis_name, pairs)

    def concatenate(self, parts: Mapping[int, np.ndarray]) -> jax.Array:
        """A sharded array, from a part of the same shape for each own rank."""
        placed = [jax.device_put(x, self.mesh.devices.flat[rank]) for rank, x in parts.items()]
        rows, *rest = placed[0].shape
        shape = (self.size * rows, *rest)
        return jax.make_array_from_single_device_arrays(shape, self.sharding, placed)

    def stack(self, parts: Mapping[int, np.ndarray]) -> jax.Array:
        return self.concatenate({rank: x[None] for rank, x in parts.items()})

    def own_parts(self, x: jax.Array) -> dict[int, np.ndarray]:
        """The inverse of `stack`."""
        return {
            shard.index[0].start or 0: _jax.to_host(shard.data)[0] for shard in x.addressable_shards
        }

    def largest(self, numbers: Any) -> np.ndarray:
        """The elementwise maximum of these integers over the processes."""
        numbers = np.asarray(numbers, np.int64)
        table = self.gather(dict.fromkeys(self.own_ranks, numbers.ravel()))
        return table.max(0).reshape(numbers.shape)

    def gather(self, rows: Mapping[int, np.ndarray]) -> np.ndarray:
        """The table with a row for every rank, from a vector of int64 for each own rank."""
        if len(rows) == self.size:
            return np.stack([rows[rank] for rank in range(self.size)])
        # JAX would narrow 64-bit integers.
        words = self.stack({rank: row.view(np.uint32) for rank, row in rows.items()})
        everywhere = jax.NamedSharding(self.mesh, jax.P())
        return _jax.to_host(jax.jit(_unchanged, out_shardings=everywhere)(words)).view(np.int64)

    def together(self, work: Callable[[], Any]) -> Any:
        """`work()`. If it raises in any process it raises in all, so that none is left waiting."""
        try:
            result = work()
        except Exception:
            self.largest(jax.process_index())
            raise
        if (failed := self.largest(-1)) >= 0:
            raise ValueError(f"process {failed} failed on its part, and its own error says why")
        return result

    def deliver(
        self, messages: Iterable[tuple[int, np.ndarray]], dtype: np.dtype
    ) -> dict[int, np.ndarray]:
        """Send each vector of records to its rank. Gives all that arrived for each own rank."""
        own = self.own_ranks
        arrived = {rank: [np.empty(0, dtype)] for rank in own}
        outgoing: dict[tuple[int, int], list[np.ndarray]] = {}
        for rank, records in messages:
            if rank in arrived:
                arrived[rank].append(records)
            else:
                sender = own[rank % len(own)]
                outgoing.setdefault((sender, rank), []).append(records)
        own_counts = {rank: np.zeros(self.size, np.int64) for rank in own}
        for (sender, rank), pieces in outgoing.items():
            own_counts[sender][rank] = sum(map(len, pieces))
        counts = self.gather(own_counts)
        senders, receivers = np.nonzero(counts)
        # One distance at a time, so that no device holds more than its longest message.
        for distance in np.unique((senders - receivers) % self.size).tolist():
            lengths = np.roll(counts, -distance, 0).diagonal()
            longest = int(lengths.max())
            sent = {rank: outgoing.pop((rank, (rank - distance) % self.size), []) for rank in own}
            as_bytes = {rank: _padded_bytes(x, longest, dtype) for rank, x in sent.items()}
            received = _pass_on(self.stack(as_bytes), self, distance)
            for rank, content in self.own_parts(received).items():
                arrived[rank].append(content.reshape(-1).view(dtype)[: lengths[rank]])
        return {rank: np.concatenate(arrived.pop(rank)) for rank in own}


def _unchanged(x: jax.Array) -> jax.Array:
    return x


@jax.jit(static_argnums=(1, 2))
def _pass_on(x: jax.Array, line: DeviceLine, distance: int) -> jax.Array:
    return line.map(lambda part: line.fetch(part, distance))(x)


def _padded_bytes(pieces: Sequence[np.ndarray], length: int, dtype: np.dtype) -> np.ndarray:
    padding = np.zeros(length - sum(map(len, pieces)), dtype)
    return np.concatenate([*pieces, padding]).view(np.uint8).reshape(length, -1)
