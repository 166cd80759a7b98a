// Cutting a matrix into tiles of equal work, and reading one tile's indices safely.
//
// Picture the entries in order, with a mark after the last entry of each row. A tile is a fixed
// number of consecutive items of that list (the "merge path"), so neither one long row nor a long
// run of empty ones can overload a block. Whatever the index buffers hold, every count and offset
// that this file returns is in range.
#pragma once

#include <algorithm>

#include "gpu/spmm/launch.h"
#include "gpu/spmm/shared.cuh"
#include "gpu/spmm/values.cuh"

namespace ndsparse::gpu::products {

// Exact for counts within a tile, and a fifth of the instructions of an integer division.
inline __device__ unsigned Divide(unsigned count, unsigned divisor) {
  return __fdividef(count + 0.5f, divisor);
}

template <typename Integer>
__device__ Integer Clamp(Integer value, Integer low, Integer high) {
  return min(max(value, low), high);
}

template <typename T>
__device__ const T* Element(const Operand& operand, int element) {
  const int own = operand.is_partly_shared ? operand.map.In<unsigned>(element) : element;
  return reinterpret_cast<const T*>(operand.data + own * operand.element_bytes);
}

// A block's place is (tile, slice of the width, batch element). The last two may need several
// grids.
struct GridOrigin {
  int first_slice, first_element;

  __device__ unsigned slice() const { return first_slice + blockIdx.y; }
  __device__ int element() const { return first_element + blockIdx.z; }
};

// Calls body(grid, origin) until every block has had its place.
template <typename Body>
void ForEachGrid(const Launch& launch, int blocks, int slices, Body&& body) {
  for (int64_t element = 0; element < launch.batch; element += kLongestGridAxis) {
    for (int64_t slice = 0; slice < slices; slice += kLongestGridAxis) {
      const dim3 grid(blocks, std::min(kLongestGridAxis, slices - slice),
                      std::min(kLongestGridAxis, launch.batch - element));
      body(grid, GridOrigin{static_cast<int>(slice), static_cast<int>(element)});
    }
  }
}

struct PathTile {
  int64_t first_entry;
  int n_entries;
  int first_row;
  int n_rows;     // That end here. Local row `n_rows` is the one left open for the next tile.
  int n_skipped;  // Entries between this tile and the next, which only corrupt indices leave.
};

// One batch element's indices.
template <typename Index>
class Reader {
 public:
  __device__ Reader(const Pattern& pattern, int element)
      : pattern_(pattern),
        rows_(Element<Index>(pattern.rows, element)),
        columns_(Element<Index>(pattern.columns, element)) {}

  __device__ const Index* ColumnAddress(int64_t entry) const {
    return columns_ + entry * pattern_.column_stride;
  }

  __device__ bool IsColumn(Index column) const { return IsBelow(column, pattern_.n_columns); }

  // -1 if out of range.
  __device__ int CheckColumn(Index column) const {
    return IsColumn(column) ? static_cast<int>(column) : -1;
  }

  // Where a row starts, up to and including row `n_rows`. Only for CSR whose `nse` is an int.
  __device__ int FirstEntry(int row) const {
    return row ? Clamp<int64_t>(__ldg(rows_ + row), 0, pattern_.nse) : 0;
  }

  // Not for CSR. Padding lies in the row after the last.
  __device__ int Row(int64_t first_entry, unsigned offset = 0) const {
    const Index* first_row = rows_ + first_entry * pattern_.row_stride;
    const Index row = __ldg(first_row + offset * pattern_.row_stride) & Index{pattern_.row_mask};
    const Index column = __ldg(ColumnAddress(first_entry) + offset * pattern_.column_stride);
    const bool is_entry = IsBelow(row, pattern_.n_rows) & IsColumn(column);
    return is_entry ? static_cast<int>(row) : pattern_.n_rows;
  }

  // How many rows end within the first `n_items` items. Groups of kProbes lanes search together.
  template <int kProbes>
  __device__ int RowsBefore(int64_t n_items) const {
    const int lane = threadIdx.x % kProbes;
    const unsigned group = kWholeWarp >> (32 - kProbes) << (threadIdx.x % 32 - lane);
    unsigned high = min(n_items, int64_t{pattern_.n_rows});
    unsigned low = Clamp<int64_t>(n_items - pattern_.nse, 0, high);
    while (low < high) {
      const unsigned step = CeilDiv<unsigned>(high - low, kProbes);
      const unsigned row = low + (lane + 1) * step - 1;
      const bool has_ended = row < high && EndsBefore(row, n_items - row - 1);
      low += __popc(__ballot_sync(group, has_ended) & group) * step;
      high = min(high, low + step - 1);
    }
    return low;
  }

