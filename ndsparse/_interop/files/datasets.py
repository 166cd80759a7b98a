"""One view of the groups and datasets of HDF5 and Zarr, which believes no size that they claim."""

import itertools
import json
import math
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

_MOST_UNWRITTEN_BYTES = 2**30
_MOST_ABSENT_CHUNKS = 2**14
_MOST_SPARE_CHUNK_BYTES = 2**28


def is_zarr(node: Any) -> bool:
    return type(node).__module__.startswith("zarr.")


def is_group(node: Any) -> bool:
    return hasattr(node, "keys")


def folder_of(node: Any) -> Path:
    return Path(node.store.root, node.path)


def names_in(group: Any) -> list[str]:
    """In Zarr also what is no node, but not the metadata. Zarr's own listing opens every member."""
    if not is_zarr(group):
        return list(group)
    metadata = ("zarr.json", ".zgroup", ".zattrs", ".zmetadata", ".DS_Store")
    names = (x for x in os.listdir(folder_of(group)) if x not in metadata)
    return sorted(x for x in names if not (x.startswith(("zarr.", ".z")) and ".partial" in x))


def is_elsewhere(node: Any, group: Any) -> bool:
    """Whether a link led out of the HDF5 file. h5py takes our file object for the other, too."""
    return hasattr(node, "id") and node.id.fileno != group.id.fileno


def member(group: Any, path: str) -> Any:
    """None if there is none."""
    if is_elsewhere(node := group.get(path), group):
        raise ValueError(f"its {path!r} is a link into another file: name that file")
    return node


def has_member(group: Any, name: str) -> bool:
    return os.path.isdir(folder_of(group) / name) if is_zarr(group) else name in group


def get_json(group: Any, key: str) -> Any:
    value = group.attrs[key] if key in group.attrs else None  # noqa: SIM401 (h5py's get is slow)
    return json.loads(value) if isinstance(value, str | bytes) else value


def as_attribute(group: Any, value: dict[str, Any]) -> Any:
    """Text of fixed length is all that Binsparse's C++ reference implementation reads in HDF5."""
    return value if is_zarr(group) else np.bytes_(json.dumps(value))


def set_attributes(group: Any, attributes: dict[str, Any]) -> None:
    """In Zarr with one write, which `attrs.update` is not."""
    (group.update_attributes if is_zarr(group) else group.attrs.update)(attributes)


def writable(dataset: Any) -> Any:
    """Zarr would leave out a chunk of zeros, and then a lost one could not be told from it."""
    return dataset.with_config({"write_empty_chunks": True}) if is_zarr(dataset) else dataset


def create(group: Any, name: str, dtype: Any, expected: int) -> Any:
    """An empty dataset that can grow. Its chunks bound the cost of a small read or append."""
    if not is_zarr(group):
        # HDF5 stores a chunk whole, however little of it is used.
        chunk = min(max(expected, 2**13), 2**15)
        return group.create_dataset(
            name, (0,), dtype, maxshape=(None,), chunks=(chunk,), fletcher32=True
        )
    compressors: Any = {"id": "blosc", "cname": "lz4"}
    if group.metadata.zarr_format == 3:
        from zarr.codecs import BloscCodec, Crc32cCodec

        compressors = [BloscCodec(cname="lz4", shuffle="shuffle"), Crc32cCodec()]
    chunk = 2**20 // np.dtype(dtype).itemsize
    return writable(
        group.create_array(name, shape=(0,), dtype=dtype, chunks=(chunk,), compressors=compressors)
    )


def write_from(dataset: Any, start: int, numbers: np.ndarray) -> None:
    """Make `numbers` the end of `dataset`."""
    dataset.resize((start + len(numbers),))
    if len(numbers):
        dataset[start:] = numbers.astype(dataset.dtype, copy=False)


def _read_aligned(dataset: Any, start: int, stop: int, dtype: np.dtype) -> np.ndarray:
    """From HDF5 into memory that JAX adopts without a copy, as it does at multiples of 64."""
    from h5py import h5s

    memory = np.empty((stop - start) * dtype.itemsize + 64, np.uint8)
    offset = -memory.ctypes.data % 64
    numbers = memory[offset : offset - 64].view(dtype)
    (selection := dataset.get_space()).select_hyperslab((start,), numbers.shape)
    dataset.read(h5s.create_simple(numbers.shape), selection, numbers)
    return numbers


