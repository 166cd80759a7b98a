"""Binsparse 0.1 in HDF5, Zarr or `.npz`: a JSON descriptor, and nested dense and sparse levels."""

import math
from typing import Any

import numpy as np

from ndsparse._core.validation import as_shape
from ndsparse._interop.files import symmetry
from ndsparse._interop.files.datasets import Dataset, member
from ndsparse._interop.files.levels import Level, Stored, decoded

Levels = list[tuple[str, int]]

# Of one value that a few bytes can claim for every cell.
_MOST_DENSE_COPIES = 2**26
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


def _dtype_of(dataset: Dataset, declared: str) -> np.dtype:
    declared = declared[4:-1] if declared.startswith("iso[") else declared
    if declared not in _TYPES:
        raise ValueError(f"its {dataset.name} have the unknown type {declared!r}")
    if declared.startswith("complex[") and dataset.dtype.kind != "c":
        return np.result_type(declared[8:-1], np.complex64)
    return np.dtype(bool) if declared == "bint8" else dataset.dtype.newbyteorder("=")


def _structure(descriptor: dict[str, Any]) -> str | None:
    if (structure := descriptor.get("structure", "general")) == "general":
        return None
    kind = structure.rpartition("_")[0].replace("_", "-")
    if kind not in symmetry.MIRRORS:
        raise ValueError(f"it has the unknown structure {structure!r}")
    symmetry.require_square(descriptor["shape"], kind)
    return kind


def described(group: Any, descriptor: dict[str, Any]) -> Stored:
    """The array that `descriptor` describes, in a group or a mapping of arrays."""
    descriptor = descriptor.get("binsparse", descriptor)
    if str(version := descriptor["version"]).split(".")[:2] != ["0", "1"]:
        raise ValueError(f"it has Binsparse version {version}, but only 0.1 is known")
    shape, types = as_shape(descriptor["shape"]), descriptor["data_types"]
    announced = descriptor.get("number_of_stored_values")

    def dataset(name: str) -> Dataset:
        node = member(group, name)
        if node is None and announced == 0 and name in types and name.startswith(("ind", "val")):
            # The C reference implementation leaves empty datasets out.
            element = types[name].rstrip("]").rpartition("[")[2]
            node = np.zeros(0, element if element in _TYPES - {"bint8"} else "uint8")
        return Dataset(node, name)

    kinds, order = _layout(descriptor)
    ranks = [rank for _, rank in kinds]
    if (
        min(ranks, default=0) < 1
        or sum(ranks) != len(shape)
        or sorted(order) != [*range(len(shape))]
    ):
        raise ValueError(f"its format does not have the {len(shape)} axes of its shape {shape}")
    levels, depth, positions = [], 0, 1
    for kind, rank in kinds:
        level = Level(tuple(shape[axis] for axis in order[depth : depth + rank]))
        if kind == "sparse":
            indices = tuple(dataset(f"indices_{depth + i}") for i in range(rank))
            level = Level(level.sizes, indices, dataset(f"pointers_to_{depth}") if depth else None)
        positions = level.indices[0].size if level.indices else positions * math.prod(level.sizes)
        levels.append(level)
        depth += rank
    values, fill = dataset("values"), 0
    if descriptor.get("fill", "fill_value" in types):
        fills = dataset("fill_value")
        fills.require_held(0, min(fills.size, 2), are_values=True)
        fill = decoded(fills.whole(2), _dtype_of(fills, types.get("fill_value", types["values"])))[
            0
        ]
        if "ndsparse" in getattr(group, "attrs", ()):
            fills.require_no_absent()
    dtype = _dtype_of(values, types["values"])
    count = positions if announced is None else int(announced)
    may_repeat = bool(levels[-1].indices) or positions <= _MOST_DENSE_COPIES
    stored = Stored(shape, levels, order, values, dtype, count, fill)
    is_single = values.size == stored.numbers_per_value
    stored.is_iso = types["values"].startswith("iso[") and is_single and may_repeat
    stored.format = "bcsr" if descriptor.get("format") == "CSR" else "bcoo"
    stored.structure = _structure(descriptor)
    return stored


def encoded(values: np.ndarray) -> np.ndarray:
    """Booleans as bytes, and complex numbers as pairs."""
    element = np.uint8 if values.dtype == bool else values.real.dtype
    return np.ascontiguousarray(values).view(element)


def type_name(dtype: np.dtype) -> str | None:
    """None for a dtype that Binsparse lacks."""
    name = {"bool": "bint8", "complex64": "complex[float32]", "complex128": "complex[float64]"}
    return found if (found := name.get(dtype.name, dtype.name)) in _TYPES else None


def descriptor_for(
    shape: tuple[int, ...], count: int, types: dict[str, Any], has_pointers: bool
) -> dict[str, Any]:
    """Of coordinates in row-major order, with or without pointers in place of the first."""
    named = {2: "CSR"} if has_pointers else {1: "CVEC", 2: "COOR"}
    descriptor = {"version": "0.1.0", "shape": shape, "format": named.get(len(shape), "custom")}
    if len(shape) > 2:
        rank = len(shape) - has_pointers
        level = {"level_desc": "sparse", "rank": rank, "level": {"level_desc": "element"}}
        level = {"level_desc": "dense", "rank": 1, "level": level} if has_pointers else level
        descriptor["custom"] = {"level": level}  # type: ignore[assignment]
    fill = {"fill": True} if "fill_value" in types else {}
    return descriptor | {"number_of_stored_values": count, "data_types": types} | fill
