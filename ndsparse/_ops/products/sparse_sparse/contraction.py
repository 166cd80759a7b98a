"""Contracting two sparse arrays."""

import functools
from typing import Any

from ndsparse import _compat
from ndsparse._core.array import SparseArray
from ndsparse._ops.common.axes import inverse
from ndsparse._ops.products.sparse_dense import Labels
from ndsparse._ops.products.sparse_sparse import matrices
from ndsparse._ops.products.sparse_sparse.eager import multiply_now
from ndsparse._ops.products.sparse_sparse.phases import plan_contraction, require_zero_fills
from ndsparse._ops.products.sparse_sparse.roles import Outline


def _stored_form(a: SparseArray, labels: Labels) -> tuple[SparseArray, Labels]:
    """Skip a pending transpose: the product sorts the entries only if it has to."""
    if a._view is None:
        return a, labels
    return a._view.source, tuple(labels[axis] for axis in inverse(a._view.axes))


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
    a, left = _stored_form(a, labels[0])
    b, right = _stored_form(b, labels[1])
    ok = require_zero_fills(a, b)
    labels = left, right, labels[2]
    has_options = any(value is not None and value is not False for value in options.values())
    if not has_options and _compat.is_concrete(a._buffers, b._buffers):
        layout = matrices.choose_layout(labels, (Outline.of(a), Outline.of(b)), False)
        if layout.roles.result.sparse:
            return _compat.at_trace_time(functools.partial(multiply_now, a, b, layout, dtype))
    return plan_contraction(a, b, labels, **options)(a.data, b.data, dtype, ok)
