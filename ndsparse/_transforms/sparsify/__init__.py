"""Running ordinary JAX code on sparse arguments."""

__all__: list[str] = []
