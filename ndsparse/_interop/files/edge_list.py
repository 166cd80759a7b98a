"""Edge lists: a line for each edge, with its two nodes and perhaps a weight."""

import csv
import re
from collections.abc import Sequence
from copy import copy
from typing import Any

import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._interop import host
from ndsparse._interop.files.tables import Columns, read_table, warn_if_cut
from ndsparse._interop.files.text import Lines, separator_of

_COMMENTS = "#%"
_SOURCES = re.compile(r"(source|src|from|head|row|i|u)( ?(node)? ?(id|index)?)")
_TARGETS = re.compile(
    r"(target|dst|dest|destination|to|tail|col|column|j|v)( ?(node)? ?(id|index)?)"
)
_WEIGHTS = re.compile(r"(edge )?(weights?|w|values?|val|data|count|rating|score)")


def _header(start: Lines, first_edge: Lines, width: int) -> list[str]:
    """The names of the columns, if the last line of text before the edges has one for each."""
    titles = [x for x in start if start.number < first_edge.number and re.search(r"\w", x)][-1:]
    separator = separator_of(first_edge.current)
    for line in (title.lstrip(_COMMENTS).lower() for title in titles):
        separator = "\t" if separator == " " and "\t" in line else separator
        names = (
            line.split()
            if separator == " "
            else next(csv.reader([line.rstrip()], delimiter=separator))
        )
        if len(names) >= width and not any(names[width:]):
            return [name.strip(' "').replace("_", " ") for name in names[:width]]
    return []


def _choose_columns(names: list[str], width: int, weights: bool | int | str | None) -> list[int]:
    """Those of the source, the target and the weight, if there is one."""
    named = lambda words: [i for i, name in enumerate(names) if words.fullmatch(name)][:1]
    # pandas writes its row numbers under an empty name.
    usable = [i for i in range(width) if not names or names[i]]
    nodes = named(_SOURCES) + named(_TARGETS)
    nodes = nodes if len(nodes) == 2 else usable[:2]
    others = [i for i in usable if i not in nodes]
    if isinstance(weights, str):
        if (name := weights.lower().replace("_", " ")) not in names:
            raise ValueError(f"it has no column {weights!r}, only {names}")
        return [*nodes, names.index(name)]
    if weights is False or (weights is None and not others):
        return nodes
    chosen = (named(_WEIGHTS) or others) if weights is None or weights is True else [weights]
    if len(chosen) != 1 or chosen[0] not in others:
        raise ValueError(
            f"it has {width} columns: say which holds the weights, as in weights=2, or pass "
            "weights=False"
        )
    return nodes + chosen


def read(
    lines: Lines,
    shape: Sequence[int] | None = None,
    index_base: int = 0,
    weights: bool | int | str | None = None,
) -> SparseArray:
    start = copy(lines)
    # Lines of one number may come first: that of the nodes, and then that of the edges.
    counts: list[int] = []
    while (
        len(words := lines.first_numbers(_COMMENTS)) == 1
        and words[0].isdecimal()
        and len(counts) < 2
    ):
        counts.append(int(words[0]))
    if len(words) < 2:
        expected = "two nodes as whole numbers, and perhaps a weight"
        raise lines.error(expected) if words else ValueError(f"no line of it holds {expected}")
    start.content = start.content[: lines.start]
    chosen = _choose_columns(_header(start, lines, len(words)), len(words), weights)
    if chosen[2:] and chosen[2] < max(chosen[:2]):
        # A weight that comes before a node makes all the columns real.
        numbers: Any = read_table(lines, _COMMENTS, Columns(0, np.float64, len(words)))[1].T
        if ((nodes := numbers[chosen[:2]]) != np.rint(nodes)).any():
            raise ValueError(f"its nodes, in columns {chosen[:2]}, are not all whole numbers")
        coords = nodes.astype(np.int64)
    else:
        n_indices = max(chosen[:2]) + 1
        indices, rest = read_table(
            lines, _COMMENTS, Columns(n_indices, np.float64, len(words) - n_indices)
        )
        coords, numbers = indices[chosen[:2]], [*indices, *rest.T]
    if counts[1:] and counts[1] != coords.shape[1]:
        raise ValueError(f"it announces {counts[1]} edges, but {coords.shape[1]} follow")
    coords -= index_base
    values = numbers[chosen[2]] if chosen[2:] else np.ones(coords.shape[1])
    result = host.from_entries(
        coords, values, shape or [counts[0] if counts else coords.max() + 1] * 2, base=index_base
    )
    warn_if_cut(lines, _COMMENTS)
    return result
