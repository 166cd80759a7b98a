"""Contracting two sparse arrays."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.capacity import room_for
from ndsparse._kernels.spgemm.portable import CORRUPT
from ndsparse._kernels.spgemm.primitives import Csr, whole_product
from ndsparse._ops.common.wrapping import product_unless_wrapped
from ndsparse._ops.products.labels import Labels
from ndsparse._ops.products.sparse_sparse import matrices, phases
from ndsparse._ops.products.sparse_sparse.few_terms import multiply_if_few
from ndsparse._ops.products.sparse_sparse.matrices import Arrangement
from ndsparse._ops.products.sparse_sparse.roles import Outline
from ndsparse._ops.shape.patterns import with_pattern
from ndsparse._run import staged
from ndsparse._run.replay import decide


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
    in_general = functools.partial(_multiply_in_general, a, b, labels, dtype, options)
    if options.get("dense_output") or options.get("pattern") is not None:
        return in_general()
    return multiply_if_few(a, b, labels, dtype, options.get("nse"), in_general)


def _multiply_in_general(
    a: SparseArray, b: SparseArray, labels: Any, dtype: Any, options: Any
) -> Any:
    ok = phases.require_zero_fills(a, b)
    has_options = any(value is not None and value is not False for value in options.values())
    if not has_options and _jax.is_concrete(a._buffers, b._buffers):
        arrangement = matrices.choose_arrangement(labels, (Outline.of(a), Outline.of(b)), False)
        if arrangement.roles.result.sparse:
            return staged(_multiply_now, compile=False)(a, b, arrangement=arrangement, dtype=dtype)
    return phases.plan_contraction(a, b, labels, **options)(a, b, dtype, ok)


def _multiply_now(a: SparseArray, b: SparseArray, *, arrangement: Arrangement, dtype: Any) -> Any:
    """Count the entries of the product, then find its columns and values together."""
    forms, tables = matrices.arrange((a, b), arrangement)
    indptr, counts = phases.count_entries(forms[0].csr, forms[1].csr, columns=arrangement.columns)
    operands = a.data, b.data, forms, tables, indptr
    cells = (indptr.shape[-1] - 1) * arrangement.columns
    nse = decide(lambda counts: room_for(_checked_size(counts), cells), counts)
    return _list_entries(*operands, arrangement=arrangement, nse=nse, dtype=dtype)


def _checked_size(host: np.ndarray) -> int:
    least, most = (host.min(initial=0), host.max(initial=0)) if host.ndim else (host.item(),) * 2
    if least == CORRUPT:
        raise ValueError(phases.CORRUPT_ROWS)
    phases.require_int32(most)
    return int(most)


@staged
def _list_entries(
    a: jax.Array,
    b: jax.Array,
    forms: Any,
    tables: Any,
    indptr: jax.Array,
    *,
    arrangement: Arrangement,
    nse: int,
    dtype: Any,
) -> SparseArray:
    roles, dtype = arrangement.roles, dtype or jnp.result_type(a, b)
    a, b, left, right = phases.kernel_operands(a, b, forms, roles, dtype)
    indices, values = whole_product(a, b, left.csr, right.csr, indptr, arrangement.columns, nse)
    structure, source = matrices.to_structure(Csr(indices, indptr), tables, arrangement)
    values = matrices.unflatten(phases.ordered(values, source).astype(dtype), roles, nse)
    return with_pattern(phases.result_pattern(structure, roles), values)
