"""Letting the compiler split a native kernel over the devices of a sharded program.

Batch elements are independent, and so are the columns of a product's dense operand. Each device
runs the handler on its part of those axes, and gets all other axes whole. A result that lacks one
of them is a sum over it, to which each device adds its part.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ndsparse import _jax

# An array's axes, named as in `einsum`. None marks an axis that is never split.
Labels = list[str | None]
_COLUMNS, _ALL_DEVICES = "columns", "devices"


class Columns(NamedTuple):
    """The operands whose last axis may be split. The results have that axis too, or sum over it."""

    operands: tuple[int, ...] = ()
    are_summed: bool = False

    @property
    def reach_results(self) -> bool:
        return bool(self.operands) and not self.are_summed


def label_axes(
    operands: Sequence[Any], results: Sequence[Any], n_batch: int, columns: Columns
) -> list[Labels]:
    """The labels of each operand, then of each result. A broadcast batch axis stays whole."""

    def labels(x: Any, has_columns: bool) -> Labels:
        batch = [f"batch{i}" if size > 1 else None for i, size in enumerate(x.shape[:n_batch])]
        last = [_COLUMNS] if has_columns else []
        return [*batch, *[None] * (x.ndim - n_batch - len(last)), *last]

    of_operands = [labels(x, i in columns.operands) for i, x in enumerate(operands)]
    return of_operands + [labels(x, columns.reach_results) for x in results]


class _Grid(NamedTuple):
    """Device numbers, with an axis for each split label and a last one over identical copies."""

    labels: list[str]
    devices: np.ndarray

    @classmethod
    def of(cls, x: Any, labels: Labels, n_devices: int) -> "_Grid":
        """The part of the sharding of `x` that cuts labelled axes evenly."""
        tiles = _jax.device_tiles(x.sharding, x.ndim, n_devices)
        split = {
            label: axis
            for axis, label in enumerate(labels)
            if label and tiles.shape[axis] > 1 and x.shape[axis] % tiles.shape[axis] == 0
        }
        return cls(list(split), _lead_with(tiles, list(split.values())))

    @property
    def n_parts(self) -> int:
        return math.prod(self.devices.shape[:-1])

    def tiles(self, labels: Labels) -> np.ndarray:
        axes = [self.labels.index(label) for label in labels if label in self.labels]
        sizes = dict(zip(self.labels, self.devices.shape, strict=False))
        shape = [sizes.get(label or "", 1) for label in labels]
        return _lead_with(self.devices, axes).reshape(*shape, -1)

    def summed(self, x: jax.Array, labels: Labels) -> jax.Array:
        """Add up the parts of a result along the split labels that it lacks."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in labels]
        if not axes:
            return x
        groups = _lead_with(self.devices, axes)
        listed = groups.reshape(-1, groups.shape[-1]).T.tolist()
        return jax.lax.psum(x, _ALL_DEVICES, axis_index_groups=listed)


def _lead_with(devices: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """Put `axes` first, and merge all the others into one."""
    moved = np.moveaxis(devices, axes, range(len(axes)))
    return moved.reshape(*moved.shape[: len(axes)], -1)


def call_on_parts(
    function: Callable[..., Sequence[jax.Array]],
    labels: Sequence[Labels],
    description: str,
    devices: Sequence[Any],
    *operands: jax.Array,
) -> Sequence[jax.Array]:
    """`function(*operands)`, run by each device on the part that the compiler gives it."""
    n_operands, has_x64 = len(operands), jax.enable_x64.value

    def partition(_: Any, operand_types: Any, result_types: Any) -> Any:
        arrays = zip((*operand_types, *result_types), labels, strict=True)
        grids = [_Grid.of(x, own, len(devices)) for x, own in arrays]
        # Of equally fine grids a result's is best, since its users expect it.
        grid = max(reversed(grids), key=lambda grid: grid.n_parts)
        shardings = tuple(_jax.tiled_sharding(grid.tiles(own), devices) for own in labels)

        def on_device(*parts: jax.Array) -> Any:
            # The compiler calls back later, under whatever mesh and settings hold then.
            with _jax.without_mesh(), jax.enable_x64(has_x64):
                return tuple(map(grid.summed, function(*parts), labels[n_operands:]))

        mesh = jax.sharding.Mesh(np.array(devices), (_ALL_DEVICES,))
        return mesh, on_device, shardings[n_operands:], shardings[:n_operands]

    return _jax.call_partitioned(function, partition, labels, description, operands)
