"""Binsparse 0.1 in HDF5 or `.npz`: a JSON descriptor, and nested dense and sparse levels."""

import json
import math
from typing import Any, BinaryIO

import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._interop import host
from ndsparse._interop.files import symmetry
from ndsparse._interop.optional import import_optional

Levels = list[tuple[str, int]]

# Of one value that a few bytes can claim for every cell.
_MOST_DENSE_COPIES = 2**26
_MOST_UNWRITTEN_BYTES = 2**30
_DENSE, _SPARSE = ("dense", 1), ("sparse", 1)
_ROW_MAJOR: dict[str, Levels] = {
    "DVEC": [_DENSE],
    "CVEC": [_SPARSE],
    "DMAT": [_DENSE, _DENSE],
    "DMATR": [_DENSE, _DENSE],
    "CSR": [_DENSE, _SPARSE],
    "DCSR": [_SPARSE, _SPARSE],
    "COO": [("sparse", 2)],
    "COOR": [("sparse", 2)],
}
_TRANSPOSE_OF = {"DMATC": "DMATR", "CSC": "CSR", "DCSC": "DCSR", "COOC": "COOR"}
_TYPES = {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_TYPES |= {"float32", "float64", "bint8", "complex[float32]", "complex[float64]"}


def import_h5py() -> Any:
    return import_optional("h5py", "hdf5", "HDF5")


def _layout(descriptor: dict[str, Any]) -> tuple[Levels, list[int]]:
    """The levels from the root down, and the axis of the array that each stored axis is."""
    name = descriptor.get("format", "custom")
    if name in _ROW_MAJOR:
        return _ROW_MAJOR[name], list(range(len(descriptor["shape"])))
    if name in _TRANSPOSE_OF:
        return _ROW_MAJOR[_TRANSPOSE_OF[name]], [1, 0]
    # Drafts of 0.1 differ in these key names.
    if not (custom := descriptor.get("custom", descriptor.get("tensor"))):
        raise ValueError(f"its format {name!r} is none of {[*_ROW_MAJOR, *_TRANSPOSE_OF]}")
    levels, level = [], custom["level"]
    while (kind := level.get("level_desc", level.get("level_kind"))) != "element":
        if kind not in ("dense", "sparse"):
            raise ValueError(f"it has a level of the unknown kind {kind!r}")
        levels.append((kind, level["rank"]))
        level = level["level"]
    return levels, custom.get("transpose", list(range(len(descriptor["shape"]))))


def dataset_of(file: Any, name: str, most: float = math.inf) -> np.ndarray:
    """Its numbers, unless they are far more than the `most` that the file declares elsewhere."""
    if name not in file:
        raise ValueError(f"it lacks the dataset {name!r}")
    if isinstance(dataset := file[name], np.ndarray):
        return dataset.ravel()
    # HDF5 makes up its fill value for what was never written, however much that is.
    held = dataset.id.get_storage_size()
    if dataset.chunks:
        held = dataset.id.get_num_chunks() * math.prod(dataset.chunks) * dataset.dtype.itemsize
    may_be_filled = dataset.chunks and not name.startswith(("ind", "pointers"))
    if dataset.external or dataset.nbytes - held > (_MOST_UNWRITTEN_BYTES if may_be_filled else 0):
        raise ValueError(
            f"its dataset {name!r} claims {dataset.size} numbers that it does not hold"
        )
    if dataset.size > most + 2**20:
        raise ValueError(f"its dataset {name!r} has {dataset.size} numbers, far more than {most}")
    return np.ravel(dataset[()])


def _element_dtype(declared: str) -> str:
    name = declared.rstrip("]").rpartition("[")[2]
    return name if name in _TYPES - {"bint8"} else "uint8"


def _values(file: Any, name: str, declared: str, count: int) -> np.ndarray:
    declared = declared[4:-1] if declared.startswith("iso[") else declared
    if declared not in _TYPES:
        raise ValueError(f"its {name} have the unknown type {declared!r}")
    numbers = dataset_of(file, name, 2 * count)
    if declared.startswith("complex[") and numbers.dtype.kind != "c":
        real = np.dtype(declared[8:-1])
        return numbers.astype(real).view(np.result_type(real, np.complex64))
    return numbers.astype(bool if declared == "bint8" else numbers.dtype.newbyteorder("="))


def _walk(file: Any, levels: Levels, sizes: list[int], most: float) -> tuple[int, list[Any]]:
    """The number of values, and for each level its sizes, indices and parent positions."""
    positions, depth, walked = 1, 0, []
    for kind, rank in levels:
        own, indices, parents = sizes[depth : depth + rank], None, None
        if kind == "dense":
            positions *= math.prod(own)
        else:
            indices = [dataset_of(file, f"indices_{depth + i}", most) for i in range(rank)]
            count = len(indices[0])
            if any(len(column) != count for column in indices):
                raise ValueError("its index datasets differ in length")
            pointers = dataset_of(file, f"pointers_to_{depth}") if depth else np.array([0, count])
            parents, positions = host.expand_pointers(pointers, positions, count), count
        walked.append((own, indices, parents))
        depth += rank
    return positions, walked


def _coordinates(walked: list[Any], position: np.ndarray) -> list[np.ndarray]:
    """Climb from the positions of values to the root."""
    coords: list[np.ndarray] = []
    for sizes, indices, parents in reversed(walked):
        if indices is None:
            position, inner = np.divmod(position, max(math.prod(sizes), 1))
            coords[:0] = np.unravel_index(inner, sizes)
        else:
            coords[:0] = [
                column[position].astype(np.int64, casting="same_kind") for column in indices
            ]
            position = parents[position]
    return coords


def from_container(file: Any, header: str) -> SparseArray:
    """The array that the JSON `header` describes, from an HDF5 group or a mapping of arrays."""
    descriptor = json.loads(header)
    descriptor = descriptor.get("binsparse", descriptor)
    if str(version := descriptor["version"]).split(".")[:2] != ["0", "1"]:
        raise ValueError(f"it has Binsparse version {version}, but only 0.1 is known")
    shape, types = descriptor["shape"], descriptor["data_types"]
    if descriptor.get("number_of_stored_values") == 0:
        # The C reference implementation leaves empty datasets out.
        empty = {name: np.zeros(0, int) for name in types if name.startswith("indices")}
        file = empty | {"values": np.zeros(0, _element_dtype(types["values"]))} | dict(file)
    levels, order = _layout(descriptor)
    if sum(rank for _, rank in levels) != len(shape) or sorted(order) != list(range(len(shape))):
        raise ValueError(f"its format does not have the {len(shape)} axes of its shape {shape}")
    most = descriptor.get("number_of_stored_values", math.prod(shape))
    count, walked = _walk(file, levels, [shape[axis] for axis in order], most)
    values = _values(file, "values", types["values"], count)
    ends_sparse = bool(levels) and levels[-1][0] == "sparse"
    if (
        types["values"].startswith("iso[")
        and (ends_sparse or count <= _MOST_DENSE_COPIES)
        and len(values) == 1
    ):
        values = np.broadcast_to(values, count)
    announced = descriptor.get("number_of_stored_values", count)
    if not count == len(values) == announced:
        raise ValueError(
            f"it announces {announced} values and its shape and indices call for {count}, but it "
            f"holds {len(values)}"
        )
    fill = 0
    if descriptor.get("fill", "fill_value" in types):
        fill = _values(file, "fill_value", types.get("fill_value", types["values"]), 1)[0]
    absent = (values == fill) | ((values != values) & (fill != fill))
    kept = np.arange(count) if ends_sparse else np.flatnonzero(~absent)
    coords = _coordinates(walked, kept)
    entries = host.Entries([coords[order.index(i)] for i in range(len(shape))], values[kept])
    if (structure := descriptor.get("structure", "general")) != "general":
        kind = structure.rpartition("_")[0].replace("_", "-")
        if kind not in symmetry.MIRRORS:
            raise ValueError(f"it has the unknown structure {structure!r}")
        symmetry.require_square(shape, kind)
        entries = symmetry.mirrored(entries, kind, base=0)
    result = host.from_entries(*entries, shape, fill)
    return result.to_bcsr() if descriptor.get("format") == "CSR" else result


def _stored_form(values: np.ndarray) -> tuple[np.ndarray, str]:
    if values.dtype == bool:
        return values.view(np.uint8), "bint8"
    if values.dtype.kind == "c":
        return values.view(values.real.dtype), f"complex[{values.real.dtype}]"
    return values, values.dtype.name


def write(file: BinaryIO, a: SparseArray) -> None:
    if not a.ndim or _stored_form(np.zeros(1, a.dtype))[1] not in _TYPES:
        raise ValueError(f"Binsparse cannot hold {a.dtype}{list(a.shape)}: use .npz")
    descriptor: dict[str, Any] = {"version": "0.1.0", "shape": a.shape}
    if host.is_csr_matrix(a):
        values, indices, indptr = host.csr_buffers(a)
        datasets, descriptor["format"] = {"pointers_to_1": indptr, "indices_1": indices}, "CSR"
    else:
        coords, values = host.entries_of(a)
        datasets = {f"indices_{axis}": column for axis, column in enumerate(coords)}
        descriptor["format"] = {1: "CVEC", 2: "COOR"}.get(a.ndim, "custom")
        if a.ndim > 2:
            level = {"level_desc": "sparse", "rank": a.ndim, "level": {"level_desc": "element"}}
            descriptor["custom"] = {"level": level}
    datasets["values"], descriptor["number_of_stored_values"] = values, len(values)
    if (fill := host.single_fill(a, "a Binsparse file")) != 0:
        datasets["fill_value"], descriptor["fill"] = np.array([fill], a.dtype), True
    types = descriptor["data_types"] = {}
    with import_h5py().File(file, "w") as root:
        for name, array in datasets.items():
            root[name], types[name] = _stored_form(np.ascontiguousarray(array))
        # Of fixed length, which is all that the C++ reference implementation reads.
        root.attrs["binsparse"] = np.bytes_(json.dumps({"binsparse": descriptor}))
