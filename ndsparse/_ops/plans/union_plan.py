"""The merge behind a sum of two sparse arrays, kept for reuse."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import coo
from ndsparse._core.operation import operation
from ndsparse._core.pattern import Pattern
from ndsparse._core.signatures import Dense
from ndsparse._kernels.structure.merge import merge_entries
from ndsparse._ops.common import entries
from ndsparse._ops.common.fill import after_check
from ndsparse._ops.common.resize import fit
from ndsparse._ops.common.split import common_split, widen
from ndsparse._ops.plans.base import Expected, Plan
from ndsparse._ops.shape import patterns
from ndsparse._ops.shape.reshape import with_rank
from ndsparse._run import staged


@staged
def _merge(a: SparseArray, b: SparseArray) -> SparseArray:
    """The union, whose values are each entry's positions in `a` and in `b`."""
    indices, *sources = merge_entries(
        entries.to_bcoo(a).indices, entries.to_bcoo(b).indices, a._sparse_shape
    )
    # Counted from the end, so that the zeros of added padding mean absent.
    remaining = jnp.stack([a.nse - sources[0], b.nse - sources[1]], -1)
    return coo(remaining, indices, a._sparse_shape)


def _plan(
    a: SparseArray, b: SparseArray, nse: int | None
) -> tuple[Pattern, tuple[jax.Array, jax.Array]]:
    left, right = common_split([a, b])
    if left.n_sparse == 0:
        raise ValueError(f"neither {a} nor {b} has a sparse axis, so there is nothing to plan")
    if a.shape[left.n_batch :] != b.shape[left.n_batch :]:
        raise ValueError(
            f"cannot plan a sum of shapes {a.shape} and {b.shape}: only the axes that are batch "
            "axes in both can broadcast"
        )
    np.broadcast_shapes(a.shape, b.shape)
    union = entries.like(a, fit(_merge(left, right), nse, "the union"))
    sources = left.nse - union.data[..., 0], right.nse - union.data[..., 1]
    return patterns.pattern_of(union._buffers, left._sparse_shape, left._dense_shape), sources


@staged
def _combine(
    arrays: Sequence[SparseArray], factors: Any, sources: Any, *, n_batch: int, n_dense: int
) -> tuple[jax.Array, jax.Array | None]:
    terms, fills = [], []
    for a, factor, source in zip(arrays, factors, sources, strict=True):
        a = widen(a, n_batch, n_dense)
        if factor is not None:
            # Scaling comes before the gather, so that an infinite factor leaves absent entries out.
            fill = None if a._fill is None else factor * a._fill
            a = a._replace(data=factor * entries.clean_data(a), fill=fill)
        terms.append(entries.values_at(a, source[(None,) * (n_batch + 1 - source.ndim)]))
        fills += [] if a._fill is None else [a._fill]
    data = terms[0] + terms[1]
    if not fills:
        return data, None
    fill = sum(fills[1:], fills[0]).astype(data.dtype)
    return data, jnp.broadcast_to(fill, data.shape[:n_batch])


class UnionPlan(Plan):
    """The union of two patterns, merged once and used for many sums.

    Args:
        a: a sparse array or a `Pattern`. Its values play no part.
        b: likewise, of the same shape but for batch axes that broadcast.
        nse: the capacity of the result. By default it is exact for concrete indices.

    >>> import ndsparse
    >>> a, b = (ndsparse.BCOO.fromdense(np.array(x)) for x in ([1, 2, 0], [0, 1, 1]))
    >>> UnionPlan(a, b)(a, b, alpha=10, beta=-1).data.tolist()
    [10, 19, -1]
    """

    _child_fields = ("_a", "_b", "pattern", "_sources")
    _static_fields = ()
    pattern: Pattern
    """Where the entries of the result lie."""

    @operation
    def __init__(
        self, a: SparseArray | Pattern, b: SparseArray | Pattern, *, nse: int | None = None
    ) -> None:
        ndim = max(patterns.dummy_array(a).ndim, patterns.dummy_array(b).ndim)
        left, right = patterns.dummy_array_of_rank(a, ndim), patterns.dummy_array_of_rank(b, ndim)
        self.pattern, self._sources = staged(_plan, compile=False)(left, right, nse=nse)
        self._a = Expected.of(a, left.shape[self.pattern.n_batch :], ())
        self._b = Expected.of(b, right.shape[self.pattern.n_batch :], ())

    @operation
    def __call__(
        self,
        a: SparseArray | Dense,
        b: SparseArray | Dense,
        *,
        alpha: ArrayLike | None = None,
        beta: ArrayLike | None = None,
    ) -> SparseArray:
        """`alpha * a + beta * b`, for scalar factors, which may be traced and are 1 if left out.

        Each operand is an array with the planned pattern, or just its values. Leading batch axes
        may be added. Anything else that does not fit the plan raises, under jit too.
        """
        if shapes := [jnp.shape(x) for x in (alpha, beta) if x is not None and jnp.shape(x)]:
            raise ValueError(f"alpha and beta must be scalars, got shape {shapes[0]}: use jax.vmap")
        a, a_fits = self._a.examine(a, "the first operand")
        b, b_fits = self._b.examine(b, "the second operand")
        arrays = [with_rank(x, max(a.ndim, b.ndim, len(self.pattern.shape))) for x in (a, b)]
        n_batch, n_dense = patterns.split_like(arrays[0], self.pattern)
        values = _combine(arrays, (alpha, beta), self._sources, n_batch=n_batch, n_dense=n_dense)
        return after_check(a_fits & b_fits, patterns.with_pattern(self.pattern, *values))
