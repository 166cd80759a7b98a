"""Harwell-Boeing and Rutherford-Boeing files, which SciPy reads."""

import io
import itertools
import re

import scipy.io

from ndsparse._core.array import SparseArray
from ndsparse._interop import host
from ndsparse._interop.files import symmetry
from ndsparse._interop.files.text import Text

_MIRRORS = {"S": "symmetric", "Z": "skew-symmetric"}


def _for_scipy(counts: str, sizes: str, lines: list[str]) -> str:
    """SciPy takes no symmetry, pattern, right-hand sides, or reals as Fortran may write them."""
    _, *heights = map(int, counts.split())
    rest = iter(lines[1:] if any(heights[3:]) else lines)
    sections = (" ".join(itertools.islice(rest, n)) for n in heights[:3])
    respelt = (re.sub(r"(?<=\d)-", " -", re.sub("[DE] ?", "E", x)).split() for x in sections)
    # Fortran ignores whatever follows the last number of a section.
    columns, count = map(int, sizes.split()[2:4])
    pointers, rows, values = (
        x[:n] for x, n in zip(respelt, [columns + 1, count, count], strict=True)
    )
    field, values = ("R", ["1"] * len(rows)) if sizes[0] == "P" else (sizes[0], values)
    formats = "(1I9) (1I9) (1I9)" if field == "I" else "(1I9) (1I9) (1E9.1)"
    header = f"{'':80}\n{3:14}{1:14}{1:14}{1:14}\n{field}U{sizes[2:56]}{0:14}\n{formats}"
    return "\n".join([header, *map(" ".join, (pointers, rows, values))])


def read(text: Text) -> SparseArray:
    text.start = 1  # Past the title.
    content = "".join(text.blocks()).upper()
    try:
        counts, sizes, _, *lines = (x for x in content.split("\n") if x.strip())
        source = io.StringIO(_for_scipy(counts, sizes, lines))
        matrix = scipy.io.hb_read(source, spmatrix=False)
    except ValueError as error:
        raise ValueError(
            f"scipy.io.hb_read refuses it ({error}): look for its Matrix Market or MATLAB edition"
        ) from error
    columns = host.expand_pointers(matrix.indptr, matrix.shape[1], len(matrix.data))
    entries = host.Entries([matrix.indices, columns], matrix.data)
    if sizes[1] in _MIRRORS:
        entries = symmetry.mirrored(entries, _MIRRORS[sizes[1]], base=1)
    return host.from_entries(*entries, matrix.shape)
