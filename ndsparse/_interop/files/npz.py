"""Our own `.npz` format, which docs/files.md specifies, and those of other libraries."""

import json
import math
import zipfile
from typing import Any, BinaryIO

import jax.numpy as jnp
import numpy as np
import scipy.sparse

from ndsparse import _jax
from ndsparse._core import validation
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import BCOO
from ndsparse._core.bcsr import BCSR
from ndsparse._interop import host
from ndsparse._interop.files import binsparse
from ndsparse._interop.files.compression import require_plausible
from ndsparse._interop.pydata import from_gcxs
from ndsparse._ops.common.operands import operand

VERSION = 1


def _portable(values: np.ndarray) -> np.ndarray:
    """NumPy's file format has no name for bfloat16 and its kin, so they are stored as bits."""
    return values if host.is_builtin(values.dtype) else values.view(f"u{values.dtype.itemsize}")


def write(file: BinaryIO, a: SparseArray, compressed: bool) -> None:
    data, indices = np.array(a.data), np.array(a.indices)
    # Whatever lay in the padding stays out of the file.
    padding = ~host.stored_mask(a)
    data[padding] = 0
    own_padding = padding[tuple(map(slice, indices.shape[: a.n_batch]))]
    if own_padding.any():
        indices[own_padding] = a._sparse_shape[1] if isinstance(a, BCSR) else a._sparse_shape
    members: dict[str, Any] = {
        "ndsparse_version": VERSION,
        "format": a.format,
        "shape": np.array(a.shape, np.int64),
        "dtype": a.dtype.name,
    }
    # Before the required members, so that a damaged zip directory cannot lose it unnoticed.
    if a._fill is not None:
        members["fill_value"] = _portable(_jax.to_host(a._fill))
    members |= {"data": _portable(data), "indices": indices}
    if isinstance(a, BCSR):
        members["indptr"] = _jax.to_host(a.indptr)
    (np.savez_compressed if compressed else np.savez)(file, **members)


def _read_own(members: dict[str, np.ndarray]) -> SparseArray:
    if (version := members["ndsparse_version"].item()) != VERSION:
        raise ValueError(
            f"it has format version {version}, but this ndsparse reads version {VERSION}: upgrade"
        )
    if (format := members["format"].item()) not in ("bcoo", "bcsr"):
        raise ValueError(f"its format is {format!r}, not 'bcoo' or 'bcsr'")
    dtype, shape = jnp.dtype(members["dtype"].item()), tuple(members["shape"].tolist())
    # Version 0.1 also stored an unpickled array's values as bits.
    are_bits = lambda x: not host.is_builtin(dtype) or x.dtype.name == f"uint{8 * dtype.itemsize}"
    values = lambda x: x.view(dtype) if are_bits(x) else x
    data, indices = values(members["data"]), members["indices"]
    batch = shape[: indices.ndim - (2 if format == "bcoo" else 1)]
    if data.shape[: len(batch)] != batch:
        raise ValueError(f"its data of shape {data.shape} do not fit its shape {shape}")
    result: SparseArray
    if format == "bcoo":
        result = BCOO((data, indices), shape=shape)
    else:
        result = BCSR((data, indices, members["indptr"]), shape=shape)
    if "fill_value" in members:
        return result.with_fill(validation.as_values(values(members["fill_value"])))
    return result


def _read_pydata(members: dict[str, np.ndarray]) -> SparseArray:
    data, shape, fill = members["data"], members["shape"].tolist(), members["fill_value"][()]
    if "coords" in members:
        return host.from_entries(list(members["coords"]), data, shape, fill)
    compressed = members["compressed_axes"].tolist()
    return from_gcxs(data, members["indices"], members["indptr"], shape, compressed, fill)


def _require_declared_size(archive: Any) -> None:
    """Equal values and padding pack very well, but the shape or the indices account for them."""
    members = archive.zip.infolist()
    sizes = {x.filename.removesuffix(".npy"): x.file_size for x in members}
    cells = math.prod(archive["shape"].tolist()) if 0 < sizes.get("shape", 0) < 2**12 else 0
    slots = min(sizes.get("data", 0), sizes.get("indices", 0)) * ("ndsparse_version" in sizes)
    if (unpacked := sum(sizes.values())) > 256 * max(cells, slots):
        require_plausible(unpacked, sum(x.compress_size for x in members))


def read(file: BinaryIO) -> SparseArray:
    try:
        archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
    except zipfile.BadZipFile as error:
        raise ValueError("it is no zip archive, or an incomplete one") from error
    with archive:
        _require_declared_size(archive)
        if "ndsparse_version" in archive:
            return _read_own(dict(archive))
        if "binsparse" in archive:
            stored = binsparse.described(archive, json.loads(archive["binsparse"].item()))
            stored.require_fitting_datasets()
            return stored.read(0, stored.shape[0])
        if "fill_value" in archive:
            return _read_pydata(dict(archive))
        if "format" not in archive:
            raise ValueError(
                f"it holds {archive.files}, and no sparse array of ndsparse, SciPy, pydata "
                "sparse or Binsparse: read it with numpy.load"
            )
    file.seek(0)
    return operand(scipy.sparse.load_npz(file))
