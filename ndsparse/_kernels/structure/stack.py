"""Laying batch elements end to end, so that a kernel sums over them in its one result."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse._kernels.matrix import Matrix
from ndsparse._kernels.structure.compact import compact_entries
from ndsparse._kernels.structure.coordinates import Extents, in_range, pad_unless
from ndsparse._kernels.structure.expand import coordinate_pairs
from ndsparse._kernels.structure.segment import sum_sorted
from ndsparse._kernels.structure.sort import group_entries
from ndsparse._kernels.structure.take import take_entries

# Stacking an entry takes about as long as writing and then summing this many numbers.
_NUMBERS_PER_ENTRY = 4


class Stack(NamedTuple):
    """Some `axes` of a batch. In a stacked array they have size 1."""

    batch: tuple[int, ...]
    axes: tuple[int, ...]

    @classmethod
    def of(cls, operands: Sequence[Any], n_batch: int, axes: Sequence[int]) -> "Stack":
        batch = np.broadcast_shapes(*(x.shape[:n_batch] for x in operands))
        return cls(batch, tuple(axis for axis in axes if batch[axis] > 1))

    @property
    def size(self) -> int:
        return math.prod(self.batch[axis] for axis in self.axes)

    def pays(self, numbers: int, nse: int, extents: Extents) -> bool:
        """Whether it beats a result of so many `numbers` for each element, and int32 indexes it."""
        fits = self.size * max(nse, *extents) < 2**31 - 1
        return self.size > 1 and 0 < _NUMBERS_PER_ENTRY * nse < numbers and fits

    def where_varies(self, x: jax.Array) -> "Stack":
        return self._replace(axes=tuple(axis for axis in self.axes if x.shape[axis] > 1))

    def _lead(self, x: jax.Array, stacked: bool) -> list[int]:
        own = [1 if stacked else size for size in self.batch]
        return [own[i] if i in self.axes else x.shape[i] for i in range(len(self.batch))]

    def _last_axes(self) -> range:
        return range(len(self.batch) - len(self.axes), len(self.batch))

    def join(self, x: jax.Array) -> jax.Array:
        """From `(*batch, n, *rest)` to `size * n` rows."""
        n, *rest = x.shape[len(self.batch) :]
        whole = jnp.broadcast_to(x, (*self._lead(x, False), n, *rest))
        moved = jnp.moveaxis(whole, self.axes, self._last_axes())
        return moved.reshape(*self._lead(x, True), self.size * n, *rest)

    def split(self, x: jax.Array) -> jax.Array:
        """The inverse of `join`."""
        n, *rest = x.shape[len(self.batch) :]
        others = [x.shape[i] for i in range(len(self.batch)) if i not in self.axes]
        parts = x.reshape(*others, *(self.batch[i] for i in self.axes), n // self.size, *rest)
        return jnp.moveaxis(parts, self._last_axes(), self.axes)

    def shifted(self, rows: jax.Array, extent: int) -> jax.Array:
        """Where `join` puts the `rows (*batch, n)` of an array that has `extent` of them."""
        shape = [size if axis in self.axes else 1 for axis, size in enumerate(self.batch)]
        return rows + extent * jnp.arange(self.size, dtype=rows.dtype).reshape(*shape, 1)

    def list_entries(self, columns: Sequence[jax.Array], stored: Any, extents: Extents) -> Any:
        """Joined coordinates, among which each element still has its padding."""
        return self.join(pad_unless(stored, jnp.stack(jnp.broadcast_arrays(*columns), -1), extents))

    def tall(self, matrix: Matrix, shape: Extents) -> tuple[Matrix, jax.Array]:
        """The matrices one below another, and the `source` of its entries among joined values."""
        pairs, extents = coordinate_pairs(matrix), (self.size * shape[0], shape[1])
        columns = self.shifted(pairs[..., 0], shape[0]), pairs[..., 1]
        listed = self.list_entries(columns, in_range(pairs, shape), extents)
        pairs, source = compact_entries(listed, extents)
        return Matrix.from_pairs(pairs), source

    def product(
        self, data: jax.Array, x: jax.Array, matrix: Matrix, shape: Extents, transpose: bool
    ) -> tuple[jax.Array, jax.Array, Matrix, Any]:
        """The same four, for one product that is the sum of those with `x` in each element."""
        inner, of_x = 0 if transpose else 1, self.where_varies(x)
        extents = tuple(of_x.size * n if axis == inner else n for axis, n in enumerate(shape))
        if transpose and of_x == self:
            matrix, source = self.tall(matrix, shape)
            return take_entries(self.join(data), source), self.join(x), matrix, extents
        pairs = coordinate_pairs(matrix)
        columns = [pairs[..., 0], pairs[..., 1]]
        columns[inner] = of_x.shifted(columns[inner], shape[inner])
        listed = self.list_entries(columns, in_range(pairs, shape), extents)
        pairs, source, slot = group_entries(listed, extents, (0, 1), 2)
        data = sum_sorted(self.join(data), source, slot, slot.shape[-1])
        return data, of_x.join(x), Matrix.from_pairs(pairs), extents
