"""Reading dense arrays and their products at listed cells, in the order of the list."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ndsparse._core import canonical
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import checked_coordinates, coo
from ndsparse._core.bcsr import checked_structure
from ndsparse._core.operation import operation
from ndsparse._core.pattern import Pattern
from ndsparse._core.signatures import Sizes
from ndsparse._ops.common import entries
from ndsparse._ops.plans.gather import gather
from ndsparse._ops.products.matmul import dot_general_labels, sampled_matmul
from ndsparse._run import staged


def _listing(indices: Any, shape: Sizes) -> SparseArray:
    """Coordinates in any order, with zeros. It is not canonical, so it only says where to read."""
    indices, batch, extents, dense = checked_coordinates(indices, shape)
    return coo(jnp.zeros((*batch, indices.shape[-2], *dense)), jnp.asarray(indices), extents)


@operation
def bcoo_extract(sparr: SparseArray, arr: Any, *, assume_unique: bool | None = None) -> Any:
    """The cells of the dense `arr` on the pattern of `sparr`, whose entries are always unique."""
    arr = jnp.asarray(arr)
    if arr.shape != sparr.shape:
        raise ValueError(f"arr has shape {arr.shape}, but the pattern needs {sparr.shape}")
    return sparr._replace(data=gather(arr, sparr).data, fill=None)


@operation
def bcsr_extract(indices: Any, indptr: Any, mat: Any) -> jax.Array:
    """The cells of the dense `mat` in the order of `indices`, with zeros in the padding."""
    mat = jnp.asarray(mat)
    indices, indptr = checked_structure(indices, indptr, mat.shape)
    extents = mat.shape[indptr.ndim - 1 : indptr.ndim + 1]
    pairs = canonical.decompress(indices, indptr, extents=extents)
    return gather(mat, _listing(pairs, mat.shape)).data


def _as_rows(x: jax.Array, own: Sequence[Any], kept: Sequence[Any], summed: Sequence[Any]) -> Any:
    """`x`, whose axes have the labels `own`, as a matrix from `kept` to `summed`."""
    axes = [[own.index(label) for label in group] for group in (kept, summed)]
    sizes = [math.prod(x.shape[axis] for axis in group) for group in axes]
    return x.transpose(axes[0] + axes[1]).reshape(sizes)


@staged
def _product_at(listing: SparseArray, a: jax.Array, b: jax.Array, *, labels: Any) -> jax.Array:
    # Each cell of the product pairs one row of `a` with one of `b`, once both are matrices.
    out, cells = labels[2], entries.cell_coordinates(listing)
    summed = [label for label in labels[0] if label not in out]
    zero = jnp.zeros(listing.data.shape, listing.indices.dtype)
    matrices, rows = [], []
    for x, own in zip((a, b), labels[:2], strict=True):
        axes = [axis for axis, label in enumerate(out) if label in own]
        matrices.append(_as_rows(x, own, [out[axis] for axis in axes], summed))
        extents = [listing.shape[axis] for axis in axes]
        rows.append(entries.ravel_coordinates([cells[axis] for axis in axes], extents, zero))
    shape = (len(matrices[0]), len(matrices[1]))
    stored = canonical.along_entries(entries.stored_mask(listing), zero.ndim)
    pattern = Pattern(entries.pack(rows, stored, shape).reshape(zero.size, 2), shape, check=False)
    sampled = sampled_matmul(matrices[0], matrices[1].T, pattern=pattern)
    return pattern.values_of(sampled).reshape(zero.shape)


@operation
def bcoo_dot_general_sampled(A: Any, B: Any, indices: Any, *, dimension_numbers: Any) -> jax.Array:
    """`lax.dot_general` of dense arrays, computed only at BCOO `indices` and in their order.

    A cell that is listed twice is given twice; padding gives zero.

    >>> x, outer = jnp.array([1.0, 2.0]), (((), ()), ((), ()))
    >>> bcoo_dot_general_sampled(x, x, [[1, 1], [0, 1]], dimension_numbers=outer).tolist()
    [4.0, 2.0]
    """
    a, b = jnp.asarray(A), jnp.asarray(B)
    labels = dot_general_labels(a.shape, b.shape, dimension_numbers)
    sizes = dict(zip(labels[0] + labels[1], a.shape + b.shape, strict=True))
    listing = _listing(indices, tuple(sizes[label] for label in labels[2]))
    return _product_at(listing, a, b, labels=labels)
