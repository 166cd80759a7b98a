"""Linear algebra on sparse arrays.

For Krylov methods, pass a sparse array to `jax.scipy.sparse.linalg` or Lineax as the operator.
"""

import typing as _typing

from ndsparse._interop.pyamg_levels import multigrid as multigrid
from ndsparse._ops.linalg.eigen import (
    eigsh as eigsh,
    lobpcg_standard as lobpcg_standard,
    svds as svds,
)
from ndsparse._ops.linalg.factorise import factor as factor, ic0 as ic0, ilu0 as ilu0
from ndsparse._ops.linalg.factors import Factors as Factors
from ndsparse._ops.linalg.lobpcg import Convergence as Convergence
from ndsparse._ops.linalg.multigrid import Multigrid as Multigrid
from ndsparse._ops.linalg.solve import solve as solve, spsolve as spsolve
from ndsparse._ops.linalg.solve_plan import SolvePlan as SolvePlan
from ndsparse._ops.linalg.triangular import solve_triangular as solve_triangular
from ndsparse._ops.products.compound import matrix_power as matrix_power
from ndsparse._ops.reductions.statistics import norm as norm, vector_norm as vector_norm

# Type checkers cannot follow a computed `__all__`. They take `x as x` for an export.
if not _typing.TYPE_CHECKING:
    __all__ = sorted(name for name in globals() if not name.startswith("_"))
