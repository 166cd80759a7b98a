"""The product of a dense array and a sparse one that has a fill value.

It is `(a - fill) @ x + fill * x.sum()` unless that would cancel. Then the absent cells are summed
without any subtraction, which takes a product for each halving of the summed axes.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import coo
from ndsparse._kernels.kernel import accumulator_dtype
from ndsparse._ops.common import entries
from ndsparse._ops.common.convert import todense
from ndsparse._ops.common.split import widen
from ndsparse._ops.products.dtypes import kernel_dtype
from ndsparse._ops.products.labels import Labels
from ndsparse._ops.shape.reshape import reshape_kinds
from ndsparse._ops.shape.transpose import permute
from ndsparse._run import staged
from ndsparse._run.replay import decide

# How much of a sum a subtraction may take away. This costs four bits at most.
_MOST_TO_CANCEL = 15 / 16
_INNER = ("inner", "flattened")

Spelling = tuple[Labels, Labels, Labels]
# Contracts a sparse array without a fill value: `contract(a, x, labels=, dtype=)`.
Contract = Callable[..., jax.Array]


def _arranged(x: jax.Array, own: Labels, wanted: Labels) -> jax.Array:
    """Summed over the labels that are not wanted, and with size 1 for those that it lacks."""
    x = x.sum([axis for axis, label in enumerate(own) if label not in wanted], x.dtype)
    kept = [label for label in own if label in wanted]
    x = x.transpose([kept.index(label) for label in wanted if label in kept])
    return jnp.expand_dims(x, [axis for axis, label in enumerate(wanted) if label not in kept])


def _inner_labels(labels: Spelling) -> list[Any]:
    return [label for label in labels[0] if label in labels[1] and label not in labels[2]]


def _times_fill(a: SparseArray, own: Labels, x: jax.Array, theirs: Labels) -> tuple[Any, Labels]:
    """The terms of absent cells, and their labels. A fill value of zero absorbs NaN and inf."""
    batch = own[: a.n_batch]
    both = (*batch, *(label for label in theirs if label not in batch))
    fill, x = _arranged(a.fill_value, batch, both), _arranged(x, theirs, both)
    return fill * jnp.where((fill == 0) & ~jnp.isfinite(x), 0, x), both


@staged
def _cancels_little(a: SparseArray, x: jax.Array, *, labels: Spelling) -> jax.Array:
    """Whether no line of `a` stores so many cells that they could hold nearly all of `x`."""
    (own, theirs, _), inner = labels, _inner_labels(labels)
    if any(label in inner for label in own[: a.n_batch]):
        x, theirs = _times_fill(a, own, x, theirs)
    sizes, axes = jnp.abs(x), [theirs.index(label) for label in inner]
    ones = a._replace(data=jnp.ones(a.data.shape, sizes.dtype), fill=None)
    longest, total = ones.sum([own.index(label) for label in inner]).max(), sizes.sum(axes)
    is_spread = jnp.isfinite(total) & (longest * sizes.max(axes) <= _MOST_TO_CANCEL * total)
    return (a.fill_value == 0).all() | (jnp.isfinite(a.fill_value).all() & is_spread.all())


@staged
def _by_subtraction(a: SparseArray, x: Any, *, labels: Spelling, contract: Contract) -> jax.Array:
    own, theirs, out = labels
    shifted = a._replace(data=a.data - entries.fill_like_data(a), fill=None)
    left = tuple(label for label in theirs if label in (*own[: a.n_batch], *out))
    everywhere = _arranged(*_times_fill(a, own, _arranged(x, theirs, left), left), out)
    return contract(shifted, x, labels=labels, dtype=x.dtype) + everywhere


def _sum_over_gaps(a: SparseArray, terms: jax.Array, multiply: Any, start: jax.Array) -> jax.Array:
    """Add to `start` the terms at the absent cells of the lines of `a` that have entries.

    The terms are summed in pairs, pairs of pairs and so on. A gap between entries is made of such
    nodes: those without an entry whose sibling has one.
    """
    (*lines, columns), stored = entries.coordinates(a), entries.stored_mask(a)
    extents, length = a._sparse_shape, a.shape[-1]

    def neighbour(step: int) -> tuple[jax.Array, jax.Array]:
        place = jnp.arange(a.nse) + step
        is_near = jnp.roll(stored, -step, -1) & jnp.expand_dims(
            (place >= 0) & (place < a.nse), range(a.n_batch)
        )
        for line in lines:
            is_near &= jnp.roll(line, -step, -1) == line
        return is_near, jnp.roll(columns, -step, -1)

    (has_before, before), (has_after, after) = neighbour(-1), neighbour(1)

    def add_level(state: Any, level: jax.Array) -> Any:
        (total, nodes), node = state, columns >> level
        sibling_is_free = jnp.where(
            node % 2,
            ~has_before | (before >> level < node - 1),
            ~has_after | (after >> level > node + 1),
        )
        cells = entries.pack([*lines, node ^ 1], stored & sibling_is_free, extents)
        ones = coo(jnp.ones((*a._batch_shape, a.nse), terms.dtype), cells, extents)
        total += multiply(entries.keep_in_range(ones, cells, extents), nodes)
        padded = jnp.concatenate([nodes, jnp.zeros_like(nodes)], -1)
        return (total, padded[..., ::2] + padded[..., 1::2]), None

    levels = jnp.arange((length - 1).bit_length(), dtype=columns.dtype)
    return jax.lax.scan(add_level, (start, terms), levels)[0][0]


@staged
def _by_gaps(a: SparseArray, x: Any, *, labels: Spelling, contract: Contract) -> jax.Array:
    own, theirs, out = labels
    terms, of_terms = _times_fill(a, own, x, theirs)
    a = a._replace(fill=None)
    of_entries, inner = contract(a, x, labels=labels, dtype=x.dtype), _inner_labels(labels)
    lines, others = (tuple(i for i in part if i not in inner) for part in (own, of_terms))
    a = widen(permute(a, [own.index(label) for label in (*lines, *inner)]), len(lines), 0)
    length = math.prod(a.shape[len(lines) :])
    a = reshape_kinds(a, a._batch_shape, (*a.shape[a.n_batch : len(lines)], length), ())
    terms = _arranged(terms, of_terms, (*others, *inner))
    terms = terms.reshape(*terms.shape[: len(others)], length)
    # A batch axis that became sparse no longer broadcasts.
    unit = [
        i for i, label in enumerate(others) if terms.shape[i] == 1 and label in lines[a.n_batch :]
    ]
    terms, others = terms.squeeze(unit), tuple(x for i, x in enumerate(others) if i not in unit)
    pattern = a._replace(data=jnp.ones(a.data.shape, bool), fill=None)
    has_entries = _arranged(todense(pattern.any(-1)), lines, out)
    start = of_entries + jnp.where(has_entries, 0, _arranged(terms, (*others, _INNER), out))
    flat_labels = ((*lines, _INNER), (*others, _INNER), out)
    multiply = functools.partial(contract, labels=flat_labels, dtype=x.dtype)
    return _sum_over_gaps(a, terms, multiply, start)


_cast = staged(lambda x, *, dtype: x.astype(dtype))


def contract_with_fill(
    a: SparseArray, x: Any, *, labels: Spelling, dtype: Any, contract: Contract
) -> jax.Array:
    own = jnp.result_type(a.dtype, x)
    dtype = dtype or own
    wide = accumulator_dtype(kernel_dtype(jnp.promote_types(own, dtype)))
    a, x = a.astype(wide), _cast(x, dtype=wide)
    quick, exact = (
        functools.partial(way, labels=labels, contract=contract)
        for way in (_by_subtraction, _by_gaps)
    )
    # Integers wrap round, and so subtract exactly.
    if wide.kind in "iu":
        result = quick(a, x)
    elif _jax.is_concrete(is_safe := _cancels_little(a, x, labels=labels)):
        result = (quick if decide(bool, is_safe) else exact)(a, x)
    else:
        result = jax.lax.cond(is_safe, lambda: quick(a, x), lambda: exact(a, x))
    return _cast(result, dtype=dtype)
