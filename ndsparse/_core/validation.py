"""Checks on the buffers and arguments that users hand in."""

import contextlib
import inspect
import operator
import os
import sys
import traceback
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.typing import DTypeLike

from ndsparse import _jax
from ndsparse._run.replay import warn

_ENABLE_X64 = "turn on 64-bit mode with jax.config.update('jax_enable_x64', True)"
# The files between a warning and the user's line.
_INTERNAL = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__)


def as_shape(shape: Any) -> tuple[int, ...]:
    sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    if any(size < 0 for size in sizes):
        raise ValueError(f"shape {sizes} has a negative size")
    return sizes


def index_dtype_for(sizes: Iterable[int], at_least: DTypeLike = np.int32) -> np.dtype:
    """int32 or int64: wide enough for `at_least`, and for padding equal to each size."""
    largest = max(sizes, default=0)
    # Every new array asks, so the usual answer comes first.
    if largest < 2**31 and at_least == np.int32:
        return np.dtype(np.int32)
    if not jnp.issubdtype(at_least, jnp.integer):
        raise TypeError(f"indices must be integers, got {np.dtype(at_least)}: cast them to int32")
    widest = np.dtype(jax.dtypes.canonicalize_dtype(np.int64))
    if largest > np.iinfo(widest).max:
        remedy = _ENABLE_X64 if largest < 2**63 else "split it over several axes"
        raise ValueError(f"a size of {largest} does not fit {widest} indices: {remedy}")
    needs_64 = largest > np.iinfo(np.int32).max or np.dtype(at_least).itemsize == 8
    return widest if needs_64 else np.dtype(np.int32)


def unpack_buffers(cls: type, args: object, names: Sequence[str]) -> Sequence[Any]:
    """The first argument of a constructor, where other libraries take quite different things."""
    if isinstance(args, tuple | list) and len(args) == len(names):
        return args
    got = f"{len(args)} items" if isinstance(args, tuple | list) else type(args).__name__
    raise TypeError(
        f"{cls.__name__} takes the tuple ({', '.join(names)}), got {got}: ndsparse.asarray "
        "converts an array, and ndsparse.from_coords((row, col), data, shape) takes coordinates"
    )


def overrides_numpy(x: object) -> bool:
    """Whether `x` is an ndarray whose class changes NumPy's functions, as one with units does."""
    # The subclass that JAX wraps NumPy's arrays in while it differentiates has an `aval`.
    return (
        isinstance(x, np.ndarray)
        and not hasattr(x, "aval")
        and any(
            getattr(type(x), hook) is not getattr(np.ndarray, hook)
            for hook in ("__array_ufunc__", "__array_function__")
        )
    )


def as_buffer(x: Any) -> Any:
    """A JAX or NumPy array. Host data stays on the host, at full width, until it is checked."""
    if isinstance(x, jax.Array):
        return x
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask: pass x.filled(0)")
    if overrides_numpy(x):
        raise TypeError(
            f"a {type(x).__name__} is more than its numbers: pass np.asarray(x) for them"
        )
    if hasattr(x, "nse") and x.ndim <= 1:
        # Whatever takes a vector or a count costs its length anyway.
        return x.todense()
    if scipy.sparse.issparse(x):
        raise TypeError(f"expected a dense array, got {type(x).__name__}: use ndsparse.asarray")
    return np.asarray(x) if _jax.is_concrete(x) else jnp.asarray(x)


def _caller() -> tuple[int, str]:
    """How many frames up the first one outside this package lies, and the name of its module."""
    frame, depth = inspect.currentframe(), 0
    while frame and frame.f_code.co_filename.startswith(_INTERNAL):
        frame, depth = frame.f_back, depth + 1
    return depth, frame.f_globals.get("__name__", "") if frame else ""


def is_called_by_dask() -> bool:
    """By Dask's own code, which composes its steps with toolz; not by a function that it maps."""
    return "dask.array" in sys.modules and _caller()[1].startswith(("dask.", "toolz."))


