"""Putting runs of consecutive positions end to end, as when rows are taken from a matrix."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ndsparse._kernels.structure.expand import expand_indptr
from ndsparse._kernels.structure.take import take_entries


class Slots(NamedTuple):
    """What each slot `(*batch, nse)` of the result holds."""

    run: jax.Array
    # Out of range where the slot is not used.
    position: jax.Array
    used: jax.Array


class Runs(NamedTuple):
    # `(*batch, runs)`: the first position of each run.
    starts: jax.Array
    # `(*batch, runs + 1)`: the first slot of each run in the result, like CSR's indptr.
    offsets: jax.Array
    # The last offset. Offsets stop at the limit of their dtype rather than wrap round.
    total: jax.Array

    @classmethod
    def of(cls, starts: jax.Array, lengths: jax.Array) -> "Runs":
        ends = jnp.cumsum(lengths, -1, lengths.dtype)
        # No length is negative, so a total that wraps round passes through a negative value.
        number = lax.broadcasted_iota(ends.dtype, ends.shape, ends.ndim - 1)
        wrapped = number.min(-1, where=ends < 0, initial=ends.shape[-1], keepdims=True)
        ends = jnp.where(number >= wrapped, jnp.iinfo(ends.dtype).max, ends)
        offsets = jnp.pad(ends, [(0, 0)] * (ends.ndim - 1) + [(1, 0)])
        return cls(starts, offsets, offsets[..., -1])

    def slots(self, nse: int) -> Slots:
        slot = lax.broadcasted_iota(self.offsets.dtype, (*self.total.shape, nse), self.total.ndim)
        used = slot < self.total[..., None]
        if self.starts.shape[-1] == 1:
            run, shift = (~used).astype(slot.dtype), self.starts
        else:
            run = expand_indptr(self.offsets, nse)
            shift = take_entries(self.starts - self.offsets[..., :-1], run)
        return Slots(run, jnp.where(used, slot + shift, jnp.iinfo(slot.dtype).max), used)
