"""Factorising new values on the device, with an order and pivots that were fixed beforehand."""

from typing import Any

import jax
import numpy as np
import scipy.sparse

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.bcsr import BCSR
from ndsparse._core.canonical import to_device
from ndsparse._core.operation import operation
from ndsparse._core.pattern import Pattern
from ndsparse._kernels.solvers import primitives
from ndsparse._kernels.solvers.superlu import as_scipy, factorise_on_host
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common import entries
from ndsparse._ops.linalg import analysis
from ndsparse._ops.linalg.factors import Factors, Structure, with_batch_rank
from ndsparse._ops.linalg.systems import SINGULAR, square_rows, working_dtype
from ndsparse._ops.plans.base import Expected, Plan
from ndsparse._ops.shape.patterns import dummy_array, pattern_of
from ndsparse._run import staged

schedule_by_levels = staged(primitives.schedule_by_levels)


def concrete_values(a: SparseArray) -> Any:
    """The values, also under a derivative that is taken outside jit. None if they are traced."""
    values = a.data if _jax.is_concrete(a.data) else jax.lax.stop_gradient(a.data)
    return values if _jax.is_concrete(values) else None


def lay_out(pattern: Any, filled: Any, orders: Any, scales: Any, nse: int) -> Any:
    """What `refactor` takes, for factors on `filled` of `pattern[orders[0]][:, orders[1]]`."""
    lu, structure, levels = analysis.in_level_order(filled, orders, scales, np.float32)
    rows, columns = structure.rows.order, structure.columns.order
    numbers = (np.arange(1, pattern.nnz + 1), pattern.indices, pattern.indptr)
    # Each cell of the factors gets one more than the number of its entry; fill-in gets one.
    numbered = lu.astype(int) + scipy.sparse.csr_array(numbers, pattern.shape)[rows][:, columns]
    numbered.sort_indices()
    source = np.where(numbered.data > 1, numbered.data - 2, nse).astype(np.int32)
    structure, source = jax.tree.map(to_device, (structure, source))
    count = int(levels.max(initial=0)) + 1
    schedule = schedule_by_levels(structure.indices, structure.indptr, levels, n_levels=count)
    return structure, source, schedule


@staged
def refactor(a: BCSR, structure: Structure, source: Any, schedule: Any) -> jax.Array:
    """The values of the factors. `source` gives the entry of `a` that each of them starts from."""
    structure, source, starts = with_batch_rank((structure, source, schedule.starts), a.n_batch)
    schedule = primitives.Schedule(with_batch_rank(schedule.entries, a.n_batch + 1), starts)
    scales = (
        take_entries(structure.rows.scale, entries.coordinate(a, 0)),
        take_entries(structure.columns.scale, a.indices),
    )
    values = jax.lax.stop_gradient(a.data).astype(working_dtype(a.dtype)) * scales[0] * scales[1]
    return primitives.factorise(
        take_entries(values, source), structure.indices, structure.indptr, schedule
    )


class SolvePlan(Plan):
    """An order and pivots for one pattern, with which the device factorises any values on it.

    SuperLU chooses them once, on the host. They can suit other values poorly, so each solve checks
    its residual and its error, refines the solution, and raises rather than return a bad one.

    Args:
        a: a square sparse array or a `Pattern`, with concrete indices that its whole batch shares.
            The first matrix's values choose the pivots. Without concrete values, the diagonal does.

    >>> import ndsparse
    >>> a = ndsparse.asarray([[2.0, 0.0], [1.0, 1.0]])
    >>> plan = SolvePlan(a)
    >>> plan(jnp.stack([a.data, 2 * a.data])).solve(jnp.array([2.0, 3.0])).tolist()
    [[1.0, 2.0], [0.5, 1.0]]
    """

    _child_fields = ("_a", "_layout")
    _static_fields = ()

    @operation
    def __init__(self, a: SparseArray | Pattern) -> None:
        model = dummy_array(a)
        if not _jax.is_concrete(model.indices) or model.ndim - model.n_batch != 2 or model.n_dense:
            raise ValueError(
                f"a SolvePlan needs concrete indices along two sparse axes, got {model}: make the "
                "plan outside jit and pass it in, or use A.fix_pattern()"
            )
        rows = staged(square_rows, compile=False)(model, what="a SolvePlan")
        pattern, *others = analysis.host_matrices(rows, np.ones(rows.indices.shape))
        if any((other != pattern).nnz for other in others):
            raise ValueError(f"the matrices of {model} differ in pattern: use linalg.factor")
        pattern = analysis.stored_cells(pattern)
        values = None if isinstance(a, Pattern) else concrete_values(a)
        chosen = None
        if values is not None and values.size:
            first = _jax.to_host(values).reshape(-1, a.nse)[0, : pattern.nnz]
            chosen = _pivots_for(as_scipy((first, pattern.indices, pattern.indptr)))
        if (chosen := chosen or _pivots_for(analysis.with_dominant_entries(pattern))) is None:
            raise np.linalg.LinAlgError(f"every matrix on this pattern {SINGULAR}")
        orders, scales = chosen
        filled = analysis.filled_pattern(pattern[orders[0]][:, orders[1]])
        self._layout = lay_out(pattern, filled, orders, scales, model.nse)
        source = a if isinstance(a, Pattern) or not a.n_batch else _first_pattern(model)
        self._a = Expected.of(source, model.shape[-2:], ())

    @property
    def pattern(self) -> Pattern:
        """Where the entries of the planned matrices lie."""
        return self._a.pattern

    @operation
    def __call__(self, a: Any) -> Factors:
        """The factors of an array with the planned pattern, or of its values `(*batch, nse)`."""
        rows = square_rows(self._a.accept(a, "the matrix"), "a factorisation")
        return Factors(rows, refactor(rows, *self._layout), self._layout[0], "planned")


def _pivots_for(matrix: Any) -> Any:
    """The orders and scales of the rows and columns, or None if these values give none."""
    factors = factorise_on_host(matrix, np.float32)
    if factors.lu is None:
        return None if matrix.shape[0] else ((np.zeros(0, int),) * 2, factors.scales)
    return analysis.pivot_orders(factors.lu), factors.scales


def _first_pattern(a: SparseArray) -> Pattern:
    first = lambda x: to_device(_jax.to_host(x)[(0,) * a.n_batch])
    return pattern_of(a._buffers.map_structure(first), a._sparse_shape, ())
