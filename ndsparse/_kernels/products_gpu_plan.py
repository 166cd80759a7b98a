"""Launch shapes for the CUDA products, from static sizes. The constants come from timing sweeps.

An item is an entry or a row end, and a block takes one tile of them. A pack is what a lane loads
at once: 16 bytes where dense rows are a multiple of that, otherwise one value.
"""

from typing import NamedTuple

import numpy as np

from ndsparse._kernels.kernel import accumulator_dtype

# Fewer blocks than this leave part of a large GPU idle.
_BLOCKS_TO_FILL = 1024
_SMALLEST_TILE = 256


class Plan(NamedTuple):
    tile_size: int
    n_tiles: int
    search_ahead: bool
    threads: int
    lanes: int = 1
    packs_per_lane: int = 1


def _ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def _cut(n_items: int, batch: int, largest: int, searches: bool = True) -> tuple[int, int, bool]:
    """The size and number of equal tiles, and whether finding them is worth a launch."""
    if n_items > largest:
        largest = min(largest, max(_SMALLEST_TILE, batch * n_items // _BLOCKS_TO_FILL))
    count = _ceil_div(n_items, largest)
    is_many = count > 4 and batch * count > 2 * _BLOCKS_TO_FILL
    return _ceil_div(n_items, 16 * count) * 16, count, searches and is_many


def _largest_tile(dtype: np.dtype) -> int:
    """Within the 48 KB of shared memory that a block gets without asking."""
    return {8: 1792, 16: 1024}.get(dtype.itemsize, 2304)


def _packs(width: int, dtype: np.dtype) -> tuple[int, bool]:
    is_aligned = width * dtype.itemsize % 16 == 0
    return width * dtype.itemsize // 16 if is_aligned else width, is_aligned


def for_product(n_items: int, batch: int, width: int, dtype: np.dtype) -> Plan:
    if width == 1:
        return Plan(*_cut(n_items, batch, 1536 if dtype.itemsize <= 4 else 1024), threads=128)
    packs, is_aligned = _packs(width, dtype)
    largest = _largest_tile(dtype)
    # A small batch element stays whole, or nearly, so that its dense operand stays in L1.
    is_small = n_items <= 2 * largest
    # Slices of the width keep more of the dense rows in L2.
    if not is_aligned:
        slices, per_lane = _ceil_div(packs, 64), 2
    elif is_small and packs >= 16 and dtype.itemsize > 2:
        slices, per_lane = max(1, packs * 4 // (16 * dtype.itemsize)), 2
    else:
        slices, per_lane = max(1, packs // 16), 1
    lanes = _ceil_div(packs, slices * per_lane)
    if is_aligned and not is_small and lanes >= 8:
        largest = 768 if lanes >= 16 else 1024
    tiles = _cut(n_items, batch * slices, largest)
    return Plan(*tiles, 256 if tiles[0] > 1024 else 128, lanes, per_lane)


def for_samples(nse: int, n_pointers: int, batch: int, width: int, dtype: np.dtype) -> Plan:
    packs, is_aligned = _packs(width, dtype)
    lanes = min(1 << (packs - 1).bit_length(), 16 if packs >= (32 if is_aligned else 64) else 8)
    n_items, is_wide = nse + n_pointers, packs >= 64
    is_one_tile = n_items <= _largest_tile(dtype) and not is_wide
    tiles = _cut(
        n_items,
        batch,
        n_items if is_one_tile else 512 if is_wide else 1024,
        searches=n_pointers > 0,
    )
    return Plan(*tiles, 256 if tiles[0] > 1024 else 128, lanes)


def for_entries(nse: int, n_pointers: int, batch: int, width: int) -> Plan:
    """For scattering, and for listing the entries."""
    largest, threads = (1024, 128) if width < 64 else (256, 256)
    return Plan(*_cut(nse + n_pointers, batch, largest, searches=n_pointers > 0), threads)


def sorting_pays(
    nse: int, n_columns: int, batch: int, n_patterns: int, width: int, dtype: np.dtype
) -> bool:
    """Whether ordering the entries by column and gathering beats adding atomically."""
    row_bytes = width * accumulator_dtype(dtype).itemsize
    is_contended = nse >= 2**18 and batch * n_columns * row_bytes <= 2**14
    is_wide = row_bytes >= (128 if batch == n_patterns else 64)
    return is_contended or (is_wide and batch * nse * row_bytes >= 2**28)
