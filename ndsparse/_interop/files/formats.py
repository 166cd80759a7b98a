"""Telling a file's format from its name, and reading an open file of any format."""

import bz2
import contextlib
import gzip
import inspect
import lzma
import tarfile
from pathlib import PurePath
from typing import Any, BinaryIO

from ndsparse._core.array import SparseArray
from ndsparse._interop.files import edge_list, frostt, hdf5, matrix_market, npz, svmlight
from ndsparse._interop.files.text import Lines

_TEXT_FORMATS = {
    **dict.fromkeys(["mtx", "mm"], matrix_market),
    "tns": frostt,
    **dict.fromkeys(["edges", "edgelist", "el", "txt", "csv", "tsv"], edge_list),
    **dict.fromkeys(["svmlight", "svm", "libsvm"], svmlight),
}
_FORMATS = _TEXT_FORMATS | {"npz": npz} | dict.fromkeys(["h5", "hdf5", "h5ad"], hdf5)
_COMPRESSORS: dict[str, Any] = {
    # Without the file's name, which is a temporary one while it is written.
    ".gz": lambda file, mode: gzip.GzipFile("", mode, 6, file),
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_ARCHIVES = (".tar", ".tgz", *(f".tar{suffix}" for suffix in _COMPRESSORS))


def is_archive(path: Any) -> bool:
    return PurePath(path).name.lower().endswith(_ARCHIVES)


def _extensions(path: Any) -> tuple[str, str]:
    """That of the format, without its dot, and that of the compression, if there is one."""
    name = PurePath(PurePath(path).name.lower())
    if name.suffix in _COMPRESSORS:
        return PurePath(name.stem).suffix[1:], name.suffix
    return name.suffix[1:], ""


def format_of(path: Any, kind: str | None = None) -> tuple[Any, Any]:
    """The module for the format, and what wraps an open file to undo or apply its compression."""
    extension, compression = _extensions(path)
    if (kind := (kind or extension).lower()) not in (_TEXT_FORMATS if compression else _FORMATS):
        raise ValueError(
            f"cannot tell the format of {path}: its name must end in one of "
            f".{', .'.join(_FORMATS)}, and a text format may add one of {', '.join(_COMPRESSORS)}; "
            "load also takes kind="
        )
    as_it_is = lambda file, _: contextlib.nullcontext(file)
    return _FORMATS[kind], _COMPRESSORS.get(compression, as_it_is)


def read_file(
    file: BinaryIO, name: Any, kind: str | None, shape: Any, options: dict[str, Any]
) -> SparseArray:
    module, decompress = format_of(name, kind)
    accepted = inspect.signature(module.read).parameters
    if unused := [option for option in options if option not in accepted]:
        raise ValueError(f"its format has no use for {unused[0]}=")
    with decompress(file, "rb") as stream:
        source = Lines(stream.read(), name) if module in _TEXT_FORMATS.values() else stream
        return module.read(source, **options, **({"shape": shape} if "shape" in accepted else {}))


def _main_member(names: list[str]) -> str:
    """SuiteSparse names the matrix after its folder, beside others such as right-hand sides."""
    readable = [
        x for x in names if _extensions(x)[0] in _FORMATS and not PurePath(x).name.startswith(".")
    ]
    matrices = [
        x for x in readable if _extensions(x)[0] in ("mtx", "mm", "tns", "h5", "h5ad", "npz")
    ]
    namesakes = [x for x in matrices if PurePath(x).stem == PurePath(x).parent.name]
    if len(candidates := namesakes or matrices or readable) != 1:
        raise ValueError(
            f"it holds no single matrix: pass one of {(candidates or names)[:20]} as member="
        )
    return candidates[0]


def read_archive(file: BinaryIO, member: str | None, *arguments: Any) -> SparseArray:
    """One member of a tar archive, in memory. `arguments` are the last ones of `read_file`."""
    with tarfile.open(fileobj=file) as archive:
        files = {info.name: info for info in archive if info.isfile()}
        chosen = (
            [_main_member([*files])]
            if member is None
            else [x for x in files if f"/{x}".endswith(f"/{member}")]
        )
        if len(chosen) != 1:
            raise ValueError(f"it has no single member {member!r}: choose from {[*files][:20]}")
        stream: Any = archive.extractfile(files[chosen[0]])
        return read_file(stream, chosen[0], *arguments)
