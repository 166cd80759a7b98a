"""The operations behind the methods and operators: the public ones, and a few others."""

# ruff: noqa: F401, F403
from ndsparse import *
from ndsparse._interop.display import describe, describe_in_html
from ndsparse._interop.pydata import to_pydata
from ndsparse._interop.pytorch import to_torch
from ndsparse._interop.scipy_arrays import to_scipy
from ndsparse._ops.building.aliases import asformat
from ndsparse._ops.common.bookkeeping import fix_pattern, keeping_fixed, unfix_pattern
from ndsparse._ops.common.convert import from_scipy, fromdense
from ndsparse._ops.common.entries import to_bcoo, to_bcsr
from ndsparse._ops.common.listing import list_entries, stored_coordinates
from ndsparse._ops.common.operands import as_operand
from ndsparse._ops.common.split import update_layout
from ndsparse._ops.elementwise.nonzero import count_differing
from ndsparse._ops.indexing.read import getitem
from ndsparse._ops.indexing.write import At
from ndsparse._ops.shape.transpose import prepare
from ndsparse._protocols.array_api import array_namespace
from ndsparse._protocols.numpy_functions import array_function, array_ufunc
