"""Kernels that sort, merge, search and move entries."""
