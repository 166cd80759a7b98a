"""A store lists the entries over all axes, and notes the format and split to give them again."""

import math
from typing import Any

import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._core.validation import check_split
from ndsparse._interop import host
from ndsparse._ops.common import entries
from ndsparse._ops.common.split import update_layout

_MOST_PADDING = 2**28


def note_of(a: SparseArray) -> dict[str, Any]:
    return {"format": a.format, "n_batch": a.n_batch, "n_dense": a.n_dense}


def _run_lengths(coords: Any, count: int) -> np.ndarray:
    """Of the entries that agree in all of `coords`."""
    is_edge = np.zeros(count + 1, bool)
    is_edge[[0, -1]] = True
    for column in coords:
        is_edge[1:-1] |= column[1:] != column[:-1]
    return np.diff(np.flatnonzero(is_edge))


def _require_modest(flat: SparseArray, n_batch: int, n_dense: int, format: str) -> None:
    coords, values = host.blocks_of(flat)
    count, shape = len(values), flat.shape
    block = math.prod(shape[flat.ndim - n_dense :])
    if n_dense and (_run_lengths(coords[:-n_dense], count) != block).any():
        raise ValueError(f"it notes n_dense={n_dense}, but its blocks are not full: pass n_dense=0")
    longest = int(_run_lengths(coords[:n_batch], count).max(initial=1))
    pointers = shape[n_batch] if format == "bcsr" else 0
    slots = math.prod(shape[:n_batch]) * (max(longest, block) + pointers)
    if slots > _MOST_PADDING + 64 * count:
        raise ValueError(
            f"as it was saved, with n_batch={n_batch}, its {count} entries would take {slots} "
            "slots: pass n_batch=0, or read fewer rows"
        )


def restored(flat: SparseArray, mark: dict[str, Any] | None, format: str | None) -> SparseArray:
    """`flat`, which has only sparse axes, as it was saved, but in `format` if that is given."""
    if not (note := mark and mark.get("saved_as")):
        return flat
    n_batch, n_dense, format = note["n_batch"], note["n_dense"], format or note["format"]
    check_split(flat.ndim, n_batch, n_dense)
    if format == "bcsr" and flat.ndim - n_batch - n_dense != 2:
        return flat
    if n_batch or n_dense:
        _require_modest(flat, n_batch, n_dense, format)
        flat = update_layout(flat, n_batch, n_dense, None)
    return entries.to_format(flat, format)
