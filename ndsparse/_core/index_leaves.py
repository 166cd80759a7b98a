"""What JAX and optimisers put in the place of the index leaves of a pytree."""

import math
import threading
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _compat
from ndsparse._core.checks import depending_on, require

# Whether `debug_checks` is on.
checking = jax.make_user_context(default_value=False)

# Placeholders that did not arrive with a primal, by their `id`; and again by that and the `id` of
# the indices that they replaced, where those are known.
_unpaired: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


def refuse_negative_vmap_axis(data: Any) -> None:
    if hasattr(data, "ndim") and _compat.is_under_negative_vmap_axis(data):
        raise ValueError(
            "vmap would count a negative axis from the end of each buffer of this sparse array, "
            "not from the end of its shape: give the batch axis as a number from 0"
        )


def refuse_float_indices(indices: Any, rank: int) -> None:
    """Optimisers cast their result back to integers, so unflattening is the last chance to notice.

    A leaf with fewer than `rank` axes is a summary, such as a norm, and passes.
    """
    if (
        isinstance(dtype := getattr(indices, "dtype", None), np.dtype)
        and dtype.kind != "i"
        and jnp.issubdtype(dtype, jnp.inexact)
        and getattr(indices, "ndim", 0) >= rank
    ):
        raise TypeError(
            f"the indices of a sparse array became {dtype}: an optimiser or a tree.map took "
            "them for parameters. Give it A.fix_pattern(), whose only leaves are values; or hand "
            "it ndsparse.tree_data(params), and put the result back with ndsparse.tree_with_data"
        )


def is_placeholder(indices: Any) -> bool:
    return getattr(indices, "dtype", None) == jax.dtypes.float0


def refuse_placeholder(indices: Any) -> Any:
    """A traced placeholder would cast to zeros, and so put every entry in the first cell."""
    if is_placeholder(indices):
        raise TypeError(
            "this array is a derivative from JAX, which holds no indices: put its values on the "
            "primal with A.with_data(derivative.data), or use ndsparse.grad"
        )
    return indices


class PairingStatic(tuple[Any, ...]):
    """The static part of one array in one tree definition. It compares as a plain tuple.

    The tangent of an index is a float0 placeholder. For a `custom_jvp` rule and for the result of
    `jax.jvp`, JAX rebuilds the primal and then its tangent from one tree definition, in one thread
    and one trace. So the tangent finds its indices here.
    """

    def __reduce__(self) -> Any:
        return tuple, (tuple(self),)

    def __repr__(self) -> str:
        # JAX prints this when the two sides of a loop or a branch differ.
        sparse_shape, n_dense, nse = self
        return (
            f"(sparse shape {sparse_shape}, n_dense={n_dense}, nse={nse}; to keep nse in a loop or "
            "a branch, reserve room with A.compact(nse=...) and pass nse= to operations that grow)"
        )

    def complete(self, array: Any, buffers: Any) -> Any:
        """The buffers for `array`: with the indices of its primal, if it is such a tangent."""
        # One primal for each thread. An `__init__` to make this would slow every flattening.
        primals: dict[Any, Any] = self.__dict__
        thread = threading.get_ident()
        if not is_placeholder(buffers.indices):
            # Weakly, since jit keeps tree definitions for as long as its programs.
            primals[thread] = weakref.ref(array), _compat.trace_state()
            return buffers
        reference, trace = primals.get(thread, (None, None))
        primal = reference() if reference and trace == _compat.trace_state() else None
        if (
            primal is None
            or getattr(primal.indices, "shape", None) != buffers.indices.shape
            or _is_foreign(buffers.indices, primal.indices)
        ):
            return mark_unpaired(buffers)
        structure = primal._buffers._replace(data=None, fill=None)
        if _compat.is_concrete(structure):
            # `jax.linearize` makes many tangents of one primal, which its caller may have dropped.
            kept = primal.tree_unflatten(primal._static, structure)
            primals[thread] = (lambda: kept), trace
        return structure._replace(data=buffers.data, fill=buffers.fill)


