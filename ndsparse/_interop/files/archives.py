"""Choosing and reading one file of a folder, or of a tar or zip archive."""

import re
import tarfile
import zipfile
from pathlib import Path, PurePath
from typing import Any

from ndsparse._core.array import SparseArray
from ndsparse._interop.files import edge_list
from ndsparse._interop.files.compression import require_plausible
from ndsparse._interop.files.formats import FORMATS, extensions, read_file

# What SuiteSparse, 10x and others put beside a matrix.
_COMPANION = re.compile(
    r"/([^/]+)/\1_(?!matrix)[^/]*\.(mtx|rb)[^/]*$"
    r"|/(\.|readme|licen[sc]e|[^/]*(barcodes|features|genes)\.tsv)[^/]*$",
    re.IGNORECASE,
)


def _choose(names: list[str], member: str | None) -> str:
    """SuiteSparse names the matrix after its folder, beside others such as right-hand sides."""
    if member is not None:
        if len(found := [x for x in names if f"/{x}".endswith(f"/{member}")]) != 1:
            raise ValueError(f"it has no single member {member!r}: choose from {names[:20]}")
        return found[0]
    own = [x for x in names if not _COMPANION.search(f"/{x}")]
    readable = [x for x in own if extensions(x)[0] in FORMATS or "/out." in f"/{x}"]
    matrices = [x for x in readable if FORMATS.get(extensions(x)[0]) is not edge_list]
    namesakes = [x for x in matrices if PurePath(x).stem == PurePath(x).parent.name]
    if not readable and any(PurePath(x).name in ("zarr.json", ".zgroup") for x in names):
        raise ValueError("it holds a Zarr store: name that folder, unpacked if need be")
    if len(found := namesakes or matrices or readable) != 1:
        raise ValueError(
            f"it holds no single matrix: pass one of {(found or names)[:20]} as member="
        )
    return found[0]


def file_in(folder: Path, member: str | None) -> Path:
    folder = folder.resolve()
    files = (x for x in folder.rglob("*") if x.is_file())
    names = sorted(x.relative_to(folder.parent).as_posix() for x in files)
    return folder.parent / _choose(names, member)


def read_path(path: Path, shape: Any, **options: Any) -> SparseArray:
    """Nothing is unpacked onto the disk."""
    with open(path, "rb") as file:
        if path.suffix.lower() == ".zip":
            archive: Any = zipfile.ZipFile(file)
            members = ((x.filename, x.file_size) for x in archive.infolist() if not x.is_dir())
            open_member = archive.open
        elif extensions(path)[0] in ("tar", "tgz"):
            archive = tarfile.open(fileobj=file)  # noqa: SIM115
            members = ((x.name, x.size) for x in archive if x.isfile())
            open_member = archive.extractfile
        else:
            return read_file(file, path, file, shape, **options)
        names, unpacked = [], 0
        for name, size in members:
            names.append(name)
            require_plausible(unpacked := unpacked + size, path.stat().st_size)
        name = _choose(names, options.pop("member", None))
        return read_file(open_member(name), name, file, shape, **options)
