"""The commonest pairs of a structure kernel and a move of values, each in one pass."""

import operator
from collections.abc import Sequence
from typing import Any

import jax

from ndsparse._kernels.composed import Fusion
from ndsparse._kernels.kernel import Spec
from ndsparse._kernels.structure.compressed import transpose_rows
from ndsparse._kernels.structure.coordinates import Extents
from ndsparse._kernels.structure.merge import merge_entries, merged_capacity
from ndsparse._kernels.structure.segment import segment_reduce
from ndsparse._kernels.structure.sort import group_entries
from ndsparse._kernels.structure.take import take_entries

ARITHMETIC = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}


def _merge_then_take(a: Any, b: Any, data_a: Any, data_b: Any, *, extents: Extents, op: str) -> Any:
    merged, in_a, in_b = merge_entries(a, b, extents, intersect=op == "multiply")
    return merged, ARITHMETIC[op](take_entries(data_a, in_a), take_entries(data_b, in_b))


def _combine_types(
    a: Spec, b: Spec, data: Spec, _: Spec, *, extents: Extents, op: str
) -> list[Spec]:
    nse = merged_capacity(a.shape[0], b.shape[0], op == "multiply")
    return [Spec((nse, len(extents)), a.dtype), Spec((nse,), data.dtype)]


def _group_then_sum(indices: Any, data: Any, **params: Any) -> Any:
    unique, source, slot = group_entries(indices, **params)
    return unique, segment_reduce(take_entries(data, source), slot, slot.shape[-1])


def _sum_types(indices: Spec, data: Spec, *, axes: tuple[int, ...], **_: object) -> list[Spec]:
    return [Spec((indices.shape[0], len(axes)), indices.dtype), data]


def _transpose_then_take(indices: Any, indptr: Any, data: Any, *, columns: int) -> Any:
    indices, indptr, source = transpose_rows(indices, indptr, columns)
    return indices, indptr, take_entries(data, source)


def _transpose_types(indices: Spec, indptr: Spec, data: Spec, *, columns: int) -> list[Spec]:
    return [indices, Spec((columns + 1,), indices.dtype), data]


_combine = Fusion("combine", _merge_then_take, _combine_types, n_values=2)
_sum = Fusion("sum_groups", _group_then_sum, _sum_types, n_values=1)
_transpose = Fusion("transpose_values", _transpose_then_take, _transpose_types, n_values=1)


def combine_entries(
    a: jax.Array, b: jax.Array, data_a: jax.Array, data_b: jax.Array, extents: Extents, op: str
) -> Sequence[jax.Array]:
    """Coordinates as from `merge_entries`, and their data. "multiply" takes the intersection."""
    return _combine.apply(a, b, data_a, data_b, n_batch=a.ndim - 2, extents=extents, op=op)


def sum_groups(
    indices: jax.Array, data: jax.Array, extents: Extents, axes: tuple[int, ...], n_keys: int
) -> Sequence[jax.Array]:
    """Coordinates as from `group_entries`, and the sum of each one's data."""
    return _sum.apply(
        indices, data, n_batch=indices.ndim - 2, extents=extents, axes=axes, n_keys=n_keys
    )


def transpose_values(
    indices: jax.Array, indptr: jax.Array, data: jax.Array, columns: int
) -> Sequence[jax.Array]:
    """The `indices`, `indptr` and data of the transpose of compressed rows."""
    return _transpose.apply(indices, indptr, data, n_batch=indptr.ndim - 1, columns=columns)
