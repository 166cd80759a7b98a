"""Transformations that know about sparse arrays."""
