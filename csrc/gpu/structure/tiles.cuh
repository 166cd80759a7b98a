// What the structure kernels share. Each cuts every batch element into tiles of one thread block,
// and a tile learns from those before it where its results go.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cub/warp/warp_scan.cuh>
#include <limits>
#include <vector>

#include "common/coordinates.h"
#include "gpu/runtime/api.h"
#include "gpu/runtime/device.cuh"

namespace ndsparse::gpu {

// Python leaves higher ranks to the portable rules.
constexpr int kMaxRank = 16;

// One value per axis, passed to kernels by value.
template <typename T>
struct PerAxis {
  template <typename Values>
  explicit PerAxis(const Values& from) : rank(from.size()) {
    Require(rank <= kMaxRank, "too many sparse axes for the GPU kernels");
    std::copy(from.begin(), from.end(), values);
  }
  __device__ const T& operator[](int axis) const { return values[axis]; }

  int rank;
  T values[kMaxRank] = {};
};

struct Tile {
  int64_t element, number, begin;
};

// Numbers the tiles of all batch elements in one sequence.
struct Tiling {
  Tiling(int64_t elements, int64_t length, int size) : size(size) {
    Require(elements * CeilDiv(length, size) <= std::numeric_limits<int>::max(),
            "too many batch elements for the GPU kernels");
    per_element = CeilDiv(length, size);
    count = elements * per_element;
  }
  __device__ Tile operator[](unsigned id) const {
    return {id / per_element, id % per_element, int64_t{id % per_element} * size};
  }

  int size;
  unsigned per_element, count;
};

// For kernels that give each tile a warp rather than a block.
constexpr int kWarpsPerBlock = 8;
inline unsigned BlocksForWarps(int64_t warps) { return CeilDiv(warps, kWarpsPerBlock); }
__device__ inline unsigned WarpId() {
  return blockIdx.x * kWarpsPerBlock + threadIdx.x / kWarpSize;
}

// A running total along the tiles of each element, in a single pass (decoupled look-back). A block
// waits only for blocks with smaller numbers, which have started and never wait before publishing.
class TileChain {
 public:
  template <typename Allocator>
  TileChain(Stream stream, Allocator& scratch, const Tiling& tiling)
      : words_(Workspace<uint64_t>(scratch, tiling.count)), per_element_(tiling.per_element) {
    if (per_element_ > 1)
      ThrowIfFailed(cudaMemsetAsync(words_, 0, tiling.count * sizeof(uint64_t), stream));
  }

  // The sum of `count` over the earlier tiles. Every thread of every tile calls this once.
  __device__ int64_t Offset(const Tile& tile, int64_t count) const {
    __shared__ int64_t offset;
    if (threadIdx.x < kWarpSize) {
      volatile uint64_t* words = words_ + tile.element * per_element_;
      if (Lane() == 0 && tile.number > 0) words[tile.number] = uint64_t{1} * count << 2 | kOwnCount;
      const int64_t before = LookBack(words, tile.number);
      if (Lane() == 0) {
        words[tile.number] = (before + count) << 2 | kRunningTotal;
        offset = before;
      }
    }
    __syncthreads();
    return offset;
  }

  // For later kernels.
  __device__ int64_t Total(int64_t element) const {
    return words_[(element + 1) * per_element_ - 1] >> 2;
  }

 private:
  static constexpr uint64_t kOwnCount = 1, kRunningTotal = 2;

  __device__ static int64_t LookBack(const volatile uint64_t* words, int64_t end) {
    int64_t sum = 0;
    for (unsigned totals = 0; end > 0 && totals == 0; end -= kWarpSize) {
      const int64_t earlier = end - 1 - Lane();
      uint64_t word;
      do {
        word = earlier < 0 ? kRunningTotal : words[earlier];
      } while (__any_sync(kWholeWarp, word == 0));
      totals = __ballot_sync(kWholeWarp, word & kRunningTotal);
      if (totals == 0 || Lane() < __ffs(totals)) sum += word >> 2;
    }
    for (int step = kWarpSize / 2; step > 0; step /= 2)
      sum += __shfl_xor_sync(kWholeWarp, sum, step);
    return sum;
  }

