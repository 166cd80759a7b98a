"""Where in a Zarr store or HDF5 file an array lies, and opening it while others may write."""

import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ndsparse._interop.files import groups, hdf5, zarr_folders
from ndsparse._interop.files.formats import FORMATS, extensions, kind_of
from ndsparse._interop.files.levels import Stored
from ndsparse._interop.files.replacing import workspace

Result = TypeVar("Result")
_ATTEMPTS = 10


class Place(NamedTuple):
    """`layer` is looked up in the group `inner` of the file or outermost folder `root`."""

    root: Path
    is_zarr: bool
    inner: str = ""
    layer: str | None = None

    @property
    def backend(self) -> Any:
        return zarr_folders if self.is_zarr else hdf5

    def __str__(self) -> str:
        return os.fspath(self.root / self.inner)


def _in_zarr(path: Path, kind: str, layer: str | None) -> Place | None:
    if (root := zarr_folders.root_of(path := path.resolve())) is None:
        return Place(path, True, "", layer) if kind.lower().lstrip(".") == "zarr" else None
    return Place(root, True, "/".join(path.relative_to(root).parts), layer)


def to_read(path: Path, kind: str | None, layer: str | None) -> Place | None:
    """None for the other formats."""
    if path.is_file():
        with open(path, "rb") as file:
            kind, compression = kind_of(file.read(8), path, kind)
        is_hdf5 = FORMATS.get(kind) is hdf5 and not compression
        return Place(path.resolve(), False, "", layer) if is_hdf5 else None
    return _in_zarr(path, kind or extensions(path)[0], layer)


def to_write(path: Path, layer: str | None) -> Place | None:
    kind, compression = extensions(path)
    if FORMATS.get(kind) is hdf5 and not compression:
        return Place(path.resolve(), False, "", layer)
    return None if compression else _in_zarr(path, kind, layer)


def identity_of(stored: Stored) -> Any:
    """What stays the same as an array grows, but not when another takes its place."""
    return stored.mark.get("id") if stored.mark else (stored.shape, stored.count, stored.dtype)


def _stamp(place: Place) -> list[Any]:
    """Changes when a file is written to, or a folder that may hold the array is replaced."""
    name = (place.layer or "X").strip("/")
    stamp: list[Any] = []
    for inner in ("", f"/{name}", f"/layers/{name}") if place.is_zarr else ("",):
        with contextlib.suppress(OSError):
            found = os.stat(f"{place}{inner}")
            stamp += [found.st_ino] if place.is_zarr else [found.st_size, found.st_mtime_ns]
    return stamp


def with_stored(place: Place, action: Callable[[Stored], Result]) -> Result:
    """`action` on the open array, and once more if a save came between its reads."""
    for _ in range(_ATTEMPTS):
        if place.backend.needs_repair(place.root):
            # Without the right to write, HDF5 is read through its journal.
            with contextlib.suppress(OSError), workspace(place.root):
                place.backend.repair(place.root)
        before, path, layer = _stamp(place), place.root / place.inner, place.layer
        if place.inner and not zarr_folders.is_group(path) and not layer:
            path, layer = place.root, place.inner
        try:
            with place.backend.reading(path) as root:
                result = action(groups.find(root, layer))
        except Exception:
            if _stamp(place) == before and not place.backend.needs_repair(place.root):
                raise
            failure = sys.exception()
        else:
            # An open file goes on holding the rows that it held.
            if not place.is_zarr or _stamp(place) == before:
                return result
            failure = None
    raise failure or ValueError("it is replaced faster than it can be read")
