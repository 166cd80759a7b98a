"""Writing out the half of a matrix that a file leaves implied."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ndsparse._interop.host import Entries

MIRRORS: dict[str, Callable[[Any], Any]] = {
    "symmetric": lambda values: values,
    "skew-symmetric": np.negative,
    "hermitian": lambda values: values.conj(),
}


def require_square(shape: Sequence[int], symmetry: str) -> None:
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(f"it claims to be {symmetry}, but its shape {tuple(shape)} is not square")


def mirrored(entries: Entries, symmetry: str, base: int) -> Entries:
    """Each pair may be stored in either triangle. Messages count from `base`."""
    (rows, columns), values = entries
    if (rows < columns).any() and (rows > columns).any():
        pairs = [np.stack([x[x < y], y[x < y]], 1) for x, y in ((rows, columns), (columns, rows))]
        as_records = lambda x: x.view(f"V{2 * x.itemsize}").ravel()
        if (twice := np.isin(*map(as_records, pairs))).any():
            row, column = pairs[0][twice][0] + base
            raise ValueError(
                f"a {symmetry} matrix stores each pair once, but this has ({row}, {column}) on "
                "both sides of the diagonal: declare it general if they are all there"
            )
    if symmetry == "skew-symmetric" and values.dtype.kind in "ub":
        raise ValueError(f"a skew-symmetric matrix needs signed values, not {values.dtype}")
    images, off_diagonal = MIRRORS[symmetry](values), rows != columns
    if (broken := ~off_diagonal & (images != values) & (values == values)).any():
        entry = np.flatnonzero(broken)[0]
        allowed = "real" if symmetry == "hermitian" else "zero"
        raise ValueError(
            f"the diagonal of a {symmetry} matrix is {allowed}, but row {rows[entry] + base} has "
            f"{values[entry]} there: correct the entry or the declared symmetry"
        )
    both = lambda stored, implied: np.concatenate([stored, implied[off_diagonal]])
    return Entries([both(rows, columns), both(columns, rows)], both(values, images))