def mark_unpaired(buffers: Any, replaced: Any = None) -> Any:
    """Note that this derivative came without a primal, so that no other array lends it indices."""
    placeholder = buffers.indices
    _unpaired[id(placeholder)] = _unpaired[id(placeholder), id(replaced)] = placeholder
    return buffers


def _is_foreign(placeholder: Any, indices: Any) -> bool:
    return id(placeholder) in _unpaired and (id(placeholder), id(indices)) not in _unpaired


def _fingerprints(indices: Any, indptr: Any) -> jax.Array:
    """A hash of the index buffers of each batch element, as one vector."""
    own_axes = 2 if indptr is None else 1
    total = jnp.zeros((), np.uint32)
    for x in (indices, indptr) if indptr is not None else (indices,):
        batch = x.shape[: x.ndim - own_axes]
        words = jnp.asarray(x).astype(np.uint32).reshape(math.prod(batch), -1)
        mixed = (words + np.uint32(1)) * np.uint32(0x9E3779B1)
        weights = 2 * jnp.arange(words.shape[1], dtype=np.uint32) + 1
        total = total * 31 + ((mixed ^ (mixed >> 15)) * weights).sum(-1, np.uint32)
    return total


class WatchingStatic(PairingStatic):
    """Under `debug_checks`: notices index leaves that were computed, rather than moved.

    `tree.map` compares the tree definition of its first argument with those of the others, and
    then rebuilds it. Each batch element of the result must have the indices of one that went in.
    """

    _trace: Any
    _seen: list[tuple[Any, Any]]

    @classmethod
    def of(cls, static: Any, buffers: Any) -> PairingStatic:
        if not _are_indices(buffers):
            return PairingStatic(static)
        self = cls(static)
        indptr = (lambda: None) if buffers.indptr is None else weakref.ref(buffers.indptr)
        self._seen, self._trace = [(weakref.ref(buffers.indices), indptr)], _compat.trace_state()
        return self

    def __eq__(self, other: object) -> bool:
        if isinstance(other, WatchingStatic) and other._trace == self._trace:
            # JAX may compare the two either way round.
            alive = [pair for pair in (*self._seen, *other._seen) if pair[0]() is not None]
            self._seen = other._seen = list({id(pair[0]()): pair for pair in alive}.values())
        return tuple.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def complete(self, array: Any, buffers: Any) -> Any:
        if checking.value and self._trace == _compat.trace_state() and _are_indices(buffers):
            buffers = self._checked(buffers)
        return super().complete(array, buffers)

    def _checked(self, buffers: Any) -> Any:
        seen = [(indices(), indptr()) for indices, indptr in self._seen]
        is_alive = lambda pair: (
            pair[0] is not None and (pair[1] is None) == (buffers.indptr is None)
        )
        if not all(map(is_alive, seen)) or any(pair[0] is buffers.indices for pair in seen):
            return buffers
        own_axes = 2 if buffers.indptr is None else 1
        is_summary = buffers.indices.shape[-own_axes:] != seen[0][0].shape[-own_axes:]
        # Indices that differ between devices may have come from another one.
        if is_summary or _compat.varying_axes(buffers.indices):
            return buffers

        def were_moved(new: Any, seen: Any) -> jax.Array:
            old = jnp.concatenate([_fingerprints(*pair) for pair in seen])
            return jnp.isin(_fingerprints(*new), old)

        with _compat.lenient_modes():
            ok = require(
                _compat.at_trace_time(were_moved, (buffers.indices, buffers.indptr), seen),
                "arithmetic on the leaves of a sparse array changed its indices, as tree.map, psum "
                "and optimisers do: give them A.fix_pattern(), whose only leaves are values",
            )
        return buffers._replace(data=depending_on(ok, buffers.data))


def _are_indices(buffers: Any) -> bool:
    leaves = [x for x in (buffers.indices, buffers.indptr) if x is not None]
    is_index = lambda x: isinstance(x, jax.Array | np.ndarray) and x.dtype.kind == "i" and x.size
    return bool(leaves) and all(map(is_index, leaves))
