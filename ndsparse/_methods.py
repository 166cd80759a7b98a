"""The operations behind the methods and operators of the array classes."""

# ruff: noqa: F401
from ndsparse._core.pattern import Pattern
from ndsparse._ops.capacity import compact, count_stored
from ndsparse._ops.convert import from_scipy, fromdense, todense
from ndsparse._ops.entries import to_bcoo, to_bcsr
from ndsparse._ops.layout import update_layout
from ndsparse._ops.matmul import matmul
from ndsparse._ops.operands import as_operand
from ndsparse._ops.reshape import ravel, reshape, squeeze
from ndsparse._ops.transpose import matrix_transpose, prepare, swapaxes, transpose
