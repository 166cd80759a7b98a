"""Searches for the neighbours of points."""
