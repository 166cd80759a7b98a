"""Sum, mean and max pooling."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._core.canonical import zero_unless
from ndsparse._core.checks import depending_on, require_unwrapped
from ndsparse._core.operation import operation
from ndsparse._kernels.kernel import accumulator_dtype
from ndsparse._kernels.layers.extremum import row_extremum
from ndsparse._kernels.matrix import Matrix
from ndsparse._kernels.spmm.primitives import spmm
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import by_kind
from ndsparse._ops.common.fill import without_fill
from ndsparse._ops.common.operands import operand
from ndsparse._ops.common.split import make_sparse
from ndsparse._ops.layers.window import Slides, reached_windows, slides_over
from ndsparse._ops.products.aggregate import inexact_dtype
from ndsparse._ops.products.dtypes import kernel_dtype
from ndsparse._run import staged

REDUCTIONS = ("sum", "mean", "max", "min")


def _result_dtype(dtype: np.dtype, reduce: str) -> np.dtype:
    """A mean is inexact, and a sum of booleans is a count."""
    if reduce in ("max", "min"):
        return dtype
    if reduce == "mean":
        return inexact_dtype(dtype)
    return jnp.result_type(int) if dtype == np.bool_ else dtype


def _cells_inside(windows: SparseArray, slides: Slides) -> jax.Array:
    """How many cells of each window are not padding; a float, since it can pass int32."""
    cells = jnp.ones((), np.float32)
    for output, slide in zip(entries.coordinates(windows), slides, strict=True):
        start = output * slide.stride - slide.before
        inside = jnp.minimum(start + slide.taps, slide.size) - jnp.maximum(start, 0)
        cells *= inside.astype(np.float32)
    return cells[..., None]


@staged
def _pool(
    data: jax.Array,
    windows: SparseArray,
    links: jax.Array,
    *,
    slides: Slides,
    reduce: str,
    stored_only: bool,
) -> jax.Array:
    n_batch = links.ndim - 2
    dtype = _result_dtype(data.dtype, reduce)
    wide = kernel_dtype(dtype)
    if reduce not in ("max", "min"):
        wide = accumulator_dtype(wide)
    lead, dense = data.shape[: n_batch + 1], data.shape[n_batch + 1 :]
    values = data.reshape(*lead, math.prod(dense)).astype(wide)
    matrix, shape = Matrix.from_pairs(links), (windows.nse, lead[-1])
    ones = lambda dtype, *sizes: jnp.ones((1,) * n_batch + sizes, dtype)
    weights = ones(wide, links.shape[-2])
    counts = spmm(weights.real.astype(np.int32), ones(np.int32, shape[1], 1), matrix, shape)
    if reduce in ("max", "min"):
        pooled = row_extremum(weights, values, matrix, shape[0], reduce)
        if not stored_only:
            zero_wins = pooled < 0 if reduce == "max" else pooled > 0
            has_absent = counts.astype(np.float32) < _cells_inside(windows, slides)
            pooled = jnp.where(zero_wins & has_absent, 0, pooled)
    else:
        pooled = spmm(weights, values, matrix, shape)
    if reduce == "sum" and jnp.issubdtype(data.dtype, jnp.integer):
        estimates = spmm(weights.astype(np.float32), values.astype(np.float32), matrix, shape)
        ok = require_unwrapped(pooled.astype(dtype), estimates, "the sum of a window")
        pooled = depending_on(ok, pooled)
    if reduce == "mean":
        size = float(math.prod(slide.taps for slide in slides))
        pooled /= jnp.maximum(counts, 1).astype(wide) if stored_only else size
    pooled = zero_unless(entries.stored_mask(windows), pooled)
    return pooled.reshape(*pooled.shape[:-1], *dense).astype(dtype)


@operation
def pool(
    x: SparseArray,
    window: Sequence[int],
    reduce: str = "max",
    *,
    strides: int | Sequence[int] | None = None,
    padding: Any = "VALID",
    stored_only: bool = False,
    nse: int | None = None,
) -> SparseArray:
    """Reduce each window of a sparse array, as `lax.reduce_window` does for a dense one.

    Args:
        x: a sparse array.
        window: one size for every axis of `x`, with 1 for batch and channel axes.
        reduce: "sum", "mean", "max" or "min". Padding counts as zeros for a mean, and never wins a
            maximum or a minimum. The first of tied entries takes the derivative.
        strides: by default the window, so that windows do not overlap.
        padding: as for `conv`, over every axis.
        stored_only: leave absent entries out, instead of counting them as zeros.
        nse: the capacity of the result, as for `conv`.

    >>> import ndsparse
    >>> x = ndsparse.BCOO.fromdense(jnp.array([4.0, 0, 0, 0, 1, 3]))
    >>> pool(x, (2,), "mean").todense().tolist()
    [2.0, 0.0, 2.0]
    """
    x = operand(x)
    if not entries.is_sparse(x):
        raise TypeError(f"x must be sparse, got {type(x).__name__}: use lax.reduce_window")
    if reduce not in REDUCTIONS:
        raise ValueError(f"unknown reduce={reduce!r}: choose one of {REDUCTIONS}")
    if reduce in ("max", "min") and jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(f"reduce={reduce!r} needs ordered values, not {x.dtype}: take abs or real")
    if not np.iterable(window) or len(window) != x.ndim:
        raise ValueError(f"window needs one size for each axis of shape {x.shape}, got {window}")
    slides = slides_over(x.shape, window, window if strides is None else strides, padding)
    x = x.with_fill(None) if stored_only else without_fill(x, "pooling")
    moving = [axis for axis, slide in enumerate(slides) if not slide.is_identity]
    sites = make_sparse(x, moving)
    if sites.n_sparse == 0:
        return x._replace(data=x.data.astype(_result_dtype(x.dtype, reduce)))
    slides = by_kind(sites, slides)[1]
    windows, links = reached_windows(sites, slides, nse, "this pooling")
    data = _pool(sites.data, windows, links, slides=slides, reduce=reduce, stored_only=stored_only)
    return entries.like(x, windows._replace(data=data))
