"""svmlight and LIBSVM: a line for each row, with its label and then `column:value` pairs."""

import itertools
import re
from typing import Any

import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._interop import host
from ndsparse._interop.files.text import Text, is_number

_EXPECTED = "a label and then pairs such as 3:0.5"


def _parse_row(line: str, base: int, width: float) -> tuple[str, list[int], list[float]]:
    """Its label, which may be a list or missing, and its columns and values."""
    words = [word for word in line.lower().split() if not word.startswith("qid:")]
    # A row without a label starts with a blank. XGBoost's label:weight does not.
    label = words.pop(0) if words and not (":" in words[0] and line[0].isspace()) else ""
    if label and not all(map(is_number, label.split(","))):
        raise ValueError(f"{label!r} is no label, or is XGBoost's label:weight")
    pairs = [word.split(":") for word in words]
    columns = [int(column) - base for column, _ in pairs]
    if columns and not 0 <= min(columns) <= max(columns) < width:
        remedy = "pass index_base=0 if they count from 0" if min(columns) < 0 else "check shape="
        raise ValueError(f"a column is out of range: {remedy}")
    return label, columns, [float(value) for _, value in pairs]


def read(text: Text, shape: Any, index_base: int | None = None, layer: str = "X") -> SparseArray:
    if layer not in ("X", "labels"):
        raise ValueError(f"it has the layers 'X' and 'labels', but no {layer!r}")
    # A title neither starts with a number nor holds a pair.
    starts = (place for place, line in text.lines() if re.search(r"^\W*\d|\s\d+:\S", line))
    if (start := next(starts, None)) is None:
        raise ValueError(f"no line of it holds {_EXPECTED}")
    text.start, rows = start, list[Any]()
    stated_base = 0 if text.search("column indices are zero-based") else 1
    base, body = stated_base if index_base is None else index_base, "".join(text.blocks())
    # Where rows have any number of labels, a lone blank is a row with no labels and no pairs.
    if re.search(r"\n(\d+,\d| \d+:)", f"\n{body[: 2**20]}"):
        rows += [("", [], [])] * text.head[:start].count(" ")
        body = re.sub(r"(?m)^ $", " qid:", body)
    width = shape[-1] if shape and layer == "X" else np.inf
    for number, line in enumerate(body.split("\n"), start + 1):
        try:
            if (line := line.partition("#")[0]).strip():
                rows.append(_parse_row(line, base if layer == "X" else 0, width))
        except ValueError as error:
            found = f"reads {line[:80]!r} ({error})"
            raise ValueError(f"line {number} should hold {_EXPECTED}, but {found}") from None
    labels, columns, values = zip(*rows, strict=True)
    if layer == "labels":
        if any("," in label or not label for label in labels):
            raise ValueError("its rows do not all have one label")
        return host.from_entries([np.arange(len(labels))], np.array(labels, float), [len(labels)])
    row = np.repeat(np.arange(len(rows)), list(map(len, columns)))
    column = np.fromiter(itertools.chain(*columns), np.int64)
    shape = shape or (len(rows), int(column.max(initial=-1)) + 1)
    data = np.fromiter(itertools.chain(*values), np.float64)
    return host.from_entries([row, column], data, shape).to_bcsr()
