"""`A[rows]` for BCSR. Minibatches do this often and it is quick, so every Python step counts."""

from typing import Any

import jax
import numpy as np

from ndsparse import _compat
from ndsparse._core.array import SparseArray
from ndsparse._core.bcsr import BCSR
from ndsparse._core.capacity import affordable, choose_capacity
from ndsparse._core.staging import staged
from ndsparse._core.storage import Buffers
from ndsparse._kernels.structure.compressed import pick_rows
from ndsparse._kernels.structure.take import take_entries
from ndsparse._ops.common.fill import depending_on
from ndsparse._ops.indexing.keys import require_in_range


def rows_in(key: Any, a: SparseArray) -> Any:
    """The rows, if `key` is just one array of them that `take_rows` accepts; otherwise None."""
    *leading, rows = key if isinstance(key, tuple) and key else (key,)
    if not (isinstance(a, BCSR) and isinstance(rows, np.ndarray | jax.Array) and rows.ndim == 1):
        return None
    is_whole = lambda item: isinstance(item, slice) and item == slice(None)
    has_dtype = rows.dtype == a.indptr.dtype or (
        rows.dtype.kind == "i" and _compat.is_concrete(rows)
    )
    on_rows = len(leading) == a.indptr.ndim - 1 and all(map(is_whole, leading))
    return rows if has_dtype and on_rows and a._sparse_shape[0] else None


def _pick(indices: jax.Array, indptr: jax.Array, rows: jax.Array, columns: int, nse: int) -> Any:
    rows = rows.astype(indices.dtype)[(None,) * (indptr.ndim - 1)]
    return pick_rows(indices, indptr, rows, columns, nse)


@staged
def _count(indices: jax.Array, indptr: jax.Array, rows: jax.Array) -> jax.Array:
    return _pick(indices, indptr, rows, 0, 1)[1][..., -1]


def _count_now(indices: jax.Array, indptr: jax.Array, rows: np.ndarray) -> np.ndarray:
    if jax.default_backend() != "cpu":
        return np.asarray(_compat.at_trace_time(_count, indices, indptr, rows))
    # NumPy reads the buffer in place, sooner than a compiled program would start.
    host = np.asarray(indptr)
    return (host[..., 1:][..., rows] - host[..., :-1][..., rows]).sum(-1, np.int64)


@staged
def _copy(
    data: jax.Array,
    indices: jax.Array,
    indptr: jax.Array,
    rows: jax.Array,
    *,
    columns: int,
    nse: int,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    indices, indptr, source = _pick(indices, indptr, rows, columns, nse)
    return take_entries(data, source), indices, indptr


def take_rows(a: SparseArray, rows: Any, nse: int | None) -> BCSR:
    data, indices, indptr, fill, _ = a._buffers
    (height, columns), ask = a._sparse_shape, None
    bound = len(rows) * min(a.nse, columns)
    host = None if isinstance(rows, jax.core.Tracer) else np.asarray(rows)
    if host is not None:
        require_in_range(host, indptr.ndim - 1, height)
    if host is not None and not isinstance(indptr, jax.core.Tracer):
        counts: Any = _count_now(indices, indptr, host)
    else:
        counts = _count(indices, indptr, rows)
        if not affordable(bound * counts.size, (a.nse + len(rows)) * counts.size):
            ask = "use ndsparse.take(A, indices, axis, nse=...) or A.at[key].get(nse=...)"
    nse, ok = choose_capacity(counts, nse, bound=bound, what="this selection", ask=ask)
    if (nse + 1).bit_length() >= 8 * indices.dtype.itemsize:
        raise ValueError(f"this selection has more entries than {indices.dtype} indices can count")
    taken, indices, indptr = _copy(
        data, indices, indptr, depending_on(ok, rows), columns=columns, nse=nse
    )
    return BCSR._wrap(Buffers(taken, indices, indptr, fill), (len(rows), columns))
