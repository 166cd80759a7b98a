"""Periodic boxes: their images, and the nearest image of a vector."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ndsparse._core import validation
from ndsparse._kernels.spatial.distances import sum_of_products
from ndsparse._kernels.spatial.primitives import IMAGES_AT_ONCE, MOST_DIMENSIONS

INVALID_BOX = (
    "the box is not valid: lengths must be positive, and vectors finite and independent; an open "
    "axis has inf on the diagonal, and zeros in the rest of its row and column"
)
# Lattices have points on the faces of their box. Wrapping starts just outside, where the last bit
# of a quotient, which differs between back ends, decides nothing for them.
_OUTSIDE_FACE = 2.0**-10


def as_box(box: Any, dimensions: int, n_leading: int) -> Any:
    """A checked `box=`. A matrix may have `n_leading` axes before its own two."""
    if box is None:
        return None
    if dimensions > MOST_DIMENSIONS:
        raise ValueError(f"a box has 1 to {MOST_DIMENSIONS} dimensions, the points {dimensions}")
    box = validation.as_values(box)
    if any(size != dimensions for size in box.shape[-2:]) or box.ndim > n_leading + 2:
        raise ValueError(
            f"a box of shape {box.shape} does not fit these points: give one length, {dimensions} "
            f"lengths, or vectors as the rows of a matrix. Only a matrix can differ between batch "
            f"elements or groups, along {n_leading} leading axes here"
        )
    return box


def combine(counts: jax.Array, rows: jax.Array) -> jax.Array:
    """`counts (..., d) @ rows (..., d, d)`, which every back end rounds alike."""
    return sum_of_products((counts[..., i, None], rows[..., i, :]) for i in range(rows.shape[-1]))


class Box(NamedTuple):
    """Each field starts with the batch axes, and one axis of boxes or of points."""

    # `(d, d)`, as rows. An open axis has a unit vector.
    vectors: jax.Array
    # The inverse of that, with zeros for the open axes. It has no derivative.
    inverse: jax.Array
    is_valid: jax.Array

    @classmethod
    def of(cls, box: Any, like: jax.Array, n_leading: int, has_groups: bool) -> "Box":
        """From `as_box`, for the dtype and dimensions of `like`."""
        box, unit = jnp.asarray(box, like.dtype), np.eye(like.shape[-1], dtype=bool)
        vectors = box if box.ndim >= 2 else jnp.where(unit, box, 0)
        is_open = jnp.diagonal(vectors, 0, -2, -1) == np.inf
        crosses_open = (is_open[..., None] | is_open[..., None, :]) & ~unit & (vectors != 0)
        vectors = jnp.where(is_open[..., None] & unit, 1, vectors)
        fixed = lax.stop_gradient(vectors)
        inverse = jnp.linalg.inv(fixed) if box.ndim >= 2 else jnp.where(unit, 1 / fixed, 0)
        lengths = jnp.linalg.norm(fixed, axis=-1) * jnp.linalg.norm(inverse, axis=-2)
        is_valid = (lengths * jnp.finfo(like.dtype).eps < 2**-6).all(-1) & ~crosses_open.any(
            (-2, -1)
        )
        is_valid &= box.ndim >= 2 or (box > 0).all()
        found = cls(vectors, jnp.where(is_open[..., None, :], 0, inverse), is_valid)
        leading = is_valid.shape if has_groups else (*is_valid.shape, 1)
        leading = (1,) * (n_leading + 1 - len(leading)) + leading
        return jax.tree.map(lambda x: x.reshape(leading + x.shape[is_valid.ndim :]), found)

    @property
    def size(self) -> int:
        return self.is_valid.shape[-1]

    @property
    def widths(self) -> jax.Array:
        """The distance between each pair of opposite faces; inf along an open axis."""
        return 1 / jnp.linalg.norm(self.inverse, axis=-2)

    @property
    def is_skewed(self) -> jax.Array:
        """For each vector, whether another is not at right angles to it."""
        dots = (self.vectors[..., None, :, :] * self.vectors[..., None, :]).sum(-1)
        return ((dots != 0) & ~np.eye(dots.shape[-1], dtype=bool)).any(-1)

    def of_groups(self, groups: jax.Array) -> "Box":
        """The box of each of `groups (*batch, n)`, or the one that all share."""
        if self.size == 1:
            return self
        spread = lambda x: groups.reshape(groups.shape + (1,) * (x.ndim - groups.ndim))
        pick = lambda x: jnp.take_along_axis(x, spread(x), groups.ndim - 1, mode="clip")
        return jax.tree.map(pick, self)

    def cells_of(self, points: jax.Array) -> jax.Array:
        """How many whole boxes away each point lies, along each vector."""
        return jnp.floor(combine(points, self.inverse) + _OUTSIDE_FACE)

    def moved_back(self, points: jax.Array, counts: jax.Array) -> jax.Array:
        return points - combine(counts, self.vectors)

    def shifts(self) -> jax.Array:
        """To the box itself and to those around it, as `Search` holds them."""
        dimensions = self.vectors.shape[-1]
        steps = np.array(list(itertools.product((0, -1, 1), repeat=dimensions)), self.vectors.dtype)
        shifts = combine(jnp.asarray(steps), self.vectors[..., None, :, :])
        leaves = ((steps != 0) & jnp.isinf(self.widths)[..., None, :]).any(-1, keepdims=True)
        shifts = jnp.where(leaves, np.inf, shifts).mT
        added = [(0, 0)] * (shifts.ndim - 1) + [(0, -len(steps) % IMAGES_AT_ONCE)]
        return jnp.pad(shifts, added, constant_values=np.inf)

    def nearest_images(self, vectors: jax.Array, may_be_skewed: bool) -> jax.Array:
        fixed, box = lax.stop_gradient((vectors, self))
        counts = jnp.round(combine(fixed, box.inverse))
        if may_be_skewed:
            counts += box._steps_to_nearer(box.moved_back(fixed, counts))
        return self.moved_back(vectors, counts)

    def _steps_to_nearer(self, vectors: jax.Array) -> jax.Array:
        """Beyond half a width, rounding may miss the nearest image: try all that may be nearer."""
        fractions = jnp.where(self.is_skewed, combine(vectors, self.inverse), 0)
        length = jnp.linalg.norm(combine(fractions, self.vectors), axis=-1, keepdims=True)
        reach = jnp.where(self.is_skewed & self.is_valid[..., None], length / self.widths + 0.5, 0)
        reach = (
            jnp.nan_to_num(reach, posinf=0).max(range(reach.ndim - 1), initial=0).astype(np.int32)
        )
        sizes = 2 * reach + 1

        def try_step(number: jax.Array, best: Any) -> Any:
            step = (number // (jnp.cumprod(sizes) // sizes) % sizes - reach).astype(vectors.dtype)
            step = jnp.where(self.is_skewed, step, 0)
            distance = (self.moved_back(vectors, step) ** 2).sum(-1, keepdims=True)
            return jnp.where(distance < best[1], step, best[0]), jnp.minimum(distance, best[1])

        start = jnp.zeros_like(vectors), (vectors**2).sum(-1, keepdims=True)
        return lax.fori_loop(0, jnp.where(reach.any(), sizes.prod(), 0), try_step, start)[0]
