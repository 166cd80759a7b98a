"""How JAX takes an array apart and rebuilds it: its leaves, its seal, and its axes under vmap."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core import plain, seal, validation
from ndsparse._core.buffers import Buffers, Static
from ndsparse._core.checks import depending_on, require
from ndsparse._core.tangents import Indices, TangentStatic, TreeStatic, is_placeholder, placeholder
from ndsparse._kernels.backend import current_backend
from ndsparse._run.arrays import LAYOUT, Layout

if TYPE_CHECKING:
    from ndsparse._core.storage import Storage

_KEYS = [jax.tree_util.GetAttrKey(name) for name in Buffers._fields]
# Where the seal lies among the children. Orbax restores a child that a checkpoint has empty as
# empty, so taking such a place lets checkpoints without seals load as they are.
_AS_PLAN, _AS_FILL, _AFTER_PLAN = range(3)


def _with_seal(array: Storage, buffers: Buffers, leaf: Any) -> tuple[Buffers, int]:
    data, indices, indptr, fill, plan = buffers
    # An array that JAX rebuilt keeps its place, since None may stand for any of its children.
    if (place := array._seal_place) is None:
        place = _AS_PLAN if not plan else _AS_FILL if fill is None else _AFTER_PLAN
    if place == _AS_PLAN:
        return Buffers(data, indices, indptr, fill, leaf), place
    if place == _AS_FILL:
        return Buffers(data, indices, indptr, leaf, plan), place
    return Buffers(data, indices, indptr, fill, (*plan, leaf)), place


def _without_seal(children: Any, place: int) -> tuple[Buffers, Any]:
    data, indices, indptr, fill, plan = children
    if place == _AS_PLAN:
        return Buffers(data, indices, indptr, fill), plan
    if place == _AS_FILL:
        return Buffers(data, indices, indptr, None, plan), fill
    return Buffers(data, indices, indptr, fill, plan[:-1]), plan[-1]


class _ViewStatic(NamedTuple):
    axes: tuple[int, ...]
    permute: Any


def flatten(array: Storage) -> tuple[Any, Any]:
    layout = LAYOUT.get()
    if layout is Layout.AS_HELD and (view := array._view):
        return (view.base, array._held), _ViewStatic(view.axes, view.permute)
    buffers = array._buffers
    if layout is not Layout.SEALED:
        return buffers, array._static
    indices, rank = buffers.indices, array._index_rank
    are_arrays = _are_arrays(buffers, rank)
    if not are_arrays and is_placeholder(indices) and isinstance(indices, np.ndarray | jax.Array):
        return _flatten_derivative(array)
    leaf = seal.seal_for(indices, rank, array._received_seal, array._sparse_shape)
    children, place = _with_seal(array, buffers, leaf)
    static = TreeStatic((*array._static, place))
    if are_arrays:
        static.note_flattened(indices, buffers.indptr, (buffers.data, buffers.fill))
        static.is_for_jit_results = _jax.is_called_for_jit_results()
    return children, static


def flatten_with_keys(array: Storage) -> tuple[Any, Any]:
    children, static = flatten(array)
    return list(zip(_KEYS, children, strict=True)), static


def _are_arrays(buffers: Buffers, rank: int) -> bool:
    indices, indptr = buffers.indices, buffers.indptr
    return seal.are_indices(indices, rank) and (indptr is None or seal.are_indices(indptr, 1))


def _flatten_derivative(array: Storage) -> tuple[Buffers, Any]:
    indices, known = array._buffers.indices, array._tangent_of
    batch = indices.shape[: indices.ndim - array._index_rank]
    # With one more axis, JAX takes it for no primal's tangent, and no primal lends it indices.
    leaf = placeholder(batch if known else (*batch, 1))
    children, place = _with_seal(array, array._buffers, leaf)
    if not known:
        return children, TreeStatic((*array._static, place))
    static = TangentStatic((*array._static, place))
    static.note_flattened(*known)
    static.may_check_at_run_time = array._is_given_tangent
    return children, static


def unflatten(cls: type[Storage], static: Any, children: Any) -> Any:
    if type(static) is Static:
        return cls._new(static, Buffers(*children))
    if type(static) is _ViewStatic:
        base, held = children
        view = cls._lazy_transpose(base, *static)
        view.__dict__["_held"] = held
        return view
    # JAX also passes specs, None and other placeholders, so checks wait for the first use.
    place = static[3] if len(static) > 3 else None
    buffers, leaf = (
        (Buffers(*children), seal.ABSENT) if place is None else _without_seal(children, place)
    )
    sizes, rank = Static(*static[:3]), cls._index_rank
    array = cls._new(sizes, buffers)
    array.__dict__["_seal_place"] = place
    if not isinstance(static, TreeStatic):
        if getattr(buffers.indices, "dtype", None) == np.int32:
            # If it comes from a pickle, JAX may have cut 64-bit indices short.
            validation.index_dtype_for(sizes.sparse_shape)
        seal.refuse_float_indices(buffers.indices, rank)
        array.__dict__["_received_seal"] = seal.ABSENT if _are_arrays(buffers, rank) else leaf
        return array
    refuse_misread_vmap_axis(buffers.data, sizes.n_dense)
    if _are_arrays(buffers, rank):
        # A tree of shapes, such as the target of a checkpoint, was flattened without indices.
        if not static.is_for_jit_results and (
            static.is_from_this_trace() or (static.flattened is None and not _jax.is_tracing())
        ):
            array = _unless_blank(array, leaf)
        static.note_rebuilt(array, array._buffers.indices, array._buffers.indptr)
    elif is_placeholder(buffers.indices):
        array = _derivative(array, static, leaf)
    else:
        seal.refuse_float_indices(buffers.indices, rank)
        array.__dict__["_received_seal"] = leaf
    return array


def _derivative(array: Storage, static: TreeStatic, leaf: Any) -> Storage:
    """`array`, which has placeholders for indices, with what is known of its pattern."""
    buffers = array._buffers
    shape = buffers.indices.shape
    array.__dict__["_received_seal"] = leaf
    if getattr(leaf, "shape", None) != shape[: len(shape) - array._index_rank]:
        return array
    primal = static.rebuilt_primal(type(array)._without_values)
    # The tangent of a constant is zero, which is right on any pattern.
    if static.is_from_this_trace() and not (primal is not None and _is_zero(buffers.data)):
        known = static.flattened and static.flattened.usable()
        if known and known.indices.shape == shape:
            array.__dict__["_tangent_of"] = known
        return array
    if primal is None or primal._buffers.indices.shape != shape:
        return array
    return array._new(array._static, primal._buffers._replace(data=buffers.data, fill=buffers.fill))


def _is_zero(x: Any) -> bool:
    is_readable = isinstance(x, jax.Array | np.ndarray) and _jax.is_concrete(x)
    return is_readable and (is_placeholder(x) or not _jax.to_host(x).any())


def tangent_from(array: Storage) -> Storage:
    """`array` with placeholders for its indices, which it keeps aside to be checked."""
    buffers = array._buffers
    if is_placeholder(buffers.indices):
        return array
    tangent = array._new(array._static, buffers.map_structure(lambda x: placeholder(x.shape)))
    known = Indices(buffers.indices, buffers.indptr)
    tangent.__dict__.update(_tangent_of=known, _is_given_tangent=True)
    return tangent


def _unless_blank(array: Storage, leaf: Any) -> Storage:
    """Leaves from `zeros_like` make an empty array, and not one that repeats its first cell."""
    buffers, rank = array._buffers, array._index_rank
    indices = buffers.indices
    if isinstance(indices, np.ndarray) and not isinstance(leaf, jax.Array):
        if rank == 1 or array.nse < 2:
            return array
        stamps: Any = np.where(indices[..., :2, :].any((-2, -1)), seal.STAMP, 0)
    elif (stamps := seal.stamps_of(leaf, array._sparse_shape)) is None:
        return array
    if stamps.shape != indices.shape[: indices.ndim - rank]:
        return array
    with _jax.lenient_modes():
        ok = _require_moved_or_zero(((stamps == seal.STAMP) | (stamps == 0)).all())
        if rank == 2 and not (isinstance(stamps, np.ndarray) and stamps.all()):
            xp: Any = np if isinstance(indices, np.ndarray) and _jax.is_concrete(stamps) else jnp
            padding = np.asarray(array._sparse_shape, indices.dtype)
            indices = xp.where((stamps == 0)[..., None, None], padding, indices)
        if ok is not True:
            indices = depending_on(ok, indices)
    return array._new(array._static, buffers._replace(indices=indices))


def _require_moved_or_zero(holds: Any) -> Any:
    message = (
        "a tree.map filled the indices of a sparse array with a constant: use A.with_data(values), "
        "or A.fix_pattern(), whose only leaves are values"
    )
    if _jax.is_concrete(holds):
        return require(holds, message)
    if current_backend().name == "portable" or jax.sharding.get_abstract_mesh().manual_axes:
        # There the check is a host callback, which cannot be exported, or a collective.
        return True
    # Seals are constants, so the compiler drops this branch from a program that only moves them.
    return jax.lax.cond(holds, lambda: holds, lambda: require(holds, message))


def refuse_misread_vmap_axis(data: Any, n_dense: int) -> None:
    """vmap maps the same axis of each leaf, which is the array's own only for a batch axis."""
    if not hasattr(data, "ndim") or (found := _jax.vmap_axis_of(data)) is None:
        return
    axis, is_mapped = found
    if axis < 0:
        raise ValueError(
            "vmap would count a negative axis from the end of each buffer of this sparse array, "
            "not from the end of its shape: give the batch axis as a number from 0"
        )
    if axis >= (n_batch := data.ndim - n_dense - 1 + is_mapped):
        raise ValueError(
            f"vmap can only map batch axes: got axis {axis}, n_batch={n_batch}; make the axis one "
            "with update_layout(n_batch=...)"
        )


