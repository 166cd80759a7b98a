"""Linear algebra on sparse arrays.

For Krylov methods, pass a sparse array to `jax.scipy.sparse.linalg` or Lineax as the operator.
"""

from ndsparse._ops.linalg.lobpcg import lobpcg_standard
from ndsparse._ops.linalg.solve import solve, spsolve
from ndsparse._ops.reductions.statistics import norm, vector_norm

__all__ = ["lobpcg_standard", "norm", "solve", "spsolve", "vector_norm"]
