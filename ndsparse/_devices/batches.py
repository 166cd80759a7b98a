"""Spreading sparse arrays over a mesh of devices."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.bcsr import BCSR
from ndsparse._core.operation import operation
from ndsparse._core.seal import unsealed
from ndsparse._core.storage import Buffers
from ndsparse._core.validation import as_values
from ndsparse._ops.common.entries import is_sparse
from ndsparse._ops.common.fill import without_fill
from ndsparse._ops.common.operands import operand


def _specs(tree: Any, spec: jax.P) -> Any:
    for_leaf = lambda x: x.partition_specs(spec) if is_sparse(x) else spec
    return jax.tree.map(for_leaf, tree, is_leaf=is_sparse)


def _with_splittable_indices(tree: Any) -> Any:
    """A fixed pattern with batch axes must become leaves, for each device to get its part."""
    has_fixed_batch = lambda x: is_sparse(x) and x._fixed is not None and x._fixed.batch_shape
    return jax.tree.map(
        lambda x: x._unfixed() if has_fixed_batch(x) else x, tree, is_leaf=is_sparse
    )


def _owned(leaf: Any) -> Any:
    """JAX would go on reading a NumPy array, and narrow its values without a check."""
    return np.array(as_values(leaf)) if isinstance(leaf, np.ndarray) else leaf


def shard_batch(tree: Any, mesh: jax.sharding.Mesh, axis_name: str) -> Any:
    """Split the first axis of every array, sparse or dense, over one axis of a mesh.

    A shared pattern is copied to each device. With several processes, each passes the whole value.
    """
    place = lambda leaf, spec: jax.device_put(_owned(leaf), jax.NamedSharding(mesh, spec))
    # JAX cannot put a seal on the devices of other processes. The result gets a new one there.
    with unsealed():
        return jax.tree.map(place, tree, _specs(tree, jax.P(axis_name)))


def map_shards(
    function: Callable[..., Any],
    mesh: jax.sharding.Mesh,
    axis_name: str,
    *,
    replicated: int | tuple[int, ...] = (),
) -> Callable[..., Any]:
    """Run `function` on each device's part of the first axis.

    This is `jax.shard_map` with the specs worked out, for code that uses collectives itself.

    Args:
        function: its results have the split axis first, too.
        mesh: the devices.
        axis_name: the mesh axis to split over.
        replicated: the positions of arguments that every device needs whole, such as weights.
    """
    positions = (replicated,) if isinstance(replicated, int) else replicated

    def unshared(*args: Any) -> Any:
        spread = lambda x: x.unshare() if is_sparse(x) else x
        return jax.tree.map(spread, function(*args), is_leaf=is_sparse)

    @functools.wraps(function)
    def mapped(*args: Any) -> Any:
        if any(not -len(args) <= i < len(args) for i in positions):
            raise TypeError(f"replicated={replicated}, but the call has {len(args)} arguments")
        args = jax.tree.map(_owned, args, is_leaf=is_sparse)
        split, whole = jax.P(axis_name), {i % len(args) for i in positions}
        args = tuple(x if i in whole else _with_splittable_indices(x) for i, x in enumerate(args))
        specs = tuple(jax.P() if i in whole else _specs(x, split) for i, x in enumerate(args))
        return jax.shard_map(unshared, mesh=mesh, in_specs=specs, out_specs=split)(*args)

    return mapped


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class RowBlocks:
    """A matrix cut into one block of rows for each device; see `split_rows`.

    Attributes:
        blocks: BCSR `(devices, longest block, columns)`, sharded over its batch axis.
        bounds: block `i` holds the rows from `bounds[i]` up to `bounds[i + 1]`.
        mesh: the devices.
        axis_name: the mesh axis that the blocks lie along.
    """

    blocks: BCSR
    bounds: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    mesh: jax.sharding.Mesh = dataclasses.field(metadata={"static": True})
    axis_name: str = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        return self.bounds[-1], self.blocks.shape[-1]

    def __matmul__(self, x: jax.Array) -> jax.Array:
        """The product with a vector or matrix. Both it and the result are whole on every device."""
        x = jnp.asarray(_owned(x))
        if x.ndim not in (1, 2) or x.shape[0] != self.shape[1]:
            raise ValueError(f"cannot multiply shapes {self.shape} and {x.shape}")
        return _multiply(self, x)


@jax.jit
def _multiply(a: RowBlocks, x: jax.Array) -> jax.Array:
    def on_device(block: BCSR, x: jax.Array) -> jax.Array:
        parts = jax.lax.all_gather((block @ x)[0], a.axis_name, to="invarying")
        return jnp.concatenate([parts[i, :rows] for i, rows in enumerate(np.diff(a.bounds))])

    specs = (jax.P(a.axis_name), jax.P())
    return jax.shard_map(on_device, mesh=a.mesh, in_specs=specs, out_specs=jax.P())(a.blocks, x)


@operation
def split_rows(a: SparseArray, mesh: jax.sharding.Mesh, axis_name: str) -> RowBlocks:
    """Give each device one block of rows of a large matrix, with about equally many entries.

    The result multiplies dense operands with `@`, and `ndsparse.grad` differentiates it.
    """
    a = operand(a)
    if not is_sparse(a) or not a.ndim == a.n_sparse == 2 or not _jax.is_concrete(a):
        raise ValueError(f"split_rows takes a matrix with two sparse axes, outside jit; got {a}")
    if axis_name not in mesh.axis_names:
        raise ValueError(f"the mesh has no axis {axis_name!r}: choose one of {mesh.axis_names}")
    data, indices, indptr, *_ = jax.device_get(without_fill(a, "a product").to_bcsr()._buffers)
    shares = np.linspace(0, indptr[-1], mesh.shape[axis_name] + 1)[1:-1]
    bounds = (0, *np.searchsorted(indptr, shares).tolist(), a.shape[0])
    rows, nse = max(np.diff(bounds)), max(np.diff(indptr[list(bounds)]))

    def block(first: int, last: int) -> Buffers:
        start, end = indptr[first], indptr[last]
        spare = (0, nse - (end - start))
        own = np.pad(indptr[first : last + 1] - start, (0, rows - (last - first)), "edge")
        return Buffers(np.pad(data[start:end], spare), np.pad(indices[start:end], spare), own)

    parts = itertools.starmap(block, itertools.pairwise(bounds))
    blocks = BCSR._wrap(jax.tree.map(lambda *x: np.stack(x), *parts), (int(rows), a.shape[1]))
    return RowBlocks(shard_batch(blocks, mesh, axis_name), bounds, mesh, axis_name)
