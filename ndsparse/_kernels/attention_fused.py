"""How attention and its gradient reach their handlers."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse._kernels import native
from ndsparse._kernels.backend import current_backend
from ndsparse._kernels.entry_list import entry_list, fits_entry_list
from ndsparse._kernels.kernel import Spec
from ndsparse._kernels.sort import sort_entries

# On a GPU, one warp at most holds a head, four values to a thread.
_QUAD, _DEEPEST = 4, 128
# A GPU tile is this many entries: short ones fill the device, and long ones leave less to merge.
_SHORTEST_TILE, _LONGEST_TILE, _ENOUGH_THREADS = 24, 128, 2**19
_STAGED_FOR_EACH_THREAD = 8
# From here on, sorting by column costs less than the atomic additions that it spares the gradient.
_SORTED_WIDTH, _SORTED_QUADS = 8, 2**25


class _GpuLayout:
    """The GPU kernels want every dense operand with the whole batch, and with one depth."""

    def __init__(self, batch: tuple[int, ...], q: Any, v: Any, nse: int) -> None:
        self.batch, self.heads = batch, q.shape[-2]
        self.depth = max(_QUAD, 1 << (max(q.shape[-1], v.shape[-1]) - 1).bit_length())
        width = self.heads * self.depth // _QUAD
        quads = math.prod(batch) * width
        longest = min(_LONGEST_TILE, _STAGED_FOR_EACH_THREAD * width)
        self.tile = min(max(nse * quads // _ENOUGH_THREADS // 4 * 4, _SHORTEST_TILE), longest)
        self.tiles = -(-nse // self.tile)
        self.repays_sort = width >= _SORTED_WIDTH and nse * quads >= _SORTED_QUADS
        self.fits = (
            self.depth <= _DEEPEST
            and quads * max(q.shape[-3], v.shape[-3], self.tiles) < 2**31
            and not current_backend().deterministic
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
    # Each tile has room for its share of a row that an earlier tile began.
    specs = [gpu.spec(q.shape[-3]), results[1], gpu.spec(gpu.tiles), gpu.spec(gpu.tiles, _QUAD)]
    dense = map(gpu.widen, (q, k, v))
    return _narrow(
        native.call("attention", specs, *dense, *matrix, tile=gpu.tile, **params), results
    )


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
    specs = [*(gpu.spec(x.shape[-3]) for x in (q, k, v)), gpu.spec(q.shape[-3], _QUAD)]
    dense = [*map(gpu.widen, (q, k, v, out)), gpu.widen(statistics, 2), gpu.widen(g)]
    if gpu.repays_sort and not plan:
        pairs = matrix[0] if indices.ndim == n_batch + 2 else jnp.stack(matrix, -1)
        plan = [sort_entries(pairs, (q.shape[-3], k.shape[-3]), (1, 0), 1)[0], indptr]
    transposed = entry_list(plan[0], plan[1], n_batch) if plan else matrix
    params.update(tile=gpu.tile, is_prepared=bool(plan))
    return _narrow(
        native.call("attention_backward", specs, *dense, *matrix, *transposed, **params), results
    )
