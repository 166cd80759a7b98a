"""Which patterns a traced pattern came from, and the bound on its entries that follows.

`a * b - a` lies within the pattern of `a`, though the capacities of its two terms add up to more.
Index buffers are told apart by the identity of their originals. What is not recorded here just gets
the plain bound.
"""

import dataclasses
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from ndsparse import _jax
from ndsparse._core.array import SparseArray
from ndsparse._core.capacity import affordable
from ndsparse._core.errors import SparseEfficiencyWarning
from ndsparse._core.storage import Buffers
from ndsparse._ops.common.resize import fit, resize
from ndsparse._run.arrays import checking
from ndsparse._run.replay import warn

_MOST_COVERS = 4


@dataclasses.dataclass(frozen=True, eq=False)
class _Source:
    """A pattern whose own origin is unknown."""

    nse: int


def _total(sources: frozenset[_Source]) -> int:
    return sum(source.nse for source in sources)


@dataclasses.dataclass(frozen=True)
class Ancestry:
    # The union of the patterns in any one of these sets contains the pattern.
    covers: tuple[frozenset[_Source], ...]
    # The patterns that it all began with, through transposes too.
    roots: frozenset[_Source]

    @property
    def bound(self) -> int:
        return _total(self.covers[0])

    @property
    def original_entries(self) -> int:
        return _total(self.roots)


_known: dict[Any, tuple[Ancestry, list[Any]]] = {}


def _key(a: SparseArray, buffers: Buffers) -> Any:
    originals = map(_jax.original_of, (buffers.indices, buffers.indptr))
    return *((id(x), mapped) for x, mapped in originals), a._sparse_shape


def record(a: SparseArray, ancestry: Ancestry) -> Ancestry:
    """It is forgotten with either index buffer, before another can take its identity."""
    buffers = a._buffers
    key, forget = _key(a, buffers), lambda _: _known.pop(key, None)
    originals = [_jax.original_of(x)[0] for x in (buffers.indices, buffers.indptr) if x is not None]
    _known[key] = ancestry, [weakref.ref(x, forget) for x in originals]
    return ancestry


def _ancestry_of(a: SparseArray) -> Ancestry:
    # A lazy transpose from another trace makes new buffers each time, so these are held meanwhile.
    buffers = a._buffers
    if known := _known.get(_key(a, buffers)):
        return known[0]
    own = frozenset([_Source(a.nse)])
    return record(a, Ancestry((own,), own if a._base is a else _ancestry_of(a._base).roots))


def of_merge(arrays: Sequence[SparseArray], intersect: bool) -> Ancestry | None:
    """For the union or the intersection of patterns of one shape. None if they are concrete."""
    if _jax.is_concrete([a.indices for a in arrays]):
        return None
    parents = list(map(_ancestry_of, arrays))
    choices = [parent.covers for parent in parents]
    unions = (frozenset().union(*chosen) for chosen in itertools.product(*choices))
    covers = sorted(dict.fromkeys(itertools.chain(*choices) if intersect else unions), key=_total)
    roots = frozenset().union(*(parent.roots for parent in parents))
    return Ancestry(tuple(covers[:_MOST_COVERS]), roots)


def within(parent: SparseArray, result: SparseArray) -> SparseArray:
    """`result`, noted as having no entry that `parent` lacks."""
    is_alike = result.shape == parent.shape and result._sparse_shape == parent._sparse_shape
    if is_alike and (ancestry := of_merge([parent], intersect=True)):
        record(result, ancestry)
    return result


def shrink(result: SparseArray, bound: int, what: str) -> SparseArray:
    """`result` in the capacity that its ancestry allows. `debug_checks` verifies that it fits."""
    return fit(result, bound, what) if checking.value else resize(result, True, nse=bound)


def warn_if_ballooning(result: SparseArray, entries: int, what: str) -> None:
    """`entries` is the capacity of the arrays that a traced `result` came from."""
    if not affordable(result.nse, entries):
        warn(
            f"{what} reserves {result.nse:,} slots, the worst case for traced arrays that began "
            f"with {entries:,}: pass nse= to it, or to compact, to reserve fewer",
            SparseEfficiencyWarning,
            stacklevel=2,
        )
