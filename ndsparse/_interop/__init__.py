"""Exchange with other libraries, files and display."""

__all__: list[str] = []
