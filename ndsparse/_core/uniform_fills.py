"""Which traced fill values are copies of one scalar, and so have one derivative.

Making a batch axis sparse merges fill values. That they are equal can be checked, but reverse mode
cannot check that they move together. Tracers are told apart by identity, and what is not noted here
is refused, so a lost note costs an error and never a wrong gradient.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax

from ndsparse import _compat

_noted: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _is_noted(x: Any) -> bool:
    return _noted.get(id(x)) is x


def note(fill: Any) -> Any:
    """`fill`, whose elements the caller knows to be copies of one."""
    if isinstance(fill, jax.core.Tracer) and fill.size > 1:
        _noted[id(fill)] = fill
    return fill


def is_uniform(fill: Any) -> bool:
    if getattr(fill, "size", 1) <= 1 or _is_noted(fill):
        return True
    if not _compat.is_concrete(fill) or not getattr(fill, "is_fully_addressable", True):
        return False
    values = _compat.to_host(fill)
    return bool((values == values.flat[0]).all())


def like(source: Any, fill: Any) -> Any:
    """`fill`, which was made of the elements of `source`, treating all of them alike."""
    return note(fill) if isinstance(fill, jax.core.Tracer) and is_uniform(source) else fill


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Parcel:
    """A pytree with its notes, which `jit` keeps as part of the structure."""

    tree: Any
    # Not positions, which would change with the seals.
    paths: tuple[Any, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> "_Parcel":
        return cls(tree, tuple(path for path, x in jax.tree.leaves_with_path(tree) if _is_noted(x)))

    def opened(self) -> Any:
        for path, leaf in jax.tree.leaves_with_path(self.tree):
            if path in self.paths:
                note(leaf)
        return self.tree


def outside_jit(call: Callable[..., Any]) -> Callable[..., Any]:
    """Pass the notes to a compiled function that was wrapped by `inside_jit`, and take its own."""

    @functools.wraps(call)
    def wrapped(*args: Any, **options: Any) -> Any:
        if _noted and (parcel := _Parcel.of(args)).paths:
            return call(parcel, **options).opened()
        return call(*args, **options)

    return wrapped


def inside_jit(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    if args and isinstance(args[0], _Parcel):
        return _Parcel.of(function(*args[0].opened(), **options))
    return function(*args, **options)
