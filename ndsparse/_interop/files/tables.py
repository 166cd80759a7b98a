"""Tables of numbers in text files.

Plain ones go through a native parser, and all others through `numpy.loadtxt`. `scipy.io.mmread` is
as quick as the former, but reads "1,5" as 1 and "1.5D2" as 1.5.
"""

import itertools
import os
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from ndsparse._interop.files.text import Lines, before_comment, separator_of
from ndsparse._kernels import native

_PIECE_BYTES = 2**21
# Older NumPy only warns when it cuts 1.5 to an integer.
_CUTS_FRACTIONS = np.lib.NumpyVersion(np.__version__) < "2.3.0"


class Columns(NamedTuple):
    """What each line holds: indices, and then values of one dtype."""

    n_indices: int
    dtype: Any
    n_values: int


def _parse_plain(content: bytes, start: int, columns: Columns) -> Any:
    """None unless the lines hold nothing but numbers as C spells them, and blanks."""
    if (extension := native.modules["cpu"].extension) is None or columns.dtype == np.uint64:
        return None
    n_floats = columns.n_values if columns.dtype == np.float64 else 0
    n_integers = columns.n_indices + columns.n_values - n_floats
    cuts = [start]
    while cuts[-1] < len(content) or len(cuts) == 1:
        cuts.append(content.find(b"\n", cuts[-1] + _PIECE_BYTES) + 1 or len(content))

    pieces = [
        np.frombuffer(content, np.uint8)[begin:end] for begin, end in itertools.pairwise(cuts)
    ]

    def count_lines(text: np.ndarray) -> int:
        return int(np.count_nonzero(text[:-1] == ord("\n"))) + 1

    def parse(text: np.ndarray, first: int, room: int) -> int:
        addresses = integers[:, first:].ctypes.data, floats[first:].ctypes.data
        sizes = len(text), n_integers, n_floats, room, len(floats)
        return extension.parse_table(text.ctypes.data, *sizes, *addresses)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        rooms = list(pool.map(count_lines, pieces))
        *firsts, total = itertools.accumulate(rooms, initial=0)
        integers, floats = np.empty((n_integers, total), np.int64), np.empty((total, n_floats))
        counts = list(pool.map(parse, pieces, firsts, rooms))
    if min(counts) < 0:
        return None
    if counts != rooms:  # Some lines were blank.
        used = np.concatenate(
            [first + np.arange(n) for first, n in zip(firsts, counts, strict=True)]
        )
        integers, floats = integers[:, used], floats[used]
    return integers[: columns.n_indices], floats if n_floats else integers[columns.n_indices :].T


def _load(rows: Iterator[str], index_dtype: Any, columns: Columns) -> tuple[np.ndarray, np.ndarray]:
    fields = [
        ("indices", index_dtype, (columns.n_indices,)),
        ("values", columns.dtype, (columns.n_values,)),
    ]
    dtypes = [index_dtype] * columns.n_indices + [columns.dtype] * columns.n_values
    whole = [i for i, dtype in enumerate(dtypes) if np.dtype(dtype).kind in "iu"]
    strict: Any = dict.fromkeys(whole, int) if _CUTS_FRACTIONS else None
    table = np.empty(0, fields)
    if first := next(rows, None):  # NumPy would warn of an empty table.
        rows = itertools.chain([first], rows)
        table = np.loadtxt(rows, fields, comments=None, converters=strict, ndmin=1)
    return table["indices"], table["values"]


def _are_whole(numbers: np.ndarray, least: int) -> np.ndarray:
    """For each row. Past 2^53 a float may have been rounded."""
    return ((numbers == np.rint(numbers)) & (numbers >= least) & (abs(numbers) < 2**53)).all(-1)


def _parse_any(lines: Lines, comments: str, columns: Columns) -> tuple[np.ndarray, np.ndarray]:
    separator = separator_of(before_comment(lines.current, comments))
    # Python's `int` would take 1_000.
    as_c_spells_it = str.maketrans(f'{separator}"dD_', "  ee?")
    cursor = lines

    def rows() -> Iterator[str]:
        nonlocal cursor
        (cursor := copy(lines)).rewind()
        cleaned = (before_comment(line, comments).translate(as_c_spells_it) for line in cursor)
        return filter(str.strip, cleaned)

    try:
        indices, values = _load(rows(), np.int64, columns)
        return indices.T, values
    except ValueError:
        kind = np.dtype(columns.dtype).kind
    # Whole numbers may be spelt 3.0 or 1e+05.
    expected = (
        f"numbers with spaces between them ({columns.n_indices} for the index, then "
        f"{columns.n_values} of type {np.dtype(columns.dtype)})"
    )
    try:
        indices, values = _load(rows(), np.float64, columns._replace(dtype=np.float64))
    except ValueError as error:
        raise cursor.error(expected) from error
    fits = _are_whole(indices, -(2**53)) & (
        kind == "f" or _are_whole(values, -(2**53) * (kind == "i"))
    )
    if not fits.all():
        next(itertools.islice(rows(), int(fits.argmin()), None))
        raise cursor.error(expected)
    return indices.astype(np.int64).T, values.astype(columns.dtype)


def read_table(lines: Lines, comments: str, columns: Columns) -> tuple[Any, np.ndarray]:
    """Indices `(n_indices, n)` as written and values `(n, n_values)`, from the current line on."""
    return _parse_plain(lines.content, lines.start, columns) or _parse_any(lines, comments, columns)


def warn_if_cut(lines: Lines, comments: str) -> None:
    """A file that stops inside its last number still parses, but to another number."""
    last = lines.content[-200:].splitlines(keepends=True)[-1].decode(errors="replace")
    if last.strip() and last[-1] not in "\r\n" and before_comment(last, comments) == last:
        warnings.warn(
            f"{lines.name} stops without a line end after {last.strip()!r}: if it was cut short, "
            "that value is wrong; if not, add a line end",
            stacklevel=5,
        )