  // Writes where local rows 0 to n_rows end, counted from the tile's first entry.
  template <bool kIsCsr>
  __device__ void StageRowEnds(const PathTile& tile, short* ends) const {
    if constexpr (kIsCsr) {
      const Index* pointers = rows_ + tile.first_row + 1;
#pragma unroll 1
      for (int row = threadIdx.x; row < tile.n_rows; row += 2 * blockDim.x) {
        const int next = min(row + blockDim.x, tile.n_rows - 1);
        const Index pair[] = {__ldg(pointers + row), __ldg(pointers + next)};
        const auto local = [&](Unsigned end) {
          return min(end - static_cast<Unsigned>(tile.first_entry), Unsigned(tile.n_entries));
        };
        ends[row] = local(pair[0]);
        if (next == row + blockDim.x) ends[next] = local(pair[1]);
      }
    } else {
      // The row climbs from 0 to n_rows, so every end gets written even if it also falls.
      constexpr int kRun = 4;
#pragma unroll 1
      for (int first = threadIdx.x * kRun; first <= tile.n_entries; first += blockDim.x * kRun) {
        int rows[kRun + 1];
#pragma unroll
        for (int i = 0; i <= kRun; ++i) {
          const int entry = first + i - 1;
          rows[i] = entry < 0 ? 0 : pattern_.n_rows;
          if (entry >= 0 && entry < tile.n_entries) rows[i] = Row(tile.first_entry, entry);
        }
#pragma unroll
        for (int i = 0; i <= kRun; ++i) rows[i] = Clamp(rows[i] - tile.first_row, 0, tile.n_rows);
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
#pragma unroll 1
          for (int row = rows[i]; row < rows[i + 1]; ++row) ends[row] = first + i;
        }
      }
    }
    if (threadIdx.x == 0) ends[tile.n_rows] = tile.n_entries;
  }

 private:
  using Unsigned = std::make_unsigned_t<Index>;

  static __device__ bool IsBelow(Index index, int extent) {
    return static_cast<Unsigned>(index) < static_cast<unsigned>(extent);
  }

  __device__ bool EndsBefore(int row, int64_t entry) const {
    return pattern_.is_csr ? __ldg(rows_ + row + 1) <= entry : Row(entry) > row;
  }

  const Pattern& pattern_;
  const Index* rows_;
  const Index* columns_;
};

template <typename Body>
__device__ auto WithReader(const Pattern& pattern, int element, Body&& body) {
  return pattern.is_int64 ? body(Reader<int64_t>(pattern, element))
                          : body(Reader<int32_t>(pattern, element));
}

// A small batch element will use most of its dense operand. Asking for all of it at once, in order,
// is quicker than waiting for the entries to name its rows. The whole block calls.
template <typename T>
__device__ void PrefetchIfSmall(const Pattern& pattern, const PathTiling& tiling,
                                const Operand& dense, GridOrigin origin, int n_rows, int width,
                                int slice_bytes) {
  constexpr int kLine = 128, kMostLines = 1024;
  if (tiling.count > 2 || dense.element_bytes == 0) return;
  const unsigned row_bytes = width * sizeof(T), first_byte = origin.slice() * slice_bytes;
  const unsigned lines = min(slice_bytes, row_bytes - first_byte) / kLine;
  if (n_rows > pattern.nse / 4 || n_rows * lines > kMostLines) return;
  const char* first = Element<char>(dense, origin.element()) + first_byte;
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < n_rows * lines; i += blockDim.x) {
    const unsigned row = Divide(i, lines);
    asm volatile(
        "prefetch.global.L2 [%0];" ::"l"(RowAt(first, row, row_bytes) + (i - row * lines) * kLine));
  }
}

// This block's tile, given the first row of it and of the next.
inline __device__ PathTile TileBetween(const Pattern& pattern, int tile_size, int row,
                                       int next_row) {
  const int64_t first_entry = int64_t{blockIdx.x} * tile_size - row;
  const int n_rows = Clamp(next_row - row, 0, tile_size);
  const int n_entries = Clamp<int64_t>(pattern.nse - first_entry, 0, tile_size - n_rows);
  return {first_entry, n_entries, row, n_rows, max(row - next_row, 0)};
}

inline __device__ int* FirstRows(const PathTiling& tiling, int element) {
  return tiling.first_rows + int64_t{element} * (tiling.count + 1);
}

// The whole block calls; it has two warps or more.
template <typename Index>
__device__ PathTile FindTile(const Pattern& pattern, const PathTiling& tiling,
                             const Reader<Index>& reader, int element) {
  if (tiling.count == 1) return TileBetween(pattern, tiling.size, 0, pattern.n_rows);
  int* rows = FirstRows(tiling, element) + blockIdx.x;
  if (tiling.search_ahead) return TileBetween(pattern, tiling.size, rows[0], rows[1]);
  __shared__ int found[2];
  if (const unsigned warp = threadIdx.x / 32; warp < 2) {
    const int row = reader.template RowsBefore<32>(int64_t{blockIdx.x + warp} * tiling.size);
    if (threadIdx.x % 32 == 0) {
      found[warp] = row;
      if (blockIdx.y == 0 && (warp == 0 || blockIdx.x + 1 == gridDim.x)) rows[warp] = row;
    }
  }
  __syncthreads();
  return TileBetween(pattern, tiling.size, found[0], found[1]);
}

}  // namespace ndsparse::gpu::products
