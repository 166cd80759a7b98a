"""Reading axis arguments."""

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ndsparse._core.array import SparseArray


def as_axis(axis: Any, ndim: int) -> int:
    return normalize_axis_index(operator.index(axis), ndim)


def as_axes(axes: Any, ndim: int) -> tuple[int, ...]:
    """None means every axis."""
    if axes is None:
        return tuple(range(ndim))
    return normalize_axis_tuple(tuple(axes) if np.iterable(axes) else axes, ndim)


def by_kind(a: SparseArray, per_axis: Any) -> tuple[Any, Any, Any]:
    """Cut a sequence with one item for each axis into its batch, sparse and dense parts."""
    first_dense = a.ndim - a.n_dense
    return per_axis[: a.n_batch], per_axis[a.n_batch : first_dense], per_axis[first_dense:]


def data_axis(a: SparseArray, axis: int) -> int:
    """The axis of `a.data` that holds a batch or dense axis of `a`."""
    return axis if axis < a.n_batch else axis - a.n_sparse + 1


def is_sparse_axis(a: SparseArray, axis: int) -> bool:
    return a.n_batch <= axis < a.ndim - a.n_dense


def inverse(permutation: Any) -> tuple[int, ...]:
    return tuple(int(axis) for axis in np.argsort(permutation))
