"""The largest entries in each row of a product, which is never stored whole."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse._core import canonical
from ndsparse._core.array import SparseArray
from ndsparse._kernels.spgemm.primitives import Csr, top_columns
from ndsparse._kernels.structure.compact import compact_entries
from ndsparse._ops.common import entries
from ndsparse._ops.common.resize import trim
from ndsparse._ops.common.split import make_sparse, update_layout
from ndsparse._ops.common.wrapping import product_unless_wrapped
from ndsparse._ops.products.labels import align_for_matmul, check_matmul_shapes
from ndsparse._ops.products.sparse_sparse import matrices, phases
from ndsparse._ops.products.sparse_sparse.matrices import Arrangement, CsrForm
from ndsparse._ops.products.sparse_sparse.roles import Outline
from ndsparse._ops.shape.reshape import expand_dims, with_rank
from ndsparse._run import staged


@staged
def _best_cells(a: Any, b: Any, forms: Any, *, arrangement: Arrangement, k: int) -> Csr:
    dtype, columns = jnp.result_type(a, b), arrangement.columns
    a, b = jax.lax.stop_gradient((a, b))
    a, b, left, right = phases.kernel_operands(a, b, forms, arrangement.roles, dtype)
    if dtype.kind == "u":
        a, b = (x.view(f"u{x.dtype.itemsize}") for x in (a, b))
    best = top_columns(a, b, left.csr, right.csr, columns=columns, k=k)
    *batch, rows, _ = best.shape
    row = jax.lax.broadcasted_iota(np.int32, best.shape, len(batch))
    cells = entries.pack([row, best], best < columns, (rows, columns))
    pairs, _ = compact_entries(cells.reshape(*batch, rows * k, 2), (rows, columns))
    return Csr(*canonical.compress(pairs, extents=(rows, columns)))


def _top_of_matrices(a: SparseArray, b: SparseArray, *, k: int) -> SparseArray:
    ok = phases.require_zero_fills(a, b)
    a, b, labels = align_for_matmul(a, b)
    arrangement = matrices.choose_arrangement(labels, (Outline.of(a), Outline.of(b)), False)
    forms, tables = matrices.arrange((a, b), arrangement)
    roles, k = arrangement.roles, min(k, arrangement.columns)
    phases.require_int32(arrangement.numberings[0].size * k)
    csr = _best_cells(a.data, b.data, forms, arrangement=arrangement, k=k)
    structure, source = matrices.to_structure(csr, tables, arrangement)
    found = phases.result_pattern(structure, roles)
    recipe = phases.Recipe(roles, arrangement.columns, found.nse, masked=True)
    contraction = phases.Contraction(recipe, (forms[0], forms[1], CsrForm(csr, source)), found)
    return contraction(a, b, None, ok)


def top_of_product(a: SparseArray, b: SparseArray, k: Any, nse: int | None) -> SparseArray:
    """`keep_top_k(a @ b, k)`. The values come from a masked product, which has the derivatives."""
    check_matmul_shapes(a.shape, b.shape)
    if (k := operator.index(k)) < 0:
        raise ValueError(f"top_k must not be negative, got {k}")
    if jnp.result_type(a.dtype, b.dtype).kind == "c" or b.ndim == 1:
        raise ValueError("top_k ranks the columns of a real matrix: the second operand must be one")
    if a.ndim == 1:
        return top_of_product(expand_dims(a, 0), b, k, nse).squeeze(-2)
    a, b = (make_sparse(x, [x.ndim - 2, x.ndim - 1]) for x in (a, b))
    if b.ndim > 2:
        # Entries compete within one matrix of the stack, so the stack must not join the columns.
        lead = max(a.ndim, b.ndim) - 2
        a, b = (update_layout(with_rank(x, lead + 2), lead, 0, None) for x in (a, b))
    multiply = functools.partial(_top_of_matrices, k=k)
    return trim(product_unless_wrapped(multiply, a, b), nse, "matmul")
