"""Launch shapes for the CUDA products, from static sizes and the table in `tuning.py`.

An item is an entry or a row end, and a block takes one tile of them. A pack is what a lane loads
at once: 16 bytes where dense rows are a multiple of that, otherwise one value.
"""

from typing import NamedTuple

import numpy as np

from ndsparse._kernels.spmm import tuning


class Launch(NamedTuple):
    tile_size: int
    n_tiles: int
    search_ahead: bool
    threads: int
    lanes: int = 1


def _ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def _cut(n_items: int, batch: int, largest: int, searches: bool = True) -> tuple[int, int, bool]:
    """The size and number of equal tiles, and whether finding them is worth a launch."""
    if n_items > largest:
        largest = min(largest, max(tuning.SMALLEST_TILE, batch * n_items // tuning.BLOCKS_TO_FILL))
    count = _ceil_div(n_items, largest)
    is_many = count > tuning.SEARCH_AHEAD_TILES and batch * count > tuning.SEARCH_AHEAD_BLOCKS
    return _ceil_div(n_items, 16 * count) * 16, count, searches and is_many


def _largest_tile(dtype: np.dtype) -> int:
    """Within the 48 KB of shared memory that a block gets without asking."""
    return {8: 1792, 16: 1024}.get(dtype.itemsize, 2304)


def _packs(width: int, dtype: np.dtype) -> tuple[int, bool]:
    is_aligned = width * dtype.itemsize % 16 == 0
    return width * dtype.itemsize // 16 if is_aligned else width, is_aligned


def for_product(n_items: int, batch: int, width: int, dtype: np.dtype) -> Launch:
    if width == 1:
        # As many items as a block of csrc/gpu/spmm/spmv.cu is compiled to hold.
        largest = 1536 if dtype.itemsize <= 4 else 1024
        return Launch(*_cut(n_items, batch, largest), tuning.FEW_THREADS)
    packs, is_aligned = _packs(width, dtype)
    largest = _largest_tile(dtype)
    if is_aligned:
        slices = max(1, packs // tuning.PACKS_PER_SLICE)
    else:
        slices = _ceil_div(packs, tuning.UNALIGNED_PACKS_PER_SLICE)
    lanes = _ceil_div(packs, slices if is_aligned else 2 * slices)
    has_many_lanes = is_aligned and lanes >= tuning.MANY_LANES
    # A small batch element stays whole, or nearly, so that its dense operand stays in L1.
    if is_aligned and lanes >= tuning.SOME_LANES and n_items > 2 * largest:
        largest = tuning.TILE_FOR_MANY_LANES if has_many_lanes else tuning.TILE_FOR_SOME_LANES
    tiles = _cut(n_items, batch * slices, largest)
    if tiles[0] <= tuning.LARGEST_TILE_FOR_FEW_THREADS:
        return Launch(*tiles, tuning.FEW_THREADS, lanes)
    is_heavy = has_many_lanes and dtype.itemsize > 2
    takes_most = is_heavy and tiles[0] > tuning.LARGEST_TILE_FOR_MANY_THREADS
    return Launch(*tiles, tuning.MOST_THREADS if takes_most else tuning.MANY_THREADS, lanes)


def for_samples(nse: int, n_pointers: int, batch: int, width: int, dtype: np.dtype) -> Launch:
    packs, is_aligned = _packs(width, dtype)
    many_packs = tuning.SAMPLE_MANY_PACKS if is_aligned else tuning.SAMPLE_MANY_UNALIGNED_PACKS
    most_lanes = tuning.MANY_LANES if packs >= many_packs else tuning.SOME_LANES
    lanes = min(1 << (packs - 1).bit_length(), most_lanes)
    n_items = nse + n_pointers
    largest = n_items if n_items <= _largest_tile(dtype) else tuning.SAMPLE_TILE
    tiles = _cut(n_items, batch, largest, searches=n_pointers > 0)
    threads = tuning.MANY_THREADS if tiles[0] > tuning.SAMPLE_TILE else tuning.FEW_THREADS
    return Launch(*tiles, 2 * threads if packs >= tuning.SAMPLE_WIDE_PACKS else threads, lanes)


def for_entries(nse: int, n_pointers: int, batch: int, width: int) -> Launch:
    """For scattering, and for listing the entries."""
    is_wide = width >= tuning.SCATTER_WIDE
    largest = tuning.SCATTER_WIDE_TILE if is_wide else tuning.SCATTER_TILE
    threads = tuning.MANY_THREADS if is_wide else tuning.FEW_THREADS
    return Launch(*_cut(nse + n_pointers, batch, largest, searches=n_pointers > 0), threads)
