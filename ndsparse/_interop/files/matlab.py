"""MATLAB files up to version 7, which SciPy reads."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import scipy.io
import scipy.sparse

from ndsparse._core.array import SparseArray
from ndsparse._ops.building.asarray import asarray


def _arrays_in(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if scipy.sparse.issparse(value) or value.dtype.kind in "biufc":
        yield name, value
    elif value.dtype.names and value.size == 1:
        for field in value.dtype.names:
            yield from _arrays_in(f"{name}.{field}", value[field].item())


def read(file: BinaryIO, layer: str | None = None) -> SparseArray:
    if scipy.io.matlab.matfile_version(file)[0] == 2:
        raise ValueError(
            "scipy.io.loadmat reads no MATLAB 7.3: save it with -v7, or use mat73.loadmat"
        )
    stored = scipy.io.loadmat(file, spmatrix=False)
    variables = {name: x for name, x in stored.items() if not name.startswith("__")}
    arrays = dict(pair for item in variables.items() for pair in _arrays_in(*item))
    sparse = [name for name, x in arrays.items() if not isinstance(x, np.ndarray)]
    # SuiteSparse keeps its matrix in a struct, beside right-hand sides and others.
    names = [layer] if layer else ["Problem.A"] if "Problem" in variables else sparse or [*arrays]
    if len(names) != 1 or names[0] not in arrays:
        raise ValueError(f"it has no single matrix {names}: pass one of {[*arrays]} as layer=")
    return asarray(arrays[names[0]])
