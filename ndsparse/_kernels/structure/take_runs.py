"""Copying `Runs` of an array end to end, without listing the position of every slot."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._kernels.kernel import Kernel, Spec, map_batch
from ndsparse._kernels.structure.coordinates import gather_or, is_native_index
from ndsparse._kernels.structure.runs import Runs
from ndsparse._kernels.structure.take import scatter_back

# Up to here, comparing each slot with every offset is one short kernel on a GPU.
_FEW_RUNS = 128


def _locate(starts: jax.Array, offsets: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
    """The run of each slot and the position that it copies; out of range after the last run."""
    slot = jnp.arange(length, dtype=offsets.dtype)
    method = "compare_all" if len(starts) <= _FEW_RUNS else "scan_unrolled"
    run = jnp.searchsorted(offsets[1:], slot, side="right", method=method)
    position = slot + gather_or(starts - offsets[:-1], run, 0)
    return run, jnp.where(slot < offsets[-1], position, jnp.iinfo(slot.dtype).max)


def _portable_take(values: jax.Array, starts: Any, offsets: Any, *, length: int) -> Any:
    return (gather_or(values, _locate(starts, offsets, length)[1], 0),)


def _portable_renumber(
    numbers: jax.Array, starts: Any, offsets: Any, shifts: Any, spare: Any, *, length: int
) -> Sequence[jax.Array]:
    run, position = _locate(starts, offsets, length)
    shifted = gather_or(numbers, position, 0) + gather_or(shifts, run, 0)
    return (jnp.where(position < len(numbers), shifted, spare),)


def _result_types(values: Spec, *_: Spec, length: int) -> list[Spec]:
    return [Spec((length, *values.shape[1:]), values.dtype)]


def fits_byte_copy(platform: str, values: jax.Array, starts: jax.Array, *_: Any, **__: Any) -> bool:
    has_whole_bytes = values.dtype.kind in "biufc" or values.dtype == jnp.bfloat16
    return has_whole_bytes and is_native_index(starts)


_take = Kernel("take_runs", _portable_take, _result_types, fits=fits_byte_copy)
_renumber = Kernel("renumber_runs", _portable_renumber, _result_types, fits=fits_byte_copy)
_take.define_multilinear_jvp()


@_take.define_transpose
def _transpose(
    cotangent: jax.Array, values: Any, *runs: jax.Array, n_batch: int, length: int, **_: Any
) -> Any:
    source = map_batch(lambda starts, offsets: _locate(starts, offsets, length)[1], n_batch)(*runs)
    return scatter_back(cotangent, values, source, n_batch=n_batch)


def take_runs(values: jax.Array, runs: Runs, length: int) -> jax.Array:
    """Runs of `values (*batch, n, *rest)` end to end, then zeros up to `length`."""
    n_batch = runs.starts.ndim - 1
    lead, rest = values.shape[: n_batch + 1], values.shape[n_batch + 1 :]
    rows = values.reshape(*lead, math.prod(rest))
    (taken,) = _take(rows, runs.starts, runs.offsets, n_batch=n_batch, length=length)
    return taken.reshape(*taken.shape[:-1], *rest)


def renumber_runs(
    numbers: jax.Array, runs: Runs, length: int, shifts: jax.Array, spare: Any
) -> jax.Array:
    """Runs of `numbers (n,)` end to end, each plus its shift, then `spare` up to `length`.

    All the arrays have one dtype.
    """
    operands = numbers, runs.starts, runs.offsets, shifts, jnp.asarray(spare, numbers.dtype)
    return _renumber(*operands, n_batch=0, length=length)[0]
