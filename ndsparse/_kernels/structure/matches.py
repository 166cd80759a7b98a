"""Finding the entries, within runs, whose coordinates are among those of some lists.

`indices (*batch, nse, d)` are coordinates, and `starts` and `lengths (*batch, q)` the runs. The
lists ascend, and lie end to end in `wanted`: the one for `columns[i]` stops at `ends[i]`. A list
may repeat a coordinate, so an entry has one match for each combination of its places in them.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ndsparse._kernels.kernel import Kernel, Spec
from ndsparse._kernels.structure.coordinates import fits_index_handler, gather_or
from ndsparse._kernels.structure.expand import portable_expand

# As in csrc/common/matches.h.
_MOST_LISTS = 8


def _places(cells: jax.Array, wanted: jax.Array, columns: Any, ends: Any) -> list[Any]:
    """For each list: the first place of each of `cells`, and its number of places."""
    found = []
    for column, begin, end in zip(columns, (0, *ends), ends, strict=False):
        first, last = (
            jnp.searchsorted(wanted[begin:end], cells[:, column], side).astype(cells.dtype)
            for side in ("left", "right")
        )
        found.append((first, last - first))
    return found


def _matches_before(indices: jax.Array, wanted: jax.Array, columns: Any, ends: Any) -> jax.Array:
    """For each position. The sum may wrap round, since only differences within a run are used."""
    counts = jnp.stack([count for _, count in _places(indices, wanted, columns, ends)])
    return jnp.pad(jnp.cumsum(counts.prod(0, indices.dtype), dtype=indices.dtype), (1, 0))


def _portable_count(indices: Any, starts: Any, lengths: Any, wanted: Any, **lists: Any) -> Any:
    before = _matches_before(indices, wanted, **lists)
    return (gather_or(before, starts + lengths, 0) - gather_or(before, starts, 0),)


def _portable_list(
    indices: Any, starts: Any, lengths: Any, wanted: Any, offsets: Any, *, size: int, **lists: Any
) -> Sequence[jax.Array]:
    before, (run,) = _matches_before(indices, wanted, **lists), portable_expand(offsets, nse=size)
    number = jnp.arange(size, dtype=run.dtype) - gather_or(offsets, run, 0)
    start = gather_or(starts, run, 0)
    passed = lambda position: gather_or(before, position, 0) - gather_or(before, start, 0)

    def halve(_: int, bounds: Any) -> Any:
        low, high = bounds
        middle = low + (high - low) // 2
        is_early = passed(middle) <= number
        return jnp.where(is_early, middle, low), jnp.where(is_early, high, middle)

    bounds = start, start + gather_or(lengths, run, 0)
    position = lax.fori_loop(0, len(indices).bit_length(), halve, bounds)[0]
    combination, places = number - passed(position), list[jax.Array]()
    for first, count in reversed(_places(gather_or(indices, position, 0), wanted, **lists)):
        combination, own = jnp.divmod(combination, jnp.maximum(count, 1))
        places.insert(0, first + own)
    used = run < len(starts)
    return jnp.where(used, position, -1), jnp.where(used[:, None], jnp.stack(places, -1), -1)


def _listed_types(indices: Spec, *_: Spec, size: int, columns: Any, ends: Any) -> list[Spec]:
    return [Spec((size,), indices.dtype), Spec((size, len(columns)), indices.dtype)]


def _fits(platform: str, *operands: Any, columns: Any, **_: Any) -> bool:
    return len(columns) <= _MOST_LISTS and fits_index_handler(platform, *operands)


_count = Kernel(
    "count_matches", _portable_count, lambda _, starts, *__, **___: [starts], fits=_fits
)
_list = Kernel("list_matches", _portable_list, _listed_types, fits=_fits)


def _call(kernel: Kernel, runs: Any, lists: dict[int, jax.Array], *more: Any, **params: Any) -> Any:
    n_batch = runs[0].ndim - 2
    wanted = jnp.concatenate(list(lists.values()))[(None,) * n_batch]
    ends = tuple(np.cumsum([len(x) for x in lists.values()]).tolist())
    return kernel(*runs, wanted, *more, n_batch=n_batch, columns=tuple(lists), ends=ends, **params)


def count_matches(indices: Any, starts: Any, lengths: Any, lists: dict[int, jax.Array]) -> Any:
    """The matches of each run, which must fit the dtype. `lists` has a vector for some columns."""
    return _call(_count, (indices, starts, lengths), lists)[0]


def list_matches(
    indices: Any, starts: Any, lengths: Any, lists: dict[int, jax.Array], offsets: Any, size: int
) -> Sequence[jax.Array]:
    """The position `(*batch, size)` of each match, and its places `(*batch, size, len(lists))`.

    The matches of a run begin at its offset, of which there is one more for the end. After that
    end, both results hold -1.
    """
    return _call(_list, (indices, starts, lengths), lists, offsets, size=size)
