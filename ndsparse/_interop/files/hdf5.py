"""The sparse arrays of HDF5 files: Binsparse, AnnData, and the matrices of 10x Genomics."""

from typing import Any, BinaryIO

from ndsparse._core.array import SparseArray
from ndsparse._interop import host
from ndsparse._interop.files import binsparse
from ndsparse._interop.files.binsparse import dataset_of, import_h5py
from ndsparse._ops.building.asarray import asarray

_BUFFERS = {"data", "indices", "indptr"}
write = binsparse.write


def _read_compressed(group: Any) -> SparseArray:
    """10x Genomics names no encoding, and stores columns."""
    encoding = group.attrs.get("encoding-type", group.attrs.get("h5sparse_format", "csc"))
    encoding = encoding.decode() if isinstance(encoding, bytes) else encoding
    shape = group.attrs.get("shape", group.attrs.get("h5sparse_shape"))
    shape = tuple(map(int, dataset_of(group, "shape") if shape is None else shape))
    data, indices, indptr = (dataset_of(group, name) for name in ("data", "indices", "indptr"))
    by_rows = encoding.startswith("csr")
    lines = host.expand_pointers(indptr, shape[0 if by_rows else 1], len(indices))
    result = host.from_entries([lines, indices] if by_rows else [indices, lines], data, shape)
    return result.to_bcsr() if by_rows else result


def _matrices_in(root: Any) -> dict[str, Any]:
    """By the name that `layer=` takes: AnnData's own, or else the groups that 10x writes."""
    if "X" not in root and "layers" not in root:
        return {name: x for name, x in root.items() if hasattr(x, "keys") and x.keys() >= _BUFFERS}
    found = {name: root[name] for name in ("X", "raw/X") if name in root}
    graphs = {
        f"{group}/{name}": x
        for group in ("obsp", "varp")
        for name, x in root.get(group, {}).items()
    }
    return dict(root.get("layers", {})) | graphs | found


def read(file: BinaryIO, layer: str | None = None) -> SparseArray:
    with import_h5py().File(file, "r") as root:
        if layer is None and "binsparse" in root.attrs:
            return binsparse.from_container(root, root.attrs["binsparse"])
        if not (matrices := _matrices_in(root)):
            raise ValueError(
                "it is HDF5, but holds no matrix of AnnData or 10x Genomics, and its root has no "
                "attribute 'binsparse'"
            )
        layer = layer or (next(iter(matrices)) if len(matrices) == 1 else "X")
        if layer not in matrices:
            raise ValueError(
                f"it has no matrix {layer!r}: pass one of {sorted(matrices)} as layer="
            )
        if hasattr(chosen := matrices[layer], "keys"):
            return _read_compressed(chosen)
        return asarray(dataset_of(chosen.parent, chosen.name).reshape(chosen.shape), format="bcsr")
