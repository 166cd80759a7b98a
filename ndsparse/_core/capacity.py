"""Choosing the static number of entries of a result, and never exceeding it silently."""

import operator
from typing import Any, SupportsIndex

import jax
import numpy as np

from ndsparse import _jax
from ndsparse._core.errors import CapacityError
from ndsparse._core.signatures import Dense, Ok
from ndsparse._kernels.check import within_limit
from ndsparse._run.replay import decide

# A traced result may always reserve this many entries, however small its inputs are.
_AFFORDABLE_ENTRIES = 2**22
_AFFORDABLE_GROWTH = 4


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


def largest(counts: Dense) -> int:
    """The highest of concrete counts."""
    return decide(lambda counts: int(counts.max(initial=0) if np.ndim(counts) else counts), counts)


def choose_capacity(
    counts: Any, nse: int | None, *, bound: int, what: str, ask: str | None = None
) -> tuple[int, Ok]:
    """The capacity for a result that holds `counts` entries in each batch element.

    Args:
        counts: concrete counts size the result exactly.
        nse: the capacity that the user asked for.
        bound: a capacity that cannot overflow.
        what: the operation, for messages.
        ask: if `bound` is too wasteful to fall back on, how the user can pass `nse`.

    Returns:
        The capacity, and a flag that the result must depend on: computing it raises on overflow.
    """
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
        return nse, within_limit(counts, nse, message)
    if ask:
        raise CapacityError(
            f"the number of entries of {what} is unknown while tracing, and could be as high as "
            f"{bound}: {ask}"
        )
    return bound, True
