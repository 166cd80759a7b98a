"""Making an array from a list of cells."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core import canonical, validation
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import coo, listed_coordinates
from ndsparse._core.checks import depending_on, require
from ndsparse._core.operation import operation
from ndsparse._core.pattern import class_of
from ndsparse._ops.common import entries
from ndsparse._ops.common.resize import fit
from ndsparse._run import staged
from ndsparse._run.replay import decide

_COMBINERS = {"add": "sum", "sum": "sum", "max": "max", "min": "min", "last": "last"}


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
            `(*batch, n, n_sparse)`. A coordinate that is negative or too large raises, unless it
            is masked.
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
    options: dict[str, Any] = {"reduce": reduce, "format": format, "index_dtype": index_dtype}
    result = None
    if _suits_device(coords, values) and (mask is None or isinstance(mask, jax.Array)):
        shape = validation.as_shape(shape)
        result, is_inside = _assemble_unchecked(coords, values, mask, shape=shape, **options)
        # On the host, the error can name the coordinate.
        result = result if decide(bool, is_inside) else None
    if result is None:
        result = _assemble(coords, values, mask, shape=shape, check=require, **options)[0]
    return result if nse is None else fit(result, nse, "from_coords")


def _suits_device(coords: Any, values: Any) -> bool:
    """Whether a concrete list is better checked where it lies. Integers need more checks."""
    columns = coords if isinstance(coords, tuple) else (coords,)
    are_on_device = all(isinstance(x, jax.Array) and x.size for x in columns)
    is_float = isinstance(values, jax.Array) and jnp.issubdtype(values.dtype, jnp.inexact)
    return bool(columns) and are_on_device and is_float and not _jax.is_tracing()


def _assemble(
    coords: Any,
    values: Any,
    mask: Any,
    *,
    shape: Any,
    check: Callable[[Any, str], Any] = lambda *_: True,
    reduce: str,
    format: str,
    index_dtype: Any,
) -> tuple[SparseArray, Any]:
    """The array, and whether all the coordinates lie inside it."""
    xp: Any = np if _jax.is_concrete(coords, mask) else jnp
    if xp is jnp:
        # JAX would narrow concrete 64-bit coordinates unchecked.
        coords = jax.tree.map(_narrowed, coords, is_leaf=lambda x: isinstance(x, list))
    if isinstance(coords, tuple):
        coords = xp.stack(xp.broadcast_arrays(*map(validation.as_buffer, coords)), -1)
    keep = np.asarray(True) if mask is None else xp.asarray(mask, bool)[..., None]
    coords = coords if mask is None else xp.where(keep, xp.asarray(coords), 0)
    indices, batch, extents, dense = listed_coordinates(coords, shape)
    class_of(format, len(extents))
    if index_dtype is not None:
        sizes = (*extents, indices.shape[-2])
        indices = validation.as_indices(indices, validation.index_dtype_for(sizes, index_dtype))
    indices, limits = xp.asarray(indices), np.asarray(extents, indices.dtype)
    outside = (indices < 0) | (indices >= limits)
    outside = outside if mask is None else outside & keep
    culprit = f" {indices[outside][0]}" if xp is np and outside.any() else ""
    ok = check(
        ~outside,
        f"coordinate{culprit} lies outside {extents}: count from 0, enlarge shape, or pass mask=",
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
    return entries.to_format(result, format), ~outside.any()


_assemble_unchecked = staged(_assemble)
