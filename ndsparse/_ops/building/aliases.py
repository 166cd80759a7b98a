"""Names that pydata `sparse` and the array API use for operations that exist under others."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from ndsparse import _compat
from ndsparse._core.array import SparseArray
from ndsparse._core.operation import operation
from ndsparse._ops.building.asarray import asarray
from ndsparse._ops.building.concatenate import concatenate
from ndsparse._ops.building.create import zeros_like
from ndsparse._ops.common.convert import todense
from ndsparse._ops.common.entries import is_sparse
from ndsparse._ops.shape.transpose import transpose

concat = concatenate
permute_dims = transpose
empty_like = zeros_like
finfo, iinfo, isdtype = jnp.finfo, jnp.iinfo, jnp.isdtype


def as_coo(obj: Any) -> SparseArray:
    """`asarray(obj, format="bcoo")`."""
    return asarray(obj, format="bcoo")


asCOO = as_coo


@operation
def asnumpy(a: Any, dtype: Any = None) -> np.ndarray:
    """Every cell, as a NumPy array."""
    return np.asarray(_compat.to_host(todense(a)), dtype)


def result_type(*arrays_and_dtypes: Any) -> np.dtype:
    """The dtype that JAX's promotion gives."""
    return jnp.result_type(*(x.dtype if is_sparse(x) else x for x in arrays_and_dtypes))


def can_cast(from_: Any, to: Any, casting: Any = "safe") -> bool:
    """`numpy.can_cast`, for a dtype or an array."""
    return np.can_cast(from_.dtype if is_sparse(from_) else from_, to, casting)
