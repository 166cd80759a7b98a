"""Products of two sparse arrays."""
