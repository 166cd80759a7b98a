"""The pattern of an array as small images that count the entries under each pixel."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._interop import host
from ndsparse._ops.common.axes import as_axes


class Frame(NamedTuple):
    """What a picture shows. Sparse and dense axes that it does not name are seen end on."""

    # Vertical, then horizontal. A vector has no vertical axis.
    axes: tuple[int | None, int]
    extents: tuple[int, int]
    # The other batch axes, whose first elements get one panel each.
    panel_axes: tuple[int, ...]
    panel_shape: tuple[int, ...]
    panels: int

    @property
    def aspect(self) -> float:
        """Height over width: the true ratio, unless that would leave a sliver."""
        rows, columns = (max(extent, 1) for extent in self.extents)
        return min(max(rows / columns, 1 / 4), 4)

    @property
    def omission(self) -> str:
        """A note for the reader if some batch elements have no panel."""
        elements = math.prod(self.panel_shape)
        return (
            f"first {self.panels} of {elements:,} batch elements" if elements > self.panels else ""
        )


def _choose_axes(a: SparseArray, axes: Sequence[int] | None) -> tuple[int | None, int]:
    if not a.ndim:
        raise ValueError("an array without axes has no pattern to draw: use A.reshape(1)")
    if axes is None:
        end = max(a.ndim - a.n_dense, 2)
        return (None, 0) if a.ndim == 1 else (end - 2, end - 1)
    if len(chosen := as_axes(axes, a.ndim)) != 2:
        raise ValueError(f"axes must be a vertical and a horizontal axis, got {axes}")
    return chosen[0], chosen[1]


def _pixels(column: np.ndarray, extent: int, size: int) -> np.ndarray:
    if size == extent:
        return column
    # In floating point, since a coordinate times the size can pass int64.
    return np.minimum(((column + 0.5) * (size / extent)).astype(np.int32), size - 1)


def frame_of(a: SparseArray, max_panels: int, axes: Sequence[int] | None = None) -> Frame:
    drawn = vertical, horizontal = _choose_axes(a, axes)
    extents = (1 if vertical is None else a.shape[vertical], a.shape[horizontal])
    panel_axes = tuple(axis for axis in range(a.n_batch) if axis not in drawn)
    panel_shape = tuple(a.shape[axis] for axis in panel_axes)
    panels = max(1, min(math.prod(panel_shape), max_panels))
    return Frame(drawn, extents, panel_axes, panel_shape, panels)


def count_entries(a: SparseArray, frame: Frame, bins: Sequence[int]) -> np.ndarray:
    """`(panels, height, width)`, with at most `bins` along the vertical and horizontal axes."""
    height, width = (max(1, min(pair)) for pair in zip(frame.extents, bins, strict=True))
    shape = (frame.panels, height, width)
    if not a.size:
        return np.zeros(shape, int)
    vertical, horizontal = frame.axes
    draws_dense_axis = max(vertical or 0, horizontal) >= a.ndim - a.n_dense
    coords = (host.entries_of if draws_dense_axis else host.blocks_of)(a).coords
    pixel = _pixels(coords[horizontal], frame.extents[1], width).astype(np.intp)
    if vertical is not None:
        pixel += _pixels(coords[vertical], frame.extents[0], height) * width
    if frame.panel_axes:
        panel = np.ravel_multi_index([coords[axis] for axis in frame.panel_axes], frame.panel_shape)
        pixel = (pixel + panel * (height * width))[panel < frame.panels]
    return np.bincount(pixel, minlength=math.prod(shape)).reshape(shape)


def shades(counts: np.ndarray) -> np.ndarray:
    """From 0 for no entry to 1 for the most, in log scale. A lone entry is still plain to see."""
    most = counts.max(initial=0)
    depth = np.log(np.maximum(counts, 1)) / np.log(most) if most > 1 else 1.0
    return np.where(counts > 0, 0.35 + 0.65 * depth, 0.0)
