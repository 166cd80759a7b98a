"""To SciPy. The way back is `from_scipy` in `_ops`, since SciPy is no optional library."""

from typing import Any

import numpy as np
import scipy.sparse

from ndsparse._core.array import SparseArray
from ndsparse._core.operation import operation
from ndsparse._interop import host


@operation
def to_scipy(a: SparseArray, copy: bool = True) -> Any:
    host.require_concrete(a, "to_scipy")
    host.require_zero_fill(a, "a SciPy array")
    if not host.is_builtin(a.dtype) or a.dtype == np.float16:
        raise TypeError(f"SciPy's sparse arrays cannot hold {a.dtype}: use A.astype('float32')")
    if not a.ndim:
        raise ValueError("SciPy's sparse arrays have at least one axis: use A.reshape(1)")
    if host.is_csr_matrix(a):
        result = scipy.sparse.csr_array(host.csr_buffers(a), shape=a.shape, copy=copy)
    else:
        coords, values = host.entries_of(a)
        # SciPy's compiled routines expect contiguous coordinates.
        columns = tuple(np.array(column) for column in coords)
        result = scipy.sparse.coo_array((values, columns), shape=a.shape, copy=copy)
    # Or SciPy would try to sort read-only views in place.
    result.has_canonical_format = True
    return result
