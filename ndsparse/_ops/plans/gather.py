"""Reading an array at a pattern, and adding to it there: each is the other's transpose."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._core.canonical import zero_unless
from ndsparse._core.operation import operation
from ndsparse._core.pattern import Pattern
from ndsparse._kernels.kernel import map_batch
from ndsparse._ops.common import entries
from ndsparse._ops.common.fill import without_fill
from ndsparse._ops.common.operands import array_operand
from ndsparse._ops.common.resize import structure_of
from ndsparse._ops.elementwise import sites
from ndsparse._ops.shape.patterns import dummy_array
from ndsparse._ops.shape.reshape import with_rank
from ndsparse._run import staged


def _check_shapes(x: Any, a: SparseArray) -> None:
    sizes = enumerate(zip(x.shape, a.shape, strict=True))
    if any(m != n and not (axis < a.n_batch and 1 in (m, n)) for axis, (m, n) in sizes):
        raise ValueError(
            f"an array of shape {x.shape} does not fit {a}: only batch axes can broadcast"
        )


@staged
def _masked(values: jax.Array, a: SparseArray, *, shape: tuple[int, ...]) -> jax.Array:
    values = with_rank(jnp.asarray(values), len(shape))
    return jnp.broadcast_to(zero_unless(entries.stored_mask(a), values), shape)


@operation
def _gather(x: Any, pattern: SparseArray | Pattern, shape: tuple[int, ...] | None) -> SparseArray:
    x = array_operand(x)
    shapes = sites.fitting_shapes(dummy_array(pattern), x.shape if shape is None else shape)
    n_dense, shape = next(iter(shapes.items()))
    a = sites.sites_of(pattern, shape, n_dense)
    return a._replace(data=_masked(sites.read_at(x, a), structure_of(a), shape=a.data.shape))


def gather(x: Any, pattern: SparseArray | Pattern) -> SparseArray:
    """The cells of `x`, dense or sparse, at the entries of `pattern`, whose values play no part.

    Axes of size 1 broadcast, and the dense axes are those of `x`. Along leading axes that only `x`
    has, the result shares the pattern. Where the shapes rule that out, the other axes of `x` are
    channels; `pattern[..., None]` says so for any shape.

    >>> import ndsparse
    >>> gather(jnp.arange(4).reshape(2, 2), ndsparse.BCSR.fromdense(jnp.eye(2))).data.tolist()
    [0, 3]
    """
    narrow = sites.unrepeated(x)
    return _gather(narrow, pattern, None if narrow is x else x.shape)


@staged
def _scatter_add(x: jax.Array, a: SparseArray) -> jax.Array:
    dtype = jnp.result_type(x, a.dtype)
    x = jnp.broadcast_to(x.astype(dtype), np.broadcast_shapes(x.shape, a.shape))

    def add(x: jax.Array, data: jax.Array, *position: jax.Array) -> jax.Array:
        if not position:
            return x + data[0]
        update = x.at[position].max if dtype.kind == "b" else x.at[position].add
        return update(data, mode="drop", wrap_negative_indices=False)

    if x.size == 0:
        return x
    return map_batch(add, a.n_batch)(x, a.data.astype(dtype), *entries.coordinates(a))


@operation
def scatter_add(x: Any, a: SparseArray) -> jax.Array:
    """Dense `x` plus the entries of `a`. Inside jit, this updates `x` in place where it can.

    >>> import ndsparse
    >>> scatter_add(jnp.ones((2, 2)), ndsparse.BCSR.fromdense(jnp.eye(2))).tolist()
    [[2.0, 1.0], [1.0, 2.0]]
    """
    if not isinstance(a, SparseArray):
        raise TypeError(f"expected a sparse array, got {type(a).__name__}: use pattern.with_data")
    x = jnp.asarray(x)
    x, a = (with_rank(z, max(x.ndim, a.ndim)) for z in (x, a))
    _check_shapes(x, a)
    return _scatter_add(x, without_fill(a, "scatter_add"))
