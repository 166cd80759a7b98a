"""To and from pydata `sparse`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._core.operation import operation
from ndsparse._interop import host
from ndsparse._interop.optional import import_optional, is_instance


def from_pydata(x: Any) -> Any:
    if not is_instance(x, "sparse", "SparseArray"):
        return NotImplemented
    if is_instance(x, "sparse", "GCXS") and x.ndim:
        axes = x.compressed_axes or ()
        return from_gcxs(x.data, x.indices, x.indptr, x.shape, axes, x.fill_value)
    x = x.asformat("coo")
    return host.from_entries(x.coords, x.data, x.shape, x.fill_value)


def from_gcxs(
    data: Any, indices: Any, indptr: Any, shape: Sequence[int], compressed: Sequence[int], fill: Any
) -> SparseArray:
    """GCXS is CSR whose rows run over the `compressed` axes, and whose columns over the others."""
    if len(shape) < 2:
        return host.from_entries([indices][: len(shape)], data, shape, fill)
    if len(shape) == 2 and tuple(compressed) == (0,):
        return host.with_nonzero_fill(host.from_csr(data, indices, indptr, shape), fill)
    others = [axis for axis in range(len(shape)) if axis not in compressed]
    rows = host.expand_pointers(indptr, math.prod(shape[axis] for axis in compressed), len(data))
    coords: dict[int, np.ndarray] = {}
    for axes, flat in ((compressed, rows), (others, indices)):
        coords.update(zip(axes, np.unravel_index(flat, [shape[i] for i in axes]), strict=True))
    return host.from_entries([coords[axis] for axis in range(len(shape))], data, shape, fill)


@operation
def to_pydata(a: SparseArray, copy: bool = True) -> Any:
    sparse = import_optional("sparse", "pydata", "to_pydata")
    host.require_concrete(a, "to_pydata")
    options = {"shape": a.shape, "fill_value": host.single_fill(a, "a pydata array")}
    own = np.array if copy else np.asarray
    if host.is_csr_matrix(a):
        return sparse.GCXS(tuple(map(own, host.csr_buffers(a))), compressed_axes=(0,), **options)
    entries = host.entries_of(a)
    return sparse.COO(
        entries.coordinate_rows(), own(entries.values), sorted=True, has_duplicates=False, **options
    )
