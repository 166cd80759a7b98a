"""The remaining names of `jax.experimental.sparse`, as thin wrappers."""
