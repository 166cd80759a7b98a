"""Between arrays and patterns, without computing anything."""

import jax
import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._core.pattern import FORMATS, Pattern
from ndsparse._core.storage import Buffers
from ndsparse._ops.shape.reshape import with_rank
from ndsparse._run import staged


def dummy_array(source: SparseArray | Pattern) -> SparseArray:
    """An array of the same shape and pattern, whose values are concrete and take no memory."""
    if isinstance(source, Pattern):
        _, extents, dense = source._static
        shape = (*source.shape[: source.n_batch], source.nse, *dense)
        buffers = source._structure._replace(data=np.broadcast_to(False, shape), plan=())
        return FORMATS[source.format]._wrap(buffers, extents)
    if not isinstance(source, SparseArray):
        raise TypeError(
            f"expected a sparse array or a Pattern, got {type(source).__name__}: use fromdense"
        )
    return source._replace(data=np.broadcast_to(False, source.data.shape), fill=None, plan=())


def dummy_array_of_rank(source: SparseArray | Pattern, ndim: int) -> SparseArray:
    return staged(with_rank, compile=False)(dummy_array(source), ndim=ndim)


def pattern_of(structure: Buffers, extents: tuple[int, ...], dense: tuple[int, ...]) -> Pattern:
    format = "bcoo" if structure.indptr is None else "bcsr"
    buffers = Buffers(None, structure.indices, structure.indptr)
    return Pattern.tree_unflatten((format, extents, dense), (buffers, None, None))


def split_like(a: SparseArray, pattern: Pattern) -> tuple[int, int]:
    """The `n_batch` and `n_dense` that give `a` the sparse axes of `pattern`."""
    _, extents, dense = pattern._static
    return a.ndim - len(extents) - len(dense), len(dense)


def with_pattern(pattern: Pattern, data: jax.Array, fill: jax.Array | None = None) -> SparseArray:
    """An array on the very buffers of `pattern`, unless `data` has more batch axes."""
    (format, extents, dense), structure = pattern._static, pattern._structure
    if added := data.ndim - len(dense) - 1 - pattern.n_batch:
        structure = structure.map_structure(lambda x: x.reshape((1,) * added + x.shape))
    return FORMATS[format]._wrap(structure._replace(data=data, fill=fill), extents)
