"""Compressed streams, and the limit on what they may unpack to."""

import bz2
import contextlib
import gzip
import lzma
from typing import Any

COMPRESSORS: dict[str, Any] = {
    # Without the file's name, which is a temporary one while it is written.
    ".gz": lambda file, mode: gzip.GzipFile("", mode, 6, file),
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def through(compression: str, file: Any, mode: str) -> Any:
    return COMPRESSORS.get(compression, lambda *_: contextlib.nullcontext(file))(file, mode)


def require_plausible(unpacked: int, packed: int) -> None:
    """Even the most regular list of entries shrinks only about 160 times."""
    if unpacked > max(2**26, 400 * packed):
        raise ValueError(
            "it unpacks to over 64 MiB and 400 times its size, which is the limit: if you trust "
            "it, unpack it first"
        )
