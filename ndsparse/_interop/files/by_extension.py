"""Reading and writing files, in the format that their extension names."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.canonical import to_device
from ndsparse._core.operation import unreplayed_operation
from ndsparse._core.validation import (
    as_indices,
    as_shape,
    checked_cast,
    index_dtype_for,
    requested_dtype,
)
from ndsparse._interop import host
from ndsparse._interop.files import frostt, hdf5, matrix_market, npz
from ndsparse._interop.files.archives import read_path
from ndsparse._interop.files.compression import through
from ndsparse._interop.files.formats import FORMATS, extensions
from ndsparse._ops.building.asarray import asarray
from ndsparse._ops.common.operands import operand

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def _naming(source: Any) -> Iterator[None]:
    try:
        yield
    except (ImportError, FileNotFoundError, PermissionError, Warning):
        raise
    except Exception as error:  # Parsers and decompressors raise all kinds for a damaged file.
        cause = f"it lacks {error}" if type(error) is KeyError else str(error) or repr(error)
        raise ValueError(f"cannot read {source}: {cause}") from error


@contextlib.contextmanager
def _replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete and on disk."""
    target = Path(path).resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "x+b") as file:
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def _narrowed(a: SparseArray, named: Any) -> SparseArray:
    """An array that was read in 64-bit mode, with its values in the dtype that the user named."""
    dtype = requested_dtype(named)
    index_dtype = index_dtype_for((*a._sparse_shape, a.nse), a.indices.dtype)
    buffers = jax.tree.map(_jax.to_host, a._buffers)
    buffers = buffers.map_values(lambda x: checked_cast(x, dtype, may_underflow=dtype == named))
    buffers = buffers.map_structure(lambda x: as_indices(x, index_dtype))
    return a._wrap(jax.tree.map(to_device, buffers), a._sparse_shape)


@unreplayed_operation
def load(
    path: PathLike,
    *,
    dtype: Any = None,
    format: str | None = None,
    n_batch: int | None = None,
    n_dense: int | None = None,
    shape: Sequence[int] | None = None,
    kind: str | None = None,
    member: str | None = None,
    layer: str | None = None,
    index_base: int | None = None,
    coords: Sequence[int | str] | None = None,
    weights: bool | int | str | None = None,
    encoding: str | None = None,
    skip_lines: int | None = None,
) -> SparseArray:
    """Read a sparse array. Duplicates are summed, stored zeros kept, and symmetry written out.

    Args:
        path: Matrix Market (`.mtx`), FROSTT (`.tns`), a table (`.txt`, `.csv`, `.tsv`, `.edges`),
            svmlight (`.svm`) or Harwell-Boeing (`.rb`), each also compressed; `.npz`, `.parquet`,
            `.mat`, `.h5` or `.h5ad`; or a folder, `.tar.gz` or `.zip` that holds one of them.
        dtype: of the values. One that is too small for it then rounds to zero, and does not raise.
        format: "bcoo" or "bcsr"; by default "bcsr" only if the file holds compressed rows.
        n_batch: the number of batch axes, if not the file's.
        n_dense: the number of dense axes, if not the file's.
        shape: for a file that does not state its shape, which otherwise ends at the last entry
            along each axis, and for an edge list is square. Any other file must agree with it.
        kind: the extension that the file would have, such as "svm", if its own does not tell.
        member: the file to read in a folder or archive. By default it is the only matrix, or the
            one that is named after its folder.
        layer: the matrix of an HDF5 or MATLAB file, in AnnData "X" by default; or "labels" for
            those of an svmlight file.
        index_base: the first index. By default it is 0 in tables, and 1 in FROSTT and svmlight,
            unless the file says otherwise.
        coords: the columns of a table that hold the coordinates, by name or position, one for each
            axis. By default they are the source and the target, if it is certain which those are.
        weights: the column that holds the values, or false for ones. By default it is the one
            whose name says so, or the third of three without names.
        encoding: of a text file; UTF-8 by default.
        skip_lines: how many lines of a text file to pass over, where a title looks like data.

    Raises:
        ValueError: the file is damaged or breaks its format. The message names it and the cause.

    >>> import ndsparse, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/identity.mtx.gz", ndsparse.eye(3))
    ...     load(f"{folder}/identity.mtx.gz", format="bcsr").indptr.tolist()
    [0, 1, 2, 3]
    """
    given: dict[str, Any] = {"kind": kind, "member": member, "layer": layer, "weights": weights}
    given |= {"index_base": index_base, "encoding": encoding, "skip_lines": skip_lines}
    given["coords"] = None if coords is None else np.array(coords, object, ndmin=1).tolist()
    options = {name: value for name, value in given.items() if value is not None}
    shape, source = None if shape is None else as_shape(shape), Path(path)
    with _naming(path):
        with contextlib.nullcontext() if dtype is None else jax.enable_x64(True):
            result = read_path(source, shape, **options)
        result = result if dtype is None else _narrowed(result, dtype)
        if shape is not None and shape != result.shape:
            raise ValueError(f"it holds shape {result.shape}, not {shape}: omit shape=")
    return asarray(result, format=format, n_batch=n_batch, n_dense=n_dense)


