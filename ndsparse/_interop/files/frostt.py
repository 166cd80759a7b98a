"""FROSTT: one line for each entry, with its 1-based indices and then its value.

The format has no header. We write the shape, count and dtype in a comment after the second entry,
since TACO takes the first line for an entry and reads only the start of the others.
"""

import re
from collections.abc import Sequence
from copy import copy
from typing import Any, BinaryIO

import jax.numpy as jnp
import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._core.validation import checked_cast
from ndsparse._interop import host
from ndsparse._interop.files.tables import Columns, read_table, warn_if_cut
from ndsparse._interop.files.text import Lines, is_number, words_of

_LINES_PER_WRITE = 2**12
_HEADER = re.compile(r"#\s*ndsparse\s+shape=([\d,]+)\s+entries=(\d+)\s+dtype=(\w+)")


def _widest(dtype: np.dtype) -> type:
    if jnp.issubdtype(dtype, jnp.floating):
        return np.float64
    return np.uint64 if dtype.kind == "u" else np.int64


def _own_header(lines: Lines) -> tuple[Any, Any, np.dtype]:
    """The shape, count and dtype, from a comment on the second line of entries or before it."""
    entries = 0
    for line in (ahead := copy(lines)):
        if header := _HEADER.search(line.lower()):
            return tuple(map(int, header[1].split(","))), int(header[2]), jnp.dtype(header[3])
        is_cut = " #" in line and "# ndsparse shape=".startswith(line[line.index("#") :])
        if is_cut or re.search(r"#\s*ndsparse\s+shape=", line.lower()):
            raise ahead.error("shape=, entries= and dtype=")
        if (entries := entries + any(map(is_number, words_of(line, "#")[:1]))) == 2:
            break
    return None, None, np.dtype(np.float64)


def _size_lines(lines: Lines, words: list[str]) -> tuple[Any, Any]:
    """The shape and count, if the file starts with its rank and count and then its sizes."""
    ahead = copy(lines)
    sizes, first_entry = ahead.next_words("#"), ahead.next_words("#")
    if len(words) > 2 or not all(map(str.isdecimal, words + sizes)) or int(words[0]) != len(sizes):
        return None, None
    # Two lines of two numbers may also be the entries of a vector.
    if len(words) == len(sizes) and len(first_entry) != len(sizes) + 1 and words[1] != "0":
        return None, None
    lines.next_words("#"), lines.next_words("#")
    return tuple(map(int, sizes)), int(words[1]) if len(words) == 2 else None


def read(lines: Lines, shape: Sequence[int] | None = None, index_base: int = 1) -> SparseArray:
    stated, count, dtype = _own_header(lines)
    words = lines.first_numbers("#")
    if stated is None and words:
        stated, count = _size_lines(lines, words)
    if stated is None and not words:
        raise ValueError("it holds no entries, so it is empty or incomplete")
    if stated is None and len(words) == 1:
        raise lines.error("the indices of an entry and its value, with spaces between them")
    shape = stated or shape
    ndim = len(words) - 1 if shape is None else len(shape)
    coords, numbers = read_table(lines, "#", Columns(ndim, _widest(dtype), 1))
    if index_base == 1 and (coords == 0).any():
        raise ValueError(
            "it holds index 0, but FROSTT counts from 1: if this file does not, pass index_base=0"
        )
    coords -= index_base
    if count is not None and count != len(numbers):
        raise ValueError(
            f"its header announces {count} entries, but {len(numbers)} follow: the file is "
            "incomplete, or was edited and should lose that header"
        )
    is_real, written = _widest(dtype) is np.float64, numbers[:, 0]
    values = checked_cast(written, dtype, may_underflow=True) if is_real else written.astype(dtype)
    if not is_real and (misfit := values != written).any():
        raise ValueError(f"value {numbers[misfit][0, 0]} does not fit the {dtype} of its header")
    shape = coords.max(1, initial=0) + 1 if shape is None else shape
    result = host.from_entries(coords, values, shape, base=index_base)
    warn_if_cut(lines, "#")
    return result


def write(file: BinaryIO, a: SparseArray, header: bool = True) -> None:
    if not a.ndim or a.dtype.kind == "c":
        raise ValueError(
            f"FROSTT holds real arrays with axes, not {a.dtype}{list(a.shape)}: use .npz"
        )
    host.require_zero_fill(a, "a FROSTT file")
    coords, values = host.entries_of(a)
    columns: Any = [*(column + 1 for column in coords), values.astype(_widest(a.dtype))]
    # Enough digits to give back the same bits.
    real = "%.17g" if a.dtype == np.float64 else "%.9g"
    formats = ["%d"] * a.ndim + [real if _widest(a.dtype) is np.float64 else "%d"]
    sizes = ",".join(map(str, a.shape))
    comment = f"# ndsparse shape={sizes} entries={len(values)} dtype={a.dtype}\n" if header else ""
    if len(values) < 2:
        file.write(comment.encode())
    # Several times quicker than numpy.savetxt, which formats NumPy scalars.
    line = " ".join(formats) + "\n"
    for start in range(0, len(values), _LINES_PER_WRITE):
        rows = zip(*(x[start : start + _LINES_PER_WRITE].tolist() for x in columns), strict=True)
        text = [line % row for row in rows]
        if start == 0 and len(text) > 1 and header:
            text[1] = f"{text[1].rstrip()} {comment}"
        file.write("".join(text).encode())
