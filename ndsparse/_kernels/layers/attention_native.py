"""How attention and its gradient reach their handlers."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse._kernels import native
from ndsparse._kernels.backend import current_backend
from ndsparse._kernels.kernel import Spec
from ndsparse._kernels.layers.entry_list import entry_list, fits_entry_list
from ndsparse._kernels.structure.sort import sort_entries

# On a GPU, one warp at most holds a head, four values to a thread.
_QUAD, _DEEPEST = 4, 128
_BLOCK_THREADS, _CACHE_LINE_QUADS, _MOST_SPANS, _SHARE_FLOATS = 128, 8, 2**16 - 1, 16
# A GPU tile is this many entries: short ones fill the device, and long ones leave less to join.
_SHORTEST_TILE, _LONGEST_TILE, _ENOUGH_THREADS, _STAGED_FOR_EACH_THREAD = 16, 64, 2**19, 12
# Beyond this many entries, a counting sort's scattered writes miss L2 and a radix sort is quicker.
_MOST_COUNTED = 2**21
# Besides a count for each column, it keeps a total for each block and pads to a quad.
_SPARE_COUNTS = 512 + _QUAD
_GIVEN, _BY_COUNTING, _BY_SORTING = range(3)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class _GpuLayout:
    """The GPU kernels want every dense operand with the whole batch, and with one depth.

    csrc/gpu/layers/walk.cuh explains spans, tiles and shares.
    """

    def __init__(self, batch: tuple[int, ...], q: Any, v: Any, nse: int) -> None:
        self.batch, self.heads = batch, q.shape[-2]
        self.depth = _power_of_two(max(_QUAD, q.shape[-1], v.shape[-1]))
        width, nodes = self.heads * self.depth // _QUAD, max(q.shape[-3], v.shape[-3])
        span = max(min(_power_of_two(width), _CACHE_LINE_QUADS), self.depth // _QUAD)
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
        return Spec((*self.batch, rows, self.heads, depth or self.depth), np.float32)

    def widen(self, x: jax.Array, depth: int | None = None) -> jax.Array:
        shape = self.spec(x.shape[-3], depth).shape
        padding = [(0, 0)] * (x.ndim - 1) + [(0, shape[-1] - x.shape[-1])]
        return jnp.broadcast_to(jnp.pad(x, padding), shape)


def _narrow(outputs: Sequence[jax.Array], results: Sequence[Spec]) -> list[jax.Array]:
    return [x[..., : spec.shape[-1]] for x, spec in zip(outputs, results, strict=False)]


def _has_handler(platform: str, q: jax.Array, k: jax.Array, indices: jax.Array) -> bool:
    return (
        native.has_handler(platform, "attention")
        and current_backend().name == "auto"
        and q.dtype == np.float32
        and fits_entry_list(indices, q.ndim - 3, (q.shape[-3], k.shape[-3]))
    )


def forward(
    platform: str, results: Sequence[Spec], *operands: jax.Array, n_batch: int, scale: float
) -> Sequence[jax.Array] | None:
    q, k, v, indices, indptr = operands[:5]
    if not _has_handler(platform, q, k, indices):
        return None
    params: dict[str, Any] = {"n_batch": n_batch, "scale": np.float32(scale)}
    matrix = entry_list(indices, indptr, n_batch)
    if platform == "cpu":
        return native.call("attention", results, q, k, v, *matrix, **params)
    gpu = _GpuLayout(results[0].shape[:n_batch], q, v, indices.shape[n_batch])
    if not gpu.fits:
        return None
    specs, dense = [gpu.spec(q.shape[-3]), results[1], gpu.shares], map(gpu.widen, (q, k, v))
    return _narrow(
        native.call("attention", specs, *dense, *matrix, **gpu.params, **params), results
    )


def _transposition(
    matrix: Sequence[jax.Array], plan: Sequence[jax.Array], shape: tuple[int, int], n_batch: int
) -> tuple[int, Sequence[jax.Array], list[Spec]]:
    """How a GPU handler gets the transposed matrix, the list if it is given, and its workspace."""
    nse = matrix[0].shape[n_batch]
    if not plan and nse <= _MOST_COUNTED and current_backend().deterministic:
        is_coo = matrix[0].ndim == n_batch + 2
        pairs = matrix[0] if is_coo else jnp.stack(jnp.broadcast_arrays(*matrix), -1)
        plan = [sort_entries(pairs, shape, (1, 0), 1)[0]] * 2
    if plan:
        return _GIVEN, entry_list(plan[0], plan[1], n_batch), [Spec((1,), np.int32)] * 3
    batch = np.broadcast_shapes(*(x.shape[:n_batch] for x in matrix))
    listed = Spec((*batch, nse, 2), np.int32)
    if nse <= _MOST_COUNTED:
        counts = Spec((math.prod(batch) * shape[1] + _SPARE_COUNTS,), np.int32)
        return _BY_COUNTING, matrix, [listed, listed, counts]
    # CUB asks for under a byte for each entry.
    return _BY_SORTING, matrix, [listed, listed, Spec((nse + 2**16,), np.uint8)]


def backward(
    platform: str, results: Sequence[Spec], *operands: jax.Array, n_batch: int, scale: float
) -> Sequence[jax.Array] | None:
    q, k, v, out, statistics, g, indices, indptr, *plan = operands
    if not _has_handler(platform, q, k, indices):
        return None
    params: dict[str, Any] = {"n_batch": n_batch, "scale": np.float32(scale)}
    matrix = entry_list(indices, indptr, n_batch)
    if platform == "cpu":
        return native.call("attention_backward", results, *operands[:6], *matrix, **params)
    # The forward pass had no larger a batch, so if this fits, it did and left its statistics.
    gpu = _GpuLayout(results[0].shape[:n_batch], q, v, indices.shape[n_batch])
    if not gpu.fits:
        return None
    source, given, workspace = _transposition(matrix, plan, (q.shape[-3], k.shape[-3]), n_batch)
    summaries = gpu.spec(q.shape[-3], _QUAD)
    specs = [*(gpu.spec(x.shape[-3]) for x in (q, k, v)), summaries, *[gpu.shares] * 2, *workspace]
    dense = [*map(gpu.widen, (q, k, v, out)), gpu.widen(statistics, 2), gpu.widen(g)]
    params.update(gpu.params, transposed=source)
    return _narrow(
        native.call("attention_backward", specs, *dense, *matrix, *given, **params), results
    )
