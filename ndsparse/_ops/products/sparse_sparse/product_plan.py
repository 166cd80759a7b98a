"""The symbolic phase of `a @ b`, kept for reuse."""

import dataclasses
import functools
from typing import Any

import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._core.operation import operation
from ndsparse._core.pattern import Pattern
from ndsparse._ops.common.wrapping import product_unless_wrapped
from ndsparse._ops.plans.base import Expected, Plan
from ndsparse._ops.products.labels import (
    Labels,
    check_matmul_shapes,
    matmul_labels,
    with_rank_lazily,
)
from ndsparse._ops.products.sparse_sparse import phases
from ndsparse._ops.shape.patterns import dummy_array, dummy_array_of_rank


def _swap(axes: tuple[Any, ...], transposed: bool) -> tuple[Any, ...]:
    return (*axes[:-2], axes[-1], axes[-2]) if transposed else axes


def labels_for_matrices(
    a: SparseArray,
    b: SparseArray,
    pattern: SparseArray | None,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> tuple[Labels, Labels, Labels]:
    """The labels of `a @ b`, for arrays of one rank."""
    shapes = _swap(a.shape, transpose_a), _swap(b.shape, transpose_b)
    check_matmul_shapes(*shapes)
    if pattern is not None:
        stack = np.broadcast_shapes(shapes[0][:-2], shapes[1][:-2])
        shape = (*stack, shapes[0][-2], shapes[1][-1])
        sizes = enumerate(zip(pattern.shape, shape, strict=True))
        stacked = min(pattern.n_batch, len(stack))
        if any(own != size and not (i < stacked and 1 in (own, size)) for i, (own, size) in sizes):
            raise ValueError(
                f"the product has shape {shape}, but the pattern has shape {pattern.shape}: only "
                "batch axes before the last two can broadcast"
            )
    left, right, out = matmul_labels(*shapes, min(a.n_batch, b.n_batch))
    return _swap(left, transpose_a), _swap(right, transpose_b), out


def common_rank(*arrays: Any) -> int:
    shapes = [x.shape for x in arrays if x is not None]
    if min(map(len, shapes)) < 2:
        raise ValueError(f"expected matrices, got shapes {shapes}: add an axis to each vector")
    return max(map(len, shapes))


def align_with_pattern(a: SparseArray, b: SparseArray, pattern: SparseArray | Pattern) -> Any:
    """The operands and the pattern of a masked product, with one rank; and their labels."""
    ndim = common_rank(a, b, dummy_array(pattern))
    arrays = (
        with_rank_lazily(a, ndim),
        with_rank_lazily(b, ndim),
        dummy_array_of_rank(pattern, ndim),
    )
    return *arrays, labels_for_matrices(*arrays)


class ProductPlan(Plan):
    """The pattern of `a @ b`, found once and used for many sets of values.

    A plan is a pytree of integer arrays, as large as the indices of the operands and the result.

    Args:
        a: a sparse array or a `Pattern` with two axes or more. Its values play no part.
        b: likewise.
        nse: the capacity of the result. By default it is exact for concrete indices.
        pattern: compute the product only at these entries.
        transpose_a: multiply `a.mT`. The plan holds the permutation, so no call sorts.
        transpose_b: multiply `b.mT`.

    >>> import ndsparse
    >>> a = ndsparse.BCSR.fromdense(np.array([[1.0, 2.0], [0.0, 3.0]]))
    >>> plan = ProductPlan(a, a)
    >>> plan(a, a).data.tolist(), plan(a, np.ones(3)).data.tolist()
    ([1.0, 8.0, 9.0], [1.0, 3.0, 3.0])
    """

    _child_fields = ("_a", "_b", "_contraction")
    _static_fields = ("transpose_a", "transpose_b")

    @operation
    def __init__(
        self,
        a: SparseArray | Pattern,
        b: SparseArray | Pattern,
        *,
        nse: int | None = None,
        pattern: SparseArray | Pattern | None = None,
        transpose_a: bool = False,
        transpose_b: bool = False,
    ) -> None:
        self.transpose_a, self.transpose_b = bool(transpose_a), bool(transpose_b)
        ndim = common_rank(*(dummy_array(x) for x in (a, b, pattern) if x is not None))
        left, right = dummy_array_of_rank(a, ndim), dummy_array_of_rank(b, ndim)
        mask = None if pattern is None else dummy_array_of_rank(pattern, ndim)
        labels = labels_for_matrices(left, right, mask, transpose_a, transpose_b)
        self._contraction = phases.plan_contraction(left, right, labels, nse=nse, pattern=mask)
        roles = self._contraction.recipe.roles
        free = lambda split: [
            i for i, x in enumerate(split.batch[: ndim - 2]) if x in roles.kernel_batch
        ]
        self._a = Expected.of(a, left.shape, free(roles.left))
        self._b = Expected.of(b, right.shape, free(roles.right))

    @property
    def pattern(self) -> Pattern:
        """Where the entries of the result lie."""
        assert self._contraction.pattern is not None
        return self._contraction.pattern

    @operation
    def __call__(self, a: Any, b: Any) -> SparseArray:
        """The product. Each operand is an array with the planned pattern, or just its values.

        Values come in the order of `a.data`, or in the caller's order for a `Pattern`. Leading
        batch axes may be added. Anything else that does not fit the plan raises, under jit too.
        """
        planned_a, planned_b, contraction = self._after_mapping()
        a, a_fits = planned_a.examine(a, "the left operand")
        b, b_fits = planned_b.examine(b, "the right operand")
        ok = a_fits & b_fits & phases.require_zero_fills(a, b)
        return product_unless_wrapped(functools.partial(contraction, ok=ok), a, b)

    def _after_mapping(self) -> tuple[Expected, Expected, phases.Contraction]:
        """The parts of the plan, less the batch axes that vmap or scan took from its leaves."""
        roles = self._contraction.recipe.roles
        mapped = len(roles.result.batch) - self.pattern.n_batch
        if mapped <= 0:
            return self._a, self._b, self._contraction
        recipe = self._contraction.recipe._replace(roles=roles.without_leading(mapped))
        a, b = (dataclasses.replace(x, shape=x.shape[mapped:]) for x in (self._a, self._b))
        return a, b, dataclasses.replace(self._contraction, recipe=recipe)
