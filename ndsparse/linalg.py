"""Linear algebra on sparse arrays."""

from ndsparse._ops.statistics import norm, vector_norm

__all__ = ["norm", "vector_norm"]
