"""Numbers from the cells of a table, or an error that says which cell is wrong."""

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ndsparse._interop.files.text import NUMBER


class Cells(NamedTuple):
    """pyarrow's columns by position, and what makes the error for a row and its fault."""

    columns: dict[int, Any]
    error: Callable[[int, str], ValueError]

    def numbers(self, column: int, dtype: Any = None) -> np.ndarray:
        """By default in their own dtype. Text may spell 1.5D2 and, for an integer, 3.0 or 1e+05."""
        cells, name = self.columns[column], np.dtype(dtype).name
        if re.fullmatch(r"u?int\d+|float|double", str(cells.type)) and not cells.null_count:
            with contextlib.suppress(ValueError):
                cells = cells if dtype is None or cells.type == name else cells.cast(name)
                # `to_numpy` would import pandas, which takes a second.
                return np.concatenate([np.from_dlpack(chunk) for chunk in cells.chunks])
        return self._from_words(column, name)

    def _from_words(self, column: int, name: str) -> np.ndarray:
        import pyarrow as pa
        import pyarrow.compute as pc

        def require(holds: Any, cause: str) -> None:
            if not (holds := np.asarray(holds)).all():
                word = words[row := int(holds.argmin())].as_py()
                found = f"holds {word[:40]!r}, which is {cause}" if word else "is empty"
                raise self.error(row, f"should hold numbers, but column {column} {found}")

        cells = self.columns[column]
        cells = cells.cast("int8") if cells.type == "bool" else cells
        words = pc.utf8_trim(cells.cast("string").fill_null(""), ' \t"')
        remedy = "" if name == "float64" else " (pandas.factorize turns names into numbers)"
        require(pc.match_substring_regex(words, f"^{NUMBER}$"), f"not one{remedy}")
        spelt = pc.replace_substring(pc.ascii_lower(words), "d", "e")
        reals = spelt.cast("float64").to_numpy()
        if name == "float64":
            return reals
        # Past 2^53, only plain digits cannot have been rounded.
        is_exact = (abs(reals) < 2**53) | np.asarray(pc.match_substring_regex(words, r"^.\d*$"))
        fits = (np.iinfo(name).min <= reals) & (reals <= np.iinfo(name).max)
        require((reals == np.rint(reals)) & is_exact & fits, f"no exact {name}")
        return spelt.cast(pa.decimal128(38)).cast(name).to_numpy()

    def indices(self, columns: Sequence[int], base: int, shape: Any, remedy: str = "") -> list[Any]:
        """Counted from 0, and inside `shape` if that is known. `remedy` is for an index of 0."""
        if shape and len(shape) != len(columns) > 0:
            raise ValueError(f"its {len(columns)} coordinates do not fit shape {tuple(shape)}")
        found = [self.numbers(column, np.int64) for column in columns]
        for index, size in zip(found, shape or [2**63 - 1] * len(found), strict=False):
            if index.size and not base <= index.min() <= index.max() < size + base:
                row = np.flatnonzero((index < base) | (index >= size + base))[0]
                fault = f"has index {index[row]} where indices run from {base}"
                fault += f" to {size - 1 + base}" if shape else ""
                raise self.error(row, fault + remedy if index[row] == 0 else fault)
        return [index - base for index in found] if base else found
