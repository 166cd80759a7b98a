"""Dask arrays that are read from a store, or on their way into one."""

import itertools
import math
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._interop import host
from ndsparse._interop.files import pieces
from ndsparse._interop.files.pieces import Piece, Source
from ndsparse._interop.optional import import_optional, is_instance
from ndsparse._ops.building.asarray import asarray


def is_dask(x: Any) -> bool:
    return is_instance(x, "dask.array", "Array")


def from_reader(
    read: Callable[[range], SparseArray], rows: range, chunks: Any, entries_per_row: float
) -> Any:
    """A Dask array with a task for each range of `rows`."""
    dask_array = import_optional("dask.array", "dask", "load(chunks=)")
    import dask.utils

    meta = read(range(0))
    shape = (len(rows), *meta.shape[1:])
    if not isinstance(chunks, tuple | list | dict):
        chunks = {0: chunks}
    if not isinstance(chunks, dict):
        if len(chunks) != len(shape):
            raise ValueError(f"chunks={chunks} does not have the {len(shape)} axes of {shape}")
        chunks = dict(enumerate(chunks))
    first, *others = (
        chunks.get(axis, chunks.get(axis - len(shape), -1)) for axis in range(len(shape))
    )
    if isinstance(first, str):
        # Dask itself would count the bytes of dense rows.
        size = dask.config.get("array.chunk-size") if first == "auto" else first
        row_bytes = entries_per_row * (meta.dtype.itemsize + 4 * len(shape)) + 4
        first = max(int(dask.utils.parse_bytes(size) / row_bytes), 1)
    if isinstance(first, int | np.integer) and first < 1 and first != -1:
        raise ValueError(f"chunks= takes a positive number of rows, or -1 for all, got {first}")
    others = [-1 if isinstance(x, str) else x for x in others]
    wanted = dask_array.core.normalize_chunks((first, *others), shape)
    name, edges = f"load-{uuid.uuid4().hex}", itertools.accumulate(wanted[0], initial=0)
    graph = {
        (name, block, *[0] * len(others)): (read, rows[start:stop])
        for block, (start, stop) in enumerate(itertools.pairwise(edges))
    }
    whole_rows = (wanted[0], *((size,) for size in shape[1:]))
    return dask_array.Array(graph, name, whole_rows, meta=meta).rechunk(wanted)


def _spill(chunk: Any, stem: Path, is_x64: bool) -> Source:
    with jax.enable_x64(is_x64):
        source = pieces.of_array(asarray(chunk))
    if not stem.parent.is_dir():
        raise FileNotFoundError(f"this worker cannot see {stem.parent}: save to a shared disk")
    dtype = np.int32 if max(source.shape, default=0) < 2**31 else np.int64
    for piece in source.pieces:
        np.save(f"{stem}.coords.npy", np.array(piece.entries.coords, dtype))
        np.save(f"{stem}.values.npy", piece.entries.values)
    return source._replace(pieces=())


def _rows_of(stem: Path, start: int, stop: int, corner: list[int]) -> host.Entries:
    coords, values = (np.load(f"{stem}.{x}.npy", mmap_mode="r") for x in ("coords", "values"))
    chosen = slice(*np.searchsorted(coords[0], np.array([start, stop], coords.dtype)))
    shifts = zip(coords[:, chosen], [-start, *corner], strict=True)
    moved = [column.astype(np.int64) + shift if shift else column for column, shift in shifts]
    return host.Entries(moved, values[chosen])


def _pieces(blocks: dict[Any, Source], stems: dict[Any, Path], sizes: Any) -> Iterator[Piece]:
    """Chunks that lie side by side are merged, a few million entries at a time."""
    starts = [list(itertools.accumulate(x, initial=0)) for x in sizes]
    for row, group in itertools.groupby(blocks, key=lambda index: index[0]):
        band = {x: [starts[axis][i] for axis, i in enumerate(x)][1:] for x in group}
        for start, stop in pieces.row_ranges(sizes[0][row], sum(blocks[x].n_entries for x in band)):
            coords, values = host.joined([_rows_of(stems[x], start, stop, band[x]) for x in band])
            if len(band) > 1:
                # The sort is stable, and along the last axis that is cut the chunks are in order.
                last_cut = max(axis for axis, x in enumerate(sizes) if len(x) > 1)
                order = np.lexsort(coords[:last_cut][::-1])
                coords, values = [column[order] for column in coords], values[order]
            yield Piece(stop - start, host.Entries(coords, values))


def spilled(a: Any, scratch: Path) -> Source:
    """Compute `a` into files in `scratch`.

    A store is written in order, by one process. Computing its chunks in that order would hold
    those that come early in memory, or repeat the work that they share.
    """
    import dask

    if not a.ndim:
        return pieces.of_array(asarray(a.compute()))
    chunks = a.to_delayed()
    stems = {index: scratch / "-".join(map(str, index)) for index in np.ndindex(chunks.shape)}
    tasks = [dask.delayed(_spill)(chunks[x], stems[x], jax.enable_x64.value) for x in stems]
    blocks = dict(zip(stems, dask.compute(*tasks), strict=True))
    # Dask does not always know the sizes beforehand.
    along = lambda axis, i: blocks[(0,) * axis + (i,) + (0,) * (a.ndim - axis - 1)].shape[axis]
    sizes = [[along(axis, i) for i in range(n)] for axis, n in enumerate(chunks.shape)]
    for index, block in blocks.items():
        if block.shape != (expected := tuple(x[i] for x, i in zip(sizes, index, strict=True))):
            raise ValueError(f"chunk {index} has shape {block.shape}, where {expected} belongs")
    filled = [x for x in blocks.values() if math.prod(x.shape)] or [*blocks.values()][:1]
    if len(dtypes := {x.dtype.name for x in filled}) > 1:
        raise ValueError(f"the chunks differ in dtype, {sorted(dtypes)}: use astype first")
    return Source(
        tuple(map(sum, sizes)),
        filled[0].dtype,
        pieces.common_fill(filled, "a store holds one fill value, but the chunks have {} and {}"),
        filled[0].saved_as if all(x.saved_as == filled[0].saved_as for x in filled) else None,
        sum(x.n_entries for x in filled),
        _pieces(blocks, stems, sizes),
    )
