"""Making arrays, from nothing or from other arrays."""
