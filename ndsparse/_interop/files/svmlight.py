"""svmlight and LIBSVM: a line for each row, with its label and then `column:value` pairs."""

import itertools
from collections.abc import Sequence

import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._interop import host
from ndsparse._interop.files.tables import warn_if_cut
from ndsparse._interop.files.text import Lines, before_comment, is_number

_EXPECTED = "a label and then pairs such as 3:0.5"


def _parse_row(text: str) -> tuple[str, list[int], list[float]]:
    """Its label, which may be a list or missing, and its columns and values."""
    words = [word for word in text.lower().split() if not word.startswith("qid:")]
    label = words.pop(0) if words and ":" not in words[0] else ""
    if label and not all(map(is_number, label.split(","))):
        raise ValueError(label)
    pairs = [word.split(":") for word in words]
    return label, [int(column) for column, _ in pairs], [float(value) for _, value in pairs]


def read(
    lines: Lines, shape: Sequence[int] | None = None, index_base: int = 1, layer: str = "X"
) -> SparseArray:
    if layer not in ("X", "labels"):
        raise ValueError(f"it has the layers 'X' and 'labels', but no {layer!r}")
    if not lines.first_numbers("#"):
        raise ValueError(f"no line of it holds {_EXPECTED}")
    lines.rewind()
    try:
        rows = [_parse_row(text) for line in lines if (text := before_comment(line, "#").strip())]
    except ValueError as error:
        raise lines.error(_EXPECTED) from error
    labels, columns, values = zip(*rows, strict=True)
    warn_if_cut(lines, "#")
    if layer == "labels":
        if any("," in label or not label for label in labels):
            raise ValueError("its rows do not all have one label")
        return host.from_entries([np.arange(len(labels))], np.array(labels, float), [len(labels)])
    row = np.repeat(np.arange(len(rows)), list(map(len, columns)))
    column = np.fromiter(itertools.chain(*columns), np.int64) - index_base
    if index_base == 1 and (column == -1).any():
        raise ValueError(
            "it holds column 0, but svmlight counts from 1: pass index_base=0 for this file"
        )
    shape = shape or (len(rows), int(column.max(initial=-1)) + 1)
    data = np.fromiter(itertools.chain(*values), np.float64)
    return host.from_entries([row, column], data, shape, base=index_base).to_bcsr()
