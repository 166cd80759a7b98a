"""Launch shapes for the CUDA products, from static sizes. The constants come from timing sweeps.

An item is an entry or a row end, and a block takes one tile of them. A pack is what a lane loads
at once: 16 bytes where dense rows are a multiple of that, otherwise one value.
"""

from typing import NamedTuple

import numpy as np

from ndsparse._kernels.kernel import Spec, accumulator_dtype

# Fewer blocks than this leave part of a large GPU idle.
_BLOCKS_TO_FILL = 1024
_SMALLEST_TILE = 256
_ROWS_PER_STRIP = 24
# On an H100.
_ROWS_PER_SWEEP = 200_000
_COLUMNS_IN_L2 = 500_000
_ROWS_PER_PANEL_BLOCK, _PANEL_BLOCKS_TO_FILL = 512, 100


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


def for_product(n_items: int, batch: int, width: int, dtype: np.dtype) -> Launch:
    if width == 1:
        return Launch(*_cut(n_items, batch, 1536 if dtype.itemsize <= 4 else 1024), threads=128)
    packs, is_aligned = _packs(width, dtype)
    largest = _largest_tile(dtype)
    # Slices of the width keep more of the dense rows in L2.
    slices = max(1, packs // 16) if is_aligned else _ceil_div(packs, 64)
    lanes = _ceil_div(packs, slices if is_aligned else 2 * slices)
    # A small batch element stays whole, or nearly, so that its dense operand stays in L1. Large
    # matrices take small tiles, so that the rows in progress stay within L2.
    if is_aligned and lanes >= 8 and n_items > 2 * largest:
        largest = 1024 if lanes >= 16 else 768
    tiles = _cut(n_items, batch * slices, largest)
    is_heavy = tiles[0] > 1536 and is_aligned and lanes >= 16 and dtype.itemsize > 2
    return Launch(*tiles, 512 if is_heavy else 256 if tiles[0] > 768 else 128, lanes)


def sweep_workspace(
    nse: int, shape: tuple[int, int], batch: int, width: int, dtype: np.dtype
) -> list[Spec]:
    """What csrc/gpu/spmm/sweep.cu needs, or nothing where no pattern could gain by it."""
    fits = batch == 1 and nse < 2**30 and shape[1] < 2**27 and dtype.itemsize in (4, 8)
    slices, rest = divmod(width * dtype.itemsize, 128)
    if not (fits and rest == 0 and sweeping_pays(nse, shape, slices)):
        return []
    return [Spec((nse + _ceil_div(shape[0], _ROWS_PER_STRIP) + 2,), np.int32), Spec((nse,), dtype)]


def sweeping_pays(nse: int, shape: tuple[int, int], slices: int) -> bool:
    """Whether 128 bytes of each dense row overflow L2, and one sweep uses each row repeatedly."""
    n_rows, n_columns = shape
    entries_per_sweep = nse * _ROWS_PER_SWEEP // n_rows
    is_large = n_rows >= _ROWS_PER_SWEEP and n_columns > _COLUMNS_IN_L2
    return is_large and slices > 1 and entries_per_sweep >= 2.5 * n_columns


def panels_pay(nse: int, shape: tuple[int, int], batch: int, width: int, dtype: np.dtype) -> bool:
    """Whether csrc/gpu/spmm/panels.cu uses each dense row that it loads, and fills the GPU."""
    row_bytes, row_blocks = width * dtype.itemsize, _ceil_div(shape[0], _ROWS_PER_PANEL_BLOCK)
    # The fewer the columns, the more of the dense rows the usual kernel finds in L1.
    fewest_uses = 4 if shape[1] >= 4096 else 16
    is_large = shape[0] >= _ROWS_PER_PANEL_BLOCK and shape[1] >= 1024 and row_bytes >= 128
    fills = batch * row_blocks * _ceil_div(row_bytes, 128) >= _PANEL_BLOCKS_TO_FILL
    return is_large and fills and nse >= fewest_uses * row_blocks * shape[1]


def for_samples(nse: int, n_pointers: int, batch: int, width: int, dtype: np.dtype) -> Launch:
    packs, is_aligned = _packs(width, dtype)
    lanes = min(1 << (packs - 1).bit_length(), 16 if packs >= (32 if is_aligned else 64) else 8)
    n_items, is_wide = nse + n_pointers, packs >= 64
    is_one_tile = n_items <= _largest_tile(dtype)
    tiles = _cut(n_items, batch, n_items if is_one_tile else 1024, searches=n_pointers > 0)
    threads = 256 if tiles[0] > 1024 else 128
    return Launch(*tiles, 2 * threads if is_wide else threads, lanes)


def for_entries(nse: int, n_pointers: int, batch: int, width: int) -> Launch:
    """For scattering, and for listing the entries."""
    largest, threads = (1024, 128) if width < 64 else (256, 256)
    return Launch(*_cut(nse + n_pointers, batch, largest, searches=n_pointers > 0), threads)


def sorting_pays(
    nse: int, n_columns: int, batch: int, n_patterns: int, width: int, dtype: np.dtype
) -> bool:
    """Whether ordering the entries by column and gathering beats adding atomically."""
    row_bytes = width * accumulator_dtype(dtype).itemsize
    is_contended = nse >= 2**18 and batch * n_columns * row_bytes <= 2**14
    is_wide = row_bytes >= (128 if batch == n_patterns else 64)
    return is_contended or (is_wide and batch * nse * row_bytes >= 2**28)
