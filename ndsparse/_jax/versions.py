"""The JAX in use, and refusing one on which an assumption would fail without a sign."""

import jax
from jaxlib import version as jaxlib_version


def rely_on(holds: bool, assumption: str) -> None:
    if not holds:
        raise RuntimeError(
            f"ndsparse relies on {assumption}, which jax {jax.__version__} with jaxlib "
            f"{jaxlib_version.__version__} prevents: upgrade ndsparse, or install an older jax"
        )
