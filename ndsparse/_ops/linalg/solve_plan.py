"""Factorising new values on a pattern that was analysed beforehand."""

import functools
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
from ndsparse._kernels.solvers.host_factors import as_scipy, factorise_on_host
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common import entries
from ndsparse._ops.linalg import analysis
from ndsparse._ops.linalg.factors import Factors, Structure, with_batch_rank
from ndsparse._ops.linalg.on_host import OnHost, check_engine
from ndsparse._ops.linalg.systems import SINGULAR, square_rows, working_dtype
from ndsparse._ops.plans.base import Expected, Plan
from ndsparse._ops.shape.patterns import dummy_array, pattern_of
from ndsparse._run import staged

schedule_by_levels = staged(primitives.schedule_by_levels)

# For each entry of the factors, our kernels on a CPU take about a nanosecond times the length of a
# row. These are the nanoseconds that the host takes for an entry, and for a call.
_COST_OF_AN_ENTRY, _COST_OF_A_CALL = {"superlu": 45, "pardiso": 24}, 3e6
# An accelerator keeps larger systems, since a batch of them fills it.
_ACCELERATOR_FACTOR = 32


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
    """The analysis of one pattern, with which any values on it are factorised.

    For small systems, the host chooses an order and pivots once, and the device does the rest. They
    can suit other values poorly, so each solve checks its residual and its error, refines the
    solution, and raises rather than return a bad one. Large systems stay on the host.

    Args:
        a: a square sparse array or a `Pattern`, with concrete indices that its whole batch shares.
            The first matrix's values choose the pivots. Without concrete values, the diagonal does.
        engine: "device", "superlu" or "pardiso". By default the size of the factors decides.

    >>> import ndsparse
    >>> a = ndsparse.asarray([[2.0, 0.0], [1.0, 1.0]])
    >>> plan = SolvePlan(a)
    >>> plan(jnp.stack([a.data, 2 * a.data])).solve(jnp.array([2.0, 3.0])).tolist()
    [[1.0, 2.0], [0.5, 1.0]]
    """

    _child_fields = ("_a", "_layout")
    _static_fields = ()

    @operation
    def __init__(self, a: SparseArray | Pattern, *, engine: str | None = None) -> None:
        check_engine(engine)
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
        dtype = working_dtype(float if isinstance(a, Pattern) else a.dtype)
        analyse, layout = functools.partial(_analyse, rows, dtype, pattern, engine), None
        if values is not None and values.size:
            first = _jax.to_host(values).reshape(-1, a.nse)[0, : pattern.nnz]
            typical = as_scipy((first, pattern.indices, pattern.indptr))
            layout = analyse(typical)
        self._layout: Any = layout or analyse(analysis.with_dominant_entries(pattern))
        if self._layout is None:
            raise np.linalg.LinAlgError(f"every matrix on this pattern {SINGULAR}")
        source = a if isinstance(a, Pattern) or not a.n_batch else _first_pattern(model)
        self._a = Expected.of(source, model.shape[-2:], ())

    @property
    def pattern(self) -> Pattern:
        """Where the entries of the planned matrices lie."""
        return self._a.pattern

    @property
    def engine(self) -> str:
        """What factorises: "device", "superlu" or "pardiso". Ask outside jit."""
        return self._layout.engine if isinstance(self._layout, OnHost) else "device"

    @operation
    def __call__(self, a: Any) -> Factors:
        """The factors of an array with the planned pattern, or of its values `(*batch, nse)`."""
        rows = square_rows(self._a.accept(a, "the matrix"), "a factorisation")
        if isinstance(self._layout, OnHost):
            return Factors(rows, None, self._layout.refactorise(rows), "planned")
        return Factors(rows, refactor(rows, *self._layout), self._layout[0], "planned")


def _analyse(a: BCSR, dtype: Any, pattern: Any, engine: str | None, typical: Any) -> Any:
    """An `OnHost`, or what `refactor` takes. None if the `typical` values give no pivots."""
    size, is_cpu = a.shape[-1], jax.default_backend() == "cpu"
    overhead = _COST_OF_A_CALL * (1 if is_cpu else _ACCELERATOR_FACTOR)
    may_be_large = size**3 > 8 * overhead
    if engine != "device" and (engine or may_be_large):
        data = np.pad(typical.data, (0, a.nse - typical.nnz)).astype(dtype)
        first = (_jax.to_host(x)[(0,) * a.n_batch] for x in (a.indices, a.indptr))
        trial, _ = OnHost.factorise((data, *first), engine)
        if size and not trial.nse:
            return None
        if engine or trial.nse * (trial.nse / size - _COST_OF_AN_ENTRY[trial.engine]) > overhead:
            return trial.as_plan()
    factors = factorise_on_host(typical, engine="superlu", dtype=np.float32)
    if size and factors.lu is None:
        return None
    orders = analysis.pivot_orders(factors.lu) if size else (np.zeros(0, int),) * 2
    filled = analysis.filled_pattern(pattern[orders[0]][:, orders[1]])
    return lay_out(pattern, filled, orders, factors.scales, a.nse)


def _first_pattern(a: SparseArray) -> Pattern:
    first = lambda x: to_device(_jax.to_host(x)[(0,) * a.n_batch])
    return pattern_of(a._buffers.map_structure(first), a._sparse_shape, ())
