"""The geometry of a window that slides over sparse axes."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import BCOO, coo
from ndsparse._core.canonical import plan_assembly
from ndsparse._core.capacity import affordable, choose_capacity
from ndsparse._core.validation import index_dtype_for
from ndsparse._ops.common import entries
from ndsparse._ops.common.resize import entry_counts, resize, structure_of
from ndsparse._run import staged


class Slide(NamedTuple):
    """Along one axis, tap `t` of output `o` reads the input `i` for which

    `i * input_dilation + before == o * stride + t * dilation`.
    """

    size: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    input_dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def dilated_size(self) -> int:
        return max((self.size - 1) * self.input_dilation + 1, 0)

    @property
    def outputs(self) -> int:
        return max((self.before + self.dilated_size + self.after - self.span) // self.stride + 1, 0)

    @property
    def reach(self) -> int:
        """A bound on every intermediate coordinate, padding included."""
        margins = abs(self.before) + abs(self.after) + self.span + self.stride
        return self.size * self.input_dilation + margins

    @property
    def is_identity(self) -> bool:
        return self == Slide(self.size, dilation=self.dilation)


Slides = tuple[Slide, ...]


def per_axis(name: str, value: Any, rank: int) -> tuple[int, ...]:
    values = tuple(map(operator.index, value if np.iterable(value) else [value] * rank))
    if len(values) != rank or min(values, default=1) < 1:
        raise ValueError(f"{name} must be a positive integer or {rank} of them, got {value}")
    return values


def _transposed_margins(slide: Slide, padding: str) -> tuple[int, int]:
    """Those of `lax.conv_transpose`, for a slide whose `input_dilation` is its stride."""
    span, stride = slide.span, slide.input_dilation
    if padding == "VALID":
        return span - 1, max(span, stride) - 1
    total = span + stride - 2
    before = span - 1 if stride >= span else -(-total // 2)
    return before, total - before


def _margins(slides: Slides, padding: Any, transpose: bool) -> Sequence[Sequence[int]]:
    if isinstance(padding, str):
        known = ("SAME", "VALID") if transpose else ("SAME", "SAME_LOWER", "VALID")
        if padding.upper() not in known:
            raise ValueError(f"unknown padding {padding!r}: choose 'SAME', 'VALID' or numbers")
        if transpose:
            return [_transposed_margins(slide, padding.upper()) for slide in slides]
        if padding.upper() != "VALID" and any(slide.input_dilation > 1 for slide in slides):
            raise ValueError(f"padding {padding!r} is ambiguous with input_dilation: give numbers")
        sizes, spans, strides = zip(*((s.size, s.span, s.stride) for s in slides), strict=True)
        return lax.padtype_to_pads(sizes, spans, strides, padding.upper())
    each = padding if np.iterable(padding) else [padding] * len(slides)
    pairs = [tuple(pair) if np.iterable(pair) else (pair, pair) for pair in each]
    if [len(pair) for pair in pairs] != [2] * len(slides):
        raise ValueError(
            f"padding must be a number, or {len(slides)} numbers or (before, after) pairs, got "
            f"{padding}"
        )
    return pairs


def slides_over(
    sizes: Sequence[int],
    window: Any,
    strides: Any,
    padding: Any,
    dilation: Any = 1,
    input_dilation: Any = 1,
    transpose: bool = False,
) -> Slides:
    """Check the arguments of a convolution or a pooling, and give them axis by axis."""
    if transpose:
        if set(per_axis("input_dilation", input_dilation, len(sizes))) != {1}:
            raise ValueError(
                "the strides of a transposed convolution are its input_dilation: omit that"
            )
        strides, input_dilation = 1, per_axis("strides", strides, len(sizes))
    named = {
        "window": window,
        "strides": strides,
        "dilation": dilation,
        "input_dilation": input_dilation,
    }
    columns = [per_axis(name, value, len(sizes)) for name, value in named.items()]
    slides = tuple(Slide(*fields) for fields in zip(sizes, *columns, strict=True))
    return tuple(
        slide._replace(before=operator.index(before), after=operator.index(after))
        for slide, (before, after) in zip(slides, _margins(slides, padding, transpose), strict=True)
    )


def _covering_windows(column: jax.Array, slide: Slide) -> tuple[jax.Array, jax.Array]:
    """Along a new last axis, the outputs that may read each coordinate, and whether they do."""
    # Only every `period`-th tap can land on a given input.
    common = math.gcd(slide.stride, slide.dilation)
    period = slide.stride // common
    position = column[..., None] * slide.input_dilation + slide.before
    steps = np.arange(0, slide.taps, period, dtype=column.dtype)
    first = position // common % period * pow(slide.dilation // common, -1, period) % period
    taps = first + np.expand_dims(steps, tuple(range(column.ndim)))
    output, remainder = jnp.divmod(position - taps * slide.dilation, slide.stride)
    return output, (remainder == 0) & (taps < slide.taps) & (output >= 0) & (output < slide.outputs)


@staged
def _group_by_window(x: SparseArray, *, slides: Slides) -> tuple[BCOO, jax.Array]:
    extents = tuple(slide.outputs for slide in slides)
    reach = [max(slide.reach, slide.stride * min(slide.stride, slide.dilation)) for slide in slides]
    keep, outputs = entries.stored_mask(x)[(..., *[None] * len(slides))], []
    for axis, column in enumerate(entries.coordinates(x, *reach)):
        output, reads = _covering_windows(column, slides[axis])
        other_axes = [i - len(slides) for i in range(len(slides)) if i != axis]
        outputs.append(jnp.expand_dims(output, other_axes))
        keep &= jnp.expand_dims(reads, other_axes)
    fan_out = math.prod(keep.shape[x.n_batch + 1 :])
    pairs = entries.pack(outputs, keep, extents)
    pairs = pairs.astype(index_dtype_for([x.nse * fan_out], pairs.dtype))
    pairs = pairs.reshape(*keep.shape[: x.n_batch], x.nse * fan_out, len(slides))
    indices, source, slot = plan_assembly(pairs, extents=extents)
    indices = indices[..., : math.prod(extents), :]
    links = jnp.stack([slot, source // fan_out], -1)
    return coo(jnp.zeros((*indices.shape[:-1], 0), bool), indices, extents), links


def reached_windows(
    x: SparseArray, slides: Slides, nse: int | None, what: str
) -> tuple[SparseArray, jax.Array]:
    """The windows that hold an entry of `x`, with one of `slides` for each sparse axis.

    Returns:
        Their structure, and the sorted pairs `(window, entry)` as the indices of a COO matrix.
    """
    windows, links = _group_by_window(structure_of(x), slides=slides)
    ask = None if affordable(windows.nse, x.nse) else "pass nse="
    nse, ok = choose_capacity(entry_counts(windows), nse, bound=windows.nse, what=what, ask=ask)
    return resize(windows, ok, nse=nse), links
