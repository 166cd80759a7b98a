"""Putting a file or a folder in the place of another, so that a kill leaves one of the two."""

import contextlib
import ctypes
import hashlib
import os
import shutil
import sys
import tempfile
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO

_LOCK, _SET_ASIDE = "lock", "old"


def lock(file: IO[Any], *, wait: bool) -> None:
    """Keep others out until `file` is closed, if its file system has locks."""
    if sys.platform == "win32":
        return
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError as error:
        raise BlockingIOError(error.errno, "it is open elsewhere: close it first") from None
    except OSError:
        return


def _folder_for(target: Path) -> Path:
    # The name itself may be too long to add to.
    digest = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]
    return target.with_name(f".ndsparse-{digest}.partial")


def has_set_aside(target: Path) -> bool:
    """Whether a save stands, or was killed, between the two renames of `swap_in`."""
    return bool(target.name) and (_folder_for(target) / _SET_ASIDE).exists()


def _tidy(folder: Path, target: Path) -> None:
    for old in folder.glob(f"{_SET_ASIDE}/*"):
        place = target / urllib.parse.unquote(old.name).lstrip("/")
        if not place.exists():
            old.rename(place)
    for leftover in folder.iterdir():
        if leftover.name != _LOCK:
            shutil.rmtree(leftover)


def _locked(folder: Path) -> BinaryIO:
    while True:
        folder.mkdir(exist_ok=True)
        # The save before this one removes the lock, and the folder, as it ends.
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as stack:
            file = stack.enter_context(open(folder / _LOCK, "ab"))
            lock(file, wait=True)
            if os.path.samestat(os.fstat(file.fileno()), os.stat(folder / _LOCK)):
                stack.pop_all()
                return file


@contextlib.contextmanager
def workspace(target: Path) -> Iterator[Path]:
    """An empty folder beside `target`, for one save at a time. It clears up after a killed one."""
    folder = _folder_for(target)
    with _locked(folder):
        try:
            _tidy(folder, target)
            yield Path(tempfile.mkdtemp(dir=folder))
        finally:
            _tidy(folder, target)
            with contextlib.suppress(OSError):
                (folder / _LOCK).unlink()
                folder.rmdir()


@contextlib.contextmanager
def new_file(target: Path, scratch: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `target` once it is complete and on disk."""
    with open(scratch / "new", "x+b") as file:
        if target.exists():
            shutil.copymode(target, file.name)
        yield file
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, target)


def _exchange(one: Path, other: Path) -> bool:
    """Swap two folders in one step, which Python has no call for. False if the system cannot."""
    if sys.platform == "win32":
        return False
    system, names = ctypes.CDLL(None), (os.fsencode(one), os.fsencode(other))
    here, swap = -100, 2  # AT_FDCWD, and both RENAME_EXCHANGE and RENAME_SWAP
    if hasattr(system, "renameat2"):
        return system.renameat2(here, names[0], here, names[1], swap) == 0
    return hasattr(system, "renamex_np") and system.renamex_np(*names, swap) == 0


def swap_in(new: Path, target: Path, inner: str) -> None:
    """Move the folder `new`, which lies in the workspace of `target`, to `target / inner`."""
    for path in new.rglob("*"):
        if path.is_file():
            with open(path, "r+b") as file:
                os.fsync(file.fileno())
    if (place := target / inner).exists():
        shutil.copymode(place, new)
        if _exchange(new, place):
            return
        (aside := _folder_for(target) / _SET_ASIDE).mkdir()
        place.rename(aside / urllib.parse.quote(f"/{inner}", safe=""))
    new.rename(place)
