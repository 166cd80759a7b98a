"""Values that are described instead of built, because they may be as large as a dense array.

Beside these, the interpreter holds sparse arrays, dense arrays, and constants: NumPy scalars that
the program's text fixes, so that the structure of a result may depend on them.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.canonical import along_entries
from ndsparse._ops.common import entries
from ndsparse._ops.common.convert import todense
from ndsparse._ops.common.entries import is_sparse
from ndsparse._ops.elementwise import align
from ndsparse._ops.elementwise.apply import is_constant
from ndsparse._ops.shape.broadcast import broadcast_to
from ndsparse._run import staged
from ndsparse._transforms import lax_forms

Shape = tuple[int, ...]
# Larger index arrays are left to the compiled program, instead of becoming constants in it.
_MOST_FOLDED_CELLS = 2**16
# A formula is a tree, so reusing a value doubles it. Past this size it is evaluated.
_MOST_TERMS = 256
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """A function of each cell of scalars, smaller dense arrays and other formulas.

    Without a function it is an iota: the position along its one axis that is longer than 1.
    """

    operands: tuple[Any, ...]
    function: Callable[..., Any] | None = dataclasses.field(metadata=_STATIC)
    shape: Shape = dataclasses.field(metadata=_STATIC)
    dtype: np.dtype = dataclasses.field(metadata=_STATIC)
    terms: int = dataclasses.field(default=1, metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Broadcast:
    """Copies of a scalar, or of an array or formula of the same rank along its axes of size 1."""

    core: Any
    shape: Shape = dataclasses.field(metadata=_STATIC)
    # Zeros that start a loop or leave a branch, and so stand for sparse or dense ones alike.
    is_either_kind: bool = dataclasses.field(default=False, metadata=_STATIC)

    @property
    def dtype(self) -> np.dtype:
        return self.core.dtype


def is_deferred(x: Any) -> bool:
    return isinstance(x, Formula | Broadcast)


def core_of(x: Any) -> Any:
    return x.core if isinstance(x, Broadcast) else x


def holds_sparse(x: Any) -> bool:
    return is_sparse(core_of(x))


def is_zero(x: Any) -> bool:
    return is_constant(core_of(x)) and bool(core_of(x) == 0)


def is_either_kind(x: Any) -> bool:
    return isinstance(x, Broadcast) and x.is_either_kind


def is_numeric(aval: Any) -> bool:
    """False for random keys, float0, tokens and references."""
    is_array = isinstance(aval, jax.core.ShapedArray)
    return is_array and (jnp.issubdtype(aval.dtype, np.number) or aval.dtype == bool)


def spread(core: Any, shape: Shape) -> Any:
    return core if core.shape == shape else Broadcast(core, shape)


def _is_small_index(shape: Shape, dtype: Any) -> bool:
    return dtype.kind in "iub" and math.prod(shape) <= _MOST_FOLDED_CELLS


def can_fold(eqn: Any, operands: Sequence[Any]) -> bool:
    """Whether `fold` computes the result of an equation now, even under jit."""
    if not is_numeric(aval := eqn.outvars[0].aval):
        return False
    if not aval.shape and all(map(is_constant, operands)):
        return True
    return _is_small_index(aval.shape, aval.dtype) and _jax.is_concrete(operands)


def fold(function: Callable[..., Any], operands: Sequence[Any], shape: Shape, dtype: Any) -> Any:
    """Call `function`. Even under jit, constants stay constants and concrete indices concrete."""
    if not shape and all(map(is_constant, operands)):
        return np.asarray(staged(function, compile=False)(*operands))[()]
    if _is_small_index(shape, dtype):
        return staged(function, compile=False)(*operands)
    return function(*operands)


def iota(shape: Shape, dtype: Any, axis: int) -> Any:
    if shape[axis] == 1:
        return Broadcast(np.zeros((), dtype)[()], shape)
    own = tuple(size if i == axis else 1 for i, size in enumerate(shape))
    return spread(Formula((), None, own, dtype), shape)


def dense_cellwise(function: Callable[..., Any], cores: Sequence[Any], dtype: Any) -> Any:
    """`function` of each cell; a formula unless one of the operands is as large as the result."""
    shape = jax.lax.broadcast_shapes(*(x.shape for x in cores))
    terms = 1 + sum(x.terms for x in cores if isinstance(x, Formula))
    if terms > _MOST_TERMS or any(x.shape == shape and not is_deferred(x) for x in cores):
        return fold(function, [build(x) for x in cores], shape, dtype)
    return Formula(tuple(cores), function, shape, dtype, terms)


def move_axes(x: Any, places: Sequence[int], ndim: int) -> Any:
    """`x` with axis `i` at `places[i]`, and with size 1 along the other axes."""
    if not x.shape:
        return x
    sizes = dict(zip(places, x.shape, strict=True))
    shape = tuple(sizes.get(axis, 1) for axis in range(ndim))
    if isinstance(x, Broadcast):
        return Broadcast(move_axes(x.core, places, ndim), shape)
    if isinstance(x, Formula):
        operands = tuple(move_axes(operand, places, ndim) for operand in x.operands)
        return dataclasses.replace(x, operands=operands, shape=shape)
    if is_sparse(x):
        return lax_forms.broadcast_in_dim(x, shape, places)
    order = np.argsort(places).tolist()
    return fold(lambda array: array.transpose(order).reshape(shape), [x], shape, x.dtype)


def build(x: Any) -> Any:
    """`x` as an array, which is sparse only if it repeats a sparse one."""
    if not is_deferred(x):
        return x
    if holds_sparse(x):
        return broadcast_to(x.core, x.shape)
    if isinstance(x, Formula) and x.function is not None:
        return fold(x.function, [build(operand) for operand in x.operands], x.shape, x.dtype)
    on_host = _is_small_index(x.shape, x.dtype) and _jax.is_concrete(x)
    if isinstance(x, Broadcast):
        return (np.broadcast_to if on_host else jnp.broadcast_to)(build(x.core), x.shape)
    length = math.prod(x.shape)
    positions = np.arange(length).astype(x.dtype) if on_host else jax.lax.iota(x.dtype, length)
    return positions.reshape(x.shape)


def build_dense(x: Any) -> Any:
    if holds_sparse(x):
        x = spread(todense(core_of(x)), x.shape)
    return build(x)


def sample(x: Any, pattern: SparseArray) -> jax.Array:
    """The cells of `x` at the entries of `pattern`, in the shape of its data.

    If `x` is sparse it has the split of `pattern`.
    """
    stored = along_entries(entries.stored_mask(pattern), pattern.data.ndim)

    def read(x: Any) -> Any:
        if not isinstance(x, Formula):
            # Masking keeps whatever a formula makes of the padding out of the gradients.
            values = align.sample(x if is_sparse(x) else jnp.asarray(x), pattern) if x.shape else x
            return jnp.where(stored, values, jnp.ones((), x.dtype))
        if x.function is not None:
            return x.function(*map(read, x.operands))
        axis = next(i for i, size in enumerate(x.shape) if size != 1)
        return entries.cell_coordinates(pattern)[axis].astype(x.dtype)

    return jnp.broadcast_to(read(core_of(x)), pattern.data.shape)
