"""How attention and its gradient reach their handlers."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse._kernels import native
from ndsparse._kernels.backend import Backend
from ndsparse._kernels.kernel import Spec, accumulator_dtype
from ndsparse._kernels.layers.entry_list import entry_list, fits_entry_list
from ndsparse._kernels.matrix import Matrix
from ndsparse._kernels.spmm import choose, cuda
from ndsparse._kernels.spmm.gpu import sorted_transpose
from ndsparse._kernels.structure.stack import Stack

# On a GPU, one warp at most holds a head, four values to a thread.
_QUAD, _DEEPEST = 4, 128
_BLOCK_THREADS, _CACHE_LINE_BYTES, _MOST_SPANS, _SHARE_FLOATS = 128, 128, 2**16 - 1, 16
# A GPU tile is this many entries: short ones fill the device, and long ones leave less to join.
_SHORTEST_TILE, _LONGEST_TILE, _ENOUGH_THREADS, _STAGED_FOR_EACH_THREAD = 16, 64, 2**19, 12


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class _GpuLaunch:
    """The GPU kernels want every dense operand with the whole batch, and with one depth.

    csrc/gpu/layers/walk.cuh explains spans, tiles and shares.
    """

    def __init__(self, batch: tuple[int, ...], q: Any, v: Any, nse: int) -> None:
        self.batch, self.heads, self.dtype = batch, q.shape[-2], q.dtype
        self.depth = _power_of_two(max(_QUAD, q.shape[-1], v.shape[-1]))
        width, nodes = self.heads * self.depth // _QUAD, max(q.shape[-3], v.shape[-3])
        line_quads = _CACHE_LINE_BYTES // (_QUAD * q.dtype.itemsize)
        span = max(min(_power_of_two(width), line_quads), self.depth // _QUAD)
        quads = math.prod(batch) * width
        longest = min(_LONGEST_TILE, _STAGED_FOR_EACH_THREAD * span)
        tile = min(max(nse * quads // _ENOUGH_THREADS // 4 * 4, _SHORTEST_TILE), longest)
        blocks = -(-nse * span // (_BLOCK_THREADS * tile))
        self.params: dict[str, Any] = {"span": span, "tile": tile}
        self.shares = Spec((blocks, quads, _SHARE_FLOATS), np.float32)
        self.fits = (
            self.depth <= _DEEPEST
            and quads * max(nodes, blocks) < 2**31
            and width <= _MOST_SPANS * span
        )

    def spec(self, rows: int, depth: int | None = None) -> Spec:
        return Spec((*self.batch, rows, self.heads, depth or self.depth), self.dtype)

    def widen(self, x: jax.Array, depth: int | None = None) -> jax.Array:
        shape = self.spec(x.shape[-3], depth).shape
        padding = [(0, 0)] * (x.ndim - 1) + [(0, shape[-1] - x.shape[-1])]
        return jnp.broadcast_to(jnp.pad(x, padding), shape)


def _narrow(outputs: Sequence[jax.Array], results: Sequence[Spec]) -> list[jax.Array]:
    return [x[..., : spec.shape[-1]] for x, spec in zip(outputs, results, strict=False)]


def _call_on_cpu(
    target: str, results: Sequence[Spec], dense: Any, listed: Any, params: dict[str, Any]
) -> list[jax.Array]:
    """These handlers sum in place, so they give float32."""
    specs = [Spec(spec.shape, np.float32) for spec in results]
    numbers: Any = {name: np.float32(params[name]) for name in ("scale", "gain")}
    numbers |= {name: params[name] for name in ("n_batch", "is_biased")}
    outputs = native.call(target, specs, *dense, *listed, **numbers)
    return [x.astype(spec.dtype) for x, spec in zip(outputs, results, strict=True)]


def _fits(
    platform: str,
    dense: Sequence[Any],
    matrix: Matrix,
    backend: Backend,
    is_biased: bool,
    gain: float,
    **_: Any,
) -> bool:
    """`dense` starts with `q`, `k` and `v`."""
    q, k, v = dense[:3]
    if backend.name != "auto" or accumulator_dtype(q.dtype) != np.float32:
        return False
    if platform != "cpu" and (is_biased or gain != 1):
        return False
    batch = np.broadcast_shapes(*(x.shape[: matrix.n_batch] for x in (*dense, *matrix.operands)))
    fits_grid = platform == "cpu" or _GpuLaunch(batch, q, v, matrix.nse).fits
    return fits_grid and fits_entry_list(matrix, (q.shape[-3], k.shape[-3]))


def fits_forward(platform: str, *operands: Any, **params: Any) -> bool:
    return _fits(platform, operands[:5], Matrix.from_operands(*operands[5:]), **params)


def fits_backward(platform: str, *operands: Any, **params: Any) -> bool:
    # The forward pass had no larger a batch, so if this fits, it did and left its statistics.
    return _fits(platform, operands[:8], Matrix.from_operands(*operands[8:]), **params)


def forward(
    platform: str, results: Sequence[Spec], *operands: Any, **options: Any
) -> Sequence[jax.Array]:
    (q, k, v, *terms), matrix = operands[:5], Matrix.from_operands(*operands[5:])
    if platform == "cpu":
        return _call_on_cpu("attention", results, operands[:5], entry_list(matrix), options)
    n_batch = options["n_batch"]
    params: dict[str, Any] = {"n_batch": n_batch, "scale": np.float32(options["scale"])}
    # The handler would need a copy of shared keys and values for each element.
    shared = [axis for axis in range(n_batch) if k.shape[axis] == v.shape[axis] == 1]
    stack, shape = Stack.of(operands, n_batch, shared), (q.shape[-3], k.shape[-3])
    if stack.pays(math.prod(k.shape[-3:]) + math.prod(v.shape[-3:]), matrix.nse, shape):
        specs = [jax.eval_shape(stack.join, spec) for spec in results]
        tall = stack.tall(matrix, shape)[0].operands
        outputs = forward(platform, specs, stack.join(q), k, v, *terms, *tall, **options)
        return list(map(stack.split, outputs))
    gpu = _GpuLaunch(results[0].shape[:n_batch], q, v, matrix.nse)
    specs = [gpu.spec(q.shape[-3]), results[1], gpu.shares]
    buffers = *map(gpu.widen, (q, k, v)), *entry_list(matrix)
    return _narrow(native.call("attention", specs, *buffers, **gpu.params, **params), results)


def _by_column(matrix: Matrix, shape: tuple[int, int]) -> Sequence[jax.Array]:
    """The entry list of the transpose."""
    if matrix.transpose:
        return entry_list(matrix.transpose.matrix)
    encoded = cuda.EncodedMatrix.of(matrix, shape)
    if choose.can_order_by_column(shape, matrix.nse, math.prod(encoded.batch)):
        return cuda.list_by_column(encoded)
    return entry_list(sorted_transpose(matrix, shape).matrix)


def backward(platform: str, results: Any, *operands: Any, **options: Any) -> Sequence[jax.Array]:
    (q, k, v, _, _, out, statistics, g), matrix = operands[:8], Matrix.from_operands(*operands[8:])
    listed, n_batch = entry_list(matrix), options["n_batch"]
    if platform == "cpu":
        return _call_on_cpu("attention_backward", results, operands[:8], listed, options)
    params: dict[str, Any] = {"n_batch": n_batch, "scale": np.float32(options["scale"])}
    gpu = _GpuLaunch(results[0].shape[:n_batch], q, v, matrix.nse)
    by_column = _by_column(matrix, (q.shape[-3], k.shape[-3]))
    summaries = Spec(gpu.spec(q.shape[-3], _QUAD).shape, np.float32)
    specs = [*(gpu.spec(x.shape[-3]) for x in (q, k, v)), summaries, *[gpu.shares] * 2]
    dense = [*map(gpu.widen, (q, k, v, out)), gpu.widen(statistics, 2), gpu.widen(g)]
    params.update(gpu.params)
    outputs = native.call("attention_backward", specs, *dense, *listed, *by_column, **params)
    for_q, for_k, for_v = _narrow(outputs, [results[0], *results[2:]])
    return for_q, jnp.zeros(results[1].shape, results[1].dtype), for_k, for_v
