"""FROSTT: one line for each entry, with its 1-based indices and then its value.

The format has no header. We write the shape, count and dtype in a comment, which others skip.
"""

import re
from collections.abc import Sequence
from typing import Any, BinaryIO

import jax.numpy as jnp
import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._interop import host
from ndsparse._interop.files.text import Lines

_LINES_PER_WRITE = 2**12
_HEADER = re.compile(r"#\s*ndsparse\s+shape=([\d,]+)\s+entries=(\d+)\s+dtype=(\w+)")


def _widest(dtype: np.dtype) -> type:
    if jnp.issubdtype(dtype, jnp.floating):
        return np.float64
    return np.uint64 if dtype.kind == "u" else np.int64


def read(lines: Lines, shape: Sequence[int] | None) -> SparseArray:
    count, dtype, words = None, np.dtype(np.float64), []
    for line in lines:
        if words := line.partition("#")[0].split():
            break
        if header := _HEADER.match(line.strip().lower()):
            shape = tuple(map(int, header[1].split(",")))
            count, dtype = int(header[2]), jnp.dtype(header[3])
        elif re.match(r"#\s*ndsparse\s+shape=", line.strip().lower()):
            raise lines.error("shape=, entries= and dtype=")
    if count is None and not words:
        raise ValueError("it holds no entries, so it is empty or incomplete")
    if len(words) == 1:
        raise lines.error("the indices of an entry and its value, with spaces between them")
    ndim = len(words) - 1 if shape is None else len(shape)
    coords, numbers = lines.table("#", ndim, _widest(dtype), 1)
    if count is not None and count != len(numbers):
        raise ValueError(
            f"its header announces {count} entries, but {len(numbers)} follow: the file is "
            "incomplete, or was edited and should lose its '# ndsparse' line"
        )
    values = numbers[:, 0].astype(dtype)
    if _widest(dtype) is not np.float64 and (misfit := values != numbers[:, 0]).any():
        raise ValueError(f"value {numbers[misfit][0, 0]} does not fit the {dtype} of its header")
    shape = coords.max(1, initial=0) + 1 if shape is None else shape
    result = host.from_entries(coords, values, shape, base=1)
    lines.warn_if_cut("#")
    return result


def write(file: BinaryIO, a: SparseArray) -> None:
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
    header = f"ndsparse shape={','.join(map(str, a.shape))} entries={len(values)} dtype={a.dtype}"
    file.write(f"# {header}\n".encode())
    # Several times quicker than numpy.savetxt, which formats NumPy scalars.
    line = " ".join(formats) + "\n"
    for start in range(0, len(values), _LINES_PER_WRITE):
        rows = zip(*(x[start : start + _LINES_PER_WRITE].tolist() for x in columns), strict=True)
        file.write("".join(line % row for row in rows).encode())
