"""Arrays whose pattern is part of their tree structure, so that their only leaves are values."""

import functools
import hashlib
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core import canonical, pytree, seal
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import BCOO
from ndsparse._core.bcsr import BCSR
from ndsparse._core.buffers import Buffers, Static
from ndsparse._core.storage import Storage
from ndsparse._run import staged


def _leading_ones(shape: tuple[int, ...]) -> int:
    return next((axis for axis, size in enumerate(shape) if size != 1), len(shape))


class FixedPattern:
    """Concrete index buffers that compare and hash by their content.

    Leading batch axes of size 1 are left out, so that values may gain and lose such axes.
    """

    def __init__(self, a: Storage) -> None:
        self.format, self.sparse_shape, self.nse = a.format, a._sparse_shape, a.nse
        shared = _leading_ones(a.indices.shape[: a.n_batch])
        self.batch_shape = a.indices.shape[shared : a.n_batch]
        host = a._buffers._replace(data=None, fill=None).map_structure(_jax.to_host)
        # Padding has no meaning, so it must not tell patterns apart.
        extents = np.asarray(a._sparse_shape, host.indices.dtype)
        if host.indptr is None:
            indices = canonical.with_marked_padding(host.indices, a._sparse_shape)
        else:
            used = np.arange(a.nse) < host.indptr[..., -1:]
            indices = np.where(used, host.indices, extents[1])
        host = host._replace(indices=indices)
        # Checkpoints hold the digest, so it must not depend on the index dtype or the machine.
        digest = hashlib.sha256()
        word = "<i4" if max(a.nse, *extents.tolist(), 0) < 2**31 else "<i8"
        for x in jax.tree.leaves((host.indices, host.indptr)):
            digest.update(np.ascontiguousarray(x, word).data)
        self.name = f"pattern_{digest.hexdigest()[:16]}"
        sizes = self.sparse_shape, self.batch_shape, self.nse
        self._key = self.format, *sizes, extents.dtype.name, bool(host.plan), digest.hexdigest()
        # Buffers of its own, which no donation of the original can delete.
        structure = host.map_structure(lambda x: canonical.to_device(x.reshape(x.shape[shared:])))
        self._by_rank = {len(self.batch_shape): structure}

    def __reduce__(self) -> Any:
        values = np.broadcast_to(False, (*self.batch_shape, self.nse))
        cls = BCOO if self.format == "bcoo" else BCSR
        return FixedPattern, (cls._wrap(self.structure()._replace(data=values), self.sparse_shape),)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Tree definitions of version 0.1 hold the attributes, and not the array.
        self.__dict__.update(state)
        self.__init__(*self.__reduce__()[1])  # type: ignore[misc]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FixedPattern) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        shape = self.batch_shape + self.sparse_shape
        return f"FixedPattern(shape={shape}, nse={self.nse}, {self.name})"

    def structure(self, n_batch: int | None = None) -> Buffers:
        """The index buffers, with leading axes of size 1 up to `n_batch` batch axes."""
        rank = len(self.batch_shape)
        n_batch = rank if n_batch is None else n_batch
        if n_batch not in self._by_rank:
            added = (1,) * (n_batch - rank)
            with _jax.lenient_modes():
                expanded = self._by_rank[rank].map_structure(lambda x: x.reshape(added + x.shape))
            self._by_rank[n_batch] = expanded
        return self._by_rank[n_batch]

    def is_pattern_of(self, a: Storage) -> bool:
        """False, too, where the indices of `a` are traced."""
        if (a.format, a._sparse_shape, a.nse) != (self.format, self.sparse_shape, self.nse):
            return False
        if a.n_batch < len(self.batch_shape):
            return False
        ours, theirs = self.structure(a.n_batch), a._buffers
        if ours.indices is theirs.indices and ours.indptr is theirs.indptr:
            return True
        pairs = [(ours.indices, theirs.indices), (ours.indptr, theirs.indptr)]
        return _jax.is_concrete(pairs) and all(
            x.dtype == y.dtype and bool(staged(jnp.array_equal, compile=False)(x, y))
            for x, y in pairs
            if x is not None
        )


class FixedStatic(NamedTuple):
    pattern: FixedPattern
    n_dense: int


_NO_SPLITTING = (
    "scan, shard_map and tree.map cannot split or reorder the batch axes of a fixed pattern: index "
    "the array itself, or call unfix_pattern() first"
)


class _NoAxes(tuple[int, ...]):
    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return ()
        raise ValueError(_NO_SPLITTING)


class _BatchGuard(np.ndarray):
    """Zeros without the batch axes of a fixed pattern, so that a `tree.map` along those raises.

    Values that were shuffled along such an axis would lie on the patterns of other elements.
    """

    @property  # type: ignore[misc]
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return super().shape or _NoAxes()

    def __getitem__(self, key: Any) -> Any:
        try:
            return np.asarray(self)[key]
        except IndexError:
            raise IndexError(_NO_SPLITTING) from None

    def __reduce__(self) -> Any:
        return np.asarray(self).__reduce__()


