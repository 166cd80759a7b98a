"""The trainable part of a pytree that holds sparse arrays."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from ndsparse._core.base import has_data
from ndsparse._core.operation import operation
from ndsparse._devices.matrix.matrix import DistributedMatrix
from ndsparse._ops.common.entries import clean_data, is_sparse
from ndsparse._ops.graphs.packed import PackedBatch

# These hold index buffers beside their sparse arrays, which lie in the attribute named.
_HOLDERS = {PackedBatch: "matrix", DistributedMatrix: "_blocks"}


def _is_whole(x: Any) -> bool:
    return has_data(x) or type(x) in _HOLDERS


def map_arrays(function: Callable[[Any], Any], tree: Any) -> Any:
    """`function` of each sparse or dense array. What holds indices of its own is left out."""

    def visit(x: Any) -> Any:
        name = _HOLDERS.get(type(x))
        return map_arrays(function, getattr(x, name)) if name else function(x)

    return jax.tree.map(visit, tree, is_leaf=_is_whole)


def rebuild(function: Callable[[Any, Any], Any], tree: Any, values: Any) -> Any:
    """`tree` with `function(array, value)` for each array, given `values` as from `map_arrays`."""

    def visit(x: Any, value: Any) -> Any:
        if name := _HOLDERS.get(type(x)):
            return dataclasses.replace(x, **{name: rebuild(function, getattr(x, name), value)})
        return function(x, value)

    return jax.tree.map(visit, tree, values, is_leaf=_is_whole)


def tree_data(tree: Any) -> Any:
    """`tree` with each sparse array replaced by its stored values, with zeros in the padding.

    Optimisers do arithmetic on every leaf of a pytree, and the indices of a sparse array are leaves
    too. The result has none, so it is safe for Optax, `jax.grad` and `jax.tree.map`.

    >>> import ndsparse
    >>> tree_data({"weights": ndsparse.eye(2), "scale": 3.0})
    {'scale': 3.0, 'weights': Array([1., 1.], dtype=float32)}
    """
    values = lambda x: operation(clean_data)(x) if is_sparse(x) else x.data if has_data(x) else x
    return map_arrays(values, tree)


def tree_with_data(tree: Any, data: Any) -> Any:
    """The inverse of `tree_data`: the patterns and fill values of `tree`, with the values `data`.

    >>> import ndsparse
    >>> params = [ndsparse.eye(2)]
    >>> halved = jax.tree.map(lambda x: x / 2, tree_data(params))
    >>> tree_with_data(params, halved)[0].todense().tolist()
    [[0.5, 0.0], [0.0, 0.5]]
    """
    return rebuild(lambda x, values: x.with_data(values) if has_data(x) else values, tree, data)
