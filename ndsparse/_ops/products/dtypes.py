"""The dtypes in which products are computed."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from ndsparse._core.errors import CuSparseEfficiencyWarning
from ndsparse._kernels.backend import current_backend
from ndsparse._run.replay import warn


def kernel_dtype(dtype: Any) -> np.dtype:
    """Booleans and narrow integers are multiplied as int32, which wraps to the same result."""
    narrow = dtype.itemsize < 4 and not jnp.issubdtype(dtype, jnp.floating)
    return np.dtype(np.int32) if narrow else dtype


@functools.cache
def _warn_off_vendor_path(dtype: np.dtype) -> None:
    warn(
        f"cuSPARSE and hipSPARSE have no product of dtype {dtype}, so backend('vendor') does not "
        "use them for it: cast the operands to float32",
        CuSparseEfficiencyWarning,
        stacklevel=2,
    )


def product_dtype(dtype: Any) -> np.dtype:
    """`kernel_dtype`, with one warning for each dtype that the vendor was asked for and lacks."""
    supported = jnp.issubdtype(dtype, jnp.inexact) and dtype.itemsize >= 2
    if not supported and current_backend().name == "vendor":
        _warn_off_vendor_path(dtype)
    return kernel_dtype(dtype)
