"""Sparse convolution once the neighbours are known, and the gradient of its weights.

`sources (*batch, taps, outputs)` names the input row that each tap of each output reads, and
`targets (*batch, taps, inputs)` is its inverse. Both are out of range where there is none.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from ndsparse._kernels import native
from ndsparse._kernels.kernel import Kernel, Spec, define_bilinear_jvp, sum_to_operand
from ndsparse._kernels.structure.coordinates import gather_or

# Enough partial sums of the weights' gradient to fill a processor, as blocks of 32 x 32 channels.
_PARTIAL_BLOCKS = {"cpu": 1024, "cuda": 4096, "rocm": 4096}
_FEWEST_ROWS = {"cpu": 2048, "cuda": 256, "rocm": 256}


def _where_present(values: jax.Array, source: jax.Array, inputs: int) -> jax.Array:
    """An absent neighbour absorbs NaN and inf, which multiplying by zero would not."""
    return jnp.where(((source >= 0) & (source < inputs))[:, None], values, 0)


def _portable_convolve(x: jax.Array, weights: jax.Array, sources: jax.Array, _: jax.Array) -> Any:
    def add_tap(total: jax.Array, tap: Any) -> Any:
        weight, source = tap
        term = jnp.matmul(gather_or(x, source, 0), weight, precision="highest")
        return total + _where_present(term, source, len(x)), None

    zeros = jnp.zeros((sources.shape[1], weights.shape[2]), x.dtype)
    return lax.scan(add_tap, zeros, (weights, sources))[:1]


def _portable_correlate(x: jax.Array, y: jax.Array, sources: jax.Array, _: jax.Array) -> Any:
    def one_tap(source: jax.Array) -> jax.Array:
        present = _where_present(y, source, len(x))
        return jnp.matmul(gather_or(x, source, 0).T, present, precision="highest")

    return (lax.map(one_tap, sources),)


def _fits(platform: str, x: jax.Array, other: Any, sources: Any, targets: Any, **_: Any) -> bool:
    return (x.dtype, sources.dtype) == (np.float32, np.int32)


def _native_convolve(
    platform: str, results: Sequence[Spec], *operands: jax.Array, n_batch: int, **_: Any
) -> Sequence[jax.Array]:
    x, weights, sources, _targets = operands
    return native.call("convolve", results, x, weights, sources, n_batch=n_batch)


def _native_correlate(
    platform: str, results: Sequence[Spec], *operands: jax.Array, n_batch: int, **_: Any
) -> Sequence[jax.Array]:
    x, y, sources, _targets = operands
    shape = results[0].shape
    blocks = math.prod(shape[:-2]) * math.prod(-(-channels // 32) for channels in shape[-2:])
    parts = max(1, min(_PARTIAL_BLOCKS[platform] // blocks, y.shape[-2] // _FEWEST_ROWS[platform]))
    partial = Spec((*shape[:n_batch], parts, *shape[n_batch:]), x.dtype)
    return [native.call("correlate", [partial], x, y, sources, n_batch=n_batch)[0].sum(n_batch)]


_convolve = Kernel(
    "convolve",
    _portable_convolve,
    lambda x, weights, sources, _: [Spec((sources.shape[1], weights.shape[2]), x.dtype)],
    _native_convolve,
    fits=_fits,
)
_correlate = Kernel(
    "correlate",
    _portable_correlate,
    lambda x, y, sources, _: [Spec((sources.shape[0], x.shape[1], y.shape[1]), x.dtype)],
    _native_correlate,
    fits=_fits,
)
define_bilinear_jvp(_convolve)
define_bilinear_jvp(_correlate)


@_convolve.define_transpose
def _convolve_transpose(
    cotangent: jax.Array, x: Any, weights: Any, sources: Any, targets: Any, **params: Any
) -> Any:
    if ad.is_undefined_primal(x):
        (back,) = _convolve(cotangent, weights.mT, targets, sources, **params)
        return sum_to_operand(back, x, params["n_batch"]), None, None, None
    (back,) = _correlate(x, cotangent, sources, targets, **params)
    return None, sum_to_operand(back, weights, params["n_batch"]), None, None


@_correlate.define_transpose
def _correlate_transpose(
    cotangent: jax.Array, x: Any, y: Any, sources: Any, targets: Any, **params: Any
) -> Any:
    if ad.is_undefined_primal(x):
        (back,) = _convolve(y, cotangent.mT, targets, sources, **params)
        return sum_to_operand(back, x, params["n_batch"]), None, None, None
    (back,) = _convolve(x, cotangent, sources, targets, **params)
    return None, sum_to_operand(back, y, params["n_batch"]), None, None


def convolve(x: jax.Array, weights: jax.Array, sources: jax.Array, targets: jax.Array) -> jax.Array:
    """The sum over taps `t` of `x[sources[t]] @ weights[t]`, at full precision.

    `x` is `(*batch, inputs, in)` and `weights` is `(*batch, taps, in, out)`, of the same dtype.
    """
    return _convolve(x, weights, sources, targets, n_batch=x.ndim - 2)[0]
