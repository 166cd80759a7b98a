"""Batches of graphs of unequal size."""
