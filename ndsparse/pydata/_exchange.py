"""Letting ndsparse's own operations, and Dask, take these arrays."""

import importlib
from typing import Any

import jax
import numpy as np

from ndsparse._core.storage import WIDE_DTYPES
from ndsparse._interop import host
from ndsparse._interop.optional import once_imported
from ndsparse._ops.common.operands import CONVERTERS, RECOGNISERS
from ndsparse.pydata._base import SparseArray
from ndsparse.pydata._create import asnumpy
from ndsparse.pydata._held import in_64_bits
from ndsparse.pydata._moves import concatenate
from ndsparse.pydata._products import tensordot


@in_64_bits
def _widths(x: SparseArray) -> tuple[Any, set[str]]:
    a = x._array
    return a, {a.dtype.name, a._base.indices.dtype.name}


def _as_ndsparse(x: Any) -> Any:
    """The held array itself, unless it must be narrowed, with the usual checks, to 32 bits."""
    if not isinstance(x, SparseArray):
        return NotImplemented
    a, dtypes = _widths(x)
    if jax.enable_x64.value or dtypes.isdisjoint(WIDE_DTYPES):
        return a._alias()
    nodes = x.asformat("coo").get_nodes()
    narrow = host.from_entries(list(nodes["coords"]), nodes["data"], x.shape, x.fill_value)
    return narrow.asformat(a.format)


def _count_numbers(x: SparseArray, **options: Any) -> np.ndarray:
    return asnumpy((~np.isnan(x)).sum(**options))


def _register_with_dask(_: Any) -> None:
    dispatch = importlib.import_module("dask.array.dispatch")
    importlib.import_module("dask.array.chunk_types").register_chunk_type(SparseArray)
    dispatch.concatenate_lookup.register(SparseArray, concatenate)
    dispatch.tensordot_lookup.register(SparseArray, tensordot)
    dispatch.take_lookup.register(SparseArray, np.take)
    # Counts are dense, as their fill values would differ from chunk to chunk.
    dispatch.numel_lookup.register(SparseArray, dispatch.numel_lookup.dispatch(np.ndarray))
    dispatch.nannumel_lookup.register(SparseArray, _count_numbers)


def install() -> None:
    # First, since pydata's converter takes these for its own where they stand in for it.
    CONVERTERS.insert(0, _as_ndsparse)
    RECOGNISERS.append(lambda x: isinstance(x, SparseArray))
    once_imported("dask.array", _register_with_dask)
