"""Errors that name the file which the user named."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def reading_from(source: Any) -> Iterator[None]:
    try:
        yield
    except (ImportError, FileNotFoundError, PermissionError, Warning):
        raise
    except Exception as error:  # Parsers and decompressors raise all kinds for a damaged file.
        cause = f"it lacks {error}" if type(error) is KeyError else str(error) or repr(error)
        cause = f"its JSON is damaged: {cause}" if type(error) is json.JSONDecodeError else cause
        raise ValueError(f"cannot read {source}: {cause}") from error


@contextlib.contextmanager
def writing_to(path: str | os.PathLike[str]) -> Iterator[None]:
    """The system's errors would name a temporary file."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
