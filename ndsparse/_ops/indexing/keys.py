"""Reading NumPy's index expressions."""

import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core.checks import depending_on, require_each
from ndsparse._core.validation import as_buffer, as_indices, as_signed, index_dtype_for
from ndsparse._ops.common.entries import is_sparse
from ndsparse._ops.common.rows import read_extremes, require_in_range
from ndsparse._ops.elementwise.nonzero import nonzero
from ndsparse._run import staged

# Among the axes of a result: one that None inserts, and the block that index arrays make.
NEW, QUERIES = "new", "queries"
# The host checks a shorter index array sooner than a device would start to.
_LONG_INDEX = 2**15


class Group(NamedTuple):
    """Index arrays that vary together, and the axes of their broadcast shape that they span."""

    axes: tuple[int, ...]
    query_axes: tuple[int, ...]


class Selection(NamedTuple):
    windows: dict[int, range]  # by axis, for slices
    arrays: dict[int, Any]  # by axis, for integers and integer arrays, counted from the start
    layout: tuple[Any, ...]  # the result: sliced axes by number, NEW, and QUERIES once at most

    @property
    def query_shape(self) -> tuple[int, ...]:
        return jax.lax.broadcast_shapes((), *(x.shape for x in self.arrays.values()))

    @property
    def groups(self) -> list[Group]:
        """The selected cells are all combinations of one from each group, as `np.ix_` means it."""
        rank = len(self.query_shape)
        found: list[tuple[set[int], set[int]]] = []
        for axis, x in self.arrays.items():
            if along := {i for i, size in enumerate(x.shape, rank - x.ndim) if size != 1}:
                joined = [({axis}, along), *(group for group in found if group[1] & along)]
                found = [group for group in found if not group[1] & along]
                found.append(tuple(set().union(*part) for part in zip(*joined, strict=True)))  # type: ignore[arg-type]
        # The first group also takes the arrays and the axes of size 1.
        others = [Group(tuple(sorted(axes)), tuple(sorted(along))) for axes, along in found[1:]]
        first = Group(
            tuple(i for i in self.arrays if all(i not in group.axes for group in others)),
            tuple(i for i in range(rank) if all(i not in group.query_axes for group in others)),
        )
        return [first, *others]

    def group_shape(self, group: Group) -> tuple[int, ...]:
        return tuple(self.query_shape[i] for i in group.query_axes)

    def group_arrays(self, group: Group) -> dict[int, Any]:
        """The group's arrays, with its query axes alone."""
        rank = len(self.query_shape)
        own = lambda x: [((1,) * rank + x.shape)[i - rank] for i in group.query_axes]
        return {i: self.arrays[i].reshape(own(self.arrays[i])) for i in group.axes}

    def sizes(self, part: Any) -> tuple[int, ...]:
        if part == QUERIES:
            return self.query_shape
        return (1 if part == NEW else len(self.windows[part]),)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for part in self.layout for size in self.sizes(part))


def as_mode(mode: Any) -> str | None:
    """One of JAX's modes, by name or as a `GatherScatterMode`. "fill" is the same as "drop"."""
    name = getattr(mode, "name", mode)
    name = name.lower() if isinstance(mode, jax.lax.GatherScatterMode) else name
    name = "drop" if name in ("fill", "fill_or_drop") else name
    if name not in (None, "clip", "drop", "promise_in_bounds"):
        raise ValueError(
            f"unknown mode={mode!r}: choose 'fill', 'drop', 'clip' or 'promise_in_bounds'"
        )
    return name


def _as_item(item: Any) -> Any:
    if item is None or item is Ellipsis or type(item) in (int, slice):
        return item
    if is_sparse(item):
        if _is_mask(item):
            return item
        # Every cell of an integer index selects something.
        item = item.todense()
    array = as_buffer(item)
    if array.size == 0 and isinstance(item, list | tuple):
        return array.astype(np.int32)
    if array.dtype.kind not in "iub" or (array.dtype == bool and array.ndim == 0):
        raise IndexError(f"{item!r} is no index: use integers, slices, None, ... or arrays")
    return array


def _is_mask(item: Any) -> bool:
    return hasattr(item, "dtype") and item.dtype.kind == "b"


def _window(item: slice, size: int) -> range:
    if {type(item.start), type(item.stop), type(item.step)} <= {int, type(None)}:
        return range(size)[item]
    if not _jax.is_concrete(item.start, item.stop, item.step):
        raise IndexError(
            "a slice with traced bounds has no static size: index with start + jnp.arange(size), "
            "or use ndsparse.dynamic_slice"
        )
    bounds = [x if x is None else operator.index(x) for x in (item.start, item.stop, item.step)]
    return range(size)[slice(*bounds)]


@staged
def _wrapped(index: jax.Array, *, size: int) -> jax.Array:
    """For indices that are known to be in range."""
    index = index.astype(index_dtype_for([size]))
    return jnp.where(index < 0, index + size, index)


