"""Building the levels of algebraic multigrid with PyAMG."""

import functools
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.canonical import to_device
from ndsparse._core.operation import unreplayed_operation
from ndsparse._interop.optional import import_optional
from ndsparse._ops.common.convert import from_scipy
from ndsparse._ops.linalg import analysis, systems
from ndsparse._ops.linalg.multigrid import Level, Multigrid
from ndsparse._ops.linalg.solve_plan import concrete_values

# The coarsest level is inverted if it has at most so many rows.
_MOST_TO_INVERT = 500


def _row_scales(matrix: Any) -> np.ndarray:
    sums, diagonal = abs(matrix) @ np.ones(matrix.shape[0]), matrix.diagonal()
    return np.sign(diagonal).conj() / np.where(sums > 0, sums, 1)


def _pseudo_inverse(matrix: Any, dtype: Any) -> np.ndarray:
    """A Laplacian without a boundary is singular, up to rounding in `dtype`."""
    scales = np.sqrt(abs(_row_scales(matrix)))
    both = np.outer(scales, scales)
    return both * scipy.linalg.pinv(both * matrix.toarray(), rtol=32 * np.finfo(dtype).eps)


def _on_device(matrix: Any, dtype: Any) -> Any:
    rows = scipy.sparse.csr_array(matrix, dtype=dtype, copy=matrix.dtype != dtype)
    # SciPy sorts rows of any shape without a compilation.
    rows.sort_indices()
    return from_scipy(rows, "bcsr")


def _suits_classical_coarsening(matrix: Any) -> bool:
    """Whether the entries beside the diagonal all oppose it, as in diffusion."""
    if matrix.dtype.kind == "c":
        return False
    signs = np.repeat(np.sign(matrix.diagonal()), np.diff(matrix.indptr))
    return np.count_nonzero(matrix.data * signs > 0) <= matrix.shape[0]


def _build(matrix: Any, method: str | None, options: dict[str, Any]) -> Any:
    pyamg = import_optional("pyamg", "multigrid", "linalg.multigrid")
    if method is None:
        is_classical = "B" not in options and _suits_classical_coarsening(matrix)
        method = "classical" if is_classical else "aggregation"
    builders = {
        "classical": pyamg.ruge_stuben_solver,
        "aggregation": pyamg.smoothed_aggregation_solver,
    }
    if method not in builders:
        raise ValueError(f"unknown method={method!r}: choose one of {tuple(builders)}")
    if "B" in options:
        options = options | {"B": np.array(options["B"], matrix.dtype)}
    usual = {"max_coarse": _MOST_TO_INVERT, "max_levels": 30}
    return builders[method](matrix, presmoother=None, postsmoother=None, **usual | options).levels


@unreplayed_operation
def multigrid(A: SparseArray, method: str | None = None, **options: Any) -> Multigrid:
    """An algebraic multigrid preconditioner, for a definite matrix such as a mesh's Laplacian.

    PyAMG builds the levels once, on the host. The cycles run on the device, under jit and vmap too.
    They stay a valid preconditioner when the values of `A` change a little, and hold `A` constant
    in derivatives, which a solver takes from its operator.

    Args:
        A: one matrix with concrete values, and no zero on its diagonal.
        method: "classical" (Ruge and Stüben's) or "aggregation" (smoothed). The default is the
            first if the entries beside the diagonal all oppose it in sign.
        options: for PyAMG's builder, such as `B=` for the rigid motions of an elastic body.

    >>> import ndsparse
    >>> a = ndsparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (9, 9))
    >>> x, _ = jax.scipy.sparse.linalg.cg(a, jnp.ones(9), M=multigrid(a))
    """
    a = systems.square_rows(A, "multigrid")
    if a.ndim != 2 or not a.shape[0]:
        raise ValueError(f"multigrid takes one matrix that is not empty, got shape {a.shape}")
    if not _jax.is_concrete(a.indices, a.indptr) or (values := concrete_values(a)) is None:
        raise TypeError("multigrid needs actual values: build it outside jit, and pass it in")
    (matrix,), dtype = analysis.host_matrices(a, values), systems.working_dtype(a.dtype)
    if not (np.isfinite(matrix.data).all() and matrix.diagonal().all()):
        raise ValueError(
            "multigrid needs finite values and no zero on the diagonal: try linalg.solve"
        )
    matrix.eliminate_zeros()
    matrix.indices, matrix.indptr = scipy.sparse.safely_cast_index_arrays(matrix, msg="PyAMG")
    built = _build(matrix, method, options)
    convert = functools.partial(_on_device, dtype=dtype)
    levels, inverse = [], None
    for level in built:
        if level is built[-1] and level.A.shape[0] <= _MOST_TO_INVERT:
            inverse = to_device(_pseudo_inverse(level.A, dtype).astype(dtype))
            break
        own = a._replace(data=values).astype(dtype) if level is built[0] else convert(level.A)
        moves = (None, None) if level is built[-1] else (convert(level.R), convert(level.P))
        levels.append(Level(own, to_device(_row_scales(level.A)[:, None].astype(dtype)), *moves))
    return Multigrid(tuple(levels), inverse)
