"""N-dimensional batched sparse arrays for JAX."""

from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import BCOO
from ndsparse._core.bcsr import BCSR
from ndsparse._core.pattern import Pattern
from ndsparse._kernels.backend import backend
from ndsparse._kernels.native import show_config
from ndsparse._ops.convert import todense
from ndsparse._ops.learning import *  # noqa: F403
from ndsparse._ops.matmul import addmm, dot_general, matmul, sampled_matmul
from ndsparse._ops.planned import *  # noqa: F403
from ndsparse._transforms.derivatives import grad, jacfwd, jacrev, value_and_grad

__all__ = [
    "BCOO",
    "BCSR",
    "Pattern",
    "SparseArray",
    "addmm",
    "backend",
    "dot_general",
    "grad",
    "jacfwd",
    "jacrev",
    "matmul",
    "sampled_matmul",
    "show_config",
    "todense",
    "value_and_grad",
]
