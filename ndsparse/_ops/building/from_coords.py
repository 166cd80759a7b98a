"""Making an array from a list of cells."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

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
from ndsparse._kernels.structure.sort import unsorted
from ndsparse._ops.common import entries
from ndsparse._ops.common.resize import entry_counts, fit
from ndsparse._ops.indexing.keys import as_mode
from ndsparse._run import staged
from ndsparse._run.replay import decide

_COMBINERS = {
    "add": "sum",
    "sum": "sum",
    "mean": "mean",
    "max": "max",
    "min": "min",
    "last": "last",
}


def _narrowed(indices: Any) -> Any:
    indices = validation.as_buffer(indices)
    return validation.as_indices(indices, jax.dtypes.canonicalize_dtype(indices.dtype))


class _Options(TypedDict, total=False):
    mask: Any
    reduce: str
    mode: Any
    n_batch: int | None
    format: str
    nse: int | None
    index_dtype: Any


@overload
def from_coords(
    coords: Any,
    values: Any,
    shape: Sequence[int],
    *,
    return_slots: Literal[False] = False,
    **options: Unpack[_Options],
) -> SparseArray: ...
@overload
def from_coords(
    coords: Any,
    values: Any,
    shape: Sequence[int],
    *,
    return_slots: Literal[True],
    **options: Unpack[_Options],
) -> tuple[SparseArray, jax.Array]: ...
@operation
def from_coords(
    coords: Any,
    values: Any,
    shape: Sequence[int],
    *,
    mask: Any = None,
    reduce: str = "add",
    mode: Any = None,
    n_batch: int | None = None,
    format: str = "bcoo",
    nse: int | None = None,
    index_dtype: Any = None,
    return_slots: bool = False,
) -> Any:
    """An array from a list of cells in any order, such as events or edges.

    Args:
        coords: a tuple with one array `(*batch, n)` for each sparse axis, or one array
            `(*batch, n, n_sparse)`. They broadcast, and `n` may be several axes, as in a table of
            each node's neighbours.
        values: `(*batch, n, *dense)`, or something that broadcasts to it.
        shape: the shape of the whole array, batch axes included.
        mask: `(*batch, n)`; cells are left out where it is false.
        reduce: "add" (or "sum"), "mean", "max", "min" or "last", for cells that are listed again.
        mode: a coordinate that is negative or too large, and not masked, raises by default. "drop"
            leaves it out, "clip" takes the nearest cell, and "promise_in_bounds" spares traced ones
            the run-time check.
        n_batch: the number of batch axes; by default, as many as the shapes allow.
        format: "bcoo" or "bcsr".
        nse: the capacity; `n` by default.
        index_dtype: the narrowest dtype for the indices; by default, that of `coords`.
        return_slots: also return `(*batch, n)`: where in the result's `data` each cell went, or the
            result's `nse` if it was left out.

    >>> from_coords(([2, 0, 2],), [1, 5, 7], (3,), reduce="last").todense().tolist()
    [5, 0, 7]
    """
    if reduce not in _COMBINERS:
        raise ValueError(f"unknown reduce={reduce!r}: choose one of {tuple(_COMBINERS)}")
    mode = as_mode(mode)
    options: dict[str, Any] = {"reduce": reduce, "format": format, "index_dtype": index_dtype}
    options |= {"mode": mode, "n_batch": n_batch, "with_slots": return_slots}
    result = None
    if _suits_device(coords, values) and (mask is None or isinstance(mask, jax.Array)):
        shape = validation.as_shape(shape)
        result, slots, is_inside = _assemble_unchecked(coords, values, mask, shape=shape, **options)
        # On the host, the error can name the coordinate.
        result = result if mode in ("drop", "clip") or decide(bool, is_inside) else None
    if result is None:
        result, slots, _ = _assemble(coords, values, mask, shape=shape, check=require, **options)
    result = result if nse is None else fit(result, nse, "from_coords")
    if not return_slots:
        return result
    return result, _used_slots(slots, entry_counts(result), nse=result.nse)


@staged
def _listed_slots(source: jax.Array, slot: jax.Array, *, table: tuple[int, ...]) -> jax.Array:
    count = slot.shape[-1]
    return unsorted(slot, source, count, count).reshape(*slot.shape[:-1], *table)


@staged
def _used_slots(slots: jax.Array, counts: jax.Array, *, nse: int) -> jax.Array:
    return jnp.where(slots < canonical.along_entries(counts, slots.ndim), slots, nse)


def _suits_device(coords: Any, values: Any) -> bool:
    """Whether a concrete list is better checked where it lies. Integers need more checks."""
    columns = coords if isinstance(coords, tuple) else (coords,)
    are_on_device = all(isinstance(x, jax.Array) and x.size for x in columns)
    is_float = isinstance(values, jax.Array) and jnp.issubdtype(values.dtype, jnp.inexact)
    return bool(columns) and are_on_device and is_float and not _jax.is_tracing()


def _flattened(x: Any, table: tuple[int, ...], n_batch: int, rest: tuple[int, ...] = ()) -> Any:
    """`x`, which broadcasts to `(*table, *rest)`, with one axis that lists the cells."""
    if len(table) == n_batch + 1:
        return x
    x = x.reshape((1,) * (len(table) + len(rest) - x.ndim) + x.shape)
    batch, xp = x.shape[:n_batch], np if isinstance(x, np.ndarray) else jnp
    whole = xp.broadcast_to(x, (*batch, *table[n_batch:], *rest))
    return whole.reshape(*batch, math.prod(table[n_batch:]), *rest)


def _listed(coords: Any, data: Any, keep: Any, shape: Any, n_batch: int | None) -> Any:
    """Coordinates as from `listed_coordinates`, and the values and the mask to go with them."""
    shape, (*table, n_sparse) = validation.as_shape(shape), coords.shape or (0,)
    most = min(len(table) - 1, len(shape) - n_sparse - max(data.ndim - len(table), 0))
    if n_batch is not None and not 0 <= n_batch <= most:
        raise ValueError(
            f"n_batch={n_batch} does not fit coordinates {coords.shape} in shape {shape}"
        )
    n_batch = (most if most >= 0 else len(table) - 1) if n_batch is None else n_batch
    if table:
        coords = _flattened(coords, tuple(table), n_batch, (n_sparse,))
    indices, batch, extents, dense = listed_coordinates(coords, shape)
    full_shape = (*batch, *table[n_batch:], *dense)
    pairs = zip(data.shape[::-1], full_shape[::-1], strict=False)
    if data.ndim > len(full_shape) or any(size not in (1, needed) for size, needed in pairs):
        raise ValueError(
            f"values of shape {data.shape} do not fit the coordinates, which need {full_shape}"
        )
    data = data if data.shape == full_shape else jnp.broadcast_to(data, full_shape)
    keep = keep if keep is None else _flattened(keep, tuple(table), n_batch)[..., None]
    return indices, _flattened(data, tuple(table), n_batch, dense), keep, extents


def _assemble(
    coords: Any,
    values: Any,
    mask: Any,
    *,
    shape: Any,
    check: Callable[[Any, str], Any] = lambda *_: True,
    reduce: str,
    mode: str | None,
    n_batch: int | None,
    format: str,
    index_dtype: Any,
    with_slots: bool,
) -> tuple[SparseArray, Any, Any]:
    """The array, the slots or None, and whether all the coordinates lie inside it."""
    xp: Any = np if _jax.is_concrete(coords, mask) else jnp
    if xp is jnp:
        # JAX would narrow concrete 64-bit coordinates unchecked.
        coords = jax.tree.map(_narrowed, coords, is_leaf=lambda x: isinstance(x, list))
    if isinstance(coords, tuple):
        coords = xp.stack(xp.broadcast_arrays(*map(validation.as_buffer, coords)), -1)
    coords = validation.as_buffer(coords)
    if xp is np and mode in ("drop", "clip") and coords.dtype.kind in "iu":
        coords = np.clip(
            coords, -1, min(max(validation.as_shape(shape), default=0), np.iinfo(coords.dtype).max)
        )
    if mask is not None:
        mask = xp.asarray(mask, bool)
        coords = xp.where(mask[..., None], xp.asarray(coords), 0)
    data = validation.as_values(values)
    if reduce == "mean" and not jnp.issubdtype(data.dtype, jnp.inexact):
        data = data.astype(jnp.result_type(float))
    indices, data, keep, extents = _listed(coords, data, mask, shape, n_batch)
    class_of(format, len(extents))
    if index_dtype is not None:
        sizes = (*extents, indices.shape[-2])
        indices = validation.as_indices(indices, validation.index_dtype_for(sizes, index_dtype))
    indices, limits = xp.asarray(indices), np.asarray(extents, indices.dtype)
    indices = xp.clip(indices, 0, limits - 1) if mode == "clip" else indices
    outside, ok = (indices < 0) | (indices >= limits), True
    outside = outside if keep is None else outside & keep
    if mode is None or (mode == "promise_in_bounds" and xp is np):
        culprit = f" {indices[outside][0]}" if xp is np and outside.any() else ""
        ok = check(
            ~outside,
            f"coordinate{culprit} lies outside {extents}: count from 0, enlarge shape, or pass "
            "mask= or mode='drop'",
        )
    elif xp is np:
        indices = np.where(outside.any(-1, keepdims=True), limits, indices)
    if keep is not None or ok is not True:
        indices = xp.where(ok if keep is None else keep & ok, indices, limits)
    data, reduce, slots = data if extents else depending_on(ok, data), _COMBINERS[reduce], None
    if with_slots:
        plan = canonical.plan_assembly(indices, extents=extents)
        slots = _listed_slots(*plan[1:], table=coords.shape[indices.ndim - 2 : -1])
        data, indices = canonical.combine_duplicates(data, plan, reduce)
    else:
        data, indices = canonical.canonicalize(data, indices, extents, reduce)
    result = coo(canonical.to_device(data), canonical.to_device(indices), extents)
    return entries.to_format(result, format), slots, ~outside.any()


_assemble_unchecked = staged(_assemble)
