"""Coordinates of the same cells in another shape, exact for any number of cells."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse._kernels.kernel import Kernel, Spec
from ndsparse._kernels.structure.coordinates import Extents, in_range, pad_unless


def _groups(old: Extents, new: Extents) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of old and new axes that hold equally many cells."""
    i = j = 0
    while j < len(new):
        start_i, start_j = i, j
        cells_old, cells_new, j = 1, new[j], j + 1
        while cells_old != cells_new:
            if cells_old < cells_new:
                cells_old, i = cells_old * old[i], i + 1
            else:
                cells_new, j = cells_new * new[j], j + 1
        yield slice(start_i, i), slice(start_j, j)


def _change_radix(digits: list[Any], old: Extents, new: Extents, zero: jax.Array) -> list[Any]:
    cells = math.prod(old)
    wide = np.int32 if cells < 2**31 else np.int64
    digits, zero = [digit.astype(wide) for digit in digits], zero.astype(wide)
    if cells < 2**63:
        position = zero
        for digit, radix in zip(digits, old, strict=True):
            position = position * radix + digit
        digits, old = [position], (cells,)
    elif max(old) * max(new) >= 2**63:
        raise ValueError(
            f"cannot reshape axes {old} to {new}: past 2**63 cells, the longest old axis times the "
            "longest new one must stay under 2**63"
        )
    result = []
    for divisor in reversed(new):
        # Long division, digit by digit, so that no intermediate holds the whole position.
        remainder = zero
        for place, radix in enumerate(old):
            dividend = digits[place] + remainder * radix if place else digits[place]
            digits[place] = jax.lax.div(dividend, wide(divisor))
            remainder = jax.lax.rem(dividend, wide(divisor))
        result.append(remainder)
    return result[::-1]


def _portable(indices: jax.Array, *, old: Extents, new: Extents) -> Sequence[jax.Array]:
    zero = jnp.zeros(indices.shape[0], indices.dtype)
    columns: list[jax.Array] = []
    with jax.enable_x64(True):
        for source, target in _groups(old, new):
            digits = [indices[:, axis] for axis in range(source.start, source.stop)]
            if old[source] != new[target]:
                digits = _change_radix(digits, old[source], new[target], zero)
            columns += [digit.astype(indices.dtype) for digit in digits]
    return (pad_unless(in_range(indices, old), jnp.stack(columns, -1), new),)


def _result_types(indices: Spec, *, old: Extents, new: Extents) -> list[Spec]:
    return [Spec((indices.shape[0], len(new)), indices.dtype)]


_reshape = Kernel("reshape", _portable, _result_types)


def reshape_coordinates(indices: jax.Array, old: Extents, new: Extents) -> jax.Array:
    """Both shapes hold the same positive number of cells, and the dtype fits both."""
    return _reshape(indices, n_batch=indices.ndim - 2, old=old, new=new)[0]