def _stays_on_device(index: Any, beside: jax.Array | None) -> bool:
    is_long = isinstance(index, jax.Array) and index.size >= _LONG_INDEX
    if not is_long or beside is None or _jax.is_tracing():
        return False
    return not index.committed or (len(index.devices()) == 1 and index.sharding == beside.sharding)


def checked_if_traced(
    indices: dict[int, Any], shape: tuple[int, ...], mode: str | None, wraps: bool = True
) -> dict[int, Any]:
    """Indices by axis. Traced ones are signed, and tied to one check unless there is a `mode`."""
    traced = {i: as_signed(x, shape[i]) for i, x in indices.items() if not _jax.is_concrete(x)}
    if mode is not None or not traced:
        return indices | traced
    fits = [((x >= -shape[i] * wraps) & (x < shape[i])).all() for i, x in traced.items()]
    messages = [
        f"an index is out of range for axis {i} of size {shape[i]}: to allow that, write "
        "A.at[key].get(mode='fill') or mode='clip', or pass mode='drop' to an update"
        for i in traced
    ]
    ok = require_each(jnp.stack(fits), messages)
    return indices | {i: depending_on(ok, x) for i, x in traced.items()}


def _from_start(
    index: Any, axis: int, size: int, beside: Any, mode: str | None, wraps: bool
) -> Any:
    """Outside the axis, it is -1 or `size`. Unless it `wraps`, a negative index lies outside."""
    dtype, turn = index_dtype_for([size]), size * wraps
    if type(index) is int:
        if -turn <= index < size:
            return np.array(index % size, dtype)
        index = np.asarray(index)
    first, last = (0, size - 1) if mode == "clip" else (-1, size)
    if not _jax.is_concrete(index):
        return jnp.where(index < 0, index + turn, index).clip(first, last).astype(dtype)
    if mode in ("clip", "drop"):
        index = as_indices(_jax.to_host(index), np.dtype(np.int64))
        return np.asarray(np.where(index < 0, index + turn, index).clip(first, last), dtype)
    if not wraps and (least := _jax.to_host(index).min(initial=0)) < 0:
        raise IndexError(f"index {least} is out of range for axis {axis} of size {size}")
    if _stays_on_device(index, beside):
        ends = read_extremes(index)
        require_in_range(ends, axis, size)
        return index if ends[0] >= 0 and index.dtype == dtype else _wrapped(index, size=size)
    index = _jax.to_host(index)
    require_in_range(index, axis, size)
    index = index.astype(dtype)
    return np.where(index < 0, index + size, index)


def _mask_indices(mask: Any, sizes: tuple[int, ...]) -> Any:
    if mask.shape != sizes:
        raise IndexError(f"a mask of shape {mask.shape} does not fit axes of sizes {sizes}")
    if not _jax.is_concrete(mask):
        raise IndexError(
            "a traced boolean mask selects an unknown number of cells: index with "
            "nonzero(mask, size=...), or keep the shape with where(mask, A, 0)"
        )
    return (
        staged(nonzero, compile=False)(mask) if is_sparse(mask) else np.nonzero(_jax.to_host(mask))
    )


def parse(
    key: Any,
    shape: tuple[int, ...],
    beside: jax.Array | None = None,
    mode: str | None = None,
    wraps: bool = True,
) -> Selection:
    """Concrete index arrays come to the host, except long ones on the device of `beside`."""
    items = [_as_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    width = lambda item: item.ndim if _is_mask(item) else item is not None and item is not Ellipsis
    spare, ellipses = len(shape) - sum(map(width, items)), sum(item is Ellipsis for item in items)
    if spare < 0 or ellipses > 1:
        raise IndexError(f"too many indices for an array of shape {shape}")
    windows: dict[int, range] = {}
    arrays: dict[int, Any] = {}
    layout: list[Any] = []
    places: list[int] = []
    for place, item in enumerate(items if ellipses else [*items, Ellipsis]):
        axis = len(windows) + len(arrays)
        if item is None:
            layout.append(NEW)
        elif item is Ellipsis or isinstance(item, slice):
            for i in range(axis, axis + (spare if item is Ellipsis else 1)):
                windows[i] = _window(slice(None) if item is Ellipsis else item, shape[i])
                layout.append(i)
        else:
            parts = (
                _mask_indices(item, shape[axis : axis + item.ndim]) if _is_mask(item) else [item]
            )
            arrays |= dict(enumerate(parts, axis))
            layout += [] if places else [QUERIES]
            places.append(place)
    if places and places[-1] - places[0] >= len(places):
        # NumPy puts the axes of index arrays first when other indices separate them.
        layout.insert(0, layout.pop(layout.index(QUERIES)))
    checked = checked_if_traced(arrays, shape, mode, wraps).items()
    arrays = {i: _from_start(x, i, shape[i], beside, mode, wraps) for i, x in checked}
    return Selection(windows, arrays, tuple(layout))
