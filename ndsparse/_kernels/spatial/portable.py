"""The searches in plain JAX: a k-d tree, which a chunk of queries walks in step."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ndsparse._kernels.spatial.distances import sum_of_squares
from ndsparse._kernels.structure.runs import Runs

_LEAF, _CHUNK = 16, 256
# The group of masked points, and the index of no neighbour.
_LAST = np.iinfo(np.int32).max


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Points:
    at: jax.Array
    group: jax.Array
    index: jax.Array

    @classmethod
    def padded(cls, at: jax.Array, group: jax.Array, size: int) -> "Points":
        is_live = (group >= 0) & jnp.isfinite(at).all(-1)
        at, group = jnp.where(is_live[:, None], at, 0), jnp.where(is_live, group, _LAST)
        added = (0, size - len(at))
        group = jnp.pad(group, added, constant_values=_LAST)
        return cls(jnp.pad(at, (added, (0, 0))), group, jnp.arange(size, dtype=np.int32))

    def __getitem__(self, key: Any) -> "Points":
        return Points(self.at[key], self.group[key], self.index[key])

    def in_rows(self, width: int) -> "Points":
        return jax.tree.map(lambda x: x.reshape(-1, width, *x.shape[1:]), self)


class Tree(NamedTuple):
    """Node `i` has the children `2 * i` and `2 * i + 1`. The root is 1; the leaves come last."""

    leaves: Points
    # The least and the greatest of each field, among the live points under each node.
    low: Points
    high: Points


def _extremes(points: Points, greatest: bool) -> Points:
    reduce, is_live = jnp.max if greatest else jnp.min, points.group != _LAST

    def by_node(x: jax.Array) -> jax.Array:
        nothing = (_LAST, -1)[greatest] if x.ndim == 2 else (np.inf, -np.inf)[greatest]
        levels = [
            reduce(jnp.where(is_live.reshape(*x.shape[:2], *[1] * (x.ndim - 2)), x, nothing), 1)
        ]
        while len(levels[0]) > 1:
            levels.insert(0, reduce(levels[0].reshape(-1, 2, *x.shape[2:]), 1))
        return jnp.concatenate([levels[0], *levels])

    return jax.tree.map(by_node, points)


def _build(at: jax.Array, group: jax.Array) -> Tree:
    depth = ((len(at) - 1) // _LEAF).bit_length()
    points = Points.padded(at, group, size := _LEAF << depth)

    def halve_nodes(level: jax.Array, own: Points) -> Points:
        node, is_live = jnp.arange(size) // (size >> level), own.group[:, None] != _LAST
        extreme = lambda x: jax.ops.segment_max(jnp.where(is_live, x, -np.inf), node, 1 << depth)
        widest = (extreme(own.at) + extreme(-own.at)).argmax(-1)[node]
        along = own.at[jnp.arange(size), widest]
        return points[lax.sort((node, own.group, along, own.index), num_keys=4)[-1]]

    leaves = lax.fori_loop(0, depth, halve_nodes, points).in_rows(_LEAF)
    return Tree(leaves, _extremes(leaves, False), _extremes(leaves, True))


def _precedes(distance: jax.Array, index: jax.Array, bound: Any) -> jax.Array:
    return (distance < bound[0]) | ((distance == bound[0]) & (index < bound[1]))


def _walk(
    tree: Tree,
    queries: Points,
    shifts: jax.Array,
    bound_of: Callable[..., Any],
    use: Any,
    state: Any,
) -> Any:
    """Update `state` by `use(state, is_near, distances, indices)`, with a leaf for each query."""
    rows, n_leaves = jnp.arange(len(queries.at)), len(tree.leaves.at)
    shifts = shifts[jnp.minimum(queries.group, len(shifts) - 1)][:, None]
    at, group = queries.at[:, None], queries.group[:, None]

    def distances_to(low: jax.Array, high: jax.Array) -> jax.Array:
        """To the nearest image of boxes `(queries, boxes, dimensions)`. A point is such a box."""
        gaps = jnp.maximum((at - high)[..., None] + shifts, (low - at)[..., None] - shifts)
        return sum_of_squares(jnp.unstack(jnp.maximum(gaps, 0), axis=2)).min(-1)

    def gaps_to(nodes: jax.Array) -> jax.Array:
        low, high = tree.low[nodes], tree.high[nodes]
        has_group = (low.group <= group) & (high.group >= group)
        return jnp.where(has_group, distances_to(low.at, high.at), np.inf)

    def step(carry: Any) -> Any:
        stack, height, state = carry
        node, bound = stack[rows, height - 1], bound_of(state)
        children = jnp.minimum(2 * node[:, None] + np.arange(2, dtype=np.int32), 2 * n_leaves - 1)
        gaps = gaps_to(jnp.concatenate([node[:, None], children], 1))
        is_open = (height > 0) & _precedes(gaps[:, :1], tree.low.index[node, None], bound)[:, 0]
        leaf = tree.leaves[jnp.maximum(node - n_leaves, 0)]
        distances = distances_to(leaf.at, leaf.at)
        is_near = (is_open & (node >= n_leaves))[:, None] & _precedes(distances, leaf.index, bound)
        is_near &= (leaf.group == group) & (leaf.index != queries.index[:, None])
        # The nearer child goes on top.
        children = jnp.where(gaps[:, 1:2] <= gaps[:, 2:], children[:, ::-1], children)
        height = jnp.maximum(height - 1, 0)
        stack = stack.at[rows[:, None], height[:, None] + np.arange(2, dtype=np.int32)].set(
            children
        )
        height += 2 * (is_open & (node < n_leaves)).astype(np.int32)
        return stack, height, use(state, is_near, distances, leaf.index)

    stack = jnp.ones((len(rows), n_leaves.bit_length() + 1), np.int32)
    start = stack, (queries.group != _LAST).astype(np.int32), state
    return lax.while_loop(lambda carry: carry[1].any(), step, start)[2]


def _chunks(queries: jax.Array, groups: jax.Array, is_one_set: bool) -> Points:
    width = min(len(queries), _CHUNK)
    chunks = Points.padded(queries, groups, -(-len(queries) // width) * width).in_rows(width)
    return (
        chunks if is_one_set else dataclasses.replace(chunks, index=jnp.full_like(chunks.index, -1))
    )


def _one_at_a_time(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Under `vmap`, a loop would copy its whole state at every step."""
    return lambda *operands, **params: jax.custom_batching.sequential_vmap(
        lambda *element: rule(*element, **params)
    )(*operands)


