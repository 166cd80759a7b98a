"""The rows of a table in a text file, which pyarrow splits into cells and converts."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from ndsparse._interop.files.cells import Cells
from ndsparse._interop.files.layout import Layout


def _squeezed(block: bytes) -> memoryview:
    """With one space between the words of a line and none round them, as pyarrow needs."""
    codes = np.frombuffer(b"\n" + block.replace(b"\t", b" "), np.uint8)
    is_gap = codes <= ord(" ")
    if (is_gap[1:] & is_gap[:-1]).any() or codes[-1] == ord(" "):
        codes = codes.compress((codes != ord(" ")) | np.append(~is_gap[1:], False))
        is_indent = (codes[1:] == ord(" ")) & (codes[:-1] == ord("\n"))
        return codes[1:].compress(~is_indent).data if is_indent.any() else codes[1:].data
    return codes[1:].data


def _parse(body: Any, layout: Layout, width: int, dtypes: dict[int, Any], **options: Any) -> Any:
    from pyarrow import csv, py_buffer

    types = {str(column): dtype for column, dtype in dtypes.items()}
    return csv.read_csv(
        py_buffer(body),
        csv.ReadOptions(column_names=list(map(str, range(width))), use_threads=not options),
        csv.ParseOptions(delimiter=layout.separator[0], newlines_in_values=b'"' in body, **options),
        csv.ConvertOptions(column_types=types, include_columns=[*types], null_values=[]),
    )


def _as_text(body: Any, layout: Layout, width: int) -> tuple[Any, np.ndarray]:
    """The rows that are not empty, and the line on which each starts."""
    import pyarrow.compute as pc

    body, ragged = re.sub(rb"\n[ \t,;|]+(?=\n)", b"\n", body), []

    def stop(row: Any) -> str:
        ragged.append(row)
        return "error"

    try:
        options = {"ignore_empty_lines": False, "invalid_row_handler": stop}
        table = _parse(body, layout, width, dict.fromkeys(range(width), "string"), **options)
    except ValueError:
        for _, found, _, row in ragged:
            above = body[: (b"\n" + body).find(f"\n{row}\n".encode())].count(b"\n")
            raise ValueError(
                f"line {layout.first_line + above} should hold {width} cells, but has "
                f"{'missing' if found < width else 'extra'} ones: {row[:80]!r}"
            ) from None
        raise
    heights = 1 + sum(pc.count_substring(x, "\n").to_numpy() for x in table.columns)
    is_used = sum(pc.binary_length(x).to_numpy() for x in table.columns) > 0
    return table.filter(is_used), (layout.first_line + np.cumsum(heights) - heights)[is_used]


def _require_closed_quotes(body: Any, layout: Layout) -> None:
    """pyarrow lets a quote that is never closed swallow the rows after it."""
    ends = rf"{layout.separator[0]}\n"
    for cell in re.finditer(rf'"(?<![^{ends}]")(?:[^"]|"")*+(" *(?=[{ends}]))?'.encode(), body):
        if not cell[1] and b"\n" in cell[0]:
            line = layout.first_line + body.count(b"\n", 0, cell.start())
            raise ValueError(f"line {line} opens a quote that is never closed")


def read_table(blocks: Iterable[str], layout: Layout, width: int, dtypes: dict[int, Any]) -> Cells:
    """The columns at the keys of `dtypes`, from rows that all have `width` cells."""
    body, separator = bytearray(), layout.separator[0]
    for block in blocks:
        rows = (block.replace("::", ":") if separator == ":" else block).encode()
        body += _squeezed(rows) if separator == " " else rows
    body += b"\n"
    if re.search(rb'(?i)\n"?(grand )?(total|sum)s?\b.*\s*\Z', body[-1000:]):
        line = layout.first_line + body.rstrip().count(b"\n")
        raise ValueError(f"line {line} looks like a total of the others, and no entry: delete it")
    if padding := separator * (len(layout.first_row) - width):
        body = body.replace(f"{padding}\n".encode(), b"\n")
    try:
        table = _parse(body, layout, width, dtypes)
        columns = dict(zip(dtypes, table.columns, strict=True))
    except ValueError:  # Some cell is oddly spelt, or wrong.
        _require_closed_quotes(body, layout)
        table = _as_text(body, layout, width)[0]
        columns = dict(enumerate(table.columns))
    else:
        if b'"' in body and len(table) <= body.rstrip().count(b"\n"):
            _require_closed_quotes(body, layout)

    def error(row: int, fault: str) -> ValueError:
        table, lines = _as_text(body, layout, width)
        found = separator.join(column[row].as_py() for column in table.columns)
        return ValueError(f"line {lines[row]} {fault}: {found[:80]!r}")

    return Cells(columns, error)
