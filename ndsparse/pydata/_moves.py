"""Functions that put values in other cells."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import ndsparse
from ndsparse.pydata import _held
from ndsparse.pydata._base import sparse_operand, unwrap, wrap
from ndsparse.pydata._create import asarray, asnumpy
from ndsparse.pydata._held import Held, in_64_bits


def _giving_coo(function: Callable[..., Any]) -> Callable[..., Any]:
    """ndsparse's `function` of one array, with the same arguments."""

    @functools.wraps(function, assigned=("__name__", "__doc__"))
    @in_64_bits
    def call(x: Any, *args: Any, **options: Any) -> Any:
        return wrap(function(sparse_operand(x), *args, **options))

    call.__qualname__ = function.__name__
    return call


diagonal = _giving_coo(ndsparse.diagonal)
diagonalize = _giving_coo(ndsparse.diagonalize)
flip = _giving_coo(ndsparse.flip)
repeat = _giving_coo(ndsparse.repeat)
roll = _giving_coo(ndsparse.roll)
tile = _giving_coo(ndsparse.tile)
tril = _giving_coo(ndsparse.tril)
triu = _giving_coo(ndsparse.triu)


@in_64_bits
def sort(x: Any, /, axis: int = -1, *, descending: bool = False, stable: bool = False) -> Any:
    """Sort along an axis. NaN comes last in either direction."""
    if descending and x.dtype.kind == "f":
        return -sort(-asarray(x), axis)
    return wrap(
        _held.pruned(_held.hold(ndsparse.sort(sparse_operand(x), axis, descending=descending)))
    )


def reshape(x: Any, /, shape: Any, order: str = "C", *, copy: bool | None = None) -> Any:
    return x.reshape(shape, order=order)


def permute_dims(x: Any, /, axes: Any = None) -> Any:
    return x.transpose(axes)


def matrix_transpose(x: Any, /) -> Any:
    return asarray(x, format="coo").mT


def squeeze(x: Any, /, axis: Any = None) -> Any:
    return x.squeeze(axis)


def expand_dims(x: Any, axis: Any = 0) -> Any:
    return asarray(x, format="coo")._moved(ndsparse.expand_dims, axis)


def atleast_2d(x: Any, /) -> Any:
    """SciPy's iterative solvers call this on their matrix."""
    return x.reshape((1,) * (2 - x.ndim) + x.shape)


def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    return a.transpose(np.moveaxis(np.empty(range(a.ndim)), source, destination).shape)


def broadcast_to(x: Any, /, shape: Any) -> Any:
    return asarray(x).broadcast_to(shape) if ndsparse.issparse(x) else np.broadcast_to(x, shape)


def broadcast_shapes(*shapes: Any) -> tuple[int, ...]:
    return ndsparse.broadcast_shapes(*shapes)


def broadcast_arrays(*arrays: Any) -> tuple[Any, ...]:
    shape = broadcast_shapes(*map(np.shape, arrays))
    return tuple(asarray(x).broadcast_to(shape) for x in arrays)


def take(x: Any, indices: Any, /, axis: int | None = None) -> Any:
    x = asarray(x, format="coo")
    if axis is None:
        return x.flatten()[indices]
    return x[
        (slice(None),) * np.lib.array_utils.normalize_axis_index(axis, x.ndim) + (indices, ...)
    ]


def unstack(x: Any, axis: int = 0) -> tuple[Any, ...]:
    return tuple(moveaxis(x, axis, 0))


def _with_one_fill(arrays: Sequence[Any]) -> list[Held]:
    """Dense arrays, and sparse ones that never read their fill value, take that of the others."""
    operands = _held.promoted(*map(unwrap, arrays))
    reads_fill = lambda x: isinstance(x, Held) and x.ndim and _held.count_of(x) < x.size
    models = [
        *filter(reads_fill, operands),
        *(x for x in operands if isinstance(x, Held) and x.ndim),
    ]
    fill = _held.fill_of(models[0]) if models else None
    others = {_held.fill_of(x) for x in filter(reads_fill, operands)}
    if not all(_held.equals(x, fill) for x in others):
        raise ValueError(f"joining needs consistent fill values, got {sorted(map(str, others))}")
    return [
        _held.with_fill(x, fill) if isinstance(x, Held) else _held.from_dense(x, fill)
        for x in operands
    ]


@in_64_bits
def concatenate(arrays: Any, axis: int | None = 0, compressed_axes: Any = None) -> Any:
    """Join arrays of one fill value along an axis."""
    if not (arrays := list(arrays)):
        raise ValueError("need at least one array to join")
    result = wrap(ndsparse.concatenate(_with_one_fill(arrays), axis), *arrays)
    if result.format != "gcxs" or result.ndim < 2:
        return result.asformat("coo") if result.format == "dok" else result
    return result.change_compressed_axes(compressed_axes or (axis,))


def stack(arrays: Any, axis: int = 0, compressed_axes: Any = None) -> Any:
    """Join arrays of one shape and fill value along a new axis."""
    arrays = list(arrays)
    if len({np.shape(x) for x in arrays}) != 1:
        raise ValueError(f"need arrays of one shape to stack, got {[*map(np.shape, arrays)]}")
    if not np.ndim(arrays[0]):
        return asarray(np.stack([asnumpy(x) for x in arrays], axis))
    widen = lambda x: asarray(x)._moved(ndsparse.expand_dims, axis)
    widened = [widen(x) if ndsparse.issparse(x) else np.expand_dims(x, axis) for x in arrays]
    return concatenate(widened, axis, compressed_axes)


@in_64_bits
def pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    """Add cells at the ends of the axes. They must hold the fill value."""
    if mode != "constant":
        raise NotImplementedError(f"pad takes only mode='constant', got {mode!r}")
    a = sparse_operand(array)
    if not _held.equals(np.asarray(constant_values), fill := _held.fill_of(a)).all():
        raise ValueError(f"constant_values={constant_values} must equal the fill value {fill}")
    return wrap(_held.with_fill(ndsparse.pad(_held.with_fill(a, 0), pad_width), fill))


def diff(x: Any, axis: int = -1, n: int = 1, prepend: Any = None, append: Any = None) -> Any:
    """Differences between neighbours along an axis."""
    x = concatenate([part for part in (prepend, x, append) if part is not None], axis)
    before = (slice(None),) * (axis % x.ndim)
    for _ in range(n):
        x = (np.not_equal if x.dtype == bool else np.subtract)(x[*before, 1:], x[*before, :-1])
    return x
