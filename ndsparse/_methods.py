"""The operations behind the methods and operators of the array classes."""

# ruff: noqa: F401
from ndsparse._core.pattern import Pattern
from ndsparse._interop.display import describe, describe_in_html
from ndsparse._interop.pydata import to_pydata
from ndsparse._interop.pytorch import to_torch
from ndsparse._interop.scipy_arrays import to_scipy
from ndsparse._ops.building.aliases import asformat, from_numpy
from ndsparse._ops.building.pad_repeat_diff import repeat
from ndsparse._ops.common.bookkeeping import (
    compact,
    count_stored,
    fix_pattern,
    keeping_fixed,
    stored_mask,
    unfix_pattern,
)
from ndsparse._ops.common.convert import from_scipy, fromdense, todense
from ndsparse._ops.common.entries import to_bcoo, to_bcsr
from ndsparse._ops.common.operands import as_operand
from ndsparse._ops.common.split import update_layout
from ndsparse._ops.elementwise.apply import map_values
from ndsparse._ops.elementwise.nonzero import count_differing, nonzero, stored_coordinates
from ndsparse._ops.elementwise.ufuncs import (
    abs,
    add,
    astype,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    clip,
    conj,
    conjugate,
    divide,
    divmod,
    equal,
    floor_divide,
    greater,
    greater_equal,
    imag,
    invert,
    isinf,
    isnan,
    left_shift,
    less,
    less_equal,
    multiply,
    negative,
    not_equal,
    positive,
    power,
    real,
    remainder,
    right_shift,
    round,
    subtract,
)
from ndsparse._ops.indexing.read import getitem, take
from ndsparse._ops.indexing.write import At
from ndsparse._ops.products.einsum import dot
from ndsparse._ops.products.matmul import matmul
from ndsparse._ops.reductions.order import argmax, argmin, cumprod, cumsum, sort
from ndsparse._ops.reductions.reduce import all, any, max, min, prod, sum, trace
from ndsparse._ops.reductions.statistics import mean, std, var
from ndsparse._ops.shape.broadcast import broadcast_to
from ndsparse._ops.shape.diagonal import diagonal
from ndsparse._ops.shape.reshape import ravel, reshape, squeeze
from ndsparse._ops.shape.transpose import matrix_transpose, prepare, swapaxes, transpose
from ndsparse._protocols.array_api import array_namespace
from ndsparse._protocols.numpy_functions import array_function, array_ufunc
