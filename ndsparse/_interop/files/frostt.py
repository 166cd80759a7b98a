"""FROSTT: one line for each entry, with its 1-based indices and then its value.

The format has no header. We write the shape, count and dtype in a comment after the second entry,
since TACO takes the first line for an entry and reads only the start of the others.
"""

import itertools
from typing import Any, BinaryIO

import jax.numpy as jnp
import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._core.validation import checked_cast
from ndsparse._interop import host
from ndsparse._interop.files.layout import find_layout, layout_at
from ndsparse._interop.files.tables import read_table
from ndsparse._interop.files.text import Text, words_of

_LINES_PER_WRITE = 2**12
_HEADER = r"#\s*ndsparse\s+shape=(?:([\d,]+)\s+entries=(\d+)\s+dtype=(\w+))?"


def _widest(dtype: np.dtype) -> type:
    if jnp.issubdtype(dtype, jnp.floating):
        return np.float64
    return np.uint64 if dtype.kind == "u" else np.int64


def _read_header(text: Text) -> tuple[Any, Any, np.dtype]:
    """The shape, count and dtype, from our comment or from a line of rank and one of sizes."""
    find_layout(text)
    lines = dict(itertools.islice(text.lines(), 3))
    own = text.search(_HEADER, ahead=max(lines, default=len(text.head)) - text.start + 1)
    if own and own[1]:
        return tuple(map(int, own[1].split(","))), int(own[2]), jnp.dtype(own[3])
    _, mark, unended = text.head[-1].partition(" #")
    if own or (mark and " ndsparse shape=".startswith(unended)):
        raise ValueError("its comment should hold shape=, entries= and dtype=")
    if not lines:
        raise ValueError("it holds no entries, so it is empty or incomplete")
    first, sizes, entry = [*map(words_of, lines.values()), [], []][:3]
    has_sizes = (
        len(first) < 3 and all(map(str.isdecimal, first + sizes)) and int(first[0]) == len(sizes)
    )
    # Two lines of two numbers may also be the entries of a vector.
    if not has_sizes or (
        len(first) == len(sizes) and len(entry) != len(sizes) + 1 and first[1] != "0"
    ):
        return None, None, np.dtype(np.float64)
    text.start = [*lines][1] + 1
    return tuple(map(int, sizes)), int(first[1]) if first[1:] else None, np.dtype(np.float64)


def read(text: Text, shape: Any, index_base: int = 1) -> SparseArray:
    stated, count, dtype = _read_header(text)
    shape, layout, widest = stated or shape, layout_at(text), np.dtype(_widest(dtype)).name
    if (ndim := len(shape) if shape else layout.width - 1) < 1:
        text.next_words()
        raise text.error("the indices of an entry and its value, with spaces between them")
    cells = read_table(
        text.blocks(count), layout, ndim + 1, dict(enumerate(["int64"] * ndim + [widest]))
    )
    coords = cells.indices(range(ndim), index_base, shape, " (pass index_base=0 if they do not)")
    written = cells.numbers(ndim, widest)
    if count is not None and count != len(written):
        raise ValueError(
            f"its header announces {count} entries, but {len(written)} follow: the file is "
            "incomplete, or was edited and should lose that header"
        )
    values = checked_cast(written, dtype, may_underflow=True)
    return host.from_entries(coords, values, shape or [int(x.max()) + 1 for x in coords])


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
