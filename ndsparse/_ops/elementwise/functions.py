"""Applying a user's function to every cell, to the stored values, or at given sites."""

import functools
from typing import Any

import jax.numpy as jnp

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.operation import unreplayed_operation
from ndsparse._core.pattern import Pattern
from ndsparse._ops.common import entries
from ndsparse._ops.common.operands import operand, takes_sparse
from ndsparse._ops.common.resize import structure_of, trim
from ndsparse._ops.elementwise import sites
from ndsparse._ops.elementwise.apply import (
    Function,
    combine,
    masked,
    on_cells,
    require_no_table,
    shape_of,
)
from ndsparse._ops.elementwise.stored_values import mapped_data
from ndsparse._ops.shape.broadcast import broadcast_shapes
from ndsparse._ops.shape.patterns import dummy_array
from ndsparse._run import staged

_searched_mask = staged(entries.searched_mask)


def _sites_for(pattern: SparseArray | Pattern, args: Any) -> SparseArray:
    a, shape = dummy_array(pattern), broadcast_shapes(*map(shape_of, args))
    shapes = sites.fitting_shapes(a, shape)
    splits = {x.n_dense for x in args if entries.is_sparse(x) and x.ndim == len(shape)}
    counts = [n for n in shapes if n in splits] or list(shapes)
    if len(counts) > 1 and len(shape) > a.ndim and not a.n_dense:
        raise ValueError(
            f"the other axes of shape {shape} could come before or after those of a pattern of "
            f"shape {a.shape}: say which, as in pattern[None] or pattern[..., None]"
        )
    n_dense, shape = counts[0], shapes[counts[0]]
    if n_dense == a.n_dense:
        first = len(shape) - n_dense
        sizes = zip(shape[first:], a._dense_shape, strict=True)
        shape = (*shape[:first], *(own if size == 1 else size for size, own in sizes))
    return sites.sites_of(pattern, shape, n_dense)


def _at_sites(function: Function, args: Any, pattern: SparseArray | Pattern) -> SparseArray:
    a = _sites_for(pattern, args)
    require_no_table(function, args, a.n_dense)
    values = [sites.read_at(sites.unrepeated(x), a) for x in args]
    stored = _searched_mask(structure_of(a))
    data = masked(
        functools.partial(on_cells, function), stored, values, a.data.ndim, _jax.is_tracing()
    )
    return a._replace(data=jnp.broadcast_to(data, a.data.shape))


@unreplayed_operation
def elemwise(
    function: Function,
    *args: Any,
    pattern: SparseArray | Pattern | None = None,
    nse: int | None = None,
) -> Any:
    """Apply any elementwise JAX function to every cell; absent ones go through the fill value.

    The result is dense if an argument is a dense array. A function that mixes cells raises.

    Args:
        function: of arrays that broadcast.
        args: sparse arrays, dense arrays and numbers.
        pattern: compute only at its entries; its values play no part. The result is sparse, lies on
            its index buffers, and is absent elsewhere. No argument is built in full. They may have
            other dense axes than `pattern`, or more leading axes.
        nse: the capacity of the result.

    >>> import ndsparse
    >>> elemwise(jax.nn.sigmoid, ndsparse.eye(2)).fill_value.item()
    0.5
    >>> x = jnp.array([1.0, 4.0, 9.0])
    >>> elemwise(jnp.subtract, x[:, None], x, pattern=ndsparse.eye(3, k=1)).data.tolist()
    [-3.0, -5.0]
    """
    if pattern is None:
        return combine(function, *args, nse=nse, stage=False)
    result = _at_sites(function, list(map(operand, args)), pattern)
    return result if nse is None else trim(result, nse, "elemwise")


@takes_sparse
def map_values(a: SparseArray, function: Function) -> SparseArray:
    """Apply a function to the stored values alone. Absent entries keep their value.

    `function` takes the data `(*batch, nse, *dense)`, and may change its dtype and dense shape, as
    the linear map `lambda v: v @ weights` does. Padding changes no result and no gradient: give a
    statistic over entries `where=a.stored_mask()`, or it may raise if there is padding.

    >>> import ndsparse
    >>> map_values(ndsparse.eye(2), lambda v: v + 1).todense().tolist()
    [[2.0, 0.0], [0.0, 2.0]]
    """
    data = mapped_data(a, function)
    return a.with_data(data, n_dense=data.ndim - a.n_batch - 1)
