"""Reading rows of an array that is stored as nested dense and sparse levels.

That is Binsparse's model, and it covers AnnData's CSR, CSC and dense matrices too. Each level has
*positions*. A dense level gives each position of its parent a fixed number of them, and a sparse
one as many as its pointers say. Those of the last level are the positions of the values.
"""

import bisect
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from ndsparse._core.array import SparseArray
from ndsparse._interop import host
from ndsparse._interop.files import symmetry
from ndsparse._interop.files.datasets import Dataset

# How many values a scan holds at once.
SLAB = 2**21


class Level(NamedTuple):
    """A dense level has no `indices`, and the first level no `pointers`."""

    sizes: tuple[int, ...]
    indices: tuple[Dataset, ...] = ()
    pointers: Dataset | None = None


class _Window(NamedTuple):
    """A range of a level's positions, and the pointers to it from `first_parent` on."""

    start: int
    stop: int
    first_parent: int = 0
    pointers: Any = None


@dataclasses.dataclass
class Stored:
    """An array in an open store.

    Attributes:
        order: the axis of the array that each stored axis is.
        dtype: of the values. `values` may hold booleans as bytes, and complex numbers as pairs.
        count: of the values.
        is_iso: whether one value stands for all.
        structure: a key of `symmetry.MIRRORS`, if only half is stored.
        mark: our own attribute. Its writer kept the entries in order, and left out no chunk.
        may_have_tail: whether the datasets may go on, with an append that is not complete.
    """

    shape: tuple[int, ...]
    levels: list[Level]
    order: list[int]
    values: Dataset
    dtype: np.dtype
    count: int
    fill: Any = 0
    format: str = "bcoo"
    is_iso: bool = False
    structure: str | None = None
    mark: dict[str, Any] | None = None
    may_have_tail: bool = False

    @property
    def numbers_per_value(self) -> int:
        return 2 if self.dtype.kind == "c" and self.values.dtype.kind != "c" else 1

    def read(self, start: int, stop: int) -> SparseArray:
        """The rows from `start` to `stop`, which lie inside the shape."""
        shape = (stop - start, *self.shape[1:])
        is_whole = shape == self.shape
        is_sorted = not self.levels[0].indices or self.mark is not None
        is_direct = is_whole or (self.order[0] == 0 and is_sorted and not self.structure)
        windows = self._windows(self._root_range(start, stop) if is_direct else None)
        self._require_held(windows)
        last = windows[-1]
        if self.format == "bcsr" and last.pointers is not None and is_direct and not self.structure:
            columns = self.levels[-1].indices[0].read(last.start, last.stop)
            values = self._values(last.start, last.stop)
            pointers = last.pointers - last.start
            result = host.from_csr(values, columns, pointers, shape, is_given_away=True)
            result = host.with_nonzero_fill(result, self.fill)
        else:
            coords, values = self._entries(windows, start, stop, is_direct)
            result = host.from_entries(coords, values, shape, self.fill)
        # Zarr leaves out a chunk of zeros. One that was lost instead shows as duplicates.
        for dataset in (x for level in self.levels for x in _datasets_of(level) if x.absent):
            if np.count_nonzero(host.stored_mask(result)) < len(values):
                dataset.require_no_absent()
        return result.to_bcsr() if self.format == "bcsr" else result

    def _entries(
        self, windows: list[_Window], start: int, stop: int, is_direct: bool
    ) -> host.Entries:
        """With their rows counted from `start`."""
        if is_direct and self._suits_scipy():
            return self._from_columns(windows[-1])
        entries = host.joined(list(self._scan(windows, None if is_direct else (start, stop))))
        if self.structure:
            (rows, columns), values = symmetry.mirrored(entries, self.structure, base=0)
            inside = (start <= rows) & (rows < stop)
            entries = host.Entries([rows[inside], columns[inside]], values[inside])
        rows, *others = entries.coords
        return host.Entries(
            [rows.astype(np.int64) - start if start else rows, *others], entries.values
        )

    def _suits_scipy(self) -> bool:
        """Whether this is CSC, with values that SciPy has and rows that it has room to count."""
        is_csc = self.order == [1, 0] and [bool(x.indices) for x in self.levels] == [False, True]
        is_modest = self.dtype != np.float16 and self.shape[0] <= self.count
        return is_csc and is_modest and not self.structure

    def _from_columns(self, window: _Window) -> host.Entries:
        """All of a CSC matrix in row-major order, by counting, which is faster than sorting."""
        rows = self.levels[-1].indices[0].read(window.start, window.stop)
        host.check_inside([rows], self.shape)
        pointers = window.pointers.astype(np.int32 if self.count < 2**31 else np.int64)
        buffers = self._values(window.start, window.stop), rows, pointers
        matrix = scipy.sparse.csc_array(buffers, shape=self.shape).tocsr().tocoo(copy=False)
        return host.Entries(matrix.coords, matrix.data)

    def _root_range(self, start: int, stop: int) -> tuple[int, int] | None:
        root = self.levels[0]
        if stop - start == self.shape[0]:
            return None
        if not root.indices:
            return start * math.prod(root.sizes[1:]), stop * math.prod(root.sizes[1:])
        first = self._search(root.indices[0], start, 0)
        return first, self._search(root.indices[0], stop, first)

    def _search(self, rows: Dataset, row: int, low: int) -> int:
        """The first position from `low` on whose row is at least `row`."""

        def read(start: int, stop: int) -> np.ndarray:
            rows.require_held(start, stop, are_values=False)
            rows.require_no_absent()
            return rows.read(start, stop)

        step = 2**14
        starts = range(low, self.count, step)
        block = bisect.bisect_left(starts, row, key=lambda at: int(read(at, at + 1)[0]))
        if not block:
            return low
        start = starts[block - 1]
        return start + int(np.searchsorted(read(start, min(start + step, self.count)), row))

    def _windows(self, root_range: tuple[int, int] | None) -> list[_Window]:
        """What lies under a range of the first level's positions, or under all of them."""
        windows: list[_Window] = []
        start, stop, total = 0, 1, 1
        for level in self.levels:
            parents, total = total, self._positions(level, total)
            if not windows:
                window = _Window(*(root_range or (0, total)))
            elif level.pointers is None:
                window = _Window(start * math.prod(level.sizes), stop * math.prod(level.sizes))
            else:
                pointers = self._pointers(level.pointers, start, stop, parents, total)
                window = _Window(int(pointers[0]), int(pointers[-1]), start, pointers)
            windows.append(window)
            start, stop = window.start, window.stop
        return windows

    def _positions(self, level: Level, parents: int) -> int:
        if not level.indices:
            return parents * math.prod(level.sizes)
        return self.count if level is self.levels[-1] else level.indices[0].size

    def _pointers(self, dataset: Dataset, start: int, stop: int, parents: int, total: int) -> Any:
        dataset.require_held(start, stop + 1, are_values=False)
        if self.mark:
            dataset.require_no_absent()
        pointers = dataset.read(start, stop + 1).astype(np.int64, copy=False)
        if (
            not 0 <= pointers[0] <= (total if start else 0)
            or not (total if stop == parents else 0) <= pointers[-1] <= total
            or (pointers[1:] < pointers[:-1]).any()
        ):
            dataset.require_no_absent()
            raise ValueError(f"expected {parents + 1} pointers that rise from 0 to {total}")
        return pointers

    def _require_held(self, windows: list[_Window]) -> None:
        for level, window in zip(self.levels, windows, strict=True):
            for dataset in level.indices:
                dataset.require_held(window.start, window.stop, are_values=False)
                if self.mark:
                    dataset.require_no_absent()
        start, stop = (0, 1) if self.is_iso else windows[-1][:2]
        width = self.numbers_per_value
        self.values.require_held(width * start, width * stop, are_values=True)
        if self.mark:
            self.values.require_no_absent()
        elif self.levels[-1].indices:
            self.values.warn_of_absent()

    def _values(self, start: int, stop: int) -> np.ndarray:
        width = self.numbers_per_value
        if self.is_iso and start < stop:
            return np.broadcast_to(decoded(self.values.read(0, width), self.dtype), stop - start)
        return decoded(self.values.read(width * start, width * stop), self.dtype)

    def _slabs(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """At least one. They end where chunks do, so that none is unpacked twice."""
        chunks, step = self.values.chunks, SLAB
        if chunks and 0 < (band := chunks[0] * math.prod(self.values.shape[1:])) <= 32 * SLAB:
            step = max(SLAB // band, 1) * band
        for edge in range(start - start % step, max(stop, start + 1), step):
            yield max(edge, start), min(edge + step, stop)

    def _scan(
        self, windows: list[_Window], wanted: tuple[int, int] | None
    ) -> Iterator[host.Entries]:
        """The entries of the windows, slab by slab, but for those outside the `wanted` rows."""
        last = self.levels[-1]
        # Where the last level lists the rows, as in CSC, nothing else is read for a miss.
        place = self.order.index(0) - (len(self.shape) - len(last.sizes))
        lists_rows = bool(last.indices) and place >= 0 and not self.structure
        for start, stop in self._slabs(*windows[-1][:2]):
            known, values = {}, None
            if not last.indices:
                values = self._values(start, stop)
                is_absent = (values == self.fill) | ((values != values) & (self.fill != self.fill))
                positions = start + np.flatnonzero(~is_absent)
                values = values[~is_absent]
            elif wanted and lists_rows:
                rows = last.indices[place].read(start, stop)
                host.check_inside([rows], self.shape)
                found = np.flatnonzero((wanted[0] <= rows) & (rows < wanted[1]))
                positions, known = start + found, {last.indices[place]: rows[found]}
            else:
                positions = np.arange(start, stop)
            stored = self._coordinates(windows, positions, known)
            coords = [stored[self.order.index(axis)] for axis in range(len(self.shape))]
            host.check_inside(coords, self.shape)
            coords = [x.astype(np.int64) if x.dtype.kind == "u" else x for x in coords]
            values = _at(self._values, positions) if values is None else values
            if wanted and not known:
                axes = coords if self.structure else coords[:1]
                keep = np.any([(wanted[0] <= x) & (x < wanted[1]) for x in axes], axis=0)
                coords, values = [column[keep] for column in coords], values[keep]
            yield host.Entries(coords, values)

    def _coordinates(
        self, windows: list[_Window], positions: np.ndarray, known: dict[Dataset, np.ndarray]
    ) -> list[np.ndarray]:
        """Climb from the sorted positions of values to the root."""
        coords: list[np.ndarray] = []
        for level, window in zip(self.levels[::-1], windows[::-1], strict=True):
            if level.indices:
                is_last = level is self.levels[-1]
                coords[:0] = [
                    known[x] if x in known else _at(x.read, positions, are_distinct=is_last)
                    for x in level.indices
                ]
                positions = positions if window.pointers is None else _parents(window, positions)
                continue
            for axis, size in reversed(list(enumerate(level.sizes))):
                if axis or level is not self.levels[0]:
                    positions, inner = np.divmod(positions, max(size, 1))
                else:
                    inner = positions
                coords.insert(0, inner)
        return coords

    def require_sound_end(self) -> None:
        """An append writes the last chunks again, and would pass off a lost one as zeros."""
        last = self.shape[0] if len(self.levels) > 1 else self.count
        windows = self._windows((last, last))
        windows[-1] = _Window(max(self.count - 1, 0), self.count)
        self._require_held(windows)

    def require_fitting_datasets(self) -> None:
        """Compare the lengths of the datasets with the shape and with each other."""
        fits = lambda size, needed: size >= needed if self.may_have_tail else size == needed
        positions = 1
        for level in self.levels:
            if any(x.dtype.kind not in "iu" and x.size for x in _datasets_of(level)):
                raise ValueError("its indices and pointers must be integers")
            if level.pointers is not None and not fits(level.pointers.size, positions + 1):
                raise ValueError(f"expected {positions + 1} pointers, got {level.pointers.size}")
            sizes = {x.size for x in level.indices}
            if len(sizes) > 1 and not self.may_have_tail:
                raise ValueError("its index datasets differ in length")
            positions = min(sizes) if sizes else positions * math.prod(level.sizes)
        if not self.may_have_tail:
            self.values.require_at_most(self.numbers_per_value * positions)
        held = self.values.size / self.numbers_per_value
        if not (fits(positions, self.count) and fits(held, 1 if self.is_iso else self.count)):
            raise ValueError(
                f"it announces {self.count} values and its shape and indices call for "
                f"{positions}, but it holds {held:.0f}"
            )
        if self.dtype.kind not in "biufc":
            raise ValueError(f"its values are {self.dtype}, and not numbers")


def _datasets_of(level: Level) -> list[Dataset]:
    return [*level.indices, *([level.pointers] if level.pointers else [])]


def decoded(numbers: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "c" and numbers.dtype.kind != "c":
        return numbers.astype(np.finfo(dtype).dtype).view(dtype)
    return numbers.astype(dtype, copy=False)


def _at(read: Any, positions: np.ndarray, *, are_distinct: bool = True) -> np.ndarray:
    """The numbers at sorted positions."""
    if not len(positions):
        return read(0, 0)
    numbers = read(first := int(positions[0]), int(positions[-1]) + 1)
    is_run = are_distinct and len(numbers) == len(positions)
    return numbers if is_run else numbers[positions - first]


def _parents(window: _Window, positions: np.ndarray) -> np.ndarray:
    if not len(positions):
        return positions
    first, last = np.searchsorted(window.pointers, positions[[0, -1]], "right") - 1
    lengths = np.diff(np.searchsorted(positions, window.pointers[first : last + 2]))
    return np.repeat(np.arange(first, last + 1) + window.first_parent, lengths)
