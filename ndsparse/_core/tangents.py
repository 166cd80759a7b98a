"""Which pattern a derivative lies on, given that JAX puts float0 in the place of its indices.

The only link between a primal and its derivative is the tree definition that JAX uses for both. So
each tree definition gets a static part of its own, which remembers the array it was made from.
"""

import threading
import weakref
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ndsparse import _jax
from ndsparse._core.checks import require
from ndsparse._run import staged

_ANOTHER_PATTERN = (
    "a tangent lies on another pattern than its primal: make it with primal.with_data(values), or "
    "read it at the primal's entries with ndsparse.gather"
)


class Indices(NamedTuple):
    """The index buffers of an array."""

    indices: Any
    indptr: Any


def is_placeholder(indices: Any) -> bool:
    return getattr(indices, "dtype", None) == jax.dtypes.float0


def placeholder(shape: tuple[int, ...]) -> np.ndarray:
    return np.zeros(shape, jax.dtypes.float0)


def refuse_placeholder(indices: Any) -> Any:
    """A traced placeholder would cast to zeros, and so put every entry in the first cell."""
    if is_placeholder(indices):
        raise TypeError(
            "this array is a derivative from JAX, which holds no indices: put its values on the "
            "primal with A.with_data(derivative.data), or use ndsparse.grad"
        )
    return indices


class _Sighting:
    """Index buffers, held weakly since jit keeps tree definitions for as long as its programs."""

    __slots__ = ("_indices", "_indptr", "trace")

    def __init__(self, indices: Any, indptr: Any) -> None:
        self._indices = weakref.ref(indices)
        self._indptr = None if indptr is None else weakref.ref(indptr)
        self.trace = _jax.trace_state()

    def usable(self) -> Indices | None:
        """The buffers, if they are alive and the current trace may use them."""
        found = Indices(self._indices(), self._indptr and self._indptr())
        if found.indices is None or (self._indptr and found.indptr is None):
            return None
        return found if self.trace == _jax.trace_state() or _jax.is_concrete(found) else None


class TreeStatic(tuple[Any, ...]):
    """The static part of one array in one tree definition. It compares as a plain tuple."""

    # The array that was flattened, if its indices are known.
    flattened: _Sighting | None = None
    # By thread: the array that was last rebuilt, and its indices.
    _rebuilt: dict[int, tuple[Any, _Sighting]]

    def __reduce__(self) -> Any:
        return tuple, (tuple(self),)

    def __repr__(self) -> str:
        # JAX prints this when the two sides of a loop or a branch differ.
        sparse_shape, n_dense, nse, _ = self
        return (
            f"(sparse shape {sparse_shape}, n_dense={n_dense}, nse={nse}; to keep nse in a loop or "
            "a branch, reserve room with A.compact(nse=...) and pass nse= to operations that grow)"
        )

    def note_flattened(self, indices: Any, indptr: Any, values: Any = ()) -> None:
        self.flattened = _Sighting(indices, indptr)
        # JAX flattens the result of a function that it differentiates with no trace current.
        for x in values:
            if isinstance(x, jax.core.Tracer) and not _jax.is_tracing():
                self.flattened.trace = None

    def note_rebuilt(self, array: Any, indices: Any, indptr: Any) -> None:
        rebuilt = self.__dict__.setdefault("_rebuilt", {})
        rebuilt[threading.get_ident()] = weakref.ref(array), _Sighting(indices, indptr)

    def is_from_this_trace(self) -> bool:
        """True in `tree.map` and the like; false inside a transformation, and for its results."""
        return self.flattened is not None and self.flattened.trace == _jax.trace_state()

    def rebuilt_primal(self) -> Any:
        """In `custom_jvp` and after `jvp`, JAX rebuilds a primal and then its tangent."""
        rebuilt, thread = self.__dict__.get("_rebuilt", {}), threading.get_ident()
        reference, sighting = rebuilt.get(thread, (None, None))
        primal = reference() if reference and sighting.trace == _jax.trace_state() else None
        if primal is not None and _jax.is_concrete(sighting.usable()):
            # `jax.linearize` makes many tangents of one primal, which its caller may have dropped.
            kept = primal._without_values()
            rebuilt[thread] = (lambda: kept), sighting
        return primal

    def known_indices(self) -> list[Indices]:
        _, rebuilt = self.__dict__.get("_rebuilt", {}).get(threading.get_ident(), (None, None))
        found = [sighting.usable() for sighting in (self.flattened, rebuilt) if sighting]
        return [x for x in found if x is not None]


class TangentStatic(TreeStatic):
    """Of a derivative whose pattern is known. JAX compares it with that of the primal."""

    # Caches compare tree definitions too, so only one that the user has just made may add a check.
    may_check_at_run_time = False

    def __repr__(self) -> str:
        return f"(sparse shape {self[0]}, nse={self[2]}; if these agree, {_ANOTHER_PATTERN})"

    def __eq__(self, other: object) -> bool:
        if not tuple.__eq__(self, other) or not isinstance(other, TreeStatic):
            return False
        if self is other or isinstance(other, TangentStatic) or other.flattened is None:
            return True
        ours, theirs = self.known_indices(), other.known_indices()
        if any(a.indices is b.indices and a.indptr is b.indptr for a in ours for b in theirs):
            return True
        if not ours or not theirs:
            return False
        if not self.may_check_at_run_time and not _jax.is_concrete(ours[0], theirs[0]):
            return False
        with _jax.lenient_modes():
            agree = staged(_same_entries, compile=False)(ours[0], theirs[0], extents=self[0])
            if _jax.is_concrete(agree):
                return bool(_jax.to_host(agree))
            # No result can be tied to this check. A branch with an effect keeps it in the program.
            ok = require(agree, _ANOTHER_PATTERN)
            jax.lax.cond(ok, lambda: None, lambda: jax.debug.callback(lambda: None))
        return True

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


def _same_entries(a: Indices, b: Indices, *, extents: tuple[int, ...]) -> Any:
    """Padding may differ."""
    if a.indices.shape != b.indices.shape:
        return False
    if a.indptr is not None:
        is_padding = jnp.arange(a.indices.shape[-1]) >= a.indptr[..., -1:]
        return (a.indptr == b.indptr).all() & ((a.indices == b.indices) | is_padding).all()
    stored = [((x >= 0) & (x < np.asarray(extents))).all(-1) for x in (a.indices, b.indices)]
    return jnp.where(stored[0], (a.indices == b.indices).all(-1), ~stored[1]).all()
