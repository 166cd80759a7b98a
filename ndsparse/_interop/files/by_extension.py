"""Reading and writing files, in the format that their extension names."""

import bz2
import contextlib
import gzip
import lzma
import os
import shutil
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from ndsparse._core.array import SparseArray
from ndsparse._core.operation import operation
from ndsparse._core.validation import as_shape
from ndsparse._interop import host
from ndsparse._interop.files import binsparse, frostt, matrix_market, npz
from ndsparse._interop.files.text import Lines
from ndsparse._ops.building.asarray import asarray
from ndsparse._ops.common.operands import operand

PathLike = str | os.PathLike[str]

_TEXT_FORMATS = {".mtx": matrix_market, ".mm": matrix_market, ".tns": frostt}
_FORMATS = _TEXT_FORMATS | {".npz": npz, ".h5": binsparse, ".hdf5": binsparse}
_COMPRESSORS: dict[str, Any] = {
    # Without the file's name, which is a temporary one while it is written.
    ".gz": lambda file, mode: gzip.GzipFile("", mode, 6, file),
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
# What the parsers and decompressors raise for a damaged file.
_DAMAGE = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    MemoryError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
    lzma.LZMAError,
    zipfile.BadZipFile,
    zlib.error,
)


def _format_of(path: PathLike) -> tuple[Any, Any]:
    """The module for the format, and what wraps an open file to undo or apply its compression."""
    name = Path(Path(path).name.lower())
    if name.suffix in _COMPRESSORS and (inner := Path(name.stem).suffix) in _TEXT_FORMATS:
        return _TEXT_FORMATS[inner], _COMPRESSORS[name.suffix]
    if name.suffix in _FORMATS:
        return _FORMATS[name.suffix], lambda file, mode: contextlib.nullcontext(file)
    raise ValueError(
        f"cannot tell the format of {path}: its name must end in one of {', '.join(_FORMATS)}, and "
        f"a text format may add one of {', '.join(_COMPRESSORS)}"
    )


@contextlib.contextmanager
def _naming(source: Any) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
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


@operation
def load(
    path: PathLike,
    *,
    format: str | None = None,
    n_batch: int | None = None,
    n_dense: int | None = None,
    shape: Sequence[int] | None = None,
) -> SparseArray:
    """Read a sparse array. Duplicates are summed, stored zeros kept, and symmetry written out.

    Args:
        path: Matrix Market (`.mtx`, `.mm`) or FROSTT (`.tns`), each also with `.gz`, `.bz2` or
            `.xz`; Binsparse (`.h5`, `.hdf5`, `.npz`); or an `.npz` of ndsparse, SciPy or pydata
            `sparse`.
        format: "bcoo" or "bcsr"; by default "bcsr" only if the file holds compressed rows.
        n_batch: the number of batch axes, if not the file's.
        n_dense: the number of dense axes, if not the file's.
        shape: for a FROSTT file that does not state its shape, which otherwise ends at the last
            entry along each axis. Any other file must agree with it.

    Raises:
        ValueError: the file is damaged or breaks its format. The message names it and the cause.

    >>> import ndsparse, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/identity.mtx.gz", ndsparse.eye(3))
    ...     load(f"{folder}/identity.mtx.gz", format="bcsr").indptr.tolist()
    [0, 1, 2, 3]
    """
    module, decompress = _format_of(path)
    shape = None if shape is None else as_shape(shape)
    with open(path, "rb") as file, _naming(path), decompress(file, "rb") as stream:
        if module in _TEXT_FORMATS.values():
            with contextlib.closing(Lines(stream, path)) as lines:
                result = frostt.read(lines, shape) if module is frostt else module.read(lines)
        else:
            result = module.read(stream)
        if shape is not None and shape != result.shape:
            raise ValueError(f"it holds shape {result.shape}, not {shape}: omit shape=")
    return asarray(result, format=format, n_batch=n_batch, n_dense=n_dense)


@operation
def save(path: PathLike, a: Any) -> None:
    """Write a sparse array. A failure leaves any earlier file of that name as it was.

    Args:
        path: ends as for `load`. Only `.npz` keeps the format, split and capacity.
        a: a sparse array. If the file cannot hold its shape, dtype or fill value, this raises.

    >>> import ndsparse, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/ones.npz", ndsparse.ones((2, 3, 4), n_batch=1))
    ...     load(f"{folder}/ones.npz").fill_value.tolist()
    [1.0, 1.0]
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save takes the path first and then the array, got {type(path).__name__}")
    module, compress = _format_of(path)
    host.require_concrete(a := operand(a), "save")
    with _replacing(path) as file, compress(file, "wb") as stream:
        module.write(stream, a)


@operation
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


@operation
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
