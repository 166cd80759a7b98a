"""The rule for primitives that work cell by cell."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse import _jax
from ndsparse._ops.common.convert import todense
from ndsparse._ops.common.entries import is_sparse
from ndsparse._ops.common.fill import without_fill
from ndsparse._ops.common.split import common_split
from ndsparse._ops.elementwise.align import on_union
from ndsparse._ops.elementwise.apply import apply, is_zero_where_absent, varies_only_by_batch
from ndsparse._ops.elementwise.axis_flow import CELLWISE
from ndsparse._ops.shape.broadcast import broadcast_to
from ndsparse._transforms.sparsify import deferred
from ndsparse._transforms.sparsify.deferred import Formula, Shape

_PRODUCTS = ("mul", "and")


def is_cellwise(eqn: Any) -> bool:
    name, types = eqn.primitive.name, [var.aval for var in (*eqn.invars, *eqn.outvars)]
    keeps_width = name == "bitcast_convert_type" and types[0].shape == types[1].shape
    return (name in CELLWISE or keeps_width) and all(map(deferred.is_numeric, types))


@functools.lru_cache(maxsize=1024)
def _function_of(primitive: Any, params: tuple[tuple[str, Any], ...]) -> Callable[..., Any]:
    """One object for each operation, so that its compiled program is found again."""

    def function(*operands: Any) -> Any:
        operands = tuple(_jax.vary_alike(jnp.broadcast_arrays(*operands)))
        return primitive.bind(*operands, **dict(params))

    function.__name__ = primitive.name
    return function


def _support(name: str, args: Sequence[Any], shape: Shape) -> list[int]:
    """The sparse arguments outside whose entries the result is a structural zero, if any."""
    vanishing = [i for i, x in enumerate(args) if is_zero_where_absent(x)]
    if name == "select_n":
        choices = [list(range(1, len(args))), [0, 1]]
        choices = [choice for choice in choices if set(choice) <= set(vanishing)]
    elif name == "div":
        # As in `divide`, a sparse divisor of the full shape gives NumPy's 0 / 0.
        divides_zeros = is_sparse(args[1]) and args[1].shape == shape
        choices = [[0]] if 0 in vanishing and not divides_zeros else []
    else:
        choices = [vanishing] if name in _PRODUCTS else []
    supports = ([i for i in choice if is_sparse(args[i])] for choice in choices)
    return next(filter(None, supports), [])


def _on_support(function: Any, args: list[Any], support: list[int], shape: Shape) -> Any:
    if any(isinstance(x, Formula) for x in args):
        aligned = on_union(common_split([broadcast_to(args[i], shape) for i in support]))
        sampled = lambda x: aligned[0]._replace(data=deferred.sample(x, aligned[0]))
        args = [sampled(x) if isinstance(x, Formula) else x for x in args]
        for i, x in zip(support, aligned, strict=True):
            args[i] = x
    intersect = function.__name__ in _PRODUCTS and len(support) == 2
    return apply(function, *args, support=support, intersect=intersect)


def _sparse_result(function: Any, args: list[Any]) -> Any:
    """The result, or None if its absent cells would differ, so that it is dense."""
    name, shape = function.__name__, jax.lax.broadcast_shapes(*(x.shape for x in args))
    if support := _support(name, args, shape):
        return _on_support(function, args, support, shape)
    dense = [x for x in args if x.shape and not is_sparse(x)]
    has_formula = any(isinstance(x, Formula) for x in dense)
    absorbs = name in (*_PRODUCTS, "div", "select_n")
    if not dense or (absorbs and not has_formula and varies_only_by_batch(args)):
        return apply(function, *args)
    has_full_array = any(x.shape == shape and not isinstance(x, Formula) for x in dense)
    if has_full_array or (name == "select_n" and not has_formula):
        return None
    # A fill value is in the way. Rather than outgrow every operand, demand that it be zero.
    bare = [x.with_fill(None) if is_sparse(x) else x for x in args]
    support = _support(name, bare, shape)
    if not any(args[i].shape == shape for i in support):
        return None
    for i in support:
        args[i] = without_fill(args[i], f"{name} with a mask or a dense array")
    return _on_support(function, args, support, shape)


def evaluate(eqn: Any, operands: Sequence[Any]) -> Any:
    result_type = eqn.outvars[0].aval
    # The operation runs on stored values, which a sharding of the dense shape does not fit.
    params = {key: None if key == "sharding" else value for key, value in eqn.params.items()}
    function = _function_of(eqn.primitive, tuple(params.items()))
    cores = [deferred.core_of(x) for x in operands]
    # Sparse plus dense is dense even if the dense array is uniform, as `jnp.ones(shape)` is.
    adds_dense = eqn.primitive.name in ("add", "sub") and any(
        x.shape and not (deferred.holds_sparse(x) or deferred.is_either_kind(x)) for x in operands
    )
    result = None
    if any(map(is_sparse, cores)) and not adds_dense:
        result = _sparse_result(function, list(cores))
    if result is None:
        cores = [todense(x) if is_sparse(x) else x for x in cores]
        result = deferred.dense_cellwise(function, cores, result_type.dtype)
    if deferred.is_zero(result) and any(map(deferred.is_either_kind, operands)):
        return deferred.Broadcast(result, result_type.shape, is_either_kind=True)
    return deferred.spread(result, result_type.shape)
