"""The gradient of a dense operand whose rows far outnumber the entries that read them.

It is XLA's scatter into zeros. Where a loop adds such gradients up, XLA scatters into the running
sum instead, so a step costs its entries and not a pass over the whole operand.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._kernels.backend import Backend
from ndsparse._kernels.kernel import accumulator_dtype, map_batch
from ndsparse._kernels.matrix import Matrix, product_rows
from ndsparse._kernels.structure.coordinates import in_range
from ndsparse._kernels.structure.expand import coordinate_pairs
from ndsparse._kernels.structure.segment import sum_sorted
from ndsparse._kernels.structure.sort import group_entries
from ndsparse._kernels.structure.stack import Stack
from ndsparse._kernels.structure.take import take_entries

# This also keeps the terms smaller than the result.
_FEWEST_ROWS_PER_ENTRY = 2


def suit(stack: Stack, nse: int, rows: int) -> bool:
    return 0 < _FEWEST_ROWS_PER_ENTRY * stack.size * nse <= rows


def scatter(
    stack: Stack, terms: jax.Array, targets: jax.Array, rows: int, dtype: Any, backend: Backend
) -> jax.Array:
    """Add `terms (*batch, nse, *rest)` to the rows `targets`, and sum over `stack`."""
    terms, targets = stack.join(terms), stack.join(targets)
    if backend.deterministic or terms.dtype != dtype:
        # Terms that met in the scatter would add in any order, and in the result's precision.
        unique, source, slot = group_entries(targets[..., None], (rows,), (0,), 1)
        terms = sum_sorted(terms, source, slot, slot.shape[-1]).astype(dtype)
        targets = unique[..., 0]

    def into_zeros(terms: jax.Array, targets: jax.Array) -> jax.Array:
        zeros = jnp.zeros((rows, *terms.shape[1:]), dtype)
        return zeros.at[targets].add(terms, mode="drop", wrap_negative_indices=False)

    # XLA finds the running sum through no batch axis, so those of size 1 go.
    lead = jax.lax.broadcast_shapes(terms.shape[: targets.ndim - 1], targets.shape[:-1])
    unit = [axis for axis, size in enumerate(lead) if size == 1]
    mapped = map_batch(into_zeros, len(lead) - len(unit))
    return jnp.expand_dims(mapped(terms.squeeze(unit), targets.squeeze(unit)), unit)


def product(
    stack: Stack,
    data: jax.Array,
    x: jax.Array,
    matrix: Matrix,
    shape: tuple[int, int],
    transpose: bool,
    backend: Backend,
    times: Callable[[jax.Array, jax.Array], jax.Array],
) -> jax.Array:
    """`scatter` for a matrix product, whose entries meet their rows of `x` in `times`."""
    pairs, rows = coordinate_pairs(matrix), product_rows(shape, transpose)
    targets, sources = jnp.unstack(pairs[..., ::-1] if transpose else pairs, axis=-1)
    wide = accumulator_dtype(x.dtype)
    terms = times(data.astype(wide), take_entries(x, sources).astype(wide))
    return scatter(
        stack, terms, jnp.where(in_range(pairs, shape), targets, rows), rows, x.dtype, backend
    )
