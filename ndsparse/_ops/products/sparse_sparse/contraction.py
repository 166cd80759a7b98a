"""Contracting two sparse arrays."""

import functools
from typing import Any

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._ops.common.wrapping import product_unless_wrapped
from ndsparse._ops.products.labels import Labels
from ndsparse._ops.products.sparse_sparse import matrices
from ndsparse._ops.products.sparse_sparse.eager import multiply_now
from ndsparse._ops.products.sparse_sparse.phases import (
    operand_values,
    plan_contraction,
    require_zero_fills,
)
from ndsparse._ops.products.sparse_sparse.roles import Outline
from ndsparse._run import staged


def contract_sparse(
    a: SparseArray,
    b: SparseArray,
    labels: tuple[Labels, Labels, Labels],
    dtype: Any = None,
    **options: Any,
) -> Any:
    """Sum over the labels that `a` and `b` share and the result lacks.

    The result has the format of `a` where it can, and is dense if it has no axes. `options`
    are those of `plan_contraction`.
    """
    # A lazy transpose stays undone: the product sorts the entries only if it has to.
    labels = a._base_labels(labels[0]), b._base_labels(labels[1]), labels[2]
    multiply = functools.partial(_multiply, labels=labels, dtype=dtype, options=options)
    return product_unless_wrapped(multiply, a._base, b._base, dtype=dtype)


def _multiply(a: SparseArray, b: SparseArray, *, labels: Any, dtype: Any, options: Any) -> Any:
    ok = require_zero_fills(a, b)
    has_options = any(value is not None and value is not False for value in options.values())
    if not has_options and _jax.is_concrete(a._buffers, b._buffers):
        arrangement = matrices.choose_arrangement(labels, (Outline.of(a), Outline.of(b)), False)
        if arrangement.roles.result.sparse:
            return staged(
                functools.partial(multiply_now, a, b, arrangement, dtype), compile=False
            )()
    return plan_contraction(a, b, labels, **options)(
        operand_values(a), operand_values(b), dtype, ok
    )
