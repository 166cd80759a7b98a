"""Edge lists and other tables in text files: a line for each entry, with its coordinates."""

import itertools
import re
from typing import Any

import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._interop import host
from ndsparse._interop.files import columns, symmetry
from ndsparse._interop.files.cells import Cells
from ndsparse._interop.files.layout import Layout, find_layout
from ndsparse._interop.files.tables import read_table
from ndsparse._interop.files.text import Text, is_number, words_of

# Its structure and kind of weights, and perhaps the counts of edges, sources and targets.
KONECT = r"\A\s*% *(a?sym|bip)\b[ \t]*(\w*).*(?:\s*% *(\d+) +(\d+) +(\d+)\s*$)?"
_NETWORKX_WEIGHT = re.compile(r"\{(?:\}|.*'weight': (?:np\.\w+\()?([^,)}]*).*)")
_EARLIEST_UNIX_TIME = 10**8


def _one_name_more(text: Text, layout: Layout, is_known: bool) -> list[str]:
    """R writes no name above its row names. But a title may also be one word short of a row."""
    lines = [line for _, line in itertools.islice(text.lines(), 100)]
    rows, is_blank = list(map(words_of, lines)), layout.separator == " "
    if not is_blank and any(line.count(layout.separator) < len(layout.names) for line in lines):
        return layout.names  # Only the first row is too long.
    may_be_r = len({row[0] for row in rows}) == len(rows)
    if len(layout.names) == 2:
        may_be_r &= all(re.fullmatch(r"\d+(e\+\d+)?", row[-1]) for row in rows)
    are_names = is_known or not (is_blank or " " in "".join(layout.names))
    if may_be_r and (are_names or lines[0].startswith('"')):
        return ["", *layout.names]
    return [*layout.names, "?"] if may_be_r or are_names else []


def _read_header(text: Text, coords: Any, weights: Any) -> tuple[Layout, list[int]]:
    """Lines of one number may come first: that of the nodes, and then that of the edges."""
    is_header = lambda names: columns.is_header(names, coords, weights)
    layout, counts = find_layout(text, is_header), list[int]()
    while layout.width == 1 and layout.first_row[0].isdecimal() and not layout.names:
        if len(counts) == 2 or len(coords or ()) == 1:
            break
        counts.append(int(text.next_words()[0]))
        layout = find_layout(text, is_header)
    if not layout.width and not layout.names:
        raise ValueError("no line of it holds two nodes, and perhaps a weight")
    if not coords and re.fullmatch(r"\S+( qid:\d+)?( \d+:[-+.\deE]+)+", " ".join(layout.first_row)):
        raise ValueError(f"line {layout.first_line} looks like svmlight: pass kind='svm'")
    if (names := layout.names) and len(names) + 1 == layout.width:
        names = _one_name_more(text, layout, is_header(names))
    if not names and layout.width == 4 and text.search(KONECT):
        names = ["source", "target", "weight", "time"]
    return layout._replace(names=names), counts


def _read_rows(blocks: Any, layout: Layout, nodes: list[int], weight: list[int]) -> Cells:
    row, used = layout.first_row, len(nodes + weight)
    width, has_text = len(layout.names) or layout.width, not all(map(is_number, row))
    if layout.separator == " " and weight == [2] and "".join(row[2:]).startswith("{"):
        blocks, width = (_NETWORKX_WEIGHT.sub(lambda x: x[1] or "1", x) for x in blocks), 3
    elif layout.separator == " " and max(nodes + weight) < used < len(row) and has_text:
        # Free text, of any number of words, follows the chosen columns.
        chosen = re.compile(rf"(?m)^((?:[ \t]*\S++){{{used}}}).*")
        blocks, width = (chosen.sub(r"\1", block) for block in blocks), used
    dtypes = dict.fromkeys(nodes, "int64") | dict.fromkeys(weight, "float64")
    return read_table(blocks, layout, width, dtypes)


def _may_count_the_others(row: list[str], at: list[np.ndarray]) -> bool:
    """Whether the first row would do as the size of the graph, and the number of its edges."""
    *sizes, count = filter(None, row)
    if count != str(len(at[0]) - 1) or count == "0" or not all(map(str.isdecimal, sizes)):
        return False
    return int(sizes[0]) >= at[0][1:].max() and int(sizes[-1]) >= at[1][1:].max()


def read(
    text: Text, shape: Any, index_base: int | None = None, coords: Any = None, weights: Any = None
) -> SparseArray:
    layout, counts = _read_header(text, coords, weights)
    names, row, konect = layout.names, layout.first_row, text.search(KONECT)
    structure, weighting, *sizes = konect.groups("") if konect else ("", "", "")
    base = int(bool(konect)) if index_base is None else index_base
    shape = shape or counts[:1] * 2
    with columns.advising(names, row):
        width = 3 if "".join(row[2:]).startswith("{") else layout.width
        nodes, weight = columns.choose(names, len(names) or width, coords, weights)
    # A first column that is ignored may start with a comment's mark.
    cut, is_free = re.escape(layout.separator), 0 not in nodes + weight and layout.separator != " "
    whole_row = rf'(?=.*{cut}"?\d)(?:.*?{cut}){{{layout.width - 1}}}+.*'
    blocks = text.blocks(row=whole_row if is_free else "")
    with columns.advising(names, row):
        cells = _read_rows(blocks, layout, nodes, weight)
        at = cells.indices(nodes, base, shape, " (pass index_base=0 if they do not)")
        values = cells.numbers(weight[0]) if weight else np.ones(len(at[0]))
        if not names and weights is None and np.mean(values >= _EARLIEST_UNIX_TIME) > 0.5:
            raise ValueError("its third column may hold Unix times, and not weights")
        if not (names or counts or konect or coords) and _may_count_the_others(row, at):
            raise ValueError(f"line {layout.first_line} may count the nodes and the edges")
    # KONECT may count an edge as often as its weight says.
    count = counts[1] if counts[1:] else int(sizes[0] or len(values))
    if count != len(values) and not (konect and count == values.sum()):
        raise ValueError(f"it announces {count} edges, but {len(values)} follow")
    pair = columns.node_axes(names, nodes, coords)
    if konect and {0, 1} <= {*nodes}:
        pair = [nodes.index(0), nodes.index(1)]
    least = dict(zip(pair, map(int, sizes[1:]), strict=False)) if sizes[0] else {}
    shape = shape or columns.shape_of(at, [] if structure == "bip" else pair, least)
    entries = host.Entries(at, values)
    if pair and structure == "sym":
        is_multigraph = weighting.startswith(("positive", "multi", "dynamic"))
        entries = symmetry.both_ways(entries, pair, is_multigraph)
    return host.from_entries(*entries, shape)
