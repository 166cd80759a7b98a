"""Tables of numbers in text files.

`numpy.loadtxt` parses them. `scipy.io.mmread` is faster, but reads "1,5" as 1 and "1.5D2" as 1.5.
"""

import io
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np


class Lines:
    """The lines of a file, with the place of the last one read, for messages."""

    def __init__(self, stream: Any, name: Any) -> None:
        self.name, self.number, self.current = name, 0, ""
        # Only comments can hold other text than ASCII; anywhere else it fails as a number.
        self._text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace")

    def close(self) -> None:
        self._text.close()

    def __iter__(self) -> Iterator[str]:
        for line in self._text:
            self.number += 1
            self.current = line
            yield line

    def next_words(self, comment: str) -> list[str]:
        """The words of the next line that has any before its comment; none at the file's end."""
        return next(filter(None, (line.partition(comment)[0].split() for line in self)), [])

    def error(self, expected: str) -> ValueError:
        found = self.current.strip()[:80]
        return ValueError(f"line {self.number} should hold {expected}, but reads {found!r}")

    def table(self, comment: str, n_indices: int, value_dtype: Any, n_values: int) -> Any:
        """0-based indices `(n_indices, n)` and values `(n, n_values)`, from the current line on."""
        fields = [("indices", np.int64, (n_indices,)), ("values", value_dtype, (n_values,))]
        rows = itertools.chain([self.current], self)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "loadtxt: input contained no data")
            # Older NumPy only warns when it cuts 1.5 to an integer.
            warnings.simplefilter("error", DeprecationWarning)
            try:
                table = np.loadtxt(rows, fields, comments=comment, ndmin=1)
            except ValueError as error:
                values = f"{n_values} of type {np.dtype(value_dtype)}"
                raise self.error(
                    f"numbers with spaces between them ({n_indices} for the index, then {values})"
                ) from error
        return table["indices"].T - 1, table["values"]

    def skip_current(self) -> None:
        self.current = "\n"

    def warn_if_cut(self, comment: str) -> None:
        """A file that stops inside its last number still parses, but to another number."""
        if not self.current[-1:].isspace() and comment not in self.current:
            warnings.warn(
                f"{self.name} stops without a line end after {self.current.strip()!r}: if it was "
                "cut short, that value is wrong; if not, add a line end",
                stacklevel=4,
            )
