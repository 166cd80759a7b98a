"""The batched coordinate format."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ndsparse import _jax
from ndsparse._core import canonical, validation
from ndsparse._core.array import SparseArray
from ndsparse._core.checks import require
from ndsparse._core.operation import operation
from ndsparse._core.signatures import Shape, Sizes
from ndsparse._core.storage import Buffers, register_format
from ndsparse._core.strays import without_strays


class BCOO(SparseArray):
    """A sparse array that stores the coordinates of each entry.

    Entries are sorted and duplicates summed, so `A.data` need not be in the order given; use
    `Pattern` to keep your own order. The capacity `nse` does not change.

    Args:
        args: `(data, indices)`, shaped `(*batch, nse, *dense)` and `(*batch, nse, n_sparse)`.
            A negative index counts from the end. An entry whose indices all equal the sizes of
            their axes is padding; any other one outside `shape` raises, unless it holds zero. A
            batch axis of size 1 in `indices` shares one pattern along that axis.
        shape: the shape of the whole array.
        indices_sorted: with `unique_indices`, a promise that spares traced indices the sort and
            the check.
        unique_indices: see `indices_sorted`.
        index_base: 1 for buffers that count from one, as in Julia and Fortran.
        check: if false, entries outside `shape` are left out, and need no run-time check.

    >>> BCOO(([1.0, 2.0, 3.0], [[1, 0], [0, 1], [1, 0]]), shape=(2, 2)).todense().tolist()
    [[0.0, 2.0], [4.0, 0.0]]
    """

    format = "bcoo"
    _index_rank = 2

    @operation
    def __new__(
        cls,
        args: Sequence[ArrayLike],
        *,
        shape: Sequence[int],
        indices_sorted: bool = False,
        unique_indices: bool = False,
        index_base: int = 0,
        check: bool = True,
    ) -> "BCOO":
        data, indices = validation.unpack_buffers(cls, args, ("data", "indices"))
        indices, batch, extents, dense = checked_coordinates(indices, shape, index_base)
        data = checked_data(data, batch, indices.shape[-2], dense)
        promised = indices_sorted and unique_indices and not _jax.is_concrete(indices)
        if not check:
            indices = canonical.with_marked_padding(indices, extents)
        elif extents and not promised:
            indices, data = without_strays(indices, extents, data)
        if not (promised and extents):
            data, indices = canonical.canonicalize(data, indices, extents)
        return coo(canonical.to_device(data), canonical.to_device(indices), extents)


class _SharedBCOO(BCOO):
    """A BCOO whose indices have size 1 along some batch axis."""


register_format(BCOO, _SharedBCOO)


def coo(data: Any, indices: Any, extents: Sequence[int], fill: jax.Array | None = None) -> BCOO:
    """A BCOO from canonical buffers, unchecked."""
    return BCOO._wrap(Buffers(data, indices, fill=fill), tuple(extents))


def counted_from_zero(indices: Any, index_base: int, name: str, padding: Any = False) -> Any:
    """Signed `indices` less their base. A stray 0 must not become -1, which is the last cell."""
    if index_base not in (0, 1):
        raise ValueError(f"index_base must be 0 or 1, got {index_base!r}")
    if index_base == 0:
        return indices
    xp: Any = np if _jax.is_concrete(indices, padding) else jnp
    indices = xp.asarray(indices)
    valid = (indices >= 1) | padding
    culprit = f" {indices[~valid][0]}" if xp is np and not valid.all() else ""
    ok = require(
        valid, f"{name}{culprit} is below index_base=1: count from 1, or leave index_base out"
    )
    return xp.where(ok, indices - 1, 0)


def checked_coordinates(
    indices: Any, shape: Shape, index_base: int = 0
) -> tuple[Any, Sizes, Sizes, Sizes]:
    """`listed_coordinates`, with negative indices counted from the end."""
    indices, batch, extents, dense = listed_coordinates(indices, shape)
    indices = counted_from_zero(indices, index_base, "index")
    if _jax.is_concrete(indices):
        validation.check_coordinates(_jax.to_host(indices), extents)
    return canonical.wrap_negative(indices, extents), batch, extents, dense


def listed_coordinates(indices: Any, shape: Shape) -> tuple[Any, Sizes, Sizes, Sizes]:
    """Indices of a kernel dtype, and the batch, sparse and dense shapes."""
    if isinstance(indices, tuple) and any(
        not isinstance(x, tuple) and validation.as_buffer(x).ndim == 1 for x in indices
    ):
        # With as many entries as axes, SciPy's (row, col) would pass for a list of entries.
        raise TypeError(
            "indices are one array with a row for each entry, not a tuple with a vector for each "
            "axis: pass np.stack((row, col), -1), or use ndsparse.from_coords"
        )
    shape, indices = validation.as_shape(shape), validation.as_buffer(indices)
    if indices.ndim < 2 or indices.ndim - 2 + indices.shape[-1] > len(shape):
        raise ValueError(
            f"indices of shape {indices.shape} do not fit an array of shape {shape}: they must be "
            "(*batch, nse, n_sparse), one row of coordinates for each entry"
        )
    n_batch, (nse, n_sparse) = indices.ndim - 2, indices.shape[-2:]
    batch, extents = shape[:n_batch], shape[n_batch : n_batch + n_sparse]
    validation.check_buffer_shape("indices", indices.shape, batch, (nse, n_sparse))
    dtype = validation.index_dtype_for((*extents, nse), indices.dtype if indices.size else np.int32)
    return validation.as_indices(indices, dtype), batch, extents, shape[n_batch + n_sparse :]


def checked_data(data: Any, batch: tuple[int, ...], nse: int, dense: tuple[int, ...]) -> Any:
    data = validation.as_values(data)
    validation.check_buffer_shape("data", data.shape, batch, (nse, *dense))
    full = (*batch, nse, *dense)
    return data if data.shape == full else jnp.broadcast_to(data, full)