def refuse_narrowing_on_a_cluster(dtype: np.dtype) -> None:
    """Dask would go on to label the narrowed results as 64-bit ones."""
    if dtype not in (np.float64, np.complex128) or jax.enable_x64.value:
        return
    stack = traceback.walk_stack(inspect.currentframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in stack)
    if any(name.startswith("distributed.") for name in modules):
        raise ValueError(
            f"an array of {dtype} reached a process of the cluster that is not in 64-bit mode: "
            "set JAX_ENABLE_X64=1 in the environment before the cluster starts"
        )


def requested_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype that JAX gives for a `dtype=` argument, with its warning if that is narrower."""
    given = jax.dtypes.canonicalize_dtype(dtype)
    is_default = any(dtype is kind for kind in (int, float, complex))
    if not is_default and given != np.dtype(dtype):
        # Dask spells out NumPy's default for every count. A sum that would wrap round raises.
        if given.kind in "iu" and is_called_by_dask():
            return given
        warn(
            f"the requested dtype {np.dtype(dtype)} is not available, and is truncated to {given}: "
            + _ENABLE_X64,
            UserWarning,
            stacklevel=_caller()[0],
        )
    return given


def as_values(data: Any, *, may_underflow: bool = False) -> Any:
    """Values in a dtype that JAX has. Those that narrowing would spoil raise."""
    data = as_buffer(data)
    if not (jnp.issubdtype(data.dtype, jnp.number) or data.dtype == bool):
        raise TypeError(f"values must be numbers or booleans, got dtype {data.dtype}")
    if data.dtype.char in "gG":
        raise TypeError(f"JAX has no {data.dtype}: cast the values to float64 or complex128")
    native = data.dtype if data.dtype.isnative else data.dtype.newbyteorder()
    return checked_cast(data, jax.dtypes.canonicalize_dtype(native), may_underflow=may_underflow)


def checked_cast(data: Any, dtype: np.dtype, *, may_underflow: bool = False) -> Any:
    """`data` in `dtype`. A concrete value that would wrap, or become infinite or zero, raises.

    With `may_underflow`, for a dtype that the user named, zero counts as a rounding like any other.
    """
    if data.dtype == dtype or not _jax.is_concrete(data):
        return data if data.dtype == dtype else data.astype(dtype)
    host = _jax.to_host(data)
    if host.dtype.kind in "iuf" and dtype.kind in "iu":
        _require_fit(host, dtype, "value")
    with np.errstate(over="ignore", under="ignore"):
        cast = host.astype(dtype)
    if not jnp.issubdtype(dtype, jnp.inexact) or np.can_cast(host.dtype, dtype):
        return cast
    for part in (np.real, np.imag) if dtype.kind == "c" else (np.real,):
        is_finite = np.isfinite(part(cast))
        if not is_finite.all() and (lost := ~is_finite & np.isfinite(part(host))).any():
            raise ValueError(
                f"value {host[lost][0]} does not fit {dtype}, and would become infinite: scale the "
                f"values, or {_wider(dtype)}"
            )
    # XLA reads subnormal numbers as zero, except in float16.
    limits = jnp.finfo(dtype)
    smallest = limits.smallest_subnormal if dtype == np.float16 else limits.tiny
    if not may_underflow and (lost := (abs(cast) < smallest) & (host != 0)).any():
        raise ValueError(
            f"value {host[lost][0]} does not fit {dtype}, and would underflow to zero: scale the "
            f"values, or {_wider(dtype)}; if zero will do, pass dtype='{dtype}' to asarray or "
            "load, or cast the values yourself"
        )
    return cast


def _wider(dtype: np.dtype) -> str:
    is_widest = dtype.name in ("int32", "uint32", "float32", "complex64")
    return _ENABLE_X64 if is_widest and not jax.enable_x64.value else "use a wider dtype"


def as_indices(indices: Any, dtype: np.dtype, name: str = "index") -> Any:
    if indices.dtype == dtype:
        return indices
    if _jax.is_concrete(indices):
        _require_fit(_jax.to_host(indices), dtype, name)
        return _jax.to_host(indices).astype(dtype)
    if indices.dtype.kind == "u" and indices.dtype.itemsize >= dtype.itemsize:
        indices = jnp.minimum(indices, jnp.asarray(np.iinfo(dtype).max, indices.dtype))
    return indices.astype(dtype)


def as_signed(index: Any, size: int) -> Any:
    """A traced integer in a signed type that can hold `size`, so that offsets do not wrap round."""
    if _jax.is_concrete(index):
        return int(index)
    return as_indices(index, index_dtype_for([size], index.dtype))


def _require_fit(values: np.ndarray, dtype: np.dtype, name: str) -> None:
    limits = np.iinfo(dtype)
    for extreme in (values.min(initial=0), values.max(initial=0)):
        if not (np.isfinite(extreme) and limits.min <= int(extreme) <= limits.max):
            raise ValueError(f"{name} {extreme} does not fit {dtype}: {_wider(dtype)}")


def check_split(ndim: int, n_batch: int, n_dense: int) -> None:
    if n_batch < 0 or n_dense < 0 or n_batch + n_dense > ndim:
        raise ValueError(
            f"n_batch={n_batch} and n_dense={n_dense} do not fit {ndim} axes: both must be at "
            "least 0, and their sum at most the number of axes"
        )


def check_buffer_shape(
    name: str, actual: Sequence[int], batch: Sequence[int], rest: Sequence[int]
) -> None:
    """`actual` must be `(*batch, *rest)`, where any batch axis may have size 1."""
    lead, tail = actual[: len(batch)], tuple(actual[len(batch) :])
    if len(actual) != len(batch) + len(rest) or not (
        tail == tuple(rest) and all(own in (1, full) for own, full in zip(lead, batch, strict=True))
    ):
        raise ValueError(
            f"{name} has shape {tuple(actual)}, but the array's shape and its other buffers call "
            f"for {(*batch, *rest)}"
        )


def check_coordinates(indices: np.ndarray, extents: Sequence[int]) -> None:
    """A negative index counts from the end, but not past the start."""
    if indices.min(initial=0) >= 0:
        return
    for axis, extent in enumerate(extents):
        if (lowest := indices[..., axis].min()) < -extent:
            raise ValueError(
                f"index {lowest} is out of range for sparse axis {axis} of size {extent}: use an "
                f"index from {-extent} to {extent - 1}, or mark padding as {list(extents)}"
            )


def check_compressed(indices: np.ndarray, indptr: np.ndarray, columns: int) -> None:
    nse = indices.shape[-1]
    if (first := indptr[..., 0]).any():
        raise ValueError(
            f"indptr must start at 0, got {first[first != 0].flat[0]}: subtract the index base"
        )
    if (falls := indptr[..., 1:] < indptr[..., :-1]).any():
        *element, row = np.argwhere(falls)[0].tolist()
        raise ValueError(
            f"indptr must not decrease, but falls from {indptr[(*element, row)]} to "
            f"{indptr[(*element, row + 1)]} at row {row}: pass the running sum of the row lengths"
        )
    if (used := indptr.max(initial=0)) > nse:
        raise ValueError(f"indptr ends at {used}, past the {nse} entries: pass all {used} of them")
    if indices.min(initial=0) < 0 or indices.max(initial=0) >= columns:
        bad = ((indices < 0) | (indices >= columns)) & (np.arange(nse) < indptr[..., -1:])
        if bad.any():
            raise ValueError(
                f"column index {np.broadcast_to(indices, bad.shape)[bad][0]} is out of range for "
                f"{columns} columns: use indices from 0 to {columns - 1}, or a wider shape"
            )
