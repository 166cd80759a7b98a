"""Making arrays from nothing, from coordinates and from diagonals."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _compat
from ndsparse._core import canonical, validation
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import BCOO, checked_coordinates, coo
from ndsparse._core.capacity import as_capacity
from ndsparse._core.checks import depending_on, require
from ndsparse._core.operation import operation
from ndsparse._core.pattern import class_of
from ndsparse._ops.common import entries
from ndsparse._ops.common.resize import fit
from ndsparse._ops.common.split import update_layout

_COMBINERS = {"add": "sum", "sum": "sum", "max": "max", "min": "min", "last": "last"}


def value_dtype(dtype: Any) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(float if dtype is None else dtype)


@operation
def zeros(
    shape: Any,
    dtype: Any = None,
    *,
    format: str = "bcoo",
    n_batch: int = 0,
    n_dense: int = 0,
    nse: int = 0,
    index_dtype: Any = np.int32,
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
    return entries.to_format(coo(jnp.zeros((*batch, nse, *dense), dtype), indices, extents), format)


@operation
def full(
    shape: Any,
    fill_value: Any,
    dtype: Any = None,
    *,
    format: str = "bcoo",
    n_batch: int = 0,
    n_dense: int = 0,
    nse: int = 0,
    index_dtype: Any = np.int32,
) -> SparseArray:
    """An array without entries whose cells read `fill_value`. Takes the options of `zeros`."""
    if jnp.ndim(fill_value):
        raise ValueError(f"fill_value must be a scalar, got shape {jnp.shape(fill_value)}")
    dtype = jnp.result_type(fill_value) if dtype is None else dtype
    result = zeros(
        shape,
        dtype,
        format=format,
        n_batch=n_batch,
        n_dense=n_dense,
        nse=nse,
        index_dtype=index_dtype,
    )
    if result.n_sparse == 0:
        return result._replace(data=jnp.full_like(result.data, fill_value))
    is_zero = isinstance(fill_value, int | float | complex) and fill_value == 0
    return result if is_zero else result.with_fill(fill_value)


def ones(
    shape: Any,
    dtype: Any = None,
    *,
    format: str = "bcoo",
    n_batch: int = 0,
    n_dense: int = 0,
    nse: int = 0,
    index_dtype: Any = np.int32,
) -> SparseArray:
    """`full` with a fill value of one."""
    return full(
        shape,
        1,
        value_dtype(dtype),
        format=format,
        n_batch=n_batch,
        n_dense=n_dense,
        nse=nse,
        index_dtype=index_dtype,
    )


def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    shape: Any = None,
    *,
    format: str | None = None,
    n_batch: int | None = None,
    n_dense: int | None = None,
    nse: int | None = None,
    index_dtype: Any = None,
) -> Any:
    """`full` with the shape, dtype, format, split and capacity of `a`."""
    given = {"format": format, "n_batch": n_batch, "n_dense": n_dense, "nse": nse}
    given["index_dtype"] = index_dtype
    layout: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if entries.is_sparse(a) and shape is None:
        own = {"format": a.format, "n_batch": a.n_batch, "n_dense": a.n_dense, "nse": a.nse}
        layout = own | {"index_dtype": a.indices.dtype} | layout
    return full(
        a.shape if shape is None else shape,
        fill_value,
        a.dtype if dtype is None else dtype,
        **layout,
    )


def zeros_like(
    a: Any,
    dtype: Any = None,
    shape: Any = None,
    *,
    format: str | None = None,
    n_batch: int | None = None,
    n_dense: int | None = None,
    nse: int | None = None,
    index_dtype: Any = None,
) -> SparseArray:
    """`full_like` with zero."""
    return full_like(
        a,
        0,
        dtype,
        shape,
        format=format,
        n_batch=n_batch,
        n_dense=n_dense,
        nse=nse,
        index_dtype=index_dtype,
    )


def ones_like(
    a: Any,
    dtype: Any = None,
    shape: Any = None,
    *,
    format: str | None = None,
    n_batch: int | None = None,
    n_dense: int | None = None,
    nse: int | None = None,
    index_dtype: Any = None,
) -> SparseArray:
    """`full_like` with one."""
    return full_like(
        a,
        1,
        dtype,
        shape,
        format=format,
        n_batch=n_batch,
        n_dense=n_dense,
        nse=nse,
        index_dtype=index_dtype,
    )


def _in_layout(a: SparseArray, format: str, n_batch: int, n_dense: int) -> SparseArray:
    exact = _compat.at_trace_time(
        update_layout, a, n_batch=n_batch, n_dense=n_dense, on_inefficient=None
    )
    return entries.to_format(exact, format)


@operation
def diags(
    diagonals: Any,
    offsets: Any = 0,
    shape: Any = None,
    dtype: Any = None,
    *,
    format: str = "bcoo",
    n_batch: int = 0,
    n_dense: int = 0,
    index_dtype: Any = np.int32,
) -> SparseArray:
    """A matrix from its diagonals, as `scipy.sparse.diags_array`. A scalar fills its diagonal.

    >>> diags([1, -2], [1, 0], (2, 2)).todense().tolist()
    [[-2, 1], [0, -2]]
    """
    if np.ndim(offsets) == 0:
        diagonals, offsets = [diagonals], [offsets]
    offsets, diagonals = np.asarray(offsets).tolist(), [validation.as_values(x) for x in diagonals]
    if not offsets or len(offsets) != len(diagonals) or len(set(offsets)) != len(offsets):
        raise ValueError(f"{len(diagonals)} diagonals need as many distinct offsets, got {offsets}")
    rows, columns = (
        (diagonals[0].size + abs(offsets[0]),) * 2 if shape is None else validation.as_shape(shape)
    )
    xp = np if _compat.is_concrete(diagonals) else jnp
    dtype = jnp.result_type(*diagonals) if dtype is None else value_dtype(dtype)
    index_dtype = validation.index_dtype_for((rows, columns), index_dtype)
    data, indices = [], []
    for offset, values in zip(offsets, diagonals, strict=True):
        row = np.arange(max(0, -offset), min(rows, columns - offset))
        if values.shape not in ((), (1,), row.shape):
            raise ValueError(
                f"diagonal {offset} has {len(row)} cells, but got shape {values.shape}"
            )
        data.append(xp.broadcast_to(validation.checked_cast(xp.asarray(values), dtype), row.shape))
        indices.append(np.stack([row, row + offset], -1).astype(index_dtype))
    matrix = BCOO((xp.concatenate(data), np.concatenate(indices)), shape=(rows, columns))
    return _in_layout(matrix, format, n_batch, n_dense)


def eye(N: int, M: int | None = None, k: int = 0, dtype: Any = None, **layout: Any) -> SparseArray:
    """Ones on the `k`-th diagonal of an `N` by `M` matrix. Takes the options of `diags`."""
    return diags(1, k, (N, N if M is None else M), value_dtype(dtype), **layout)


def _narrowed(indices: Any) -> Any:
    indices = validation.as_buffer(indices)
    return validation.as_indices(indices, jax.dtypes.canonicalize_dtype(indices.dtype))


@operation
def from_coords(
    coords: Any,
    values: Any,
    shape: Sequence[int],
    *,
    mask: Any = None,
    reduce: str = "add",
    format: str = "bcoo",
    nse: int | None = None,
    index_dtype: Any = None,
) -> SparseArray:
    """An array from a list of cells in any order, such as events or edges.

    Args:
        coords: a tuple with one array `(*batch, n)` for each sparse axis, or one array
            `(*batch, n, n_sparse)`. A coordinate outside `shape` raises, unless it is masked.
        values: `(*batch, n, *dense)`, or something that broadcasts to it.
        shape: the shape of the whole array, batch axes included.
        mask: `(*batch, n)`; cells are left out where it is false.
        reduce: "add" (or "sum"), "max", "min" or "last", for cells that are listed more than once.
        format: "bcoo" or "bcsr".
        nse: the capacity; `n` by default.
        index_dtype: the narrowest dtype for the indices; by default, that of `coords`.

    >>> from_coords(([2, 0, 2],), [1, 5, 7], (3,), reduce="last").todense().tolist()
    [5, 0, 7]
    """
    if reduce not in _COMBINERS:
        raise ValueError(f"unknown reduce={reduce!r}: choose one of {tuple(_COMBINERS)}")
    xp: Any = np if _compat.is_concrete(coords, mask) else jnp
    if xp is jnp:
        # JAX would narrow concrete 64-bit coordinates unchecked.
        coords = jax.tree.map(_narrowed, coords, is_leaf=lambda x: isinstance(x, list))
    if isinstance(coords, tuple):
        coords = xp.stack(xp.broadcast_arrays(*map(validation.as_buffer, coords)), -1)
    keep = np.asarray(True) if mask is None else xp.asarray(mask, bool)[..., None]
    coords = coords if mask is None else xp.where(keep, xp.asarray(coords), 0)
    indices, batch, extents, dense = checked_coordinates(coords, shape)
    class_of(format, len(extents))
    if index_dtype is not None:
        sizes = (*extents, indices.shape[-2])
        indices = validation.as_indices(indices, validation.index_dtype_for(sizes, index_dtype))
    indices, limits = xp.asarray(indices), np.asarray(extents, indices.dtype)
    outside = (indices < 0) | (indices >= limits)
    outside = outside if mask is None else outside & keep
    culprit = f" {indices[outside][0]}" if xp is np and outside.any() else ""
    ok = require(
        ~outside, f"coordinate{culprit} lies outside {extents}: enlarge shape, or pass mask="
    )
    indices = indices if mask is None and ok is True else xp.where(keep & ok, indices, limits)
    data, full_shape = validation.as_values(values), (*batch, indices.shape[-2], *dense)
    pairs = zip(data.shape[::-1], full_shape[::-1], strict=False)
    if data.ndim > len(full_shape) or any(size not in (1, needed) for size, needed in pairs):
        raise ValueError(
            f"values of shape {data.shape} do not fit the coordinates, which need {full_shape}"
        )
    data = data if data.shape == full_shape else jnp.broadcast_to(data, full_shape)
    data, indices = canonical.canonicalize(
        depending_on(ok, data), indices, extents, _COMBINERS[reduce]
    )
    result = coo(canonical.to_device(data), canonical.to_device(indices), extents)
    return entries.to_format(result if nse is None else fit(result, nse, "from_coords"), format)
