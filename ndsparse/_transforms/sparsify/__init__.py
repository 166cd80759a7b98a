"""Running ordinary JAX code on sparse arguments."""

from ndsparse._transforms.sparsify.custom_derivatives import as_tangent
from ndsparse._transforms.sparsify.interpreter import sparsify

__all__ = ["as_tangent", "sparsify"]
