"""Choosing the static number of entries of a result, and never exceeding it silently."""

import operator
from typing import Any, SupportsIndex

import jax
import numpy as np

from ndsparse import _jax
from ndsparse._core.checks import require
from ndsparse._core.errors import CapacityError
from ndsparse._core.signatures import Dense, Ok
from ndsparse._kernels.check import Limit, within_limits
from ndsparse._run.replay import decide
from ndsparse._run.route import shapes_recur

# A traced result may always reserve this many entries, however small its inputs are.
_AFFORDABLE_ENTRIES = 2**22
_AFFORDABLE_GROWTH = 4
# Rounded capacities are powers of two while padding costs little, and then four to an octave.
_LEAST_ROUNDED, _CHEAP_PADDING = 2**12, 2**15


class ReportedCapacity(int):
    """An `nse` that collects the counts which it is compared with, and raises no error."""

    # No cache may keep a trace that used it: a later call would get neither error nor count.
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, nse: int) -> None:
        self.counts: list[Any] = []
        self.may_overflow = False

    def holds(self, counts: Any, bound: int) -> Any:
        """Note `counts`, which are at most `bound`. The flag is false if one is too high."""
        self.counts.append(counts)
        nse = int(self)
        if nse >= bound or (_jax.is_concrete(counts) and largest(counts) <= nse):
            return True
        self.may_overflow = True
        return np.asarray(False) if _jax.is_concrete(counts) else counts.max(initial=0) <= nse


def as_capacity(nse: SupportsIndex) -> int:
    if isinstance(nse, jax.core.Tracer):
        raise TypeError(
            "nse sets a buffer's size, so it must be a Python integer, not a traced one"
        )
    if operator.index(nse) < 0:
        raise ValueError(f"nse must not be negative, got {nse}")
    return operator.index(nse)


def affordable(bound: int, input_entries: int) -> bool:
    return bound <= max(_AFFORDABLE_ENTRIES, _AFFORDABLE_GROWTH * input_entries)


def rounded_up(count: int) -> int:
    """One of a few capacities, so that arrays with about as many entries share their programs."""
    count = max(count, _LEAST_ROUNDED)
    power = 1 << (count - 1).bit_length()
    step = min(power, max(power // 8, _CHEAP_PADDING))
    return -(-count // step) * step


def room_for(count: int, most: int) -> int:
    """The capacity of a concrete result: exact, unless it is one of many chunks."""
    is_rounded = shapes_recur.get() and rounded_up(count) < 2**30
    return max(count, min(rounded_up(count), most)) if is_rounded else count


def largest(counts: Dense) -> int:
    """The highest of concrete counts."""
    return decide(lambda counts: int(counts.max(initial=0) if np.ndim(counts) else counts), counts)


def choose_capacity(
    counts: Any,
    nse: int | None,
    *,
    bound: int,
    what: str,
    ask: str | None = None,
    also: tuple[Any, str] | None = None,
) -> tuple[int, Ok]:
    """The capacity for a result that holds `counts` entries in each batch element.

    Args:
        counts: concrete counts size the result exactly.
        nse: the capacity that the user asked for.
        bound: a capacity that cannot overflow.
        what: the operation, for messages.
        ask: if `bound` is too wasteful to fall back on, how the user can pass `nse`.
        also: the arguments of a `require`, which is checked wherever the host sees `counts` anyway.

    Returns:
        The capacity, and a flag that the result must depend on: computing it raises on overflow.
    """
    if also and _jax.is_concrete(counts):
        require(*also)
    if isinstance(nse, ReportedCapacity):
        return int(nse), nse.holds(counts, bound)
    nse = None if nse is None else as_capacity(nse)
    if nse is not None and nse >= bound:
        return nse, True
    message = f"{what} needs {{}} entries, but nse={nse}: pass a larger nse"
    if _jax.is_concrete(counts):
        needed = largest(counts)
        if nse is not None and needed > nse:
            raise CapacityError(message.format(needed))
        return needed if nse is None else nse, True
    if nse == 0:
        # The compiler would drop a check that only empty buffers depend on.
        raise CapacityError(
            f"{what} could need {bound} entries, and nse=0 cannot be checked while tracing: pass a "
            "larger nse"
        )
    if nse is not None:
        others = [Limit((~also[0]).astype(counts.dtype), 0, also[1])] if also else []
        return nse, within_limits([Limit(counts, nse, message), *others])
    if ask:
        raise CapacityError(
            f"the number of entries of {what} is unknown while tracing, and could be as high as "
            f"{bound}: {ask}"
        )
    return bound, True
