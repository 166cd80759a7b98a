"""Products of two sparse arrays, and plans that separate symbolic from numeric work."""
