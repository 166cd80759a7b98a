"""The arrays in groups of HDF5 and Zarr: Binsparse, AnnData, 10x Genomics, and plain CSR or CSC."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from ndsparse._core.validation import as_shape
from ndsparse._interop.files import binsparse
from ndsparse._interop.files.datasets import (
    Dataset,
    get_json,
    has_member,
    is_elsewhere,
    is_group,
    is_zarr,
    member,
    names_in,
)
from ndsparse._interop.files.levels import Level, Stored

# Of the layout that docs/stores.md specifies.
VERSION = 1
COMPRESSED = ("indptr", "indices", "data")
MAPPING = {"encoding-type": "dict", "encoding-version": "0.1.0"}
_OF_ANNDATA = ("X", "obs", "var", "layers", "obsm", "varm", "obsp", "varp", "raw", "raw.X", "uns")
# Links may lead round in circles.
_MOST_LISTED, _DEEPEST = 10_000, 16


def _is_by_rows(group: Any, shape: tuple[int, ...], n_pointers: int) -> bool:
    for key in ("encoding-type", "h5sparse_format", "format"):
        if key in group.attrs or key in group:
            entry = group.attrs[key] if key in group.attrs else _text(group[key])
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
    return n_pointers != shape[1] + 1


def _text(node: Any) -> Any:
    if is_zarr(node) or node.size != 1:
        return Dataset(node, "format").whole(1)
    return node[()]


def _compressed(group: Any, is_marked: bool) -> Stored:
    pointers, indices, values = (Dataset(member(group, name), name) for name in COMPRESSED)
    shape = group.attrs.get("shape")
    shape = group.attrs.get("h5sparse_shape") if shape is None else shape
    shape = Dataset(member(group, "shape"), "shape").whole(2) if shape is None else shape
    if len(shape := as_shape([int(size) for size in shape])) != 2:
        raise ValueError(f"its shape {shape} is not that of a matrix")
    order = [0, 1] if _is_by_rows(group, shape, pointers.size) else [1, 0]
    levels = [Level((shape[order[0]],)), Level((shape[order[1]],), (indices,), pointers)]
    count = indices.size
    if is_marked and is_zarr(group) and pointers.size > shape[0] + 1:
        # An append, which starts with the pointers, is under way or was killed.
        count = int(pointers.read(shape[0], shape[0] + 1)[0])
    format = "bcsr" if order[0] == 0 else "bcoo"
    return Stored(shape, levels, order, values, values.dtype.newbyteorder("="), count, 0, format)


def _dense(node: Any) -> Stored:
    values = Dataset(node, node.name)
    dtype = values.dtype.newbyteorder("=")
    # Without columns, a few bytes can claim more rows than there is room for pointers.
    format = "bcsr" if node.shape[0] <= values.size + 2**24 else "bcoo"
    return Stored(node.shape, [Level(node.shape)], [0, 1], values, dtype, values.size, 0, format)


def _mark_of(group: Any) -> dict[str, Any] | None:
    if (mark := get_json(group, "ndsparse")) is None:
        return None
    if not isinstance(mark, dict) or "version" not in mark:
        raise ValueError("its attribute 'ndsparse' states no version of the layout")
    if mark["version"] != VERSION:
        raise ValueError(
            f"it has layout version {mark['version']}, but this ndsparse reads version {VERSION}: "
            "upgrade"
        )
    return mark


def is_sparse_array(node: Any) -> bool:
    if node is None or not is_group(node):
        return False
    if all(has_member(node, name) for name in COMPRESSED):
        return True
    attributes = node.attrs
    if "shape" in attributes and str(attributes.get("encoding-type")).startswith("cs"):
        return True
    return "binsparse" in attributes or "ndsparse" in attributes


def stored_in(node: Any) -> Stored:
    if not is_group(node):
        stored = _dense(node)
    else:
        mark = _mark_of(node)
        if "binsparse" in node.attrs:
            stored = binsparse.described(node, get_json(node, "binsparse"))
        else:
            stored = _compressed(node, mark is not None)
        stored.mark, stored.may_have_tail = mark, mark is not None and is_zarr(node)
    stored.require_fitting_datasets()
    return stored


def _is_array(node: Any, takes_dense: bool) -> bool:
    is_dense = getattr(node, "ndim", 0) == 2 and node.dtype.kind in "biufc"
    return is_sparse_array(node) or (takes_dense and is_dense)


def _nodes_under(root: Any) -> Iterator[tuple[str, Any]]:
    groups = deque([("", root)])
    while groups:
        path, group = groups.popleft()
        for name in names_in(group):
            if is_elsewhere(node := group.get(name), group):
                continue
            yield (inner := f"{path}/{name}".lstrip("/")), node
            if is_group(node) and inner.count("/") < _DEEPEST and not is_sparse_array(node):
                groups.append((inner, node))


def find(root: Any, layer: str | None) -> Stored:
    """The array that `layer` names: by default the root, AnnData's X, or the only one."""
    if not layer and is_sparse_array(root):
        return stored_in(root)
    is_anndata = any(has_member(root, name) for name in _OF_ANNDATA)
    name = layer or ("X" if is_anndata else "")
    if name:
        # AnnData before 0.7 has raw.X.
        for path in dict.fromkeys([name, f"layers/{name}", name.replace("raw/X", "raw.X")]):
            if _is_array(node := member(root, path), takes_dense=True):
                return stored_in(node)
    listed = list(itertools.islice(_nodes_under(root), _MOST_LISTED))
    arrays = {path: node for path, node in listed if _is_array(node, is_anndata)}
    if not name and len(arrays) == 1 and len(listed) < _MOST_LISTED:
        return stored_in(*arrays.values())
    if not arrays and is_sparse_array(root):
        raise ValueError(f"it is one array, and has no layer {layer!r}: omit layer=")
    if not arrays:
        raise ValueError(
            "it holds no matrix of AnnData or 10x Genomics, no group of CSR or CSC, and no "
            f"attribute 'binsparse': read it with {'zarr' if is_zarr(root) else 'h5py'}"
        )
    names = sorted(x.removeprefix("layers/").replace("raw.X", "raw/X") for x in arrays)
    raise ValueError(f"it has no matrix {name or 'X'!r}: pass one of {names[:50]} as layer=")


def with_parents(root: Any, path: str) -> Any:
    """The group at `path`. New ones on the way are what AnnData calls a mapping."""
    group = root
    for name in filter(None, path.split("/")):
        if name not in group:
            group.create_group(name).attrs.update(MAPPING)
        group = group[name]
    return group
