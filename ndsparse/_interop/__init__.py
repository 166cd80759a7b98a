"""Exchange with other libraries, files and display."""

from ndsparse._interop.dask_chunks import register_with_dask
from ndsparse._interop.jax_sparse import from_jax_sparse
from ndsparse._interop.optional import is_foreign_sparse
from ndsparse._interop.pydata import from_pydata
from ndsparse._interop.pytorch import from_torch
from ndsparse._ops.common.operands import CONVERTERS, RECOGNISERS

# The operations lie below this layer, so they learn of these libraries here.
CONVERTERS.extend([from_pydata, from_torch, from_jax_sparse])
RECOGNISERS.append(is_foreign_sparse)

register_with_dask()
