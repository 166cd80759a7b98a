"""Graphs from the positions of points, and values at such positions."""
