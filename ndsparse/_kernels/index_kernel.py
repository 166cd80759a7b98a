"""What the kernels that rearrange entries have in common."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ndsparse._kernels.kernel import Kernel, Spec

# GPU handlers pass the extents to their kernels by value.
_MAX_GPU_RANK = 16


def is_native_index(array: jax.Array) -> bool:
    return array.dtype in (np.int32, np.int64)


class IndexKernel(Kernel):
    """A kernel over indices. Those that no handler takes are left to the portable rule."""

    def _index_operands(self, operands: Sequence[Any]) -> Sequence[Any]:
        return operands

    def call_handler(
        self, platform: str, results: Sequence[Spec], *operands: Any, **params: Any
    ) -> Sequence[jax.Array] | None:
        rank = max(len(params.get("extents", ())), len(params.get("axes", ())))
        if not all(map(is_native_index, self._index_operands(operands))) or (
            platform != "cpu" and rank > _MAX_GPU_RANK
        ):
            return None
        return super().call_handler(platform, results, *operands, **params)
