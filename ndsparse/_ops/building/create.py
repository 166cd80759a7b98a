"""Making arrays from nothing and from diagonals."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ndsparse import _jax
from ndsparse._core import canonical, plain, validation
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import coo
from ndsparse._core.capacity import as_capacity
from ndsparse._core.operation import operation
from ndsparse._core.pattern import FORMATS, class_of
from ndsparse._core.signatures import Shape
from ndsparse._kernels.structure.sort import sort_entries
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common import entries
from ndsparse._ops.common.keywords import takes_placement
from ndsparse._ops.common.split import update_layout
from ndsparse._run import staged

# What makes a COO, CSR or CSC, by its `sparse_format`. They lie above this layer, and enter here.
MATRIX_FORMATS: dict[str, Callable[[SparseArray], Any]] = {}


class Layout(TypedDict, total=False):
    """The options of `zeros`."""

    format: str | None
    n_batch: int | None
    n_dense: int | None
    nse: int | None
    index_dtype: DTypeLike | None


def _given(layout: Layout) -> dict[str, Any]:
    return {name: value for name, value in layout.items() if value is not None}


def value_dtype(dtype: Any) -> np.dtype:
    return validation.requested_dtype(float if dtype is None else dtype)


@takes_placement
@operation
def zeros(
    shape: Shape,
    dtype: DTypeLike | None = None,
    *,
    format: str = "bcoo",
    n_batch: int = 0,
    n_dense: int = 0,
    nse: int = 0,
    index_dtype: DTypeLike = np.int32,
) -> SparseArray:
    """An array without entries, and with room for `nse` of them.

    >>> zeros((10**5,) * 3).nbytes
    0
    """
    shape, dtype, nse = validation.as_shape(shape), value_dtype(dtype), as_capacity(nse)
    validation.check_split(len(shape), n_batch, n_dense)
    first_dense = len(shape) - n_dense
    batch, extents, dense = shape[:n_batch], shape[n_batch:first_dense], shape[first_dense:]
    class_of(format, len(extents))
    nse = nse if extents else 1
    padding = np.asarray(extents, validation.index_dtype_for((*extents, nse), index_dtype))
    indices = canonical.to_device(np.broadcast_to(padding, (*batch, nse, len(extents))))
    data = plain.full(shape=(*batch, nse, *dense), value=0, dtype=dtype)
    return entries.to_format(coo(data, indices, extents), format)


@takes_placement
@operation
def full(
    shape: Shape, fill_value: Any, dtype: DTypeLike | None = None, **layout: Unpack[Layout]
) -> SparseArray:
    """An array without entries whose cells read `fill_value`. Takes the options of `zeros`."""
    if jnp.ndim(fill_value):
        raise ValueError(f"fill_value must be a scalar, got shape {jnp.shape(fill_value)}")
    dtype = jnp.result_type(fill_value) if dtype is None else dtype
    result = zeros(shape, dtype, **_given(layout))
    if isinstance(fill_value, float | np.generic | np.ndarray):
        validation.checked_cast(np.asarray(fill_value), result.dtype)
    if result.n_sparse == 0:
        return result._replace(data=jnp.full_like(result.data, fill_value))
    is_zero = isinstance(fill_value, int | float | complex) and fill_value == 0
    if is_zero:
        return result
    # Inside jit too, products can then see that the fill value is not zero.
    fill = staged(lambda value: result.with_fill(value)._fill, compile=False)(fill_value)
    return result._replace(fill=fill)


@takes_placement
def ones(shape: Shape, dtype: DTypeLike | None = None, **layout: Unpack[Layout]) -> SparseArray:
    """`full` with a fill value of one."""
    return full(shape, 1, value_dtype(dtype), **layout)


@takes_placement
def full_like(
    a: Any,
    fill_value: Any,
    dtype: DTypeLike | None = None,
    shape: Shape | None = None,
    **layout: Unpack[Layout],
) -> SparseArray:
    """`full` with the shape, dtype, format, split and capacity of `a`."""
    options = _given(layout)
    if entries.is_sparse(a) and shape is None:
        own = {"format": a.format, "n_batch": a.n_batch, "n_dense": a.n_dense, "nse": a.nse}
        options = own | {"index_dtype": a.indices.dtype} | options
    dtype = jax.dtypes.canonicalize_dtype(a.dtype) if dtype is None else dtype
    return full(a.shape if shape is None else shape, fill_value, dtype, **options)


@takes_placement
def zeros_like(
    a: Any, dtype: DTypeLike | None = None, shape: Shape | None = None, **layout: Unpack[Layout]
) -> SparseArray:
    """`full_like` with zero."""
    return full_like(a, 0, dtype, shape, **layout)


@takes_placement
def ones_like(
    a: Any, dtype: DTypeLike | None = None, shape: Shape | None = None, **layout: Unpack[Layout]
) -> SparseArray:
    """`full_like` with one."""
    return full_like(a, 1, dtype, shape, **layout)


def _in_layout(a: SparseArray, format: str, n_batch: int, n_dense: int) -> SparseArray:
    exact = staged(update_layout, compile=False)(
        a, n_batch=n_batch, n_dense=n_dense, on_inefficient=None
    )
    return entries.to_format(exact, format)


def _rows_of(offset: int, rows: int, columns: int) -> range:
    return range(max(0, -offset), min(rows, columns - offset))


@staged(at_once=True)
def _diagonal_cells(*, offsets: tuple[int, ...], shape: tuple[int, int], dtype: Any) -> Any:
    """The canonical coordinates of ascending diagonals, and their `source` if they moved."""
    parts = [jnp.zeros((0, 2), dtype)]
    for offset in offsets:
        if window := _rows_of(offset, *shape):
            row = jnp.arange(len(window), dtype=dtype) + window.start
            parts.append(jnp.stack([row, row + offset], -1))
    indices = jnp.concatenate(parts)
    return sort_entries(indices, shape, (0, 1), 1) if len(parts) > 2 else (indices, None)


@staged(at_once=True)
def _diagonal_values(
    diagonals: Sequence[Any], source: Any, *, offsets: tuple[int, ...], shape: tuple[int, int]
) -> jax.Array:
    lengths = [len(_rows_of(offset, *shape)) for offset in offsets]
    data = jnp.concatenate([*map(jnp.broadcast_to, diagonals, lengths)])
    return data if source is None else take_entries(data, source)


@takes_placement
@operation
def diags(
    diagonals: Any,
    offsets: Any = 0,
    shape: Shape | None = None,
    dtype: DTypeLike | None = None,
    *,
    format: str = "bcoo",
    n_batch: int = 0,
    n_dense: int = 0,
    index_dtype: DTypeLike = np.int32,
) -> SparseArray:
    """A matrix from its diagonals, as `scipy.sparse.diags_array`. A scalar fills its diagonal.

    >>> diags([1, -2], [1, 0], (2, 2)).todense().tolist()
    [[-2, 1], [0, -2]]
    """
    if np.ndim(offsets) == 0:
        diagonals, offsets = [diagonals], [offsets]
    offsets = np.asarray(offsets).tolist()
    is_named = dtype is not None and np.dtype(dtype) == jax.dtypes.canonicalize_dtype(dtype)
    diagonals = [validation.as_values(x, may_underflow=is_named) for x in diagonals]
    if not offsets or len(offsets) != len(diagonals) or len(set(offsets)) != len(offsets):
        raise ValueError(f"{len(diagonals)} diagonals need as many distinct offsets, got {offsets}")
    rows, columns = (
        (diagonals[0].size + abs(offsets[0]),) * 2 if shape is None else validation.as_shape(shape)
    )
    dtype = jnp.result_type(*diagonals) if dtype is None else value_dtype(dtype)
    by_offset = {}
    for offset, values in zip(offsets, diagonals, strict=True):
        if values.shape not in ((), (1,), (length := len(_rows_of(offset, rows, columns)),)):
            raise ValueError(f"diagonal {offset} has {length} cells, but got shape {values.shape}")
        xp = np if _jax.is_concrete(values) and not isinstance(values, jax.Array) else jnp
        by_offset[offset] = validation.checked_cast(xp.asarray(values), dtype, may_underflow=True)
    static = {"offsets": tuple(sorted(offsets)), "shape": (rows, columns)}
    nse = sum(len(_rows_of(offset, rows, columns)) for offset in offsets)
    index_dtype = validation.index_dtype_for((rows, columns, nse), index_dtype)
    indices, source = _diagonal_cells(dtype=index_dtype, **static)
    listed = [by_offset[offset] for offset in sorted(offsets)]
    data = _diagonal_values(listed, source, **static)
    return _in_layout(coo(data, indices, (rows, columns)), format, n_batch, n_dense)


def _in_sparse_format(
    make: Callable[..., SparseArray], name: str, format: str | None = None, **layout: Any
) -> Any:
    """`jax.experimental.sparse` gives classes of their own for "coo", "csr" and "csc"."""
    if name not in MATRIX_FORMATS and name not in FORMATS:
        raise ValueError(f"unknown format {name!r}: choose one of {(*FORMATS, *MATRIX_FORMATS)}")
    if format is not None and name != "bcoo" and name != class_of(format, 2).format:
        raise ValueError(f"format={format!r} contradicts sparse_format={name!r}: pass one")
    if name in FORMATS:
        return make(format=format or name, **layout)
    array = make(**layout)
    if not array.ndim == array.n_sparse == 2:
        raise ValueError(f"format {name!r} has two sparse axes only, so {array} needs 'bcoo'")
    return MATRIX_FORMATS[name](array)


@takes_placement
def empty(
    shape: Sequence[int],
    dtype: DTypeLike | None = None,
    index_dtype: DTypeLike = "int32",
    sparse_format: str = "bcoo",
    **kwds: Any,
) -> SparseArray | Any:
    """An array without entries.

    Args:
        shape: the shape of the whole array.
        dtype: of the values.
        index_dtype: int32 or int64.
        sparse_format: the keyword of `jax.experimental.sparse`. Unlike `format`, it takes "coo",
            "csr" and "csc" for the classes `COO`, `CSR` and `CSC`, which only multiply.
        **kwds: `format`, `n_batch`, `n_dense` and `nse`, as for `zeros`.

    >>> empty((2, 3), format="csr").format, empty((2, 3), sparse_format="csr")
    ('bcsr', CSR(float32[2, 3], nse=0))
    """
    make = functools.partial(zeros, shape, dtype, index_dtype=index_dtype)
    return _in_sparse_format(make, sparse_format, **kwds)


@takes_placement
def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: DTypeLike | None = None,
    index_dtype: DTypeLike = "int32",
    sparse_format: str = "bcoo",
    **kwds: Any,
) -> SparseArray | Any:
    """Ones on the `k`-th diagonal of an `N` by `M` matrix.

    It takes `format`, `n_batch` and `n_dense`. `sparse_format` is as for `empty`.

    >>> eye(2, k=1).todense().tolist()
    [[0.0, 1.0], [0.0, 0.0]]
    """
    shape = (N, N if M is None else M)
    make = functools.partial(diags, 1, k, shape, value_dtype(dtype), index_dtype=index_dtype)
    return _in_sparse_format(make, sparse_format, **kwds)
