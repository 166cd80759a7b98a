"""The sparse arrays of HDF5 files: Binsparse, AnnData, 10x Genomics, and groups of CSR or CSC."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._interop import host
from ndsparse._interop.files import binsparse
from ndsparse._interop.files.binsparse import dataset_of, import_h5py
from ndsparse._ops.building.asarray import asarray

_OF_ANNDATA = {"X", "obs", "var", "layers", "obsm", "varm", "obsp", "varp", "raw", "raw.X", "uns"}
write = binsparse.write


def _is_by_rows(group: Any, shape: tuple[int, ...]) -> bool:
    for key in ("encoding-type", "h5sparse_format", "format"):
        if key in group.attrs or key in group:
            entry = group.attrs[key] if key in group.attrs else group[key][()]
            stated = np.ravel(entry).astype(str).item()
            if stated[:3].lower() not in ("csr", "csc"):
                raise ValueError(f"{group.name} has the format {stated!r}, and not CSR or CSC")
            return stated[:3].lower() == "csr"
    # 10x Genomics names no format, and stores columns.
    is_of_10x = "shape" in group and ("barcodes" in group or group.name == "/matrix")
    if shape[0] == shape[1] and not is_of_10x:
        raise ValueError(
            f"{group.name} is square, and does not say whether it is CSR or CSC: give it an "
            "attribute format='csr' or 'csc', or pass its datasets to scipy.sparse.csr_array"
        )
    return group["indptr"].size != shape[1] + 1


def _read_compressed(group: Any) -> SparseArray:
    shape = group.attrs.get("shape", group.attrs.get("h5sparse_shape"))
    shape = tuple(map(int, dataset_of(group, "shape", 2) if shape is None else shape))
    by_rows, indptr = _is_by_rows(group, shape), dataset_of(group, "indptr", max(shape) + 1)
    data, indices = (dataset_of(group, name, int(indptr[-1])) for name in ("data", "indices"))
    lines = host.expand_pointers(indptr, shape[0 if by_rows else 1], len(indices))
    result = host.from_entries([lines, indices] if by_rows else [indices, lines], data, shape)
    return result.to_bcsr() if by_rows else result


def _matrices_in(x: Any, path: str, takes_dense: bool) -> Iterator[tuple[str, Any]]:
    if not hasattr(x, "keys"):
        if takes_dense and getattr(x, "ndim", 0) == 2 and x.dtype.kind in "biufc":
            yield path, x
    elif x.keys() >= {"data", "indices", "indptr"}:
        yield path, x
    else:
        for name, child in x.items():
            # AnnData before 0.7 has raw.X.
            inner = f"{path}/{name}".replace("raw.X", "raw/X").lstrip("/")
            yield from _matrices_in(child, inner, takes_dense)


def read(file: BinaryIO, layer: str | None = None) -> SparseArray:
    with import_h5py().File(file, "r") as root:
        if layer is None and "binsparse" in root.attrs:
            return binsparse.from_container(root, root.attrs["binsparse"])
        is_anndata = not _OF_ANNDATA.isdisjoint(root)
        if not (matrices := dict(_matrices_in(root, "", is_anndata))):
            raise ValueError(
                "it is HDF5, but holds no matrix of AnnData or 10x Genomics, no group of CSR or "
                "CSC, and no attribute 'binsparse' at its root: read it with h5py"
            )
        layer = layer or ("X" if is_anndata or len(matrices) > 1 else next(iter(matrices)))
        if (chosen := matrices.get(layer, matrices.get(f"layers/{layer}"))) is None:
            names = sorted(name.removeprefix("layers/") for name in matrices)
            raise ValueError(f"it has no matrix {layer!r}: pass one of {names} as layer=")
        if hasattr(chosen, "keys"):
            return _read_compressed(chosen)
        return asarray(dataset_of(root, chosen.name).reshape(chosen.shape), format="bcsr")
