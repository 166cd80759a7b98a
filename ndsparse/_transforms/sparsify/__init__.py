"""Running ordinary JAX code on sparse arguments."""
