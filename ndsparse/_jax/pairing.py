"""Pairing a derivative with its primal, by the order in which JAX flattens and rebuilds them.

The only link between the two is the tree definition that JAX uses for both. So each tree definition
gets a static part of its own, which remembers the array it was made from.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from ndsparse._jax.traces import is_concrete, is_tracing, trace_state


def is_called_for_jit_results() -> bool:
    """In a flatten function: whether jit will rebuild each later result by this tree definition."""
    caller = sys._getframe(1).f_back
    return caller is not None and caller.f_code.co_name == "reflatten_outputs_for_dispatch"


class Indices(NamedTuple):
    """The index buffers of an array."""

    indices: Any
    indptr: Any


class _Sighting:
    """Index buffers, held weakly since jit keeps tree definitions for as long as its programs."""

    __slots__ = ("_indices", "_indptr", "trace")

    def __init__(self, indices: Any, indptr: Any) -> None:
        self._indices = weakref.ref(indices)
        self._indptr = None if indptr is None else weakref.ref(indptr)
        self.trace = trace_state()

    def usable(self) -> Indices | None:
        """The buffers, if they are alive and the current trace may use them."""
        found = Indices(self._indices(), self._indptr and self._indptr())
        if found.indices is None or (self._indptr and found.indptr is None):
            return None
        return found if self.trace == trace_state() or is_concrete(found) else None


class PairingStatic(tuple[Any, ...]):
    """The static part of one array in one tree definition. It compares as a plain tuple."""

    # The array that was flattened, if its indices are known.
    flattened: _Sighting | None = None
    # By thread: the array that was last rebuilt, and its indices.
    _rebuilt: dict[int, tuple[Any, _Sighting]]

    def __reduce__(self) -> Any:
        return tuple, (tuple(self),)

    def note_flattened(self, indices: Any, indptr: Any, values: Any = ()) -> None:
        self.flattened = _Sighting(indices, indptr)
        # JAX flattens the result of a function that it differentiates with no trace current.
        for x in values:
            if isinstance(x, jax.core.Tracer) and not is_tracing():
                self.flattened.trace = None

    def note_rebuilt(self, array: Any, indices: Any, indptr: Any) -> None:
        rebuilt = self.__dict__.setdefault("_rebuilt", {})
        rebuilt[threading.get_ident()] = weakref.ref(array), _Sighting(indices, indptr)

    def is_from_this_trace(self) -> bool:
        """True in `tree.map` and the like; false inside a transformation, and for its results."""
        return self.flattened is not None and self.flattened.trace == trace_state()

    def rebuilt_primal(self, without_values: Callable[[Any], Any]) -> Any:
        """In `custom_jvp` and after `jvp`, JAX rebuilds a primal and then its tangent."""
        rebuilt, thread = self.__dict__.get("_rebuilt", {}), threading.get_ident()
        reference, sighting = rebuilt.get(thread, (None, None))
        primal = reference() if reference and sighting.trace == trace_state() else None
        if primal is not None and is_concrete(sighting.usable()):
            # `jax.linearize` makes many tangents of one primal, which its caller may have dropped.
            kept = without_values(primal)
            rebuilt[thread] = (lambda: kept), sighting
        return primal

    def known_indices(self) -> list[Indices]:
        _, rebuilt = self.__dict__.get("_rebuilt", {}).get(threading.get_ident(), (None, None))
        found = [sighting.usable() for sighting in (self.flattened, rebuilt) if sighting]
        return [x for x in found if x is not None]