@unreplayed_operation
def save(path: PathLike, a: Any, *, header: bool = True, compressed: bool = False) -> None:
    """Write a sparse array. A failure leaves any earlier file of that name as it was.

    Args:
        path: ends in `.npz`, `.mtx`, `.tns` or `.h5`. Only `.npz` keeps the format, split and
            capacity. The text formats may add `.gz`, `.bz2` or `.xz`.
        a: a sparse array. If the file cannot hold its shape, dtype or fill value, this raises.
        header: if false, a `.tns` file gets no comment with the shape and dtype.
        compressed: whether to deflate an `.npz`, which takes many times as long.

    >>> import ndsparse, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/ones.npz", ndsparse.ones((2, 3, 4), n_batch=1))
    ...     load(f"{folder}/ones.npz").fill_value.tolist()
    [1.0, 1.0]
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save takes the path first and then the array, got {type(path).__name__}")
    kind, compression = extensions(path)
    writers = (frostt, matrix_market) if compression else (frostt, matrix_market, npz, hdf5)
    module: Any = FORMATS.get(kind)
    if module not in writers or kind == "h5ad":
        raise ValueError(
            f"cannot write {path}: its name must end in .npz or .h5, or in .mtx or .tns, which may "
            "add .gz, .bz2 or .xz"
        )
    if compressed and module is not npz:
        raise ValueError(f"compressed= is for .npz, not {path}: a text format may add .gz instead")
    host.require_concrete(a := operand(a), "save")
    options = {frostt: [header], npz: [compressed]}.get(module, [])
    with _replacing(path) as file, through(compression, file, "wb") as stream:
        module.write(stream, a, *options)


@unreplayed_operation
def save_npz(filename: PathLike | BinaryIO, matrix: Any, compressed: bool = True) -> None:
    """Write ndsparse's `.npz` format, with the arguments of pydata's `sparse.save_npz`.

    Args:
        filename: an open binary file, or a path, which gets `.npz` added if it lacks it.
        matrix: a sparse array.
        compressed: whether to deflate the buffers.

    >>> import io, ndsparse
    >>> save_npz(file := io.BytesIO(), ndsparse.eye(2))
    >>> load_npz(io.BytesIO(file.getvalue())).shape
    (2, 2)
    """
    host.require_concrete(matrix := operand(matrix), "save_npz")
    if not isinstance(filename, str | os.PathLike):
        npz.write(filename, matrix, compressed)
        return
    path = os.fspath(filename)
    with _replacing(path if path.lower().endswith(".npz") else f"{path}.npz") as file:
        npz.write(file, matrix, compressed)


@unreplayed_operation
def load_npz(filename: PathLike | BinaryIO) -> SparseArray:
    """Read an `.npz` of ndsparse, SciPy or pydata `sparse` from any path or open binary file.

    >>> import io, scipy.sparse
    >>> scipy.sparse.save_npz(file := io.BytesIO(), scipy.sparse.eye_array(2, format="csr"))
    >>> load_npz(io.BytesIO(file.getvalue())).format
    'bcsr'
    """
    if not isinstance(filename, str | os.PathLike):
        with _naming(getattr(filename, "name", "the open file")):
            return npz.read(filename)
    with open(filename, "rb") as file, _naming(filename):
        return npz.read(file)