class _Fixed(SparseArray):
    _fixed: FixedPattern
    _values: tuple[Any, Any]

    def tree_flatten(self) -> tuple[Any, Any]:
        """The third child bears the name of the pattern, by which a checkpoint knows it."""
        static = FixedStatic(self._fixed, self.n_dense)
        if not seal.is_sealing():
            return self._values, static
        if self._fixed.batch_shape:
            return (*self._values, self._batch_guard()), static
        received = None if self._received_seal is seal.ABSENT else self._received_seal
        return (*self._values, received), static

    def _batch_guard(self) -> Any:
        data, received = self._values[0], self._received_seal
        rank = len(self._fixed.batch_shape) + 1 + self.n_dense
        if isinstance(data, jax.Array | np.ndarray) and data.ndim >= rank:
            shape = getattr(received, "shape", data.shape[: data.ndim - rank])
            return np.zeros(tuple(shape), data.dtype).view(_BatchGuard)
        return data if received is seal.ABSENT else received

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> Self:
        pattern, n_dense = static
        data, fill, *guard = children
        pytree.refuse_misread_vmap_axis(data, n_dense)
        self = object.__new__(cls)
        sizes = Static(pattern.sparse_shape, n_dense, pattern.nse)
        self.__dict__.update(_fixed=pattern, _static=sizes, _values=(data, fill))
        if guard:
            self.__dict__["_received_seal"] = guard[0]
        return self

    @functools.cached_property
    def _buffers(self) -> Buffers:
        data, fill = self._values
        if not hasattr(data, "ndim") or data.ndim <= self.n_dense:
            # A spec or a summary stands in the place of the values.
            return self._fixed.structure()._replace(data=data, fill=fill)
        batch, needed = data.shape[: data.ndim - self.n_dense - 1], self._fixed.batch_shape
        sizes = zip(batch[::-1], needed[::-1], strict=False)
        if len(batch) < len(needed) or any(n not in (1, size) for size, n in sizes):
            raise ValueError(
                f"values of shape {data.shape} do not fit a fixed pattern with batch shape "
                f"{needed}: {_NO_SPLITTING}"
            )
        return self._fixed.structure(len(batch))._replace(data=data, fill=fill)

    def _replace(self, **changes: Any) -> Any:
        return self._fix_if_on_pattern(super()._replace(**changes))

    def _which_are_indices(self) -> list[bool]:
        return [False] * len(jax.tree.leaves(self._values))

    def _unfixed(self) -> Any:
        # Reading the shape checks that no axis of the entries was mapped.
        return self._wrap(self._buffers, self.shape[self.n_batch :][: self.n_sparse])

    def _fix_if_on_pattern(self, a: Any) -> Any:
        return _on(self._fixed, a) if a._fixed is None and self._fixed.is_pattern_of(a) else a


class FixedBCOO(_Fixed, BCOO):
    """A BCOO whose batch elements, if it has any, all have one fixed pattern."""


class FixedBCSR(_Fixed, BCSR):
    """A BCSR whose batch elements, if it has any, all have one fixed pattern."""


class FixedBatchBCOO(_Fixed, BCOO):
    """A BCOO with fixed patterns that differ along batch axes, which vmap must map too."""


class FixedBatchBCSR(_Fixed, BCSR):
    """A BCSR with fixed patterns that differ along batch axes, which vmap must map too."""


def _on(pattern: FixedPattern, a: Storage) -> SparseArray:
    """The values of `a` on `pattern`."""
    cls: type[_Fixed]
    if pattern.format == "bcoo":
        cls = FixedBatchBCOO if pattern.batch_shape else FixedBCOO
    else:
        cls = FixedBatchBCSR if pattern.batch_shape else FixedBCSR
    return cls.tree_unflatten(FixedStatic(pattern, a.n_dense), (a.data, a._fill))


def fix(a: Storage) -> SparseArray:
    """`a` with its pattern fixed. Its indices are concrete."""
    return _on(FixedPattern(a), a)


def _to_element(map_leaf: Any, index: Any, array: _Fixed, axis: int | None) -> Storage:
    element = pytree.to_element(map_leaf, index, array._unfixed(), axis)
    return array._fix_if_on_pattern(element)


def _from_element(stack_leaf: Any, size: int, array: _Fixed, axis: int | None) -> Storage:
    if axis in (None, 0):
        return jax.tree.map(lambda x: stack_leaf(size, x, axis), array)
    return pytree.from_element(stack_leaf, size, array._unfixed(), axis)


def _flatten_with_keys(array: _Fixed) -> tuple[Any, Any]:
    values, static = array.tree_flatten()
    keys = map(jax.tree_util.GetAttrKey, ("data", "fill", array._fixed.name))
    return list(zip(keys, values, strict=False)), static


for _cls in (FixedBCOO, FixedBCSR, FixedBatchBCOO, FixedBatchBCSR):
    jax.tree_util.register_pytree_with_keys(
        _cls, _flatten_with_keys, _cls.tree_unflatten, _cls.tree_flatten
    )
for _cls in (FixedBatchBCOO, FixedBatchBCSR):
    _jax.register_vmappable(_cls, _to_element, _from_element)
