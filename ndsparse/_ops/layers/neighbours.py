"""Finding the input that each tap of each output of a convolution reads."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._kernels.kernel import map_batch
from ndsparse._ops.common import entries
from ndsparse._ops.common.cells import find_stretches
from ndsparse._ops.layers.window import Slides
from ndsparse._run import staged


def _invert(source: jax.Array, inputs: int) -> jax.Array:
    outputs = jnp.arange(len(source), dtype=source.dtype)
    return jnp.full(inputs, len(source), source.dtype).at[source].set(outputs, mode="drop")


@staged
def neighbour_tables(
    x: SparseArray, y: SparseArray | None, *, slides: Slides
) -> Sequence[jax.Array]:
    """The tables that `convolve` takes, from the entries of `x` to those of `y` or its own."""
    sites = x if y is None else y
    batch = np.broadcast_shapes(x.shape[: x.n_batch], sites.shape[: x.n_batch])
    taps = np.indices([slide.taps for slide in slides]).reshape(
        len(slides), *[1] * len(batch), -1, 1
    )
    wanted = jnp.broadcast_to(entries.stored_mask(sites), (*batch, sites.nse))[..., None, :]
    columns = []
    outputs = entries.coordinates(sites, x.nse, *(slide.reach for slide in slides))
    for output, tap, slide in zip(outputs, taps, slides, strict=True):
        offset = (tap * slide.dilation - slide.before).astype(output.dtype)
        column = output[..., None, :] * slide.stride + offset
        wanted &= (column >= 0) & (column < slide.dilated_size)
        if slide.input_dilation > 1:
            column, remainder = jnp.divmod(column, slide.input_dilation)
            wanted &= remainder == 0
        columns.append(column)
    sources = jnp.where(wanted, find_stretches(x, columns, 1)[..., 0], x.nse)
    if y is None and all(slide.before == slide.after for slide in slides):
        return sources, sources[..., ::-1, :]
    return sources, map_batch(lambda source: _invert(source, x.nse), x.n_batch + 1)(sources)
