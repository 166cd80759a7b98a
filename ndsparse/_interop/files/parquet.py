"""Parquet tables: a row for each entry, with its coordinates."""

from typing import Any, BinaryIO

import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._interop import host
from ndsparse._interop.files import columns
from ndsparse._interop.files.cells import Cells


def read(
    file: BinaryIO, shape: Any, index_base: int = 0, coords: Any = None, weights: Any = None
) -> SparseArray:
    import pyarrow.parquet

    names = (source := pyarrow.parquet.ParquetFile(file)).schema_arrow.names
    with columns.advising(names, []):
        nodes, weight = columns.choose(names, len(names), coords, weights)
        table = source.read([names[i] for i in nodes + weight])
        error = lambda row, fault: ValueError(f"row {row} {fault}")
        cells = Cells({i: table[names[i]] for i in nodes + weight}, error)
        at = cells.indices(nodes, index_base, shape)
        values = cells.numbers(weight[0]) if weight else np.ones(len(table))
    shape = shape or columns.shape_of(at, columns.node_axes(names, nodes, coords), {})
    return host.from_entries(at, values, shape)
