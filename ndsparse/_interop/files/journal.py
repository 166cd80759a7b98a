"""Changing a file in place, wholly or not at all.

HDF5 rewrites its own trees as a file grows, and a kill among those writes can lose everything. So
what falls on existing bytes is held back, then added to the end of the file as a journal, and only
then carried out. HDF5 ignores bytes past the end that it knows.
"""

import io
import os
import struct
import zlib
from typing import Any, BinaryIO

_MAGIC = b"ndsparse journal"
# Where the bytes belong, and how many follow.
_PATCH = struct.Struct("<QQ")
# Where the journal starts, the size of the finished file, the journal's CRC-32, and `_MAGIC`.
_FOOTER = struct.Struct("<QQI16s")
_JOINED_GAP = 2**16


class Draft(io.RawIOBase):
    """A view of `file` that leaves its first `kept` bytes as they are on disk."""

    def __init__(self, file: BinaryIO, kept: int) -> None:
        self._file, self._position = file, 0
        self.kept = self.size = kept
        self.patches: list[tuple[int, bytes]] = []

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size

    def readinto(self, buffer: Any) -> int:
        view, start = memoryview(buffer).cast("B"), self._position
        self._file.seek(start)
        found = self._file.readinto(view)  # type: ignore[attr-defined]
        view[found:] = bytes(len(view) - found)
        for offset, patch in self.patches:
            low, high = max(start, offset), min(start + len(view), offset + len(patch))
            if low < high:
                view[low - start : high - start] = patch[low - offset : high - offset]
        self._position += len(view)
        return len(view)

    def write(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        held_back = min(max(self.kept - self._position, 0), len(view))
        if held_back:
            self.patches.append((self._position, bytes(view[:held_back])))
        if held_back < len(view):
            self._file.seek(self._position + held_back)
            self._file.write(view[held_back:])
        self._position += len(view)
        self.size = max(self.size, self._position)
        return len(view)

    def commit(self) -> None:
        # Fewer writes shorten the moment in which other programs would find the file torn.
        spans: list[list[int]] = []
        for offset, patch in sorted(self.patches):
            if not spans or offset > spans[-1][1] + _JOINED_GAP:
                spans.append([offset, offset])
            spans[-1][1] = max(spans[-1][1], offset + len(patch))
        journal = b""
        for start, stop in spans:
            self.seek(start)
            journal += _PATCH.pack(start, stop - start) + self.read(stop - start)
        _sync(self._file)
        start = self._file.seek(max(self._file.seek(0, os.SEEK_END), self.size))
        self._file.write(journal + _FOOTER.pack(start, self.size, zlib.crc32(journal), _MAGIC))
        _sync(self._file)
        finish(self._file)


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def pending(file: BinaryIO) -> Draft | None:
    """The file as it will be, if it ends in a complete journal."""
    end = file.seek(max(file.seek(0, os.SEEK_END) - _FOOTER.size, 0))
    footer = file.read(_FOOTER.size)
    if len(footer) < _FOOTER.size or not footer.endswith(_MAGIC):
        return None
    start, size, checksum, _ = _FOOTER.unpack(footer)
    if not size <= start <= end:
        return None
    file.seek(start)
    if zlib.crc32(content := file.read(end - start)) != checksum:
        return None
    draft, journal = Draft(file, size), io.BytesIO(content)
    while header := journal.read(_PATCH.size):
        offset, length = _PATCH.unpack(header)
        if offset + length > start:
            raise ValueError("the journal at its end points outside it")
        draft.patches.append((offset, journal.read(length)))
    return draft


def finish(file: BinaryIO) -> None:
    """Carry out the journal, if there is one. Doing so twice does no harm."""
    if (draft := pending(file)) is None:
        return
    for offset, patch in draft.patches:
        file.seek(offset)
        file.write(patch)
    _sync(file)
    file.truncate(draft.size)
