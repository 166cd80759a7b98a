"""Products of blocks."""
