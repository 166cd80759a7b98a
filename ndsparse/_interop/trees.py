"""The trainable part of a pytree that holds sparse arrays."""

from typing import Any

import jax

from ndsparse._core.base import has_data
from ndsparse._core.operation import operation
from ndsparse._ops.common.entries import clean_data, is_sparse


def tree_data(tree: Any) -> Any:
    """`tree` with each sparse array replaced by its stored values, with zeros in the padding.

    Optimisers do arithmetic on every leaf of a pytree, and the indices of a sparse array are leaves
    too. The result has none, so it is safe for Optax, `jax.grad` and `jax.tree.map`.

    >>> import ndsparse
    >>> tree_data({"weights": ndsparse.eye(2), "scale": 3.0})
    {'scale': 3.0, 'weights': Array([1., 1.], dtype=float32)}
    """
    values = lambda x: operation(clean_data)(x) if is_sparse(x) else x.data if has_data(x) else x
    return jax.tree.map(values, tree, is_leaf=has_data)


def tree_with_data(tree: Any, data: Any) -> Any:
    """The inverse of `tree_data`: the patterns and fill values of `tree`, with the values `data`.

    >>> import ndsparse
    >>> params = [ndsparse.eye(2)]
    >>> halved = jax.tree.map(lambda x: x / 2, tree_data(params))
    >>> tree_with_data(params, halved)[0].todense().tolist()
    [[0.5, 0.0], [0.0, 0.5]]
    """
    rebuild = lambda x, values: x.with_data(values) if has_data(x) else values
    return jax.tree.map(rebuild, tree, data, is_leaf=has_data)