class Dataset:
    """Numbers in row-major order, of h5py, Zarr or NumPy.

    Both libraries make up a fill value for what was never written, however much that is.

    Attributes:
        absent: the chunk files of Zarr that `require_held` has missed.
    """

    def __init__(self, node: Any, name: str) -> None:
        if node is None or is_group(node):
            raise ValueError(f"it lacks the dataset {name!r}")
        self.node, self.name, self.shape, self.dtype = node, name, node.shape, node.dtype
        self.size, self.chunks = math.prod(self.shape), getattr(node, "chunks", None)
        self.absent: list[str] = []
        if self.dtype.kind not in "biufcSUT":
            raise ValueError(f"its dataset {name!r} holds {self.dtype}, and not numbers")
        if is_zarr(node) and "pickle" in repr((node.filters, node.compressors)).lower():
            raise ValueError(f"its dataset {name!r} is pickled, so reading it could run any code")
        spare = math.prod(self.chunks or ()) - 2 * self.size
        if spare * self.dtype.itemsize > _MOST_SPARE_CHUNK_BYTES:
            raise ValueError(f"its dataset {name!r} has chunks {self.chunks}, far beyond its size")

    def _rows(self, start: int, stop: int) -> tuple[int, int, int]:
        width = max(math.prod(self.shape[1:]), 1)
        return start // width, -(-stop // width), width

    def read(self, start: int, stop: int) -> np.ndarray:
        if start == stop:
            return np.zeros(0, self.dtype.newbyteorder("="))
        first, last, width = self._rows(start, stop)
        try:
            if len(self.shape) == 1 and self.dtype.kind in "iuf" and hasattr(self.node, "id"):
                return _read_aligned(self.node.id, start, stop, self.dtype.newbyteorder("="))
            numbers = np.ravel(self.node[first:last] if self.shape else self.node[()])
        except MemoryError:
            raise
        except Exception as error:  # Each codec has its own.
            raise ValueError(f"its dataset {self.name!r} is damaged: {error}") from error
        numbers = numbers[start - first * width : stop - first * width]
        return numbers.astype(numbers.dtype.newbyteorder("="), copy=False)

    def whole(self, most: int) -> np.ndarray:
        """A small dataset, such as a shape."""
        self.require_at_most(most)
        return self.read(0, self.size)

    def require_at_most(self, most: int) -> None:
        if self.size > most + 2**20:
            raise ValueError(
                f"its dataset {self.name!r} has {self.size} numbers, far more than {most}"
            )

    def require_held(self, start: int, stop: int, *, are_values: bool) -> None:
        """Raise before a read that would take far more memory than the store accounts for."""
        if start == stop or isinstance(self.node, np.ndarray):
            return
        holds = self._zarr_holds if is_zarr(self.node) else self._hdf5_holds
        if not holds(start, stop, are_values):
            raise ValueError(
                f"its dataset {self.name!r} claims {self.size} numbers that it does not hold"
            )

    def _hdf5_holds(self, start: int, stop: int, are_values: bool) -> bool:
        node, itemsize = self.node, self.dtype.itemsize
        if not self.chunks:
            return not node.external and node.id.get_storage_size() >= self.size * itemsize
        # Counting the chunks takes as long as there are chunks, which a small range must not.
        if stop - start < self.size and (stop - start) * itemsize < 2**26:
            return True
        unwritten = (self.size - node.id.get_num_chunks() * math.prod(self.chunks)) * itemsize
        return unwritten <= (_MOST_UNWRITTEN_BYTES if are_values else 0)

    def _zarr_holds(self, start: int, stop: int, are_values: bool) -> bool:
        if not self.shape:
            return True
        first, last, _ = self._rows(start, stop)
        per_file, folder = self.node.shards or self.node.chunks, folder_of(self.node)
        grid = [-(-size // step) for size, step in zip(self.shape, per_file, strict=True)]
        if math.prod(grid[1:]) > 2**20:
            return False
        held, self.absent = 0, []
        for row in range(first // per_file[0], -(-last // per_file[0])):
            for others in itertools.product(*map(range, grid[1:])):
                key = self.node.metadata.encode_chunk_key((row, *others))
                try:
                    held += os.stat(folder / key).st_size
                except FileNotFoundError:
                    self.absent.append(f"{self.name}/{key}")
                    if len(self.absent) > _MOST_ABSENT_CHUNKS:
                        return False
        # Equal values pack some 30,000 times, but no real indices do.
        accounted = held * (2**15 if are_values else 2**10)
        unwritten = _MOST_UNWRITTEN_BYTES if are_values else 2**26
        return (stop - start) * self.dtype.itemsize <= accounted + unwritten

    def require_no_absent(self) -> None:
        if self.absent:
            raise ValueError(f"it lacks the chunk {self.absent[0]}: copy the store again")

    def warn_of_absent(self) -> None:
        if self.absent:
            warnings.warn(
                f"{folder_of(self.node).parent} lacks the chunk {self.absent[0]}, so its stored "
                f"values there read {self.node.fill_value}. Zarr leaves out such chunks, but so "
                "does an incomplete copy",
                stacklevel=1,
            )
