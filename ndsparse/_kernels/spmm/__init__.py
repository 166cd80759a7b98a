"""Sparse times dense, and dense times dense sampled at a pattern."""
