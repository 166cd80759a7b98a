"""The gradient of a dense operand whose rows far outnumber the entries that read them.

It is XLA's scatter into zeros. Where a loop adds such gradients up, XLA scatters into the running
sum instead, so a step costs its entries and not a pass over the whole operand.
"""

import jax
import jax.numpy as jnp

from ndsparse._kernels.kernel import accumulator_dtype, map_batch
from ndsparse._kernels.matrix import Matrix, product_rows
from ndsparse._kernels.structure.coordinates import in_range
from ndsparse._kernels.structure.expand import coordinate_pairs
from ndsparse._kernels.structure.segment import segment_reduce
from ndsparse._kernels.structure.sort import group_entries
from ndsparse._kernels.structure.stack import Stack
from ndsparse._kernels.structure.take import take_entries

# This also keeps the terms smaller than the result.
_FEWEST_ROWS_PER_ENTRY = 2


def suit(stack: Stack, nse: int, rows: int) -> bool:
    return 0 < _FEWEST_ROWS_PER_ENTRY * stack.size * nse <= rows


def scatter(
    stack: Stack,
    data: jax.Array,
    x: jax.Array,
    matrix: Matrix,
    shape: tuple[int, int],
    transpose: bool,
    in_order: bool,
) -> jax.Array:
    """The sum of `spmm` over `stack`. With `in_order`, no two terms meet in the scatter."""
    pairs, rows = coordinate_pairs(matrix), product_rows(shape, transpose)
    targets, sources = jnp.unstack(pairs[..., ::-1] if transpose else pairs, axis=-1)
    targets = stack.join(jnp.where(in_range(pairs, shape), targets, rows))
    wide = accumulator_dtype(x.dtype)
    terms = stack.join(data.astype(wide)[..., None] * take_entries(x, sources).astype(wide))
    if in_order or wide != x.dtype:
        unique, source, slot = group_entries(targets[..., None], (rows,), (0,), 1)
        terms = segment_reduce(take_entries(terms, source), slot, slot.shape[-1]).astype(x.dtype)
        targets = unique[..., 0]
    if terms.shape[:-2] == (1,) * matrix.n_batch:
        # XLA looks for the sum through no reshape.
        return _into_zeros(rows, terms, targets)
    return map_batch(lambda *own: _into_zeros(rows, *own), matrix.n_batch)(terms, targets)


def _into_zeros(rows: int, terms: jax.Array, targets: jax.Array) -> jax.Array:
    zeros = jnp.zeros((rows, terms.shape[-1]), terms.dtype)
    summed = zeros.at[targets].add(terms, mode="drop", wrap_negative_indices=False)
    return summed.reshape(*terms.shape[:-2], *summed.shape)
