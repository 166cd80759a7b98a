"""Convolution over sparse axes, with the channels as a dense axis."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _compat
from ndsparse._core.array import SparseArray
from ndsparse._core.pattern import Pattern
from ndsparse._core.staging import staged
from ndsparse._kernels.kernel import accumulator_dtype, map_batch
from ndsparse._kernels.layers.convolution import convolve
from ndsparse._kernels.structure.search import count_preceding
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common import entries
from ndsparse._ops.common.fill import without_fill
from ndsparse._ops.common.operands import operand
from ndsparse._ops.common.resize import structure_of
from ndsparse._ops.common.split import make_sparse, update_layout
from ndsparse._ops.layers.window import Slide, Slides, reached_windows, slides_over
from ndsparse._ops.plans.base import Expected, Plan
from ndsparse._ops.plans.patterns import pattern_of, with_pattern
from ndsparse._ops.products.sparse_dense import kernel_dtype
from ndsparse._ops.shape.reshape import with_rank

PerAxis = int | Sequence[int]


def _as_sites(x: Any, rank: int) -> SparseArray:
    """`x` with sparse spatial axes and one dense axis."""
    x = operand(x)
    if not entries.is_sparse(x):
        raise TypeError(f"x must be sparse, got {type(x).__name__}: use lax.conv_general_dilated")
    if not 0 < rank < x.ndim:
        raise ValueError(
            f"a window over {rank} axes does not fit x of shape {x.shape}: x must be "
            "(..., *spatial, channels), and the kernel (*window, channels, out_channels)"
        )
    x = make_sparse(without_fill(x, "a convolution"), range(x.ndim - 1 - rank, x.ndim - 1))
    if x.n_dense == 1:
        return x
    return update_layout(x, n_dense=1, on_inefficient=None)


def _find(x: SparseArray, columns: Sequence[jax.Array], wanted: jax.Array) -> jax.Array:
    """The positions `(*batch, taps, n)` in `x` of coordinates; `x.nse` if absent or unwanted."""
    extents, indices = x._sparse_shape, entries.to_bcoo(x).indices.astype(columns[0].dtype)
    if math.prod(extents) < np.iinfo(indices.dtype).max:
        # One number for each cell makes the queries smaller and the search quicker.
        stored, zero = entries.stored_mask(x), jnp.zeros((), indices.dtype)
        keys = entries.ravel_coordinates(jnp.unstack(indices, axis=-1), extents, zero)
        columns = [entries.ravel_coordinates(columns, extents, zero)]
        extents = (math.prod(extents),)
        indices = entries.pack([keys], stored, extents)
    queries = jnp.stack([jnp.broadcast_to(column, wanted.shape) for column in columns], -1)
    queries = queries.reshape(*wanted.shape[:-2], math.prod(wanted.shape[-2:]), len(extents))
    position = count_preceding(indices, queries, extents)
    found = (take_entries(indices, position) == queries).all(-1).reshape(wanted.shape)
    return jnp.where(wanted & found, position.reshape(wanted.shape), x.nse)


def _invert(source: jax.Array, inputs: int) -> jax.Array:
    outputs = jnp.arange(len(source), dtype=source.dtype)
    return jnp.full(inputs, len(source), source.dtype).at[source].set(outputs, mode="drop")


@staged
def _neighbours(x: SparseArray, y: SparseArray | None, *, slides: Slides) -> Sequence[jax.Array]:
    """The tables that `convolve` takes, from the entries of `x` to those of `y` or its own."""
    sites = x if y is None else y
    taps = np.indices([slide.taps for slide in slides]).reshape(len(slides), -1, 1)
    wanted, columns = entries.stored_mask(sites)[..., None, :], []
    outputs = entries.coordinates(sites, x.nse, *(slide.reach for slide in slides))
    for output, tap, slide in zip(outputs, taps, slides, strict=True):
        offset = (tap * slide.dilation - slide.before).astype(output.dtype)
        column = output[..., None, :] * slide.stride + offset
        wanted &= (column >= 0) & (column < slide.dilated_size)
        if slide.input_dilation > 1:
            column, remainder = jnp.divmod(column, slide.input_dilation)
            wanted &= remainder == 0
        columns.append(column)
    sources = _find(x, columns, wanted)
    if y is None and all(slide.before == slide.after for slide in slides):
        return sources, sources[..., ::-1, :]
    return sources, map_batch(lambda source: _invert(source, x.nse), x.n_batch + 1)(sources)


class ConvPlan(Plan):
    """The neighbours of every site, found once for all the layers that convolve one pattern.

    A plan is a pytree of integer arrays. Submanifold layers keep the pattern, so a stack of them
    shares one plan whatever their channels.

    Args:
        x: an input of `conv`; its values play no part.
        window: the spatial shape of the kernels.
        strides: this and the other arguments are those of `conv`.

    >>> import ndsparse
    >>> x = ndsparse.BCOO.fromdense(jnp.eye(4)[..., None], n_dense=1)
    >>> plan = ConvPlan(x, (3, 3), submanifold=True)
    >>> plan(plan(x, jnp.ones((3, 3, 1, 8))), jnp.ones((3, 3, 8, 1))).data[:, 0].tolist()
    [40.0, 64.0, 64.0, 40.0]
    """

    _child_fields = ("_x", "_grown", "_tables")
    _static_fields = ("window",)
    window: tuple[int, ...]
    """The spatial shape of the kernels."""

    def __init__(
        self,
        x: SparseArray,
        window: Sequence[int],
        strides: PerAxis = 1,
        padding: Any = "SAME",
        *,
        dilation: PerAxis = 1,
        input_dilation: PerAxis = 1,
        submanifold: bool = False,
        nse: int | None = None,
    ) -> None:
        if not np.iterable(window):
            raise TypeError(f"window needs one size for each spatial axis, as in (3, 3): {window}")
        x = _as_sites(x, len(window))
        leading, spatial = x._sparse_shape[: -len(window)], x._sparse_shape[-len(window) :]
        slides = slides_over(spatial, window, strides, padding, dilation, input_dilation)
        self.window = tuple(slide.taps for slide in slides)
        slides = (*map(Slide, leading), *slides)
        structure, output = structure_of(x), None
        if not submanifold:
            output = reached_windows(x, slides, nse, "this convolution")[0]
        elif nse not in (None, x.nse) or any(
            (slide.outputs, slide.stride, slide.input_dilation) != (slide.size, 1, 1)
            for slide in slides
        ):
            raise ValueError(
                f"a submanifold convolution keeps the pattern, but got strides={strides}, "
                f"padding={padding!r}, input_dilation={input_dilation} and nse={nse}: leave those "
                "at their defaults"
            )
        self._tables = _compat.at_trace_time(_neighbours, structure, output, slides=slides)
        # One channel stands for any number.
        sites = lambda a: pattern_of(a._buffers, a._sparse_shape, (1,))
        self._x = Expected.of(sites(x), (*x._sparse_shape, 1), [x.n_sparse])
        self._grown = None if output is None else sites(entries.like(x, output))

    @property
    def pattern(self) -> Pattern:
        """The sites of the result, with one channel."""
        # Under jit, a submanifold layer's result then holds the very indices that the next layer
        # expects, which spares it the comparison.
        return self._x.pattern if self._grown is None else self._grown

    def __call__(self, x: SparseArray, kernel: Any) -> SparseArray:
        """Convolve `x`. It may add leading batch axes; any other change of pattern raises."""
        x, kernel = _as_sites(x, len(self.window)), jnp.asarray(kernel)
        x = self._x.accept(with_rank(x, max(x.ndim, len(self.pattern.shape))), "x")
        if kernel.shape[:-1] != (*self.window, x.shape[-1]):
            raise ValueError(
                f"the kernel has shape {kernel.shape}, but a window of {self.window} over "
                f"{x.shape[-1]} channels needs {(*self.window, x.shape[-1])} + (out_channels,)"
            )
        return with_pattern(self.pattern, _apply(x.data, kernel, self._tables))


@staged
def _apply(data: jax.Array, kernel: jax.Array, tables: Any) -> jax.Array:
    dtype = jnp.result_type(data, kernel)
    wide = accumulator_dtype(kernel_dtype(dtype))
    lead = (1,) * (data.ndim - 2)
    weights = kernel.reshape(*lead, math.prod(kernel.shape[:-2]), *kernel.shape[-2:])
    tables = [table[(None,) * (data.ndim - table.ndim)] for table in tables]
    return convolve(data.astype(wide), weights.astype(wide), *tables).astype(dtype)


def conv(
    x: SparseArray,
    kernel: Any,
    strides: PerAxis = 1,
    padding: Any = "SAME",
    *,
    dilation: PerAxis = 1,
    input_dilation: PerAxis = 1,
    submanifold: bool = False,
    nse: int | None = None,
) -> SparseArray:
    """`lax.conv_general_dilated` of a sparse array, channels last, in any number of dimensions.

    The result stores every site whose window holds an entry of `x`. As in lax, the kernel is not
    flipped. To search for neighbours once for several layers, use `ConvPlan`.

    Args:
        x: `(..., *spatial, channels)`, best with the channels as its one dense axis.
        kernel: `(*window, channels, out_channels)`, dense.
        strides: a number, or one for each spatial axis.
        padding: "SAME", "VALID", a number, or a number or `(before, after)` for each spatial axis.
        dilation: the spacing of the kernel's taps.
        input_dilation: the spacing of the sites, as for a transposed convolution.
        submanifold: compute only the sites that `x` stores, so that the pattern does not grow.
        nse: the capacity of the result. By default it is exact for concrete indices, and a bound
            that cannot overflow for traced ones.

    >>> import ndsparse
    >>> x = ndsparse.BCOO.fromdense(jnp.array([[0.0], [1], [0], [0]]), n_dense=1)
    >>> conv(x, jnp.array([1.0, 2, 3]).reshape(3, 1, 1)).todense()[:, 0].tolist()
    [3.0, 2.0, 1.0, 0.0]
    """
    kernel = jnp.asarray(kernel)
    x = _as_sites(x, kernel.ndim - 2)
    dilations = {"dilation": dilation, "input_dilation": input_dilation}
    plan = ConvPlan(
        x, kernel.shape[:-2], strides, padding, **dilations, submanifold=submanifold, nse=nse
    )
    return plan(x, kernel)
