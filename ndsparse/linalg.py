"""Linear algebra on sparse arrays.

For Krylov methods, pass a sparse array to `jax.scipy.sparse.linalg` or Lineax as the operator.
"""

from ndsparse._ops.linalg.eigen import eigsh, lobpcg_standard, svds
from ndsparse._ops.linalg.factorise import factor, ic0, ilu0
from ndsparse._ops.linalg.factors import Factors
from ndsparse._ops.linalg.lobpcg import Convergence
from ndsparse._ops.linalg.solve import solve, spsolve
from ndsparse._ops.linalg.solve_plan import SolvePlan
from ndsparse._ops.linalg.triangular import solve_triangular
from ndsparse._ops.products.compound import matrix_power
from ndsparse._ops.reductions.statistics import norm, vector_norm

__all__ = [
    "Convergence",
    "Factors",
    "SolvePlan",
    "eigsh",
    "factor",
    "ic0",
    "ilu0",
    "lobpcg_standard",
    "matrix_power",
    "norm",
    "solve",
    "solve_triangular",
    "spsolve",
    "svds",
    "vector_norm",
]
