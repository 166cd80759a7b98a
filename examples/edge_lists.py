"""Graphs from text files with an edge on each line, as the SNAP collection has them."""

import gzip
from pathlib import Path

import numpy as np


def read_edges(path, fields):
    """The first `fields` integers of each line, `(edges, fields)`, after any lines of header.

    The first two are nodes, which are numbered anew from zero.
    """
    path, rows = Path(path), []
    try:
        with (gzip.open if path.suffix == ".gz" else open)(
            path, "rt", encoding="utf-8-sig"
        ) as file:
            for number, line in enumerate(file, 1):
                words = line.replace(",", " ").split()[:fields]
                if len(words) == fields and all(map(str.isdecimal, words)):
                    rows.append(list(map(int, words)))
                elif rows and words:
                    raise ValueError(f"line {number} does not start with {fields} whole numbers")
    except (OSError, EOFError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error
    if not rows:
        raise ValueError(f"{path}: no line starts with {fields} whole numbers")
    table = np.array(rows)
    table[:, :2] = np.unique(table[:, :2], return_inverse=True)[1].reshape(-1, 2)
    return table


def area_under_curve(positive, negative):
    """The chance that a positive case outscores a negative one; a tie counts half."""
    ordered = np.sort(negative)
    below = sum(np.searchsorted(ordered, positive, side) for side in ("left", "right")) / 2
    return below.mean() / len(ordered)
