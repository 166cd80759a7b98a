"""Making complete and incomplete factors."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.bcsr import BCSR
from ndsparse._core.canonical import to_device
from ndsparse._core.operation import operation
from ndsparse._core.storage import Buffers
from ndsparse._kernels.solvers import pardiso
from ndsparse._kernels.solvers.host_factors import HostFactors, factorise_on_host
from ndsparse._kernels.structure.compressed import transpose_rows
from ndsparse._ops.common import entries
from ndsparse._ops.elementwise import ufuncs
from ndsparse._ops.linalg import analysis, solve_plan, systems
from ndsparse._ops.linalg.factors import Factors, Lines, Structure, with_batch_rank
from ndsparse._ops.linalg.on_host import OnHost, check_engine
from ndsparse._ops.linalg.refinement import TOLERATED_ERROR
from ndsparse._ops.shape.diagonal import tril
from ndsparse._run import staged

# The condition number times epsilon is a loose bound on the error. Between these, a trial decides.
_SAFE_BOUND, _HOPELESS_BOUND = 1e-3, 0.1
# On a CPU, PARDISO solves with more entries than this so much faster that it repays a callback.
_MOST_ENTRIES_ON_A_CPU = 2**21


def _is_accurate(factors: HostFactors, dtype: Any) -> bool:
    """Whether solutions need no refinement, once the factors and their arithmetic have `dtype`."""
    bound, lu = factors.condition.item() * np.finfo(dtype).eps, factors.lu
    if not _SAFE_BOUND < bound < _HOPELESS_BOUND or lu.L.dtype == dtype:
        return bound <= _SAFE_BOUND
    rough = 0.5 + np.random.default_rng(0).normal(size=(lu.shape[0], 2))
    x = np.hstack([rough, lu.solve(rough)[np.argsort(lu.perm_c)]])
    x = (x / abs(x).max(0)).astype(dtype)
    rounding = lu.L.astype(dtype) @ (lu.U.astype(dtype) @ x) - lu.L @ (lu.U @ x)
    return abs(lu.solve(rounding[lu.perm_r])).max() <= TOLERATED_ERROR


def _unpack(factors: HostFactors | None, size: int, dtype: Any) -> tuple[Any, Any, Structure]:
    """The values, those of the transpose and the structure, in NumPy.

    A matrix without factors gets a diagonal of NaN.
    """
    if factors is None or factors.lu is None:
        lu = scipy.sparse.eye_array(size, format="csr") * np.nan
        orders, scales = (np.arange(size),) * 2, [np.ones(size)] * 2
    else:
        lu = scipy.sparse.tril(factors.lu.L, -1) + factors.lu.U
        orders, is_accurate = analysis.pivot_orders(factors.lu), _is_accurate(factors, dtype)
        scales = [-x if is_accurate else x for x in factors.scales]
    lu, structure, _ = analysis.in_level_order(lu, orders, scales, dtype)
    values = lu.data.astype(dtype)
    return values, values[structure.transposed[2]], structure


def _device_factors(a: BCSR, values: Any) -> tuple[Factors, np.ndarray, float]:
    size, dtype, batch = a.shape[-1], systems.working_dtype(a.dtype), a.shape[:-2]
    parts, singular, condition = [], [], 0.0
    for matrix in analysis.host_matrices(a, values):
        found = factorise_on_host(matrix, engine="superlu", dtype=dtype)
        parts.append(_unpack(found, size, dtype))
        singular.append(found.is_singular.item())
        condition = max(condition, np.inf if found.lu is None else found.condition.item())

    def stack(*leaves: np.ndarray) -> jax.Array:
        length = max(map(len, leaves))
        padded = np.stack([np.pad(x, (0, length - len(x))) for x in leaves])
        return to_device(padded[: len(singular)].reshape(*batch, length))

    lu, transposed, structure = jax.tree.map(stack, *(parts or [_unpack(None, size, dtype)]))
    factors = Factors(a, lu, structure, "pivoted", transposed)
    return factors, np.array(singular, bool).reshape(batch), condition


def _may_be_large(a: BCSR) -> bool:
    if jax.default_backend() != "cpu" or not pardiso.repays(a.shape[-1], a.nse):
        return False
    patterns = analysis.host_matrices(a, np.ones(a.nse, np.float32))
    return any(pardiso.estimated_entries(x) > _MOST_ENTRIES_ON_A_CPU for x in patterns)


def concrete_factors(a: BCSR, values: Any, engine: str | None) -> tuple[Factors, np.ndarray, float]:
    """The factors, which matrices are singular, and the worst condition that the device meets."""
    if engine != "device" and (engine or _may_be_large(a)):
        kept, singular = OnHost.factorise((values, a.indices, a.indptr), engine)
        if engine or kept.nse > _MOST_ENTRIES_ON_A_CPU:
            return Factors(a, None, kept, "pivoted"), singular, 0.0
    return _device_factors(a, values)


@operation
def factor(A: SparseArray, *, engine: str | None = None, check: bool = True) -> Factors:
    """LU factors that solve any number of systems, under jit and in loops too.

    The host factorises each matrix in double precision. On the device the factors take the dtype
    of `A`; where that would cost accuracy, each solve refines its solution, or raises. Under jit,
    traced values on concrete indices go through a `SolvePlan` instead.

    Args:
        A: a sparse array `(..., n, n)`.
        engine: "device", or "superlu" or "pardiso" to solve on the host. By default the device
            solves, unless it is a CPU, the factors are large and PARDISO is installed.
        check: if false, a singular matrix raises nothing here.

    Raises:
        numpy.linalg.LinAlgError: if a matrix is singular to double precision.

    >>> import ndsparse
    >>> factor(2 * ndsparse.eye(2)).solve(jnp.array([1.0, 4.0])).tolist()
    [0.5, 2.0]
    """
    a = systems.square_rows(A, "factor")
    check_engine(engine)
    if (
        not _jax.is_concrete(a.indices, a.indptr)
        or (values := solve_plan.concrete_values(a)) is None
    ):
        return solve_plan.SolvePlan(a, engine=engine)(a)
    factors, singular, _ = concrete_factors(a, values, engine)
    if check:
        systems.unless_failed(singular, values, systems.SINGULAR)
    return factors


@staged
def _in_stored_order(a: BCSR) -> Any:
    """As `lay_out`, for patterns that the host cannot study. Each pivot is a level of its own."""
    size = a.shape[-1]
    numbers = jnp.arange(size, dtype=a.indices.dtype)
    lines = Lines(numbers, numbers, jnp.ones(size, np.float32))
    structure = Structure(
        a.indices, a.indptr, tuple(transpose_rows(a.indices, a.indptr, columns=size)), lines, lines
    )
    schedule = solve_plan.schedule_by_levels(
        a.indices, a.indptr, numbers[(None,) * a.n_batch], n_levels=size
    )
    return structure, jnp.arange(a.nse, dtype=numbers.dtype), schedule


@staged
def _has_poor_pivots(
    a: BCSR, values: jax.Array, structure: Structure, *, positive: bool
) -> jax.Array:
    indices, indptr = with_batch_rank((structure.indices, structure.indptr), values.ndim - 1)
    lu = BCSR._wrap(Buffers(values, indices, indptr), a._sparse_shape)
    is_pivot = (entries.coordinate(lu, 0) == lu.indices) & entries.stored_mask(lu)
    is_good = is_pivot & jnp.isfinite(values) & (values.real > 0 if positive else values != 0)
    return (is_good.sum(-1) < a.shape[-1]) & jnp.isfinite(entries.clean_data(a)).all(-1)


def _incomplete(a: BCSR, check: bool, positive: bool) -> Factors:
    if systems.has_one_concrete_pattern(a):
        (pattern,) = map(analysis.stored_cells, analysis.host_matrices(a, np.ones(a.nse)))
        size = a.shape[-1]
        layout = solve_plan.lay_out(
            pattern, pattern, [np.arange(size)] * 2, [np.ones(size)] * 2, a.nse
        )
    else:
        layout = _in_stored_order(a)
    values = solve_plan.refactor(a, *layout)
    if check:
        reason = (
            f"gives a pivot that is {'not positive' if positive else 'zero'}: add to its diagonal, "
            "as in A + shift * eye(n), or pass check=False"
        )
        values = systems.unless_failed(
            _has_poor_pivots(a, values, layout[0], positive=positive), values, reason
        )
    return Factors(a, values, layout[0], "incomplete")


@operation
def ilu0(A: SparseArray, *, check: bool = True) -> Factors:
    """Incomplete LU factors on the pattern of `A (..., n, n)`, as a preconditioner.

    The device computes them, without pivoting. A zero pivot raises, unless `check` is false.

    >>> import ndsparse
    >>> a = ndsparse.diags([-1.0, 3.0, -1.0], [-1, 0, 1], (9, 9))
    >>> x, _ = jax.scipy.sparse.linalg.gmres(a, jnp.ones(9), M=ilu0(a))
    """
    return _incomplete(systems.square_rows(A, "ilu0"), check, positive=False)


@operation
def ic0(A: SparseArray, *, check: bool = True) -> Factors:
    """Incomplete Cholesky factors of a Hermitian `A`, as a preconditioner for conjugate gradients.

    Only the lower triangle is read. A pivot that is not positive raises, unless `check` is false.
    """
    a = systems.square_rows(A, "ic0")
    return _incomplete(
        entries.to_bcsr(ufuncs.add(tril(a), ufuncs.conj(tril(a, -1)).mT)), check, positive=True
    )
