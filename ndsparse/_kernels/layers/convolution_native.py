"""How a convolution and the gradient of its weights reach their handlers."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ndsparse._kernels import native
from ndsparse._kernels.kernel import Spec, accumulator_dtype

# Tensor cores and the depthwise GPU kernels read the channels in vectors of this many bytes.
_VECTOR_BYTES = 16
# The handler reorders the weights for the tensor cores, padded to multiples of this shape.
_PACKED_BLOCK = (128, 32)
# The weights' gradient is summed in parts: enough to fill a processor, within a bound on the
# workspace, and none so short that writing it costs more than summing it.
_ENOUGH_PARTIAL_TAPS = {"cpu": 1024, "cuda": 3072}
_MOST_PARTIAL_WEIGHTS = {"cpu": 2**20, "cuda": 20 * 2**20}
_FEWEST_ROWS = {"cpu": 2048, "cuda": 256}
_ROWS_FOR_EACH_CHANNEL = 16


def fits(platform: str, x: jax.Array, other: Any, sources: Any, targets: Any, **_: Any) -> bool:
    return (accumulator_dtype(x.dtype), sources.dtype) == (np.float32, np.int32)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class _Call:
    """What one platform's handlers want of the operands, and how they are called."""

    def __init__(
        self, platform: str, x: jax.Array, depthwise: bool, precision: lax.Precision, **_: Any
    ) -> None:
        self.depthwise = depthwise
        self.dtype = np.dtype(np.float32) if platform == "cpu" else x.dtype
        self.attributes: dict[str, Any] = {"n_batch": x.ndim - 2}
        self.vector = 1
        if platform != "cpu":
            allow_tf32 = precision != lax.Precision.HIGHEST
            if not depthwise:
                self.attributes["allow_tf32"] = allow_tf32
            if depthwise or allow_tf32 or x.dtype != np.float32:
                self.vector = _VECTOR_BYTES // x.dtype.itemsize

    def prepared(self, x: jax.Array, channel_axes: int = 1) -> jax.Array:
        padding = [(0, -size % self.vector) for size in x.shape[-channel_axes:]]
        return jnp.pad(x.astype(self.dtype), [(0, 0)] * (x.ndim - channel_axes) + padding)

    def run(self, name: str, specs: Sequence[Spec], *operands: jax.Array) -> jax.Array:
        """The first result. Any others are workspace."""
        target = f"{name}_depthwise" if self.depthwise else name
        return native.call(target, specs, *operands, **self.attributes)[0]


def convolve(
    platform: str, results: Sequence[Spec], *operands: jax.Array, **params: Any
) -> Sequence[jax.Array]:
    (x, weights, sources, _targets), (result,) = operands, results
    call = _Call(platform, x, **params)
    x, weights = call.prepared(x), call.prepared(weights, 1 if call.depthwise else 2)
    specs = [Spec((*result.shape[:-1], weights.shape[-1]), call.dtype)]
    if platform != "cpu" and not call.depthwise:
        packed = map(_round_up, weights.shape[-2:], _PACKED_BLOCK)
        specs.append(Spec((*weights.shape[:-2], *packed), call.dtype))
    y = call.run("convolve", specs, x, weights, sources)
    return [y[..., : result.shape[-1]].astype(result.dtype)]


def correlate(
    platform: str, results: Sequence[Spec], *operands: jax.Array, **params: Any
) -> Sequence[jax.Array]:
    x, y, sources, _targets = operands
    *batch, taps, rows, columns = results[0].shape
    call = _Call(platform, x, **params)
    x, y = call.prepared(x), call.prepared(y)
    parts = min(
        _ENOUGH_PARTIAL_TAPS[platform] // (math.prod(batch) * taps),
        _MOST_PARTIAL_WEIGHTS[platform] // results[0].size,
        y.shape[-2] // max(_FEWEST_ROWS[platform], _ROWS_FOR_EACH_CHANNEL * min(rows, columns)),
    )
    shape = (*batch, max(parts, 1), taps, 1 if call.depthwise else x.shape[-1], y.shape[-1])
    partial = call.run("correlate", [Spec(shape, np.float32)], x, y, sources)
    return [partial.sum(len(batch))[..., :rows, :columns]]
