"""Opening HDF5 files, and changing them so that a kill leaves them whole."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ndsparse._core.array import SparseArray
from ndsparse._interop.files import groups, journal, replacing
from ndsparse._interop.optional import import_optional


def _open(file: Any, mode: str) -> Any:
    # Without a cache of chunks, HDF5 reads and writes just the part of a chunk that is asked for.
    return import_optional("h5py", "hdf5", "HDF5").File(file, mode, rdcc_nbytes=0)


def read(file: BinaryIO, layer: str | None = None) -> SparseArray:
    """The whole array, from a member of an archive."""
    with _open(file, "r") as root:
        stored = groups.find(root, layer)
        return stored.read(0, stored.shape[0])


def is_store(path: Path) -> bool:
    return path.is_file() and import_optional("h5py", "hdf5", "HDF5").is_hdf5(path)


def needs_repair(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError, IsADirectoryError), open(path, "rb") as file:
        return journal.pending(file) is not None
    return False


def repair(path: Path) -> None:
    if needs_repair(path):
        with open(path, "r+b") as file:
            journal.finish(file)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Any]:
    with open(path, "rb") as file, _open(journal.pending(file) or file, "r") as root:
        yield root


@contextlib.contextmanager
def _editing(path: Path) -> Iterator[Any]:
    with open(path, "r+b") as file:
        replacing.lock(file, wait=False)  # The lock that HDF5 itself takes.
        # As it closes a file, HDF5 tells where that ends. A killed save may have left more.
        with _open(probe := journal.Draft(file, file.seek(0, os.SEEK_END)), "r+"):
            pass
        draft = journal.Draft(file, min(probe.size, probe.kept))
        try:
            with _open(draft, "r+") as root:
                yield root
        except BaseException:
            file.truncate(draft.kept)
            raise
        draft.commit()


@contextlib.contextmanager
def growing(path: Path, name: str) -> Iterator[Any]:
    """The group `name`, whose changes all take effect at the end."""
    with _editing(path) as root:
        yield root[name or "/"]


@contextlib.contextmanager
def replacement(path: Path, name: str, scratch: Path) -> Iterator[Any]:
    """An empty group that takes the place of `name` at the end."""
    if not name or not is_store(path):
        with replacing.new_file(path, scratch) as file, _open(file, "w") as root:
            yield groups.with_parents(root, name)
        return
    with _editing(path) as root:
        parent, _, last = name.rpartition("/")
        parent = groups.with_parents(root, parent)
        # The old one goes last, or HDF5 would reuse its space, and the journal hold all the new.
        yield parent.create_group(temporary := uuid.uuid4().hex)
        if last in parent:
            del parent[last]
        parent.move(temporary, last)
