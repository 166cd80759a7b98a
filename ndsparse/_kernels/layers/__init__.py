"""Kernels of the graph and image layers."""
