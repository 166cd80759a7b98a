"""Permuting axes."""

import itertools
from collections.abc import Sequence
from typing import Any

from ndsparse import _jax
from ndsparse._core import plain
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import BCOO, coo
from ndsparse._core.bcsr import BCSR
from ndsparse._core.operation import operation
from ndsparse._core.storage import Buffers
from ndsparse._kernels.structure.compressed import transpose_rows
from ndsparse._kernels.structure.fused import transpose_values
from ndsparse._kernels.structure.sort import sort_entries
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common import entries
from ndsparse._ops.common.axes import as_axes, as_axis, by_kind, data_axis
from ndsparse._ops.common.converted import moved_alike
from ndsparse._ops.common.operands import takes_sparse
from ndsparse._ops.common.resize import structure_of
from ndsparse._ops.common.split import widen
from ndsparse._run import staged


def _permute_batch_and_dense(a: SparseArray, axes: Sequence[int]) -> SparseArray:
    batch, _, dense = by_kind(a, tuple(axes))
    buffers = a._buffers
    if batch != tuple(range(a.n_batch)):
        permute = lambda x: plain.transpose(x, axes=(*batch, *range(a.n_batch, x.ndim)))
        buffers = buffers.map_structure(permute).map_values(permute)
    if list(dense) != sorted(dense):
        order = (*range(a.n_batch + 1), *(data_axis(a, axis) for axis in dense))
        buffers = buffers._replace(data=plain.transpose(buffers.data, axes=order))
    return a._wrap(buffers, a._sparse_shape)


@staged
def plan_transpose(structure: SparseArray, *, axes: tuple[int, ...]) -> tuple[Buffers, Any]:
    """The structure with its sparse axes permuted by `axes`, and the source of each entry."""
    extents = structure._sparse_shape
    is_compressed = isinstance(structure, BCSR) and entries.keeps_bcsr(structure, extents[::-1])
    if is_compressed and axes == (1, 0):
        indices, indptr, source = transpose_rows(*structure._buffers[1:3], columns=extents[1])
        return Buffers(None, indices, indptr), source
    indices = entries.to_bcoo(structure).indices
    indices, source = sort_entries(indices, extents, axes, entries.sort_keys_for(axes))
    permuted = coo(source, indices, [extents[axis] for axis in axes])
    return entries.like(structure, permuted)._buffers._replace(data=None), source


_take = staged(take_entries, at_once=True)


def _move_by_plan(a: SparseArray, axes: tuple[int, ...]) -> SparseArray:
    structure, source = plan_transpose(structure_of(a), axes=axes)
    cls = BCOO if structure.indptr is None else BCSR
    extents = tuple(a._sparse_shape[axis] for axis in axes)
    return cls._wrap(structure._replace(data=_take(a.data, source), fill=a._fill), extents)


@staged(at_once=True)
def _move_with_values(a: SparseArray, *, axes: tuple[int, ...]) -> SparseArray:
    if not entries.keeps_bcsr(a, a._sparse_shape[::-1]):
        return _move_by_plan(a, axes)
    indices, indptr, data = transpose_values(*a._buffers[1:3], a.data, columns=a._sparse_shape[1])
    return BCSR._wrap(Buffers(data, indices, indptr, a._fill), a._sparse_shape[::-1])


def _permute_within_kinds(a: SparseArray, axes: Sequence[int]) -> SparseArray:
    sparse = tuple(axis - a.n_batch for axis in by_kind(a, axes)[1])
    a = _permute_batch_and_dense(a, axes)
    if list(sparse) == sorted(sparse):
        return a
    # Concrete indices under traced values are sorted at trace time instead.
    in_one_pass = _jax.is_concrete(a) or not _jax.is_concrete(a.indices)
    return _move_with_values(a, axes=sparse) if in_one_pass else _move_by_plan(a, sparse)


def permute(a: SparseArray, axes: Sequence[int]) -> SparseArray:
    """Transpose now. Batch and dense axes that leave their end of the shape become sparse."""
    batch, sparse, dense = by_kind(a, range(a.ndim))
    leading = list(itertools.takewhile(batch.__contains__, axes))
    trailing = list(itertools.takewhile(dense.__contains__, reversed(axes)))[::-1]
    staying = {*leading, *trailing}
    leaving = lambda kind: [axis for axis in axes if axis in kind and axis not in staying]
    order = [*leading, *leaving(batch), *sparse, *leaving(dense), *trailing]
    widened = widen(_permute_batch_and_dense(a, order), len(leading), len(trailing))
    return entries.like(a, _permute_within_kinds(widened, [order.index(axis) for axis in axes]))


_permuted = staged(operation(permute), compile=False)


@takes_sparse
def transpose(a: SparseArray, axes: Sequence[int] | None = None) -> SparseArray:
    """Permute the axes; by default, reverse them.

    Permuting sparse axes among themselves costs nothing until the entries are needed in their new
    order, and products, sums and `todense` never need that.

    >>> transpose(BCOO.fromdense(jnp.ones((2, 3)))).shape
    (3, 2)
    """
    axes = as_axes(range(a.ndim)[::-1] if axes is None else axes, a.ndim)
    if len(axes) != a.ndim:
        raise ValueError(f"axes {axes} are no permutation of the {a.ndim} axes of this array")
    a, axes = a._base._alias(), tuple(a._base_axes[axis] for axis in axes)
    if list(axes) == sorted(axes):
        return a
    kinds = zip(by_kind(a, axes), by_kind(a, range(a.ndim)), strict=True)
    sparse = by_kind(a, axes)[1]
    if any(sorted(new) != list(old) for new, old in kinds) or list(sparse) == sorted(sparse):
        return moved_alike(a, lambda a: permute(a, axes), lambda x: x.transpose(axes))
    extents = tuple(a.shape[axis] for axis in sparse)
    cls = BCSR if entries.keeps_bcsr(a, extents) else BCOO
    return cls._lazy_transpose(a, axes, _permuted)


@takes_sparse
def swapaxes(a: SparseArray, axis1: int, axis2: int) -> SparseArray:
    """Exchange two axes."""
    axes = list(range(a.ndim))
    axis1, axis2 = as_axis(axis1, a.ndim), as_axis(axis2, a.ndim)
    axes[axis1], axes[axis2] = axis2, axis1
    return transpose(a, axes)


@takes_sparse
def matrix_transpose(a: SparseArray) -> SparseArray:
    """Exchange the last two axes."""
    return swapaxes(a, -2, -1)


@takes_sparse
def moveaxis(a: SparseArray, source: Any, destination: Any) -> SparseArray:
    """Move axes to new places; the others keep their order."""
    source, destination = as_axes(source, a.ndim), as_axes(destination, a.ndim)
    if len(source) != len(destination):
        raise ValueError(f"source {source} and destination {destination} differ in length")
    axes = [axis for axis in range(a.ndim) if axis not in source]
    for target, axis in sorted(zip(destination, source, strict=True)):
        axes.insert(target, axis)
    return transpose(a, axes)


def prepare(a: SparseArray) -> SparseArray:
    if a.n_sparse != 2:
        raise ValueError(f"only an array with two sparse axes can be prepared, not {a.n_sparse}")
    structure, source = plan_transpose(structure_of(a), axes=(1, 0))
    # COO needs no indptr, but plans have one shape for both formats.
    indptr = structure.indptr
    if indptr is None:
        indptr = staged(lambda source: source[..., :1], compile=False)(source)
    return a._replace(plan=(structure.indices, indptr, source))
