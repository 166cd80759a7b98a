"""Reading and writing files, in the format that their extension names."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._core.operation import unreplayed_operation
from ndsparse._core.validation import (
    as_shape,
)
from ndsparse._interop import host
from ndsparse._interop.files import (
    chunked,
    frostt,
    matrix_market,
    npz,
    pieces,
    saving,
    stores,
)
from ndsparse._interop.files.archives import file_in, read_path
from ndsparse._interop.files.compression import through
from ndsparse._interop.files.errors import reading_from, writing_to
from ndsparse._interop.files.formats import FORMATS, extensions
from ndsparse._interop.files.loading import Request, lazily, require_rows
from ndsparse._interop.files.replacing import new_file, workspace
from ndsparse._ops.common.operands import operand

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def _replacing(path: PathLike) -> Iterator[BinaryIO]:
    target = Path(path).resolve()
    with writing_to(path), workspace(target) as scratch, new_file(target, scratch) as file:
        yield file


@unreplayed_operation
def load(
    path: PathLike,
    *,
    rows: slice | range | None = None,
    chunks: Any = None,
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
) -> Any:
    """Read a sparse array. Duplicates are summed, stored zeros kept, and symmetry written out.

    Args:
        path: Matrix Market (`.mtx`), FROSTT (`.tns`), a table (`.txt`, `.csv`, `.tsv`, `.edges`),
            svmlight (`.svm`) or Harwell-Boeing (`.rb`), each also compressed; `.npz`, `.parquet`,
            `.mat`, `.h5` or `.h5ad`; a folder, `.tar.gz` or `.zip` that holds one of them; or a
            Zarr store.
        rows: the part of the first axis to return. HDF5 and Zarr read only that.
        chunks: for a Dask array of sparse chunks, which reads HDF5 or Zarr when it is computed: the
            rows of a chunk, "auto", or Dask's tuple for all axes.
        dtype: of the values. One that is too small for it then rounds to zero, and does not raise.
        format: "bcoo" or "bcsr"; by default as it was saved, or "bcsr" for compressed rows.
        n_batch: the number of batch axes, if not the file's.
        n_dense: the number of dense axes, if not the file's.
        shape: for a file that does not state its shape, which otherwise ends at the last entry
            along each axis, and for an edge list is square. Any other file must agree with it.
        kind: the extension that the file would have, such as "svm", if its own does not tell.
        member: the file to read in a folder or archive. By default it is the only matrix, or the
            one that is named after its folder.
        layer: the array of an HDF5, Zarr or MATLAB file, in AnnData "X" by default; or "labels"
            for those of an svmlight file.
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
    request = Request(None if shape is None else as_shape(shape), dtype, format, n_batch, n_dense)
    require_rows(chosen := slice(None) if rows is None else rows)
    with reading_from(path):
        source = Path(path)
        if (place := stores.to_read(source, kind, layer)) is None and source.is_dir():
            source = file_in(source, options.pop("member", None))
            place = stores.to_read(source, kind, layer)
        if place and (unused := sorted(options.keys() - {"kind", "layer"})):
            raise ValueError(f"its format has no use for {unused[0]}=")
        if place is None and chunks is not None:
            raise ValueError("only HDF5 and Zarr are read in chunks: load it, and save it as .zarr")
    if place and chunks is not None:
        return lazily(place, request, chosen, chunks)
    with reading_from(path):
        if place:
            result = stores.with_stored(place, lambda stored: request.rows_of(stored, chosen))
        else:
            result = request.typed(lambda: read_path(source, request.shape, **options))
            request.require_shape(result.shape)
            result = result if rows is None else result[rows.start : rows.stop : rows.step]
    return request.arranged(result)


@unreplayed_operation
def save(
    path: PathLike,
    a: Any,
    *,
    append: bool = False,
    layer: str | None = None,
    header: bool = True,
    compressed: bool = False,
) -> None:
    """Write a sparse array. A failure, or a kill, leaves what was stored before as it was.

    Args:
        path: ends in `.npz`, `.zarr`, `.h5`, `.mtx` or `.tns`. Only `.npz` keeps the capacity. The
            text formats may add `.gz`, `.bz2` or `.xz`.
        a: a sparse array, or a Dask array of them, which Zarr and HDF5 take chunk by chunk. If the
            file cannot hold its shape, dtype or fill value, this raises.
        append: whether to add `a` to the end of the first axis of a Zarr or HDF5 array, which is
            created if there is none.
        layer: the name of the array in a Zarr store or HDF5 file, whose other contents stay. That
            may be AnnData's, such as an `.h5ad`.
        header: if false, a `.tns` file gets no comment with the shape and dtype.
        compressed: whether to deflate an `.npz`, which takes many times as long.

    Raises:
        FileExistsError: the place holds other data than one sparse array.

    >>> import ndsparse, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/ones.npz", ndsparse.ones((2, 3, 4), n_batch=1))
    ...     load(f"{folder}/ones.npz").fill_value.tolist()
    [1.0, 1.0]
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save takes the path first and then the array, got {type(path).__name__}")
    kind, compression = extensions(path)
    module: Any = FORMATS.get(kind)
    is_single = module in (frostt, matrix_market) or (module is npz and not compression)
    place = None if is_single else stores.to_write(Path(path), layer)
    if not is_single and place is None:
        raise ValueError(
            f"cannot write {path}: its name must end in .npz, .zarr or .h5, or in .mtx or .tns, "
            "which may add .gz, .bz2 or .xz"
        )
    if compressed and module is not npz:
        raise ValueError(f"compressed= is for .npz, not {path}: a text format may add .gz instead")
    if place:
        with writing_to(path):
            saving.save(place, functools.partial(_source_of, a), append)
        return
    if append or layer is not None:
        raise ValueError(f"append= and layer= are for .zarr and .h5, not {path}")
    host.require_concrete(a := operand(a.compute() if chunked.is_dask(a) else a), "save")
    options = {frostt: [header], npz: [compressed]}.get(module, [])
    with _replacing(path) as file, through(compression, file, "wb") as stream:
        module.write(stream, a, *options)


def _source_of(a: Any, scratch: Path) -> pieces.Source:
    return chunked.spilled(a, scratch) if chunked.is_dask(a) else pieces.of_array(operand(a))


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
        with reading_from(getattr(filename, "name", "the open file")):
            return npz.read(filename)
    with open(filename, "rb") as file, reading_from(filename):
        return npz.read(file)
