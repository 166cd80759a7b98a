"""The remaining names of `jax.experimental.sparse`, as thin wrappers."""

__all__: list[str] = []
