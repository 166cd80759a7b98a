"""The seal: one more pytree leaf, whose dtype makes arithmetic on all leaves raise.

Index buffers are leaves, so `tree.map`, `psum` or a norm would compute with them. JAX refuses
arithmetic on PRNG keys but moves them like any array, so a seal is an array of keys, with the batch
shape of the indices. Flattening makes one, and unflattening drops it.
"""

import contextlib
import functools
import zlib
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._run.arrays import LAYOUT, Layout

Shape = tuple[int, ...]
# The exact class first, since asking `jax.Array` is slow.
_ARRAYS = _jax.ConcreteArray, np.ndarray, jax.Array

REMEDY = (
    "give it A.fix_pattern(), whose only leaves are values; or hand it ndsparse.tree_data(params), "
    "and put the result back with ndsparse.tree_with_data"
)
# The first word of a seal, so that one from `zeros_like` or `ones_like` can be told apart. The
# others are a digest of the sparse shape, which a checkpoint would otherwise not record.
STAMP = np.uint32(0x5EA1)
_KIND = _jax.key_kind("as in the seal on a sparse array's indices: use fix_pattern()")


def is_sealing() -> bool:
    return LAYOUT.get() is Layout.SEALED


@contextlib.contextmanager
def unsealed() -> Iterator[None]:
    """Inside a `with` block, sparse objects have the pytree leaves that they had in version 0.1.

    Use it round the call that loads leaves, a checkpoint or an export of that version. What was
    loaded is sealed as usual afterwards.

    >>> import ndsparse
    >>> with unsealed():
    ...     data, indices = jax.tree.leaves(ndsparse.eye(2))
    """
    token = LAYOUT.set(Layout.UNSEALED)
    try:
        yield
    finally:
        LAYOUT.reset(token)


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(f"this would compute with the indices of a sparse array: {REMEDY}")


def _digest(extents: Shape) -> int:
    return zlib.crc32(repr(extents).encode())


@functools.lru_cache(maxsize=256)
def _constant(batch: Shape, extents: Shape, sharding: Any, is_committed: bool) -> jax.Array:
    if isinstance(sharding, jax.NamedSharding):
        sharding = sharding.update(spec=jax.P(*tuple(sharding.spec)[: len(batch)]))
    elif sharding is not None and len(sharding.device_set) > 1:
        sharding, is_committed = None, False
    words = np.full((*batch, *_KIND.key_shape), _digest(extents), np.uint32)
    words[..., 0] = STAMP
    with jax.core.eval_context(), _jax.without_mesh(), _jax.lenient_modes():
        if is_committed:
            placed = jax.make_array_from_callback(words.shape, sharding, words.__getitem__)
            return _jax.inert_keys(placed, _KIND, _refuse)
        with jax.default_device(sharding and next(iter(sharding.device_set))):
            return _jax.inert_keys(jax.device_put(words), _KIND, _refuse)


def _beside(indices: Any, batch: tuple[Any, ...], extents: Shape = ()) -> jax.Array:
    """A seal that is placed like the batch axes of `indices`."""
    key: Any = batch, extents, None, False
    if isinstance(indices, _jax.ConcreteArray):
        key = batch, extents, indices.sharding, indices.committed
    elif isinstance(indices, jax.core.Tracer):
        sharding = jax.typeof(indices).sharding
        spec = tuple(sharding.spec)[: len(batch)]
        if any(spec) or any(type(size) is not int for size in batch):
            placed = jax.P(*spec) if any(spec) else None
            with _jax.in_trace_of(indices), jax.sharding.use_abstract_mesh(sharding.mesh):
                return jnp.broadcast_to(_beside(None, (), extents), batch, out_sharding=placed)
    if (seal := _constant(*key)).is_deleted():
        _constant.cache_clear()
        return _constant(*key)
    return seal


def are_indices(x: Any, rank: int) -> bool:
    """False for what JAX and users put in their place: specs, tangents, summaries."""
    is_array = isinstance(x, _ARRAYS)
    return is_array and getattr(x.dtype, "kind", "") == "i" and x.ndim >= rank


class _Absent:
    """Where a seal is expected, but none came."""


ABSENT = _Absent()


def seal_for(indices: Any, rank: int, received: Any, extents: Shape = ()) -> Any:
    """The leaf to go with `indices`, which have `rank` axes after their batch axes.

    A spec or a summary in the place of the indices keeps the one that was `received` with it.
    """
    if are_indices(indices, rank):
        return _beside(indices, indices.shape[: indices.ndim - rank], extents)
    if received is not ABSENT:
        return received
    if isinstance(indices, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(indices.shape[: indices.ndim - rank], _beside(None, ()).dtype)
    return indices


def stamps_of(seal: Any, extents: Shape) -> Any:
    """For each batch element: `STAMP` if its seal was only moved. None if that is certain."""
    if not isinstance(seal, jax.Array) or hasattr(seal, "is_untouched"):
        return None
    if not jnp.issubdtype(seal.dtype, jax.dtypes.prng_key):
        return None
    words = jax.random.key_data(seal)
    if isinstance(words, jax.core.Tracer):
        return words[..., 0]
    if not words.is_fully_addressable:
        return None
    stamps, digests = np.moveaxis(_jax.to_host(words), -1, 0)[:2]
    if ((stamps == STAMP) & (digests != _digest(extents))).any():
        raise ValueError(
            f"these leaves are of an array with other sparse axes than {extents}: restore a "
            "checkpoint into a target of the shape that was saved"
        )
    return None if (stamps == STAMP).all() else stamps


def refuse_float_indices(indices: Any, rank: int) -> None:
    """For arithmetic that skipped the seal. A leaf with fewer than `rank` axes is a summary."""
    if (
        isinstance(dtype := getattr(indices, "dtype", None), np.dtype)
        and dtype.kind != "i"
        and jnp.issubdtype(dtype, jnp.inexact)
        and getattr(indices, "ndim", 0) >= rank
    ):
        raise TypeError(
            f"the indices of a sparse array became {dtype}: an optimiser or a tree.map took them "
            f"for parameters; {REMEDY}"
        )
