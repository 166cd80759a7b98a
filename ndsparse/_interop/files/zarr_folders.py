"""Opening Zarr stores on a file system, and changing them so that a kill leaves them whole."""

import contextlib
import errno
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from ndsparse._interop.files import groups, replacing
from ndsparse._interop.optional import import_optional


def _zarr() -> Any:
    return import_optional("zarr", "zarr", "Zarr")


def _format_of(folder: Path) -> int | None:
    if os.path.isfile(folder / "zarr.json"):
        return 3
    return 2 if any(os.path.isfile(folder / x) for x in (".zgroup", ".zarray")) else None


def is_store(path: Path) -> bool:
    return _format_of(path) is not None


def is_group(path: Path) -> bool:
    if _format_of(path) == 3:
        return json.loads((path / "zarr.json").read_bytes()).get("node_type") == "group"
    return os.path.isfile(path / ".zgroup")


def root_of(path: Path) -> Path | None:
    """The outermost folder of the store that `path` is, or lies in, or will."""
    root = None
    for folder in (path, *path.parents):
        if is_store(folder) or (folder.suffix.lower() == ".zarr" and not folder.exists()):
            root = folder
        elif folder.exists():
            break
    return root


needs_repair = replacing.has_set_aside


def repair(path: Path) -> None:
    """Entering the workspace has done it."""


def _open(folder: Path, mode: str) -> Any:
    if (format := _format_of(folder)) is None:
        if not folder.exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(folder))
        raise ValueError("it is no Zarr store: that is a folder with a zarr.json or a .zgroup")
    # Consolidated metadata may be out of date.
    store = _zarr().storage.LocalStore(folder, read_only=mode == "r")
    try:
        return _zarr().open_group(store, mode=mode, zarr_format=format, use_consolidated=False)
    except (ValueError, OSError):
        if is_group(folder):
            raise
        raise ValueError("it is one dense array: dask.array.from_zarr reads that") from None


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Any]:
    yield _open(path, "r")


def _is_consolidated(folder: Path) -> bool:
    if _format_of(folder) == 3:
        return bool(json.loads((folder / "zarr.json").read_bytes()).get("consolidated_metadata"))
    return (folder / ".zmetadata").exists()


def _consolidate(folder: Path) -> None:
    with warnings.catch_warnings():
        # That format 3 does not specify it, and of files that are no nodes.
        warnings.simplefilter("ignore", UserWarning)
        _zarr().consolidate_metadata(_zarr().storage.LocalStore(folder))


def _unconsolidate(folder: Path) -> None:
    if _format_of(folder) == 3:
        _open(folder, "r+").update_attributes({})
    else:
        (folder / ".zmetadata").unlink(missing_ok=True)


def _consolidated_above(path: Path, name: str) -> list[Path]:
    return [path / x for x in PurePosixPath(name).parents if _is_consolidated(path / x)]


@contextlib.contextmanager
def growing(path: Path, name: str) -> Iterator[Any]:
    """The group `name`. Zarr replaces each file in one step, and the attributes come last."""
    folder = path / name
    # Other readers take the lengths of the datasets for granted. This shows them the old ones
    # until the attributes are written, which drops it again.
    if not _is_consolidated(folder):
        _consolidate(folder)
    yield _open(folder, "r+")
    (folder / ".zmetadata").unlink(missing_ok=True)
    for above in _consolidated_above(path, name):
        _consolidate(above)


@contextlib.contextmanager
def replacement(path: Path, name: str, scratch: Path) -> Iterator[Any]:
    """An empty group that takes the place of `name` at the end."""
    parts = PurePosixPath(name).parts
    # All that is new moves in at once, from the first group that is missing.
    depth = next(
        (i for i in range(len(parts)) if not is_store(path.joinpath(*parts[:i]))), len(parts)
    )
    top, rest = "/".join(parts[:depth]), "/".join(parts[depth:])
    format = (_format_of(path) if top else None) or 3
    store = _zarr().storage.LocalStore(scratch / "new")
    new = _zarr().create_group(store, zarr_format=format, attributes=groups.MAPPING if rest else {})
    yield groups.with_parents(new, rest)
    # A summary of the old array must never be read with the chunks of the new.
    summaries = _consolidated_above(path, top)
    for above in summaries:
        _unconsolidate(above)
    replacing.swap_in(scratch / "new", path, top)
    for above in summaries:
        _consolidate(above)
