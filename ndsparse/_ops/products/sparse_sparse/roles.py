"""The part that each axis plays in a product of two sparse arrays."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ndsparse._core.array import SparseArray
from ndsparse._ops.products.labels import Labels

Group = tuple[int, ...]
# Labels the entry axis of an array's data.
ENTRY = -1


class Split(NamedTuple):
    """The labels of one array's axes, by kind."""

    batch: Group
    sparse: Group
    dense: Group

    @property
    def axes(self) -> Group:
        return self.batch + self.sparse + self.dense

    @property
    def data_axes(self) -> Group:
        return (*self.batch, ENTRY, *self.dense)


class Roles(NamedTuple):
    """A product as a batch of matrix products. Labels are positions in `sizes`.

    The result's leading and trailing axes that no operand holds as sparse become the kernels'
    batch axes. All others are numbered as rows, inner positions or columns. An axis that both
    operands and the result have is in `rows` and in `inner`, which makes the left matrix block
    diagonal.
    """

    left: Split
    right: Split
    # The pattern that the product is sampled on, if there is one.
    result: Split
    sizes: tuple[int, ...]
    kernel_batch: Group
    rows: Group
    inner: Group
    columns: Group

    def shape_of(self, labels: Iterable[int]) -> tuple[int, ...]:
        return tuple(self.sizes[label] for label in labels)

    def cells(self, labels: Iterable[int]) -> int:
        return math.prod(self.shape_of(labels))

    def without_leading(self, count: int) -> "Roles":
        """The roles in one element of the first `count` batch axes."""
        splits, gone = (self.left, self.right, self.result), self.kernel_batch[:count]
        if len(gone) < count or any(split.batch[:count] != gone for split in splits):
            raise ValueError(
                "a plan can be mapped only along batch axes that both its operands have: call it "
                "on whole batches, or make it inside vmap"
            )
        left, right, result = (split._replace(batch=split.batch[count:]) for split in splits)
        return self._replace(
            left=left, right=right, result=result, kernel_batch=self.kernel_batch[count:]
        )


class Outline(NamedTuple):
    """All that is static about an operand."""

    shape: tuple[int, ...]
    n_batch: int
    n_dense: int
    nse: int
    format: str
    index_dtype: np.dtype

    @classmethod
    def of(cls, a: SparseArray) -> "Outline":
        return cls(a.shape, a.n_batch, a.n_dense, a.nse, a.format, a.indices.dtype)

    def split(self, labels: Group) -> Split:
        first_dense = len(labels) - self.n_dense
        return Split(
            labels[: self.n_batch], labels[self.n_batch : first_dense], labels[first_dense:]
        )


def _kernel_batch_axes(out: Group, splits: list[Split]) -> tuple[Group, Group]:
    batch, sparse, dense = (set().union(*kind) for kind in zip(*splits, strict=True))
    leading = tuple(itertools.takewhile((batch - sparse).__contains__, out))
    trailing = itertools.takewhile((dense - batch - sparse).__contains__, reversed(out))
    return leading, tuple(trailing)[::-1]


def assign_roles(labels: tuple[Labels, Labels, Labels], outlines: tuple[Outline, ...]) -> Roles:
    """`outlines` are those of the operands, then of the pattern to sample on, if there is one."""
    names = list(dict.fromkeys(itertools.chain(*labels)))
    numbered = [tuple(map(names.index, own)) for own in labels]
    out, sizes = numbered[2], [1] * len(names)
    for own, outline in zip(numbered, outlines, strict=False):
        for label, size in zip(own, outline.shape, strict=True):
            if own.count(label) > 1 or (size != 1 and sizes[label] not in (1, size)):
                raise ValueError(
                    f"the labels {labels} do not fit shapes {[x.shape for x in outlines]}: "
                    f"{names[label]!r} must name one axis of an operand, and one size"
                )
            sizes[label] = sizes[label] if size == 1 else size

    def detach(own: Group, outline: Outline, kept: Group) -> Group:
        """Give an axis of size 1 that broadcasts a label of its own."""
        pairs = zip(own, outline.shape, strict=True)
        return tuple(
            label if size == sizes[label] or label in kept else label + len(names)
            for label, size in pairs
        )

    def splits_with(kept: list[Group]) -> list[Split]:
        operands = zip(numbered, outlines, kept, strict=False)
        splits = [outline.split(detach(own, outline, keep)) for own, outline, keep in operands]
        return splits + [outline.split(out) for outline in outlines[2:]]

    given = [x.split(own) for x, own in zip(outlines[:2], numbered, strict=False)]
    not_sparse = [split.batch + split.dense for split in given]
    batch, dense = _kernel_batch_axes(out, splits_with(not_sparse))
    kernel_batch = batch + dense
    left, right, *mask = splits_with([tuple(set(own) & set(kernel_batch)) for own in not_sparse])
    sizes += [1] * len(names)

    middle = out[len(batch) : len(out) - len(dense)]
    rows = tuple(label for label in middle if label in left.axes)
    columns = tuple(label for label in middle if label not in rows)
    inner = tuple(label for label in right.axes if label in left.axes and label not in kernel_batch)
    alone = ({*left.axes, *right.axes} - {*out, *inner}) | ({*columns} - {*right.axes})
    if wrong := [names[label] for label in alone if sizes[label] != 1]:
        raise ValueError(
            f"in a product of shapes {outlines[0].shape} and {outlines[1].shape}, axis "
            f"{wrong[0]!r} is longer than 1 but has no partner: sum over it or broadcast it first"
        )
    result = mask[0] if mask else Split(batch, middle, dense)
    return Roles(left, right, result, tuple(sizes), kernel_batch, rows, inner, columns)
