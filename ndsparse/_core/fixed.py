"""Arrays whose pattern is part of their tree structure, so that their only leaves are values."""

import functools
import hashlib
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _compat
from ndsparse._core import canonical
from ndsparse._core.array import SparseArray
from ndsparse._core.bcoo import BCOO
from ndsparse._core.bcsr import BCSR
from ndsparse._core.index_leaves import refuse_negative_vmap_axis
from ndsparse._core.storage import Buffers, Static, Storage, from_element, to_element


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
        host = a._buffers._replace(data=None, fill=None).map_structure(_compat.to_host)
        # Padding has no meaning, so it must not tell patterns apart.
        extents = np.asarray(a._sparse_shape, host.indices.dtype)
        if host.indptr is None:
            stored = ((host.indices >= 0) & (host.indices < extents)).all(-1, keepdims=True)
            host = host._replace(indices=np.where(stored, host.indices, extents))
        else:
            stored = np.arange(a.nse) < host.indptr[..., -1:]
            host = host._replace(indices=np.where(stored, host.indices, extents[1]))
        digest = hashlib.sha256(np.ascontiguousarray(host.indices).data)
        digest.update(b"" if host.indptr is None else np.ascontiguousarray(host.indptr).data)
        sizes = self.sparse_shape, self.batch_shape, self.nse
        self._key = self.format, *sizes, extents.dtype.name, bool(host.plan), digest.hexdigest()
        # Buffers of its own, which no donation of the original can delete.
        structure = host.map_structure(lambda x: canonical.to_device(x.reshape(x.shape[shared:])))
        self._by_rank = {len(self.batch_shape): structure}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FixedPattern) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        shape = self.batch_shape + self.sparse_shape
        return f"FixedPattern(shape={shape}, nse={self.nse}, digest={self._key[-1][:8]})"

    def structure(self, n_batch: int | None = None) -> Buffers:
        """The index buffers, with leading axes of size 1 up to `n_batch` batch axes."""
        rank = len(self.batch_shape)
        n_batch = rank if n_batch is None else n_batch
        if n_batch not in self._by_rank:
            added = (1,) * (n_batch - rank)
            with _compat.lenient_modes():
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
        return _compat.is_concrete(pairs) and all(
            x.dtype == y.dtype and bool(_compat.at_trace_time(jnp.array_equal, x, y))
            for x, y in pairs
            if x is not None
        )


class FixedStatic(NamedTuple):
    pattern: FixedPattern
    n_dense: int


class _Fixed(SparseArray):
    _fixed: FixedPattern
    _values: tuple[Any, Any]

    def tree_flatten(self) -> tuple[Any, Any]:
        return self._values, FixedStatic(self._fixed, self.n_dense)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> Self:
        pattern, n_dense = static
        data, fill = children
        refuse_negative_vmap_axis(data)
        self = object.__new__(cls)
        sizes = Static(pattern.sparse_shape, n_dense, pattern.nse)
        self.__dict__.update(_fixed=pattern, _static=sizes, _values=(data, fill))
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
                f"{needed}: scan, shard_map and tree.map cannot split the batch axes of a fixed "
                "pattern; call unfix_pattern() first"
            )
        return self._fixed.structure(len(batch))._replace(data=data, fill=fill)

    def __reduce__(self) -> Any:
        return fix, (self._unfixed(),)

    def _replace(self, **changes: Any) -> Any:
        return self._fix_if_on_pattern(super()._replace(**changes))

    def _unfixed(self) -> Any:
        return self._wrap(self._buffers, self._sparse_shape)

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


def _on(pattern: FixedPattern, a: Storage) -> Any:
    """The values of `a` on `pattern`."""
    cls: Any
    if pattern.format == "bcoo":
        cls = FixedBatchBCOO if pattern.batch_shape else FixedBCOO
    else:
        cls = FixedBatchBCSR if pattern.batch_shape else FixedBCSR
    return cls.tree_unflatten(FixedStatic(pattern, a.n_dense), (a.data, a._fill))


def fix(a: Storage) -> Any:
    """`a` with its pattern fixed. Its indices are concrete."""
    return _on(FixedPattern(a), a)


def _to_element(map_leaf: Any, index: Any, array: _Fixed, axis: int | None) -> Storage:
    element = to_element(map_leaf, index, array._unfixed(), axis)
    return array._fix_if_on_pattern(element)


def _from_element(stack_leaf: Any, size: int, array: _Fixed, axis: int | None) -> Storage:
    if axis in (None, 0):
        return jax.tree.map(lambda x: stack_leaf(size, x, axis), array)
    return from_element(stack_leaf, size, array._unfixed(), axis)


def _flatten_with_keys(array: _Fixed) -> tuple[Any, Any]:
    values, static = array.tree_flatten()
    keys = map(jax.tree_util.GetAttrKey, ("data", "fill"))
    return list(zip(keys, values, strict=True)), static


CLASSES = (FixedBCOO, FixedBCSR, FixedBatchBCOO, FixedBatchBCSR)
for _cls in CLASSES:
    jax.tree_util.register_pytree_with_keys(
        _cls, _flatten_with_keys, _cls.tree_unflatten, _cls.tree_flatten
    )
for _cls in (FixedBatchBCOO, FixedBatchBCSR):
    _compat.register_vmappable(_cls, _to_element, _from_element)
