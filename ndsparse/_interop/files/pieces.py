"""What is written to a store: an array as consecutive ranges of rows, one in memory at a time."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._interop import host
from ndsparse._interop.files import splits
from ndsparse._interop.files.levels import Stored

# About as many entries as a piece has, where there is a choice.
ENTRIES = 2**23


class Piece(NamedTuple):
    """Entries over all axes, in row-major order, whose rows count from the piece's first."""

    n_rows: int
    entries: host.Entries


class Source(NamedTuple):
    """An array to write.

    Attributes:
        fill: None if the array cannot show one, since it has no sparse axis or no batch element.
        saved_as: the format and split, or None if its parts differ in them.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    fill: Any
    saved_as: dict[str, Any] | None
    n_entries: int
    pieces: Iterable[Piece]


def of_array(a: SparseArray) -> Source:
    host.require_concrete(a, "save")
    has_fill = a.n_sparse and 0 not in a._batch_shape
    fill = host.single_fill(a, "a Zarr store or HDF5 file") if has_fill else None
    entries = host.entries_of(a)
    pieces = [Piece(a.shape[0], entries)] if a.ndim else []
    return Source(a.shape, a.dtype, fill, splits.note_of(a), len(entries.values), pieces)


def row_ranges(n_rows: int, n_entries: int) -> Iterator[tuple[int, int]]:
    parts = min(-(-n_entries // ENTRIES), n_rows) or 1
    return itertools.pairwise(n_rows * part // parts for part in range(parts + 1))


def of_stored(stored: Stored) -> Source:
    """Without its pieces, which `read_pieces` gives while the store is open."""
    flat = {"format": stored.format, "n_batch": 0, "n_dense": 0}
    saved_as = (stored.mark or {}).get("saved_as", flat)
    return Source(stored.shape, stored.dtype, stored.fill, saved_as, stored.count, ())


def read_pieces(stored: Stored) -> Iterator[Piece]:
    for start, stop in row_ranges(stored.shape[0], stored.count):
        with jax.enable_x64(True):
            entries = host.entries_of(stored.read(start, stop))
        yield Piece(stop - start, entries)


def common_fill(sources: Iterable[Source], describe: str) -> Any:
    """`describe` is the message for two that differ, with a place for each."""
    first, *others = [x.fill for x in sources if x.fill is not None] or [None]
    for other in others:
        if other != first and (other == other or first == first):
            raise ValueError(describe.format(first, other))
    return first


def continued(old: Source, new: Source) -> Source:
    """`old`, and then `new` along the first axis."""
    if len(new.shape) != len(old.shape) or new.shape[1:] != old.shape[1:]:
        is_one_row = new.shape == old.shape[1:]
        remedy = "pass A[None] for one row" if is_one_row else "only the first axis may differ"
        raise ValueError(f"cannot append shape {new.shape} to the stored {old.shape}: {remedy}")
    if new.dtype != old.dtype:
        raise ValueError(
            f"cannot append {new.dtype} to the stored {old.dtype}: use A.astype('{old.dtype}')"
        )
    message = "cannot append the fill value {1} to the stored {0}: a store holds only one"
    return Source(
        (old.shape[0] + new.shape[0], *old.shape[1:]),
        old.dtype,
        common_fill([old, new], message),
        new.saved_as if old.saved_as == new.saved_as or not old.shape[0] else None,
        old.n_entries + new.n_entries,
        itertools.chain(old.pieces, new.pieces),
    )
