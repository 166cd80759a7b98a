"""Matrix Market: coordinate and array files of matrices and vectors."""

import itertools
import math
import types
from typing import BinaryIO

import numpy as np
import scipy.io
import scipy.sparse

from ndsparse._core.array import SparseArray
from ndsparse._interop import host
from ndsparse._interop.files import symmetry
from ndsparse._interop.files.layout import layout_at
from ndsparse._interop.files.tables import read_table
from ndsparse._interop.files.text import Text, words_of

BANNER = r'^[ \t"]*%+[ ,;]?matrix ?market[ \t,;|"]+(?:matrix|vector).*'
MOST_TITLES = 100

# The dtype of a value's numbers, and how many it has.
_FIELDS = {
    "real": ("float64", 1),
    "double": ("float64", 1),
    "complex": ("float64", 2),
    "integer": ("int64", 1),
    "unsigned-integer": ("uint64", 1),
    "pattern": ("float64", 0),
}
# Other writers' words for those.
_SYNONYMS = {
    "float": "real", "single": "real", "int": "integer", "long": "integer", "binary": "pattern",
    "sparse": "coordinate", "dense": "array", "unsymmetric": "general", "asymmetric": "general",
    "skew": "skew-symmetric", "skew_symmetric": "skew-symmetric",
}  # fmt: skip
_CHOICES = [
    ("matrix", "vector"),
    ("coordinate", "array"),
    tuple(_FIELDS),
    ("general", *symmetry.MIRRORS),
]
_UNSIGNED_NOTE = "ndsparse unsigned"


def _read_banner(text: Text) -> list[str]:
    """Titles may come before it, and remarks after its five words."""
    if not (banner := text.search(BANNER, ahead=MOST_TITLES)):
        raise ValueError(
            "it lacks a banner such as '%%MatrixMarket matrix coordinate real general'"
        )
    text.start = banner.string.count("\n", 0, banner.start()) + 1
    words = [_SYNONYMS.get(x, x) for x in words_of(banner[0].partition("market")[2])][:4]
    for word, choices in itertools.zip_longest(words, _CHOICES, fillvalue=""):
        if word not in choices:
            raise text.error(f"one of {', '.join(choices)} in place of {word!r}")
    if words[1:3] == ["array", "pattern"]:
        raise text.error("a type of value, since an array file has no pattern")
    return words[1:]


def _read_sizes(text: Text, layout: str, structure: str) -> tuple[tuple[int, ...], int]:
    """The shape, and the number of entries to follow. Some writers call a vector a matrix."""
    words = text.next_words()
    if not words:
        raise ValueError("it ends before the line with its sizes, so it is incomplete")
    ndim = len(words) - (layout == "coordinate")
    if ndim not in (1, 2) or not all(map(str.isdecimal, words)):
        raise text.error("rows and columns" + (" and entries" if layout == "coordinate" else ""))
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


def read(text: Text) -> SparseArray:
    layout, field, structure = _read_banner(text)
    shape, count = _read_sizes(text, layout, structure)
    dtype, parts = _FIELDS[
        "unsigned-integer" if field == "integer" and text.search(_UNSIGNED_NOTE) else field
    ]
    ndim = len(shape) if layout == "coordinate" else 0
    dtypes = dict(enumerate(["int64"] * ndim + [dtype] * parts))
    cells = read_table(text.blocks(count), layout_at(text), len(dtypes), dtypes)
    coords = cells.indices(range(ndim), 1, shape)
    numbers = [cells.numbers(ndim + i, dtype) for i in range(parts)] or [np.ones(len(coords[0]))]
    if len(numbers[0]) != count:
        raise ValueError(
            f"its header announces {count} entries, but {len(numbers[0])} follow: the file is "
            "incomplete, or the header is wrong"
        )
    values = np.stack(numbers, 1).view(np.complex128).ravel() if parts == 2 else numbers[0]
    entries = host.Entries(coords, values)
    if layout == "array":
        entries = _array_entries(values, shape, structure)
    if structure != "general":
        entries = symmetry.mirrored(entries, structure, base=1)
    return host.from_entries(*entries, shape)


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
