"""Finding the separator, the header and the first row of a table in a text file."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ndsparse._interop.files.text import NUMBER, Text, is_number

_SEPARATORS = ("\t", ";", ",", "|", "::", " ")
_SAMPLE = 50
_MISSING = ("na", "n/a", "#n/a", "null", "none")


class Layout(NamedTuple):
    """`width` leaves out the empty cells with which a spreadsheet pads every row."""

    separator: str
    names: list[str]
    first_row: list[str]
    first_line: int
    width: int


def _separator_of(lines: list[str]) -> str:
    """The one that sets two numbers apart in most lines."""

    def merit(separator: str) -> tuple[int, bool]:
        cut = r"\s" if separator == " " else re.escape(separator)
        cell = re.compile(rf'(?:^|{cut}) ?"?{NUMBER}[ "]*(?={cut}|$)')
        fitting = lines
        if separator == " " and any("\t" in line for line in lines):
            # Blanks in a title, or in a text between tabs, are no reason to prefer them.
            fitting = [line for line in lines if re.match(rf"\s*{NUMBER}\s+{NUMBER}", line)]
        counts = [len(cell.findall(re.sub(" +", " ", line[:1000]))) for line in fitting]
        return sum(min(count, 2) for count in counts), any(separator in line for line in lines)

    separator = max(_SEPARATORS, key=merit)
    return " " if separator == "\t" and _only_align(lines) else separator


def _only_align(lines: list[str]) -> bool:
    """Tabs do so if rows differ in how many they have, or if they stand where nodes must."""
    rows = [line for line in lines if re.fullmatch(r"[-+.\deE \t]+", line)]
    has_header = any("\t" in line for line in lines if line not in rows)
    lack_nodes = all(re.match(r" *(\d+ *\t *)?\t", row) for row in rows)
    return len({row.count("\t") for row in rows}) > 1 or (lack_nodes and not has_header)


def _cells(line: str, separator: str) -> list[str]:
    import pyarrow.csv

    line = " ".join(line.split()) if separator == " " else line.replace("::", ":")
    options = pyarrow.csv.ParseOptions(delimiter=separator[0])
    try:
        table = pyarrow.csv.read_csv(pyarrow.py_buffer(f"{line}\n".encode()), parse_options=options)
    except ValueError:  # A quote is still open.
        return [line[:80]]
    return [cell.strip(' \t"') for cell in table.column_names]


def n_used(cells: Sequence[str]) -> int:
    return max((i + 1 for i, cell in enumerate(cells) if cell), default=0)


def layout_at(text: Text, separator: str = "", names: Sequence[str] = ()) -> Layout:
    """That of the table whose first row comes next, to which `text` moves."""
    sample = dict(itertools.islice(text.lines(), _SAMPLE))
    separator = separator or _separator_of([*sample.values()])
    text.start = min(sample, default=text.start)
    line = sample.get(text.start, "")
    for following in text.head[text.start + 1 : text.start + _SAMPLE]:
        if line.count('"') % 2 and re.search(r'(^|[,;|\s])"([^"]|"")*$', line):
            line += f" {following}"  # A quoted cell goes on.
    row = _cells(line, separator) if line else []
    is_padded = all(line.rstrip(' "').endswith(separator) for line in sample.values())
    width = n_used(row) if is_padded else len(row)
    return Layout(separator, [*names][: max(n_used(names), width)], row, text.start + 1, width)


def find_layout(text: Text, is_header: Callable[[list[str]], bool] = lambda _: False) -> Layout:
    """Move `text` to the first row, past titles and the header, but past no line that may be data.

    `is_header` tells names that are surely a header's, in a comment too.
    """
    sample = dict(itertools.islice(text.lines(), _SAMPLE))
    separator, rows = _separator_of([*sample.values()]), {}
    for place, line in sample.items():
        rows[place] = cells = _cells(line, separator)
        if is_header(cells):
            text.start = place + 1
            return layout_at(text, separator, cells)
        if is_number(cells[0]) and any(map(is_number, cells[1:])):
            break
    if not rows:
        return layout_at(text)
    width = n_used(cells)

    def is_data(cells: list[str]) -> bool:
        numeric = [bool(is_number(x)) or x.lower() in _MISSING for x in cells if x]
        if len(numeric) == width or separator != " ":
            return any(numeric)
        return any(numeric[:1]) or (len(numeric) > width and numeric[-1])

    def may_name(cells: list[str]) -> bool:
        return n_used(cells) > 1 and (separator != " " or width - len(cells) in (0, 1))

    first = next((x for x in rows if is_data(rows[x]) or may_name(rows[x])), place)
    if may_name(rows[first]) and not is_data(rows[first]):
        names, text.start = rows[first], first + 1
    else:
        above = [x.lstrip("#% ") for x in text.head[text.start : first] if re.search(r"\w", x)]
        names, text.start = _cells(above[-1], separator) if above else [], first
        names = names if is_header(names) and n_used(names) == n_used(rows[first]) else []
    return layout_at(text, separator, names)