@_one_at_a_time
def points_within(*operands: jax.Array, is_one_set: bool, nse: int) -> Any:
    queries, query_groups, points, groups, shifts, _, limit = operands
    if not (len(queries) and len(points)):
        return jnp.full(nse, len(points), np.int32), jnp.zeros(len(queries) + 1, np.int32)
    tree, chunks = _build(points, groups), _chunks(queries, query_groups, is_one_set)
    bound = jnp.minimum(limit, jnp.finfo(limit.dtype).max), _LAST

    def search(found: Any, chunk: Any) -> Any:
        def append(state: Any, is_near: jax.Array, _: Any, indices: jax.Array) -> Any:
            (pairs, used), counts = state
            ends = used + jnp.cumsum(is_near, dtype=np.int32)
            new = jnp.stack(jnp.broadcast_arrays(chunk[1][:, None], indices), -1).reshape(-1, 2)
            pairs = pairs.at[jnp.where(is_near.ravel(), ends - 1, nse)].set(new, mode="drop")
            return (pairs, jnp.minimum(ends[-1], nse)), counts + is_near.sum(1, np.int32)

        return _walk(tree, chunk[0], shifts, lambda _: bound, append, (found, 0 * chunk[1]))

    rows = jnp.arange(chunks.index.size, dtype=np.int32).reshape(chunks.index.shape)
    empty = jnp.full((max(nse, 1), 2), np.array([len(queries), len(points)]), np.int32)
    (pairs, _), counts = lax.scan(search, (empty, np.int32(0)), (chunks, rows))
    counts = counts.ravel()[: len(queries)]
    indptr = Runs.of(counts, counts).offsets
    columns = lax.sort(tuple(pairs[:nse].T), num_keys=2)[1]
    return jnp.where(indptr[-1] <= nse, columns, len(points)), indptr


@_one_at_a_time
def nearest_points(*operands: jax.Array, is_one_set: bool, k: int) -> Any:
    queries, query_groups, points, groups, shifts, _ = operands
    tree, chunks = _build(points, groups), _chunks(queries, query_groups, is_one_set)
    none = jnp.finfo(points.dtype).max, np.int32(_LAST)

    def merge(best: Any, is_near: jax.Array, *new: jax.Array) -> Any:
        parts = zip(best, new, none, strict=True)
        both = [jnp.concatenate([old, jnp.where(is_near, x, last)], 1) for old, x, last in parts]
        return [x[:, :k] for x in lax.sort(both, num_keys=2)]

    def search(chunk: Points) -> Any:
        start = [jnp.full((len(chunk.at), k), last) for last in none]
        return _walk(tree, chunk, shifts, lambda best: [x[:, -1:] for x in best], merge, start)

    distances, indices = (x.reshape(-1, k)[: len(queries)] for x in lax.map(search, chunks))
    farthest = distances.max(1, where=indices != _LAST, initial=0)
    return jnp.minimum(jnp.sort(indices), len(points)), farthest
