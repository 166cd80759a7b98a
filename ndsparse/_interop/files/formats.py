"""Telling a file's format from its name and its first bytes, and reading an open file."""

import inspect
import io
from pathlib import PurePath
from typing import Any, BinaryIO

from ndsparse._core.array import SparseArray
from ndsparse._interop.files import (
    edge_list,
    frostt,
    harwell_boeing,
    hdf5,
    matlab,
    matrix_market,
    npz,
    parquet,
    svmlight,
)
from ndsparse._interop.files.compression import COMPRESSORS, require_plausible, through
from ndsparse._interop.files.text import Text

_TEXT_FORMATS = {
    **dict.fromkeys(["mtx", "mm"], matrix_market),
    "tns": frostt,
    **dict.fromkeys(["edges", "edgelist", "el", "txt", "csv", "tsv"], edge_list),
    **dict.fromkeys(["svmlight", "svm", "libsvm"], svmlight),
    **dict.fromkeys(["rb", "hb", "rua", "rra", "rsa", "rza", "psa", "pua", "pra"], harwell_boeing),
}
FORMATS = _TEXT_FORMATS | dict.fromkeys(["h5", "hdf5", "h5ad"], hdf5)
FORMATS |= {"npz": npz, "mat": matlab, "parquet": parquet, "pq": parquet}
_WAYS_IN = {
    "graphml gml gexf net": "read it with networkx, and give asarray its to_scipy_sparse_array",
    "graph metis gr": "read it with networkit, and give asarray its algebraic.adjacencyMatrix",
    "zarr": "a Zarr store is read from a folder, so unpack it first",
    "xlsx xls ods feather arrow json": "read it with pandas, and save it with to_parquet",
    "rds rda rdata": "save it from R with Matrix::writeMM",
    "npy pt pth pkl": "give asarray what numpy.load, torch.load or pickle.load returns",
    "cua csa cha rse pse": "look for its Matrix Market or MATLAB edition",
    "zst 7z rar": "unpack it first",
}
_WAY_IN = {kind: way for kinds, way in _WAYS_IN.items() for kind in kinds.split()}
_SIGNATURES = {b"\x1f\x8b": ".gz", b"BZh": ".bz2", b"\xfd7zXZ": ".xz"}
_SIGNATURES |= {b"\x89HDF": "h5", b"PAR1": "parquet", b"MATLAB 5": "mat"}


def extensions(path: Any) -> tuple[str, str]:
    """That of the format, without its dot, and that of the compression, if there is one."""
    name = PurePath(PurePath(path).name.lower())
    if name.suffix in COMPRESSORS:
        return PurePath(name.stem).suffix[1:], name.suffix
    return name.suffix[1:], ""


def kind_of(start: bytes, name: Any, kind: str | None) -> tuple[str, str]:
    """The format by the first bytes, `kind` or the name, and the compression by the first bytes."""
    signed = next((x for signature, x in _SIGNATURES.items() if start.startswith(signature)), "")
    if signed in FORMATS:
        return signed, ""
    return (kind or extensions(name)[0]).lower().lstrip("."), signed


def unknown_format(kind: str) -> ValueError:
    way = _WAY_IN.get(kind, "if it is one of them, pass that as kind=")
    return ValueError(f"{kind!r} is none of the formats .{', .'.join(FORMATS)}: {way}")


def _call(module: Any, source: Any, shape: Any, options: dict[str, Any]) -> SparseArray:
    accepted = inspect.signature(module.read).parameters
    if unused := [option for option in options if option not in accepted]:
        raise ValueError(f"its format has no use for {unused[0]}=")
    return module.read(source, **options, **({"shape": shape} if "shape" in accepted else {}))


def read_file(
    file: Any, name: Any, packed: BinaryIO, shape: Any, kind: str = "", **options: Any
) -> SparseArray:
    """`packed` is the file on disk: `file` itself, or the archive that holds it."""
    kind, signed = kind_of(start := file.peek(8), name, kind)
    if kind in FORMATS and kind not in _TEXT_FORMATS:
        if signed in COMPRESSORS:
            raise ValueError("only text is read while compressed: unpack it first")
        return _call(FORMATS[kind], file, shape, options)
    # Under any other name, only a first comment can tell the format.
    if kind not in FORMATS and b"%" not in start[:8] and (kind in _WAY_IN or not signed):
        raise unknown_format(kind)
    encoding, skipped = options.pop("encoding", "utf-8"), options.pop("skip_lines", 0)
    if skipped < 0:
        raise ValueError(f"skip_lines must not be negative, got {skipped}")
    # Numbers are ASCII, so a title or a column of text in another encoding does no harm.
    with through(signed, file, "rb") as raw, io.TextIOWrapper(raw, encoding, "replace") as reader:
        check = lambda: require_plausible(raw.tell(), packed.tell()) if packed.seekable() else None
        text = Text(reader, skipped, check)
        if text.search(matrix_market.BANNER, ahead=matrix_market.MOST_TITLES):
            kind = "mtx"
        elif kind not in FORMATS and text.search(edge_list.KONECT, ahead=2):
            kind = "edges"
        elif kind not in FORMATS:
            raise unknown_format(kind)
        result = _call(FORMATS[kind], text, shape, options)
    text.warn_if_cut(name)
    return result
