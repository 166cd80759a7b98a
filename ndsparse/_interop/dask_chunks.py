"""Sparse arrays as the chunks of Dask arrays.

A worker imports this package when it unpickles a chunk or a function, and so registers there too.
"""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.capacity import affordable
from ndsparse._interop.dask_calls import on_chunks
from ndsparse._interop.dask_moments import register_moments
from ndsparse._interop.dask_patches import measure_shards, multiply_chunk_by_chunk
from ndsparse._interop.optional import once_imported
from ndsparse._ops.building.asarray import asarray
from ndsparse._ops.building.concatenate import concatenate
from ndsparse._ops.common.convert import todense
from ndsparse._ops.products.einsum import tensordot
from ndsparse._run.route import with_recurring_shapes


def _held_bytes(a: Any) -> int:
    """Measuring must not compute a lazy transpose or broadcast."""
    if a._fixed is not None:
        return a.nbytes
    if a._held is None:
        return _held_bytes(a._base if a._view else (a._repeated or a._origin).array)
    own = sum(leaf.nbytes for leaf in jax.tree.leaves(a._held))
    return own + (_held_bytes(a._base) if a._view else 0)


def _register_sizes(module: Any) -> None:
    module.sizeof.register(SparseArray, lambda a: sys.getsizeof(a) + _held_bytes(a))
    # Products with dense chunks give these.
    module.sizeof.register(_jax.ConcreteArray, lambda x: max(sys.getsizeof(x), x.nbytes))


def _register_tokens(module: Any) -> None:
    def contents(a: SparseArray) -> Any:
        base = a._base
        buffers = jax.tree.map(_jax.to_host, tuple(base._buffers))
        kind = base.format, base.shape, base.n_dense, base._fixed is None, a._base_axes
        return "ndsparse", kind, module.normalize_token(buffers)

    module.normalize_token.register(SparseArray, contents)


def _concatenate(chunks: Sequence[Any], axis: int = 0) -> Any:
    """The partial results of a reduction can differ in their fill values, as sums of `x + 1` do."""
    # This computes lazy transposes, whose programs no two chunks share.
    arrays = [x.block_until_ready() for x in chunks if isinstance(x, SparseArray)]
    if any(a._fill is not None for a in arrays):
        fills = np.unique(np.concatenate([_jax.to_host(a.fill_value).ravel() for a in arrays]))
        if len(fills) > 1 and affordable(sum(a.size for a in arrays), sum(a.nse for a in arrays)):
            chunks = [asarray(todense(x)) for x in chunks]
    return with_recurring_shapes(lambda: concatenate(chunks, axis))


def _concatenate_fields(fields: Sequence[Any], axis: int = 0) -> Any:
    """Of the dictionaries in which `argmax` keeps its partial results, whatever their type."""
    is_ours = any(isinstance(x, SparseArray) for x in fields)
    return (_concatenate if is_ours else np.concatenate)(fields, axis=axis)


def _register_chunks(array: Any) -> None:
    array.register_chunk_type(SparseArray)
    lookups = array.dispatch
    lookups.concatenate_lookup.register(SparseArray, _concatenate)
    lookups.concatenate_lookup.register(dict, _concatenate_fields)
    lookups.tensordot_lookup.register(SparseArray, functools.partial(on_chunks, tensordot))
    register_moments(lookups)
    multiply_chunk_by_chunk(array)


def register_with_dask() -> None:
    once_imported("dask.sizeof", _register_sizes)
    once_imported("dask.tokenize", _register_tokens)
    once_imported("dask.array", _register_chunks)
    once_imported("distributed.shuffle._core", measure_shards)
