"""Telling padding from entries that lie outside their array, which would be lost."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core import validation
from ndsparse._core.canonical import along_entries
from ndsparse._core.checks import require
from ndsparse._kernels.structure.coordinates import pad_unless
from ndsparse._kernels.unless_lost import unless_lost


def _stray_message(entry: str, extents: Sequence[int]) -> str:
    return (
        f"{entry} lies outside {tuple(extents)}, and would be lost: enlarge shape, pass "
        f"index_base=1 if the indices count from one, or mark padding as {list(extents)}"
    )


def without_strays(indices: Any, extents: Sequence[int], data: Any = None) -> tuple[Any, Any]:
    """`indices` with all padding equal to `extents`, and `data`; both tied to a check.

    Any other coordinate out of range raises, unless `data` holds only zeros for it.
    """
    if _jax.is_concrete(indices):
        return _without_concrete_strays(indices, extents, data)
    # Column by column, which XLA fuses, unlike a reduction over so short an axis.
    inside = is_padding = jnp.ones(indices.shape[:-1], bool)
    for column, extent in zip(jnp.unstack(indices, axis=-1), extents, strict=True):
        inside &= (column >= 0) & (column < extent)
        is_padding &= column == extent
    strays = ~(inside | is_padding)
    message = _stray_message("an entry", extents)
    if data is None:
        ok = require(~strays.any(), message)
    else:
        data, ok = unless_lost(data, along_entries(strays, data.ndim), message)
    return pad_unless(inside & ok, indices, extents), data


def _without_concrete_strays(indices: Any, extents: Sequence[int], data: Any) -> tuple[Any, Any]:
    host = _jax.to_host(indices)
    strays = np.zeros(host.shape[:-1], bool)
    for axis, extent in enumerate(extents):
        strays |= host[..., axis] >= extent
    if strays.any():
        strays[strays] = (host[strays] != np.asarray(extents)[None]).any(-1)
    if not strays.any():
        return indices, data
    lost = strays
    if data is not None and _jax.is_concrete(data):
        lost = strays & (_jax.to_host(data) != 0).any(tuple(range(strays.ndim, data.ndim)))
    if lost.any():
        first = np.broadcast_to(host, (*lost.shape, len(extents)))[lost][0]
        message = _stray_message(f"entry {first.tolist()}", extents)
        if data is None or _jax.is_concrete(data):
            raise ValueError(message)
        data, _ = unless_lost(data, along_entries(strays, data.ndim), message)
    return np.where(strays[..., None], np.asarray(extents, host.dtype), host), data


def with_checked_rows(indices: Any, indptr: Any, columns: int) -> tuple[Any, Any]:
    """Compressed buffers, tied to a check that they lose no entry."""
    if _jax.is_concrete(indices, indptr):
        validation.check_compressed(_jax.to_host(indices), _jax.to_host(indptr), columns)
        return indices, indptr
    nse = indices.shape[-1]
    is_padding = jax.lax.broadcasted_iota(indptr.dtype, indices.shape, indices.ndim - 1)
    is_padding = is_padding >= indptr[..., -1:]
    holds = (
        (indptr[..., 0] == 0).all()
        & (indptr[..., :-1] <= indptr[..., 1:]).all()
        & (indptr[..., -1] <= nse).all()
        & (is_padding | ((indices >= 0) & (indices < columns))).all()
    )
    ok = require(
        holds,
        f"indptr must rise from 0 to at most {nse}, and the indices before its end must be from 0 "
        f"to {columns - 1}: enlarge shape, or pass index_base=1 if they count from one",
    )
    return jnp.where(ok, indices, 0), jnp.where(ok, indptr, 0)