  uint64_t* words_;
  int64_t per_element_;
};

// A thread's k-th item of a tile.
template <int kThreads>
__device__ int Striped(int k) {
  return k * kThreads + threadIdx.x;
}

// Bit k of `selected` marks the thread's k-th item. Gives the number of marked items before each
// one, and returns the tile's total. Ends with a barrier.
template <int kThreads, int kItems>
__device__ int RankSelected(unsigned selected, int (&ranks)[kItems]) {
  constexpr int kWarps = kThreads / kWarpSize, kCounts = kWarps * kItems;
  __shared__ int counts[kCounts + 1];
  const int warp = threadIdx.x / kWarpSize;
#pragma unroll
  for (int k = 0; k < kItems; ++k) {
    const unsigned votes = __ballot_sync(kWholeWarp, selected >> k & 1);
    ranks[k] = CountEarlierLanes(votes);
    if (Lane() == 0) counts[k * kWarps + warp] = __popc(votes);
  }
  __syncthreads();
  if (warp == 0) {
    __shared__ cub::WarpScan<int>::TempStorage scan_memory;
    int total = 0;
    for (int at = Lane(); at - Lane() < kCounts; at += kWarpSize) {
      int before, all;
      cub::WarpScan<int>(scan_memory).ExclusiveSum(at < kCounts ? counts[at] : 0, before, all);
      if (at < kCounts) counts[at] = total + before;
      total += all;
    }
    if (Lane() == 0) counts[kCounts] = total;
  }
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kItems; ++k) ranks[k] += counts[k * kWarps + warp];
  const int total = counts[kCounts];
  __syncthreads();
  return total;
}

// Writes `count` rows of coordinate_on(axis)(row), neighbouring threads to neighbouring addresses.
// A thread keeps to one axis, so the loop needs no division; the few left over sit out.
template <typename Index, typename Coordinate>
__device__ void WriteRows(Index* __restrict__ rows, int count, int rank, int thread, int threads,
                          Coordinate coordinate_on) {
  const int step = threads / rank, axis = thread % rank;
  if (thread >= step * rank) return;
  const auto coordinate = coordinate_on(axis);
  constexpr int kInFlight = 4;
  for (int row = thread / rank; row < count; row += kInFlight * step) {
    Index values[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) values[k] = coordinate(min(row + k * step, count - 1));
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (row + k * step < count) rows[(row + k * step) * rank + axis] = values[k];
    }
  }
}

// A list of positions, and the value that pads it.
template <typename Index>
struct PaddedList {
  Index* data = nullptr;
  Index absent = 0;
};

template <typename Index>
__global__ void PadKernel(Tiling tiling, TileChain used, int64_t nse, Index* rows,
                          const __grid_constant__ PerAxis<Index> padding, PaddedList<Index> first,
                          PaddedList<Index> second) {
  if (WarpId() >= tiling.count) return;
  const Tile tile = tiling[WarpId()];
  const int64_t begin = std::max(tile.begin, used.Total(tile.element));
  const int64_t end = std::min(tile.begin + tiling.size, nse), at = tile.element * nse + begin;
  if (begin >= end) return;
  const int count = end - begin;
  for (int i = Lane(); i < count; i += kWarpSize) {
    if (first.data) first.data[at + i] = first.absent;
    if (second.data) second.data[at + i] = second.absent;
  }
  if (!rows) return;
  WriteRows(rows + at * padding.rank, count, padding.rank, Lane(), kWarpSize,
            [&](int axis) { return [extent = padding[axis]](int) { return extent; }; });
}

// Pads each element of `rows` and the lists, any of which may be null, from its total in `used`.
template <typename Index>
void Pad(Stream stream, int64_t elements, const TileChain& used, int64_t nse, Index* rows,
         const PerAxis<Index>& padding, PaddedList<Index> first = {},
         PaddedList<Index> second = {}) {
  const Tiling tiling(elements, nse, 512);
  PadKernel<<<BlocksForWarps(tiling.count), kWarpsPerBlock * kWarpSize, 0, stream>>>(
      tiling, used, nse, rows, padding, first, second);
  ThrowIfLaunchFailed();
}

// Calls body(threads) with a compile-time block size: one warp where that covers an element.
template <int kItems, typename Body>
void WithBlockSize(int64_t length, Body body) {
  if (length <= kWarpSize * kItems) return body(std::integral_constant<int, kWarpSize>{});
  body(std::integral_constant<int, 256>{});
}

}  // namespace ndsparse::gpu
