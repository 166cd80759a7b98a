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


def _is_listed(some: Sequence[np.ndarray], listed: Sequence[np.ndarray]) -> np.ndarray:
    """For each of `some` entries, given as their coordinates. NumPy's `isin` is slow on records."""
    import pyarrow as pa
    import pyarrow.compute as pc

    records = (
        np.stack(at, 1).view(f"V{at[0].itemsize * len(at)}").ravel() for at in (some, listed)
    )
    return np.asarray(pc.is_in(*(pa.array(x, pa.binary(x.itemsize)) for x in records)))


def both_ways(entries: Entries, axes: list[int], is_multigraph: bool) -> Entries:
    """An undirected graph. Unless its edges may repeat, a file may list both ways itself."""
    (at, values), (i, j) = entries, axes
    turned = [at[{i: j, j: i}.get(axis, axis)] for axis in range(len(at))]
    new = at[i] != at[j]
    if not is_multigraph and (at[i] < at[j]).any() and (at[i] > at[j]).any():
        new = ~_is_listed(turned, at)
    both = lambda stored, implied: np.concatenate([stored, implied[new]])
    return Entries(list(map(both, at, turned)), both(values, values))


def mirrored(entries: Entries, symmetry: str, base: int) -> Entries:
    """Each pair may be stored in either triangle. Messages count from `base`."""
    (rows, columns), values = entries
    if (rows < columns).any() and (rows > columns).any():
        twice = (rows < columns) & _is_listed([columns, rows], [rows, columns])
        for row, column in zip(rows[twice] + base, columns[twice] + base, strict=True):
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
