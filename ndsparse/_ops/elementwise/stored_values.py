"""Applying a function to the stored values, whatever the capacity."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.canonical import along_entries, zero_unless
from ndsparse._core.checks import depending_on, require
from ndsparse._jax import program_of
from ndsparse._kernels.structure.coordinates import mask_for
from ndsparse._ops.common import entries
from ndsparse._ops.common.resize import entry_counts, resize_axis, structure_of
from ndsparse._ops.elementwise import padding
from ndsparse._run import staged

Function = Callable[[jax.Array], Any]

_MIXES = (
    "the function of map_values mixes slots (by {}), and this array has padding that would change "
    "the result: give each statistic where=A.stored_mask(), with axes added to match the data, or "
    "use A.with_data(f(A.data)) and mask the padding yourself"
)
_UNTRACEABLE = (
    "this array has padding, which map_values can keep out of the result only if it can trace the "
    "function ({}): write it in jax.numpy without side effects, or use A.with_data(f(A.data)) and "
    "mask with A.stored_mask() yourself"
)


@staged(for_host=True)
def _fewest_and_most(a: SparseArray) -> jax.Array:
    counts = entry_counts(a)
    return jnp.stack([counts.min(initial=a.nse), counts.max(initial=0)])


def _common_count(a: SparseArray) -> int | None:
    """The number of entries, if it is known now and all batch elements have as many."""
    if a.n_sparse == 0 or a.nse == 0 or 0 in a._batch_shape:
        return a.nse
    if not _jax.is_concrete(structure := structure_of(a)):
        return None
    fewest, most = _fewest_and_most(structure)
    return int(most) if fewest == most else None


@staged
def _ones_in_padding(a: SparseArray) -> tuple[jax.Array, jax.Array]:
    stored = entries.searched_mask(a)
    return jnp.where(mask_for(stored, a.data.shape), a.data, np.ones((), a.dtype)), stored


_zeros_in_padding = staged(zero_unless)


def _checked(a: SparseArray, data: Any, count: int) -> jax.Array:
    if np.shape(data)[a.n_batch : a.n_batch + 1] != (count,):
        raise ValueError(
            f"the function of map_values must keep the leading axes {(*a._batch_shape, count)} of "
            f"the data, but its result has shape {np.shape(data)}"
        )
    return data


def _on_entries_alone(a: SparseArray, function: Function, count: int | None) -> jax.Array | None:
    """None if that cannot be done, as when `function` closes over a value for each slot."""
    # A single entry would broadcast against such an array.
    if count is not None and count > 1:
        with contextlib.suppress(TypeError, ValueError, IndexError):
            data = _checked(a, function(resize_axis(a.data, a.n_batch, count)), count)
            return resize_axis(jnp.asarray(data), a.n_batch, a.nse)
    return None


def _despite_padding(a: SparseArray, function: Function, count: int | None) -> jax.Array:
    values, stored = _ones_in_padding(a)
    try:
        program = program_of(function, values)
    except Exception as error:
        # NumPy code and modules that update their state end here. A plain bug raises again below.
        if (data := _on_entries_alone(a, function, count)) is not None:
            return data
        data = _checked(a, function(values), a.nse)
        return depending_on(require(stored, _UNTRACEABLE.format(type(error).__name__)), data)
    (result_type,) = program.out_avals
    _checked(a, result_type, a.nse)
    primitive = padding.what_mixes(program, stored.shape)
    if primitive and (data := _on_entries_alone(a, function, count)) is not None:
        return data
    data, clean = padding.run_beside_padding(program, [values], stored, mixes=bool(primitive))
    if primitive:
        ok = require(clean | ~along_entries(stored, data.ndim), _MIXES.format(primitive))
        data = depending_on(ok, data)
    return _zeros_in_padding(stored, data)


def mapped_data(a: SparseArray, function: Function) -> jax.Array:
    """`function(a.data)`, with no effect of the padding on any entry or derivative."""
    if (count := _common_count(a)) == a.nse:
        return _checked(a, function(a.data), a.nse)
    return _despite_padding(a, function, count)
