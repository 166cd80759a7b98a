"""Triangular solves and LU factorisation."""
