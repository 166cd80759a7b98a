"""Products of two sparse arrays, and plans that separate symbolic from numeric work."""

__all__: list[str] = []
