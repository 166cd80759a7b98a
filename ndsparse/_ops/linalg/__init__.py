"""Linear systems and eigenvalues."""