def to_element(map_leaf: Any, _: Any, array: Storage, axis: int | None) -> Storage:
    if axis is None:
        return array
    position = axis + array.ndim if axis < 0 else axis
    if not 0 <= position < array.n_batch:
        raise ValueError(f"vmap can only map batch axes: got axis {axis}, n_batch={array.n_batch}")

    def map_unless_shared(x: jax.Array) -> jax.Array:
        shared = x.shape[position] != array.shape[position]
        return plain.squeeze(x, axis=position) if shared else map_leaf(x, position)

    values = array._buffers.map_values(lambda x: map_leaf(x, position))
    structure = values._replace(data=None, fill=None)
    return array._wrap(
        jax.tree.map(map_unless_shared, structure)._replace(data=values.data, fill=values.fill),
        array._sparse_shape,
    )


def from_element(stack_leaf: Any, size: int, array: Storage, axis: int | None) -> Storage:
    position = axis + array.ndim + 1 if axis is not None and axis < 0 else axis
    if position is not None and not 0 <= position <= array.n_batch:
        raise ValueError(f"vmap can only add batch axes: got axis {axis}, n_batch={array.n_batch}")
    buffers = jax.tree.map(lambda x: stack_leaf(size, x, position), array._buffers)
    return array._wrap(buffers, array._sparse_shape)
