"""Sparse times sparse."""
