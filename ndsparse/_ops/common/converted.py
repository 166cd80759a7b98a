"""The derivative of `asarray`, which is the identity: absent cells have one too.

No buffer has room for it. So the array remembers the dense one that it was made from, for the
operations that can use that, and differentiating any other use of its values raises.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.buffers import Buffers
from ndsparse._core.operation import Function
from ndsparse._core.storage import Converted, is_sparse
from ndsparse._kernels.vanishing import unless_differentiated
from ndsparse._run.arrays import Layout, call_in_layout

_NO_ROOM = (
    "asarray(x) has a derivative for the zeros of x too, which only a product of that very array "
    "with dense ones can give: use BCOO.fromdense(x) or BCSR.fromdense(x) for the derivative on "
    "the stored entries alone, or keep x dense"
)


def remembering(dense: Any, a: SparseArray) -> SparseArray:
    """`a`, which was made from `dense`, with the derivative of `dense`."""
    is_inexact = all(jnp.issubdtype(x.dtype, jnp.inexact) for x in (dense, a))
    if _jax.is_concrete(dense) or not is_inexact or not a.n_sparse:
        return a

    def guarded() -> Buffers:
        with _jax.lenient_modes():
            absent = jnp.where(dense == 0, dense, 0)
            return a._buffers._replace(data=unless_differentiated(a.data, absent, _NO_ROOM))

    return a._converted_from(Converted(dense.astype(a.dtype), a, guarded, _jax.trace_state()))


def _is_converted(x: Any) -> bool:
    return is_sparse(x) and x._base._origin is not None


def moved_alike(a: SparseArray, move: Callable[[Any], Any], move_dense: Any) -> SparseArray:
    """`move(a)`, which only rearranges cells, and so keeps the derivative that `a` remembers."""
    if not _is_converted(a):
        return move(a)
    origin, axes = a._base._origin, a._base_axes
    plain = origin.array if a._base is a else origin.array.transpose(axes)
    moved = move(plain)
    return remembering(move_dense(origin.dense.transpose(axes)), moved._replace())


def with_dense_derivative(function: Function) -> Function:
    """For an operation that has the same value whether its positional operands are dense or not."""

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        # Other reductions count the stored entries alone.
        if not any(map(_is_converted, args)) or options.get("reduce", "sum") not in ("sum", "add"):
            return function(*args, **options)
        return call_in_layout(Layout.UNSEALED, _differentiable_call, function, args, options)

    return cast(Function, call)


def _differentiable_call(function: Callable[..., Any], args: Any, options: Any) -> Any:
    # A transpose crosses as its base, so that it is not computed.
    axes = [x._base_axes if is_sparse(x) else None for x in args]
    bases = [x._base if is_sparse(x) else x for x in args]
    dense = [x._origin.dense if _is_converted(x) else None for x in bases]
    # The tangents of the stored values only repeat part of those of the dense arrays.
    held = lambda a: a._replace(data=jax.lax.stop_gradient(a.data))
    plain = [held(x._origin.array) if _is_converted(x) else x for x in bases]
    leaves, tree = jax.tree.flatten((dense, plain, options))
    traced = [i for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)]
    constants = [None if i in traced else x for i, x in enumerate(leaves)]

    def apply(values: Any, choose: Callable[[Any, Any], Any]) -> Any:
        given = dict(zip(traced, values, strict=True))
        merged = [given.get(i, x) for i, x in enumerate(constants)]
        dense, plain, options = jax.tree.unflatten(tree, merged)
        operands = [a if x is None else choose(x, a) for x, a in zip(dense, plain, strict=True)]
        pairs = zip(operands, axes, strict=True)
        operands = [x.transpose(order) if order else x for x, order in pairs]
        return function(*operands, **options)

    values = [leaves[i] for i in traced]
    result = apply(list(map(jax.lax.stop_gradient, values)), lambda _, a: a)
    if not isinstance(result, jax.Array) or not jnp.issubdtype(result.dtype, jnp.inexact):
        return function(*args, **options)
    n_dense = sum(x is not None for x in dense)

    @jax.custom_jvp
    def tied(result: jax.Array, values: Any) -> jax.Array:
        return result

    @functools.partial(tied.defjvp, symbolic_zeros=True)
    def rule(primals: Any, tangents: Any) -> Any:
        result, values = primals

        def push(positions: Any, choose: Any) -> list[jax.Array]:
            moving = [k for k in positions if not isinstance(tangents[1][k], SymbolicZero)]

            def of_moving(*moved: Any) -> jax.Array:
                changes = dict(zip(moving, moved, strict=True))
                return apply([changes.get(k, x) for k, x in enumerate(values)], choose)

            seeds = [values[k] for k in moving], [tangents[1][k] for k in moving]
            return [jax.jvp(of_moving, *seeds)[1].astype(result.dtype)] if moving else []

        # The second term is sparse, so its own derivative for the dense arrays must raise.
        terms = push(range(n_dense), lambda x, _: x) + push(
            range(n_dense, len(values)), remembering
        )
        return tied(result, values), sum(terms[1:], terms[0] if terms else jnp.zeros_like(result))

    return tied(result, values)
