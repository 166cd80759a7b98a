"""Matrix Market: coordinate and array files of matrices and vectors."""

import math
import re
import types
from typing import Any, BinaryIO

import numpy as np
import scipy.io
import scipy.sparse

from ndsparse._core.array import SparseArray
from ndsparse._interop import host
from ndsparse._interop.files import symmetry
from ndsparse._interop.files.tables import Columns, read_table, warn_if_cut
from ndsparse._interop.files.text import SEPARATORS, Lines, is_number

# The dtype of a value's numbers, and how many it has.
_FIELDS = {
    "real": (np.float64, 1),
    "double": (np.float64, 1),
    "complex": (np.float64, 2),
    "integer": (np.int64, 1),
    "unsigned-integer": (np.uint64, 1),
    "pattern": (np.float64, 0),
}
# Other writers' words for those.
_SYNONYMS = {
    "float": "real", "single": "real", "int": "integer", "long": "integer", "binary": "pattern",
    "sparse": "coordinate", "dense": "array", "unsymmetric": "general", "asymmetric": "general",
    "skew": "skew-symmetric", "skew_symmetric": "skew-symmetric",
}  # fmt: skip
_BANNER = [
    ("matrix", "vector"),
    ("coordinate", "array"),
    tuple(_FIELDS),
    ("general", *symmetry.MIRRORS),
]
_UNSIGNED_NOTE = "ndsparse unsigned"


def _read_banner(lines: Lines) -> list[str]:
    """Titles may come before it, and remarks after its five words."""
    expected = "a banner such as '%%MatrixMarket matrix coordinate real general'"
    for line in lines:
        words = re.sub(f'[{SEPARATORS}"]', " ", line).lower().split()
        if banner := re.match(r"%+ ?matrixmarket (.*)", " ".join(words)):
            break
        if words and is_number(words[0]):
            raise lines.error(expected)
    else:
        raise lines.error(expected) if lines.content.strip() else ValueError("it is empty")
    words = [_SYNONYMS.get(word, word) for word in banner[1].split()[: len(_BANNER)]]
    if len(words) != len(_BANNER):
        raise lines.error(expected)
    for word, choices in zip(words, _BANNER, strict=True):
        if word not in choices:
            raise lines.error(f"one of {', '.join(choices)} in place of {word!r}")
    if words[1:3] == ["array", "pattern"]:
        raise lines.error("a type of value, since an array file has no pattern")
    return words[1:]


def _read_sizes(lines: Lines, layout: str, structure: str) -> tuple[tuple[int, ...], int]:
    """The shape, and the number of entries to follow. Some writers call a vector a matrix."""
    words = lines.next_words("%")
    if not words:
        raise ValueError("it ends before the line with its sizes, so it is incomplete")
    ndim = len(words) - (layout == "coordinate")
    if ndim not in (1, 2) or not all(map(str.isdecimal, words)):
        raise lines.error("rows and columns" + (" and entries" if layout == "coordinate" else ""))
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
    if field == "integer" and _UNSIGNED_NOTE.encode() in lines.content[: lines.start]:
        field = "unsigned-integer"
    lines.next_words("%")
    columns = Columns(len(shape) if layout == "coordinate" else 0, *_FIELDS[field])
    coords, numbers = read_table(lines, "%", columns)
    coords -= 1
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
    warn_if_cut(lines, "%")
    return result


def write(file: BinaryIO, a: SparseArray) -> None:
    if a.ndim != 2:
        raise ValueError(f"Matrix Market holds matrices, not shape {a.shape}: use .npz or .tns")
    host.require_zero_fill(a, "a Matrix Market file")
    coords, values = host.entries_of(a)
    if not host.is_builtin(a.dtype) or a.dtype == np.float16:
        values = values.astype(np.float32)
    field = {"f": "real", "c": "complex"}.get(values.dtype.kind, "integer")
    # Most readers know no unsigned field, so a comment tells ours.
    is_unsigned = values.dtype.kind == "u" and values.max(initial=0) < 2**63
    values, comment = (values.astype(np.int64), _UNSIGNED_NOTE) if is_unsigned else (values, None)
    if not len(values):
        # SciPy would call any empty matrix real.
        banner = f"%%MatrixMarket matrix coordinate {field} general"
        file.write(f"{banner}\n{a.shape[0]} {a.shape[1]} 0\n".encode())
        return
    matrix = scipy.sparse.coo_array((values, tuple(map(np.array, coords))), shape=a.shape)
    # SciPy seeks in any stream that has the method, and bz2 and xz streams then fail.
    scipy.io.mmwrite(types.SimpleNamespace(write=file.write), matrix, comment, symmetry="general")
