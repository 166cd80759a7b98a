"""Primitives that are computed by other kernels, and exist for the sake of their derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from ndsparse._kernels import native
from ndsparse._kernels.backend import Backend
from ndsparse._kernels.backend import backend as select_backend
from ndsparse._kernels.kernel import Kernel, NativeRule, Spec


def under(backend: Backend) -> Any:
    """Rules run after the user's `with` block may have ended, so they enter it again."""
    return select_backend(backend.name, deterministic=backend.deterministic)


def composite(
    name: str,
    function: Callable[..., Sequence[jax.Array]],
    result_types: Callable[..., Sequence[Spec]],
    fused: NativeRule | None = None,
) -> Kernel:
    """A kernel computed by `function`, for any number of batch axes, unless `fused` takes it."""

    def portable(*operands: jax.Array, **params: Any) -> Sequence[jax.Array]:
        with select_backend("portable"):
            return function(*operands, **params)

    def rule(
        platform: str, results: Any, *operands: Any, n_batch: int, backend: Backend, **params: Any
    ) -> Sequence[jax.Array]:
        with under(backend):
            done = fused and fused(platform, results, *operands, n_batch=n_batch, **params)
            return done or function(*operands, **params)

    return Kernel(name, portable, result_types, dict.fromkeys(native.PLATFORMS, rule))
