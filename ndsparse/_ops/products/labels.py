"""What `a @ b` does with each axis."""

import functools
from collections.abc import Hashable, Iterable
from typing import Any

from ndsparse._core.array import SparseArray
from ndsparse._ops.shape.reshape import with_rank

Shape = tuple[int, ...]
Labels = tuple[Hashable, ...]


def label_sizes(terms: Iterable[tuple[Any, Labels]]) -> dict[Any, int]:
    """The size of each label, from arrays and their labels. Axes of size 1 broadcast."""
    sizes: dict[Any, int] = {}
    for x, own in terms:
        for label, size in zip(own, x.shape, strict=True):
            if 1 not in (size, sizes.get(label, 1)) and size != sizes[label]:
                raise ValueError(f"axes labelled {label!r} have sizes {sizes[label]} and {size}")
            sizes[label] = size if sizes.get(label, 1) == 1 else sizes[label]
    return sizes


@functools.lru_cache(maxsize=1024)
def matmul_labels(a: Shape, b: Shape, n_batch: int) -> tuple[Labels, Labels, Labels]:
    """Both shapes have the same number of stacking axes, of which `n_batch` can broadcast."""
    left, right, out = [], [], []
    for axis in range(max(len(a), len(b)) - 2):
        sizes = [shape[axis] if len(shape) > 2 else None for shape in (a, b)]
        together = sizes[0] == sizes[1] or None in sizes or axis < n_batch
        left.append(axis if together or sizes[0] != 1 else ("left", axis))
        right.append(axis if together or sizes[1] != 1 else ("right", axis))
        out.append(axis)
    rows, columns = ["row"] if len(a) > 1 else [], ["column"] if len(b) > 1 else []
    return (
        (*left[: max(len(a) - 2, 0)], *rows, "inner"),
        (*right[: max(len(b) - 2, 0)], "inner", *columns),
        (*out, *rows, *columns),
    )


def check_matmul_shapes(a: Shape, b: Shape) -> None:
    stacks = zip(a[-3::-1], b[-3::-1], strict=False)
    if not a or not b or a[-1] != b[-2:][0] or any(m != n and 1 not in (m, n) for m, n in stacks):
        raise ValueError(
            f"cannot multiply shapes {a} and {b}: the inner sizes must agree, and the axes before "
            "the last two must broadcast"
        )


def with_rank_lazily(x: Any, ndim: int) -> Any:
    """`with_rank`, without forcing a lazy transpose."""
    if x.ndim == ndim or getattr(x, "_base", x) is x:
        return with_rank(x, ndim)
    added = ndim - x.ndim
    axes = (*range(added), *(axis + added for axis in x._base_axes))
    return with_rank(x._base, ndim).transpose(axes)


def align_for_matmul(a: Any, b: Any) -> tuple[Any, Any, tuple[Labels, Labels, Labels]]:
    """The operands, one of them sparse, with equally many stacking axes; and their labels."""
    check_matmul_shapes(a.shape, b.shape)
    n_batch = 0
    if (ndim := max(a.ndim, b.ndim)) > 2:
        a, b = (x if x.ndim == 1 else with_rank_lazily(x, ndim) for x in (a, b))
        n_batch = min(x.n_batch for x in (a, b) if isinstance(x, SparseArray))
    return a, b, matmul_labels(a.shape, b.shape, n_batch)
