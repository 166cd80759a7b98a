"""Exchange with other libraries, files and display."""

from ndsparse._interop.files.by_extension import load, load_npz, save, save_npz
from ndsparse._interop.jax_sparse import from_jax_sparse
from ndsparse._interop.plot import spy
from ndsparse._interop.pydata import from_pydata
from ndsparse._interop.pytorch import from_torch
from ndsparse._interop.trees import tree_data, tree_with_data
from ndsparse._ops.operands import CONVERTERS

CONVERTERS.extend([from_pydata, from_torch, from_jax_sparse])

__all__ = ["load", "load_npz", "save", "save_npz", "spy", "tree_data", "tree_with_data"]
