"""Which traced fill values are copies of one scalar, and so have one derivative.

Making a batch axis sparse merges fill values. That they are equal can be checked, but reverse mode
cannot check that they move together. Tracers are told apart by identity, and what is not noted here
is refused, so a lost note costs an error and never a wrong gradient.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import jax

from ndsparse import _jax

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
    if not _jax.is_concrete(fill) or not getattr(fill, "is_fully_addressable", True):
        return False
    values = _jax.to_host(fill)
    return bool((values == values.flat[0]).all())


def like(source: Any, fill: Any) -> Any:
    """`fill`, which was made of the elements of `source`, treating all of them alike."""
    return note(fill) if isinstance(fill, jax.core.Tracer) and is_uniform(source) else fill


def noted_among(leaves: Sequence[Any]) -> tuple[int, ...]:
    """The positions to note again on the other side of a `jit`."""
    return tuple(i for i, x in enumerate(leaves) if _is_noted(x)) if _noted else ()
