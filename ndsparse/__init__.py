"""N-dimensional batched sparse arrays for JAX."""

from ndsparse._kernels.backend import backend
from ndsparse._kernels.native import show_config

__all__ = ["backend", "show_config"]
