"""Names that pydata `sparse` and the array API use for operations that exist under others."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.base import JAXSparse
from ndsparse._core.bcsr import BCSR
from ndsparse._core.operation import operation
from ndsparse._core.pattern import class_of
from ndsparse._core.validation import as_values
from ndsparse._ops.building.asarray import asarray
from ndsparse._ops.building.concatenate import concatenate
from ndsparse._ops.building.create import zeros_like
from ndsparse._ops.common.convert import todense
from ndsparse._ops.common.entries import is_sparse
from ndsparse._ops.common.fill import agree
from ndsparse._ops.common.operands import RECOGNISERS
from ndsparse._ops.elementwise.align import sample
from ndsparse._ops.shape.transpose import transpose

concat = concatenate
permute_dims = transpose
empty_like = zeros_like
finfo, iinfo, isdtype = jnp.finfo, jnp.iinfo, jnp.isdtype


def as_coo(obj: Any) -> SparseArray:
    """`asarray(obj, format="bcoo")`."""
    return asarray(obj, format="bcoo")


asCOO = as_coo


def from_numpy(x: Any, fill_value: Any = None, *, format: str = "bcoo") -> SparseArray:
    """`asarray`, but the absent cells are those that equal `fill_value`."""
    if fill_value is None or fill_value == 0:
        return asarray(x, format=format)
    x = jnp.asarray(as_values(x))
    differs = asarray(~agree(x, jnp.asarray(fill_value, x.dtype)), format=format)
    return differs.with_data(sample(x, differs)).with_fill(fill_value)


def asformat(a: SparseArray, format: str | type) -> SparseArray:
    return a.to_bcsr() if class_of(format, a.n_sparse) is BCSR else a.to_bcoo()


def issparse(x: Any) -> bool:
    """Whether `x` is a sparse array: ours, or another library's that operations take."""
    if isinstance(x, JAXSparse) or scipy.sparse.issparse(x):
        return True
    return any(recognises(x) for recognises in RECOGNISERS)


@operation
def asnumpy(a: Any, dtype: Any = None) -> np.ndarray:
    """Every cell, as a NumPy array."""
    return np.asarray(_jax.to_host(todense(a)), dtype)


def result_type(*arrays_and_dtypes: Any) -> np.dtype:
    """The dtype that JAX's promotion gives."""
    return jnp.result_type(*(x.dtype if is_sparse(x) else x for x in arrays_and_dtypes))


def can_cast(from_: Any, to: Any, casting: Any = "safe") -> bool:
    """`numpy.can_cast`, for a dtype or an array."""
    return np.can_cast(from_.dtype if is_sparse(from_) else from_, to, casting)
