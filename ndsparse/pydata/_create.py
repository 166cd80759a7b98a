"""Making arrays, and pydata's `.npz` files."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import ndsparse
from ndsparse.pydata._base import SparseArray, check_device
from ndsparse.pydata._buffers import Buffered
from ndsparse.pydata._coo import COO, checked_shape
from ndsparse.pydata._gcxs import GCXS
from ndsparse.pydata._held import in_64_bits


def asarray(
    obj: Any,
    /,
    dtype: Any = None,
    *,
    format: Any = None,
    copy: bool | None = False,
    device: Any = None,
) -> Any:
    """A sparse array from a dense or sparse one, or from nested lists."""
    check_device(device)
    if isinstance(obj, SparseArray):
        result = obj.copy() if copy else obj
    elif ndsparse.issparse(obj):
        result = GCXS(obj) if format in ("gcxs", GCXS) else COO(obj)
    else:
        result = COO.from_numpy(np.asanyarray(obj, dtype))
    result = result.asformat(format or result.format)
    return result if dtype is None else result.astype(dtype, copy=False)


def asnumpy(a: Any, dtype: Any = None, order: Any = None) -> np.ndarray:
    """Every cell, as a NumPy array."""
    return np.asarray(asarray(a).todense() if ndsparse.issparse(a) else a, dtype, order)


def full(
    shape: Any,
    fill_value: Any,
    dtype: Any = None,
    format: Any = "coo",
    order: str | None = "C",
    *,
    device: Any = None,
    **kwargs: Any,
) -> Any:
    """An array without entries whose cells read `fill_value`."""
    check_device(device)
    if order not in ("C", None):
        raise NotImplementedError(f"only order='C' is supported, got {order!r}")
    fill = np.asarray(asnumpy(fill_value) if ndsparse.issparse(fill_value) else fill_value, dtype)
    if fill.ndim:
        raise ValueError(f"fill_value must be a scalar, got shape {fill.shape}")
    return COO([], np.empty(0, fill.dtype), shape, fill_value=fill[()]).asformat(format, **kwargs)


def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    shape: Any = None,
    format: Any = None,
    *,
    order: Any = None,
    **kwargs: Any,
) -> Any:
    """`full` with the shape, dtype and format of `a`."""
    format = format or (a.format if isinstance(a, SparseArray) else "coo")
    shape, dtype = a.shape if shape is None else shape, a.dtype if dtype is None else dtype
    return full(shape, fill_value, dtype, format, **kwargs)


def zeros(shape: Any, dtype: Any = float, format: Any = "coo", **kwargs: Any) -> Any:
    return full(shape, 0, np.dtype(dtype), format, **kwargs)


def ones(shape: Any, dtype: Any = float, format: Any = "coo", **kwargs: Any) -> Any:
    return full(shape, 1, np.dtype(dtype), format, **kwargs)


def zeros_like(a: Any, *args: Any, **kwargs: Any) -> Any:
    return full_like(a, 0, *args, **kwargs)


def ones_like(a: Any, *args: Any, **kwargs: Any) -> Any:
    return full_like(a, 1, *args, **kwargs)


empty, empty_like = zeros, zeros_like


@in_64_bits
def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: Any = float,
    format: Any = "coo",
    *,
    device: Any = None,
    **kwargs: Any,
) -> Any:
    """Ones on the `k`-th diagonal."""
    check_device(device)
    matrix = ndsparse.eye(int(N), int(N if M is None else M), int(k), np.dtype(dtype))
    return COO(matrix).asformat(format, **kwargs)


def random(
    shape: Any,
    density: float | None = None,
    nnz: int | None = None,
    random_state: Any = None,
    data_rvs: Callable[[int], Any] | None = None,
    format: Any = "coo",
    fill_value: Any = None,
    idx_dtype: Any = None,
    **kwargs: Any,
) -> Any:
    """Entries at uniformly chosen, distinct cells. A seed gives other numbers than in pydata.

    Args:
        shape: of the array.
        density: the share of cells that get an entry; 0.01 by default.
        nnz: the number of entries, in place of `density`.
        random_state: a seed, or a `Generator` or `RandomState` of NumPy.
        data_rvs: `data_rvs(nnz)` draws the values. By default they are uniform from 0 to 1.
        format: as for `asformat`, which gets `kwargs`.
        fill_value: of the absent cells.
        idx_dtype: of the coordinates.
        **kwargs: see `format`.
    """
    shape = checked_shape(shape)
    cells = math.prod(shape)
    if density is not None and nnz is not None:
        raise ValueError("pass density or nnz, not both")
    density = 0.01 if density is None else density
    if not 0 <= density <= 1:
        raise ValueError(f"density must lie from 0 to 1, got {density}")
    nnz = int(cells * density) if nnz is None else nnz
    if not 0 <= nnz <= cells:
        raise ValueError(f"cannot choose {nnz} of {cells} cells: lower nnz")
    if isinstance(random_state, np.random.RandomState):
        # Its own `choice` would shuffle all the cells.
        random_state = random_state.randint(2**31, size=4)
    rng = np.random.default_rng(random_state)
    places = np.sort(rng.choice(cells, nnz, replace=False, shuffle=False))
    coords = np.unravel_index(places, shape) if shape else ()
    result = COO(
        coords, (data_rvs or rng.random)(nnz), shape, fill_value=fill_value, idx_dtype=idx_dtype
    )
    return result.asformat(format, **kwargs)


def save_npz(filename: Any, matrix: Any, compressed: bool = True) -> None:
    """Write a COO or a GCXS as pydata does, so that either library reads it."""
    if not isinstance(matrix, Buffered):
        raise ValueError(f"cannot save a {type(matrix).__name__}: convert it to COO or GCXS")
    widened = lambda x: x.astype(np.intp, order="C")
    nodes = matrix.get_nodes()
    nodes |= {name: widened(nodes[name]) for name in nodes.keys() & {"coords", "indices", "indptr"}}
    (np.savez_compressed if compressed else np.savez)(filename, **nodes)


@in_64_bits
def load_npz(filename: Any) -> Any:
    """Read an `.npz` of pydata, ndsparse or SciPy from a path or an open binary file."""
    start = filename.tell() if hasattr(filename, "tell") else None
    result = COO(ndsparse.load_npz(filename))
    if start is not None:
        filename.seek(start)
    with np.load(filename) as members:
        if "compressed_axes" in members:
            return GCXS(result, compressed_axes=members["compressed_axes"])
    return result
