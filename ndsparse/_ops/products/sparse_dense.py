"""Contracting one sparse array with one dense array, by labelling their axes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.bcsr import BCSR
from ndsparse._kernels.backend import current_backend
from ndsparse._kernels.blocks.primitives import block_product
from ndsparse._kernels.matrix import Matrix, product_rows
from ndsparse._kernels.spmm.primitives import spmm
from ndsparse._kernels.structure.sort import sort_entries
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common.axes import by_kind
from ndsparse._ops.common.split import make_sparse
from ndsparse._ops.common.wrapping import product_unless_wrapped
from ndsparse._ops.products import over_entries
from ndsparse._ops.products.dtypes import product_dtype
from ndsparse._ops.products.fill import contract_with_fill
from ndsparse._ops.products.labels import Labels
from ndsparse._run import staged
from ndsparse._run.replay import decide

# With fewer, a batch of products with one column each is as quick.
_MANY_CHANNELS = 4


def matrix_of(a: SparseArray) -> Matrix:
    """An array with two sparse axes, as the kernels take it."""
    matrix = Matrix(a.indices, a.indptr) if isinstance(a, BCSR) else Matrix.from_pairs(a.indices)
    return Matrix.from_operands(matrix.indices, matrix.indptr, *a._buffers.plan)


def _as_matrix(a: SparseArray, out_axes: list[int], in_axes: list[int]) -> tuple[Any, ...]:
    """Data, matrix, shape and transpose flag of the map from `in_axes` to `out_axes`."""
    is_prefix = lambda axes: axes == list(range(len(axes)))
    transposed = not is_prefix(out_axes) and is_prefix(in_axes)
    rows, columns = (in_axes, out_axes) if transposed else (out_axes, in_axes)
    if (rows, columns) == ([0], [1]):
        return a.data, matrix_of(a), a._sparse_shape, transposed
    data, (pairs, shape) = a.data, over_entries.number_cells(a, rows, columns)
    if not is_prefix(rows):
        pairs, source = sort_entries(pairs, shape, (0, 1), 1)
        data = take_entries(data, source)
    return data, Matrix.from_pairs(pairs), shape, transposed


def _prefers_one_pass(a: SparseArray, x: jax.Array, spelling: over_entries.Spelling) -> bool:
    """Whether a matrix product would first have to sort the entries, or to move their channels."""
    _, sparse, dense = by_kind(a, spelling.own)
    (theirs,), out = spelling.factors, spelling.out
    if not any(label in theirs for label in sparse) or {*sparse} - {*theirs, *out}:
        return False
    has_channels = a.n_dense and all(label in theirs and label in out for label in dense)
    leads = lambda labels: all(label in labels for label in sparse[: len({*sparse} & {*labels})])
    must_sort = not (a.n_dense or leads(theirs) or leads(out))
    is_worthwhile = (has_channels and math.prod(a._dense_shape) >= _MANY_CHANNELS) or must_sort
    return bool(is_worthwhile) and over_entries.fits_one_pass(a, [x], spelling, keeps_entries=False)


def _has_square_blocks(a: SparseArray, labels: tuple[Labels, Labels, Labels]) -> bool:
    own, theirs, out = labels
    dense = dict(zip(by_kind(a, own)[2], a._dense_shape, strict=True))
    height = math.prod(size for label, size in dense.items() if label not in theirs)
    depth = math.prod(size for label, size in dense.items() if label in theirs and label not in out)
    return height == depth > 1


@staged
def _contract(
    a: SparseArray, x: jax.Array, *, labels: tuple[Labels, Labels, Labels], dtype: Any
) -> jax.Array:
    own, theirs, out = labels
    x = jnp.asarray(x)
    dtype = dtype or jnp.result_type(a.dtype, x)
    wide = product_dtype(jnp.promote_types(jnp.result_type(a.dtype, x), dtype))
    is_vendor = current_backend().name == "vendor"
    # The vendors' kernels know only scalars and square blocks.
    keeps_blocks = not is_vendor or _has_square_blocks(a, labels)
    summed = [i for i, label in enumerate(own) if label in theirs and label not in out]
    a = make_sparse(a, [i for i in summed if i < a.n_batch or not keeps_blocks])
    if not is_vendor and _prefers_one_pass(
        a, x, spelling := over_entries.Spelling(own, (theirs,), out)
    ):
        return over_entries.contract_over_entries(
            a, [x], spelling=spelling, keeps_entries=False, dtype=dtype
        )
    batch, sparse, dense = by_kind(a, own)
    out_axes = [i for i, label in enumerate(sparse) if label in out or label not in theirs]
    in_axes = [i for i, label in enumerate(sparse) if label in theirs]
    data, matrix, shape, transposed = _as_matrix(a, out_axes, in_axes)

    # Each entry is a `height x depth` block. Its other axes become batch axes on one pattern.
    depth = [label for label in dense if label in theirs and label not in out]
    height = [label for label in dense if label not in theirs and depth]
    stacked = [label for label in dense if label not in (*height, *depth)]
    free = [label for label in theirs if label not in own]
    own_sizes, x_sizes = (
        dict(zip(own, a.shape, strict=True)),
        dict(zip(theirs, x.shape, strict=True)),
    )
    data_axes = [a.n_batch + 1 + dense.index(label) for label in (*stacked, *height, *depth)]
    data_axes.insert(len(stacked), a.n_batch)
    data = data.transpose(*range(a.n_batch), *data_axes).astype(wide)
    n_batch = a.n_batch + len(stacked)
    matrix = matrix.map(lambda x: jnp.expand_dims(x, range(a.n_batch, n_batch)))
    order = [label for label in (*batch, *stacked, *sparse, *depth, *free) if label in theirs]
    x = x.transpose([theirs.index(label) for label in order]).astype(wide)
    lead = (
        *(x_sizes.get(label, 1) for label in (*batch, *stacked)),
        product_rows(shape, not transposed),
    )
    heights, widths = [own_sizes[label] for label in height], [x_sizes[label] for label in free]
    if depth:
        inner = math.prod(own_sizes[label] for label in depth)
        data = data.reshape(*data.shape[: n_batch + 1], math.prod(heights), inner)
        y = block_product(
            data, x.reshape(*lead, inner, math.prod(widths)), matrix, shape, transposed
        )
    else:
        y = spmm(data, x.reshape(*lead, math.prod(widths)), matrix, shape, transposed)

    rows = [a._sparse_shape[i] for i in out_axes]
    y = y.astype(dtype).reshape(*y.shape[:n_batch], *rows, *heights, *widths)
    have = [*batch, *stacked, *(sparse[i] for i in out_axes), *height, *free]
    y = y.squeeze([i for i, label in enumerate(have) if label not in out])
    have = [label for label in have if label in out]
    return y.transpose([have.index(label) for label in out])


def contract(
    a: SparseArray, x: Any, labels: tuple[Labels, Labels, Labels], dtype: Any = None
) -> jax.Array:
    """Sum over the labels that `a` and `x` share and the result lacks.

    `labels` names the axes of `a`, `x` and the result. An axis whose label appears nowhere else has
    size 1. Batch and dense axes of `a` that stay in the result broadcast.
    """
    labels = (a._base_labels(labels[0]), labels[1], labels[2])
    a, fill = a._base, a._base._fill
    multiply: Callable[..., jax.Array]
    is_zero = fill is None or (_jax.is_concrete(fill) and not decide(np.any, fill))
    if is_zero or 0 in (a.n_sparse, a.size, np.size(x)):
        a, multiply = a if fill is None else a._replace(fill=None), _contract
    else:
        multiply = functools.partial(contract_with_fill, contract=_contract)
    multiply = functools.partial(multiply, labels=labels, dtype=dtype)
    return product_unless_wrapped(multiply, a, x, dtype=dtype)
