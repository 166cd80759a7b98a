"""Drawing the pattern with Matplotlib."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ndsparse._core.operation import unreplayed_operation
from ndsparse._interop import host, raster
from ndsparse._interop.optional import import_optional
from ndsparse._ops.common.operands import operand


def _draw(ax: Any, shades: np.ndarray, frame: raster.Frame, cmap: Any) -> None:
    rows, columns = (max(extent, 1) for extent in frame.extents)
    ax.imshow(
        np.ma.masked_equal(shades, 0),
        cmap=cmap,
        vmin=0,
        vmax=1,
        extent=(-0.5, columns - 0.5, rows - 0.5, -0.5),
        aspect="auto",
        interpolation="nearest",
    )
    ax.set_box_aspect(frame.aspect)
    # Or the frame would cover the bins along the edges.
    ax.spines[:].set_position(("outward", 1.5))
    ax.locator_params(integer=True, nbins=4, min_n_ticks=1)
    if frame.axes[0] is None:
        ax.set_yticks([])


def _visible_bins(ax: Any, frame: raster.Frame) -> tuple[int, int]:
    """Two screen pixels to a bin: a smaller one could vanish, along with its entries."""
    box = ax.get_window_extent()
    width = min(box.width, box.height / frame.aspect)
    return int(width * frame.aspect / 2), int(width / 2)


def _new_grid(frame: raster.Frame) -> list[Any]:
    pyplot = import_optional("matplotlib.pyplot", "plot", "spy")
    columns = math.ceil(math.sqrt(frame.panels))
    rows = math.ceil(frame.panels / columns)
    side = 5.0 if frame.panels == 1 else 2.0
    height, width = (side * min(1, ratio) + 0.7 for ratio in (frame.aspect, 1 / frame.aspect))
    figure = pyplot.figure(figsize=(columns * width, rows * height), layout="constrained")
    if frame.omission:
        figure.suptitle(frame.omission)
    return [figure.add_subplot(rows, columns, i + 1) for i in range(frame.panels)]


@unreplayed_operation
def spy(
    a: Any,
    *,
    axes: Sequence[int] | None = None,
    ax: Any = None,
    max_panels: int = 16,
    resolution: int | None = None,
    cmap: Any = "Blues",
) -> Any:
    """Draw where the entries of an array lie, stored zeros included, and return the figure.

    Entries are counted in bins, and a fuller bin is darker. Each batch element gets a panel.

    Args:
        a: a sparse array.
        axes: the vertical and the horizontal axis; by default the last two before the dense ones.
            Other sparse and dense axes are seen end on.
        ax: Matplotlib axes to draw in, one for each panel; by default those of a new figure.
        max_panels: how many batch elements a new figure shows.
        resolution: the most bins along a side; by default few enough that each one shows.
        cmap: a Matplotlib colour map.

    >>> import ndsparse
    >>> len(spy(ndsparse.stack([ndsparse.eye(5)] * 3)).axes)
    3
    """
    a = operand(a)
    host.require_concrete(a, "spy")
    if max_panels < 1 or (resolution is not None and resolution < 1):
        raise ValueError(f"max_panels={max_panels} and resolution={resolution} must be positive")
    frame = raster.frame_of(a, max_panels if ax is None else np.size(ax), axes)
    targets = _new_grid(frame) if ax is None else list(np.ravel(ax))
    bins = (resolution, resolution) if resolution else _visible_bins(targets[0], frame)
    for panel, shades in enumerate(raster.shades(raster.count_entries(a, frame, bins))):
        _draw(targets[panel], shades, frame, cmap)
        if frame.panel_shape and all(frame.panel_shape):
            element = np.unravel_index(panel, frame.panel_shape)
            targets[panel].set_title(str(list(map(int, element))), fontsize="medium")
    return targets[0].figure
