"""Matrix Market: coordinate and array files of matrices and vectors."""

import math
import types
from typing import Any, BinaryIO

import numpy as np
import scipy.io
import scipy.sparse

from ndsparse._core.array import SparseArray
from ndsparse._interop import host
from ndsparse._interop.files import symmetry
from ndsparse._interop.files.text import Lines

# The dtype of a value's numbers, and how many it has.
_FIELDS = {
    "real": (np.float64, 1),
    "double": (np.float64, 1),
    "complex": (np.float64, 2),
    "integer": (np.int64, 1),
    "unsigned-integer": (np.uint64, 1),
    "pattern": (np.float64, 0),
}
_BANNER = [
    ("%%matrixmarket",),
    ("matrix", "vector"),
    ("coordinate", "array"),
    tuple(_FIELDS),
    ("general", *symmetry.MIRRORS),
]


def _read_banner(lines: Lines) -> list[str]:
    words = next((line for line in lines if line.strip()), "").lower().split()
    if not words:
        raise ValueError("it is empty")
    if len(words) != len(_BANNER) or words[0] not in _BANNER[0]:
        raise lines.error("a banner such as '%%MatrixMarket matrix coordinate real general'")
    for word, choices in zip(words, _BANNER, strict=True):
        if word not in choices:
            raise lines.error(f"one of {', '.join(choices)} in place of {word!r}")
    if words[2:4] == ["array", "pattern"]:
        raise lines.error("a type of value, since an array file has no pattern")
    return words[2:]


def _read_sizes(lines: Lines, layout: str, structure: str) -> tuple[tuple[int, ...], int]:
    """The shape, and the number of entries to follow. Some writers call a vector a matrix."""
    words = lines.next_words("%")
    if not words:
        raise ValueError("it ends before the line with its sizes, so it is incomplete")
    ndim = len(words) - (layout == "coordinate")
    if ndim not in (1, 2) or not all(map(str.isdecimal, words)):
        raise lines.error("rows and columns" + (" and entries" if layout == "coordinate" else ""))
    lines.skip_current()
    shape = tuple(map(int, words[:ndim]))
    if structure != "general":
        symmetry.require_square(shape, structure)
    if layout == "coordinate":
        return shape, int(words[-1])
    if structure == "general":
        return shape, math.prod(shape)
    return shape, math.comb(shape[0] + (structure != "skew-symmetric"), 2)


def _array_entries(values: np.ndarray, shape: tuple[int, ...], structure: str) -> host.Entries:
    """Array files list columns from top to bottom; symmetric ones start at the diagonal."""
    kept = np.flatnonzero(values)
    if structure == "general":
        return host.Entries(np.unravel_index(kept, shape, order="F"), values[kept])
    columns, rows = np.triu_indices(shape[0], int(structure == "skew-symmetric"))
    return host.Entries([rows[kept], columns[kept]], values[kept])


def read(lines: Lines) -> SparseArray:
    layout, field, structure = _read_banner(lines)
    shape, count = _read_sizes(lines, layout, structure)
    coords, numbers = lines.table("%", len(shape) if layout == "coordinate" else 0, *_FIELDS[field])
    if len(numbers) != count:
        raise ValueError(
            f"its header announces {count} entries, but {len(numbers)} follow: the file is "
            "incomplete, or the header is wrong"
        )
    values: Any = np.ones(count) if field == "pattern" else np.ascontiguousarray(numbers).ravel()
    values = values.view(np.complex128) if field == "complex" else values
    entries = host.Entries(coords, values)
    if layout == "array":
        entries = _array_entries(values, shape, structure)
    if structure != "general":
        entries = symmetry.mirrored(entries, structure, base=1)
    result = host.from_entries(*entries, shape, base=1)
    lines.warn_if_cut("%")
    return result


def write(file: BinaryIO, a: SparseArray) -> None:
    if a.ndim != 2:
        raise ValueError(f"Matrix Market holds matrices, not shape {a.shape}: use .npz or .tns")
    host.require_zero_fill(a, "a Matrix Market file")
    coords, values = host.entries_of(a)
    if a.dtype.isbuiltin != 1 or a.dtype == np.float16:
        values = values.astype(np.float32)
    field = {"f": "real", "c": "complex"}.get(values.dtype.kind, "integer")
    if not len(values):
        # SciPy would call any empty matrix real.
        banner = f"%%MatrixMarket matrix coordinate {field} general"
        file.write(f"{banner}\n{a.shape[0]} {a.shape[1]} 0\n".encode())
        return
    matrix = scipy.sparse.coo_array((values, tuple(map(np.array, coords))), shape=a.shape)
    # SciPy seeks in any stream that has the method, and bz2 and xz streams then fail.
    scipy.io.mmwrite(types.SimpleNamespace(write=file.write), matrix, symmetry="general")
