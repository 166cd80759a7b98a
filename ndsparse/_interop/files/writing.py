"""Writing our layout, which docs/stores.md specifies, into a group of HDF5 or Zarr."""

import uuid
from collections.abc import Iterable
from typing import Any

import numpy as np

from ndsparse._interop.files import binsparse, datasets, groups
from ndsparse._interop.files.levels import Stored
from ndsparse._interop.files.pieces import Piece, Source

# Past these, pointers would dwarf the entries: rows to choose coordinates at, and to refuse at.
_MANY_ROWS, _MOST_ROWS = 2**24, 2**28


def require_storable(source: Source) -> None:
    if not source.shape or binsparse.type_name(source.dtype) is None:
        raise ValueError(f"Binsparse cannot hold {source.dtype}{list(source.shape)}: use .npz")


def _has_modest_rows(source: Source, limit: int) -> bool:
    is_compressed = (source.saved_as or {}).get("format") == "bcsr"
    return is_compressed or source.shape[0] <= limit + 8 * source.n_entries


def suits_anndata(source: Source) -> bool:
    return len(source.shape) == 2 and not source.fill and _has_modest_rows(source, _MANY_ROWS)


def _add(
    pointers: Any, columns: list[Any], values: Any, pieces: Iterable[Piece], rows: int, count: int
) -> None:
    """Write `pieces` behind the first `rows` rows and `count` entries."""
    for n_rows, (coords, numbers) in pieces:
        if pointers is None:
            coords = [coords[0].astype(np.int64) + rows, *coords[1:]]
        else:
            # First, since a reader knows an unfinished append by pointers that go on.
            ends = np.searchsorted(coords[0], np.arange(n_rows, dtype=coords[0].dtype), "right")
            datasets.write_from(pointers, rows + 1, ends + count)
            coords = coords[1:]
        for dataset, column in zip(columns, coords, strict=True):
            datasets.write_from(dataset, count, column)
        stored = numbers if values.dtype == numbers.dtype else binsparse.encoded(numbers)
        datasets.write_from(values, count * (numbers.itemsize // stored.itemsize), stored)
        rows, count = rows + n_rows, count + len(numbers)


def create(group: Any, source: Source, *, is_plain: bool, may_grow: bool) -> None:
    """`is_plain` is for the root of an HDF5 file: Binsparse alone, with no note of the split."""
    shape, fill = source.shape, source.fill or 0
    expected = 2**31 if may_grow else source.n_entries
    for_anndata = suits_anndata(source) and not is_plain
    is_csr = (source.saved_as or {}).get("format") == "bcsr"
    has_pointers = len(shape) > 1 and _has_modest_rows(source, _MANY_ROWS)
    # There, the name of the format is all that tells BCOO from BCSR.
    has_pointers &= not (is_plain and len(shape) == 2 and not is_csr)
    # The first axis and the entries can grow without bound, and the other axes cannot.
    dtypes: dict[str, Any] = {"pointers_to_1" if has_pointers else "indices_0": np.int64}
    for axis in range(1, len(shape)):
        dtypes[f"indices_{axis}"] = np.int32 if shape[axis] < 2**31 else np.int64
    element = binsparse.encoded(np.zeros(1, source.dtype)).dtype
    dtypes["values"] = source.dtype if for_anndata else element
    names = groups.COMPRESSED if for_anndata else tuple(dtypes)
    *columns, values = (
        datasets.create(group, name, dtype, expected)
        for name, dtype in zip(names, dtypes.values(), strict=True)
    )
    pointers = columns.pop(0) if has_pointers else None
    if pointers is not None:
        datasets.write_from(pointers, 0, np.zeros(1, np.int64))
    _add(pointers, columns, values, source.pieces, 0, 0)
    mark = {"version": groups.VERSION, "id": uuid.uuid4().hex}
    mark |= {} if is_plain else {"saved_as": source.saved_as}
    attributes = {"ndsparse": datasets.as_attribute(group, mark)}
    if for_anndata:
        attributes |= {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": shape}
    else:
        types: dict[str, Any] = {name: np.dtype(dtype).name for name, dtype in dtypes.items()}
        types["values"] = binsparse.type_name(source.dtype)
        if fill != 0:
            numbers = binsparse.encoded(np.array([fill], source.dtype))
            datasets.write_from(datasets.create(group, "fill_value", element, 1), 0, numbers)
            types["fill_value"] = types["values"]
        descriptor = binsparse.descriptor_for(shape, source.n_entries, types, has_pointers)
        attributes["binsparse"] = datasets.as_attribute(group, {"binsparse": descriptor})
    datasets.set_attributes(group, attributes)


def extend(group: Any, stored: Stored, added: Source, whole: Source) -> None:
    """Append `added` to `stored`, which `create` wrote into `group`, and so make it `whole`."""
    level = stored.levels[-1]
    if level.pointers and not _has_modest_rows(added, _MOST_ROWS):
        raise ValueError(
            f"cannot append {added.shape[0]} rows with only {added.n_entries} entries, since this "
            "store has a pointer for each row: save the whole array at once"
        )
    pointers = level.pointers and datasets.writable(level.pointers.node)
    columns = [datasets.writable(x.node) for x in level.indices]
    pieces = (piece for piece in added.pieces if piece.n_rows)
    values = datasets.writable(stored.values.node)
    _add(pointers, columns, values, pieces, stored.shape[0], stored.count)
    mark = dict(stored.mark or {})
    mark |= {"saved_as": whole.saved_as} if "saved_as" in mark else {}
    attributes = {"ndsparse": datasets.as_attribute(group, mark)}
    if (header := datasets.get_json(group, "binsparse")) is None:
        attributes["shape"] = whole.shape
    else:
        sizes = {"shape": whole.shape, "number_of_stored_values": whole.n_entries}
        header = header | {"binsparse": header["binsparse"] | sizes}
        attributes["binsparse"] = datasets.as_attribute(group, header)
    datasets.set_attributes(group, attributes)
