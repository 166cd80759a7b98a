// Groups of neighbouring lanes that work on one row of a sparse product.
#pragma once

#include <cstring>
#include <cub/warp/warp_scan.cuh>

#include "common/spgemm.h"
#include "gpu/structure/tiles.cuh"

namespace ndsparse::gpu {

constexpr int kProductThreads = 128;
constexpr int kFewLanes = 8;
// The terms in an average row up to which most rows suit a smaller group.
constexpr int kTermsForOneLane = 12, kTermsForFourLanes = 52;
// For kernels that learn on the device how much they have to do: enough to fill it, and few enough
// to cost little if there is nothing.
constexpr int64_t kStandbyBlocks = 4096;

// Every lane of a group makes the same calls; the groups of one warp need not.
template <int kLanes>
struct Lanes {
  static constexpr int kPerBlock = kProductThreads / kLanes;
  // Added to the length of each group's shared array, it starts them in different banks.
  static constexpr int kSkew = std::min(kLanes, kFewLanes);

  __device__ static int lane() { return threadIdx.x % kLanes; }
  __device__ static int group() { return threadIdx.x / kLanes; }
  __device__ static int shift() { return Lane() / kLanes * kLanes; }
  __device__ static unsigned mask() { return kWholeWarp >> (kWarpSize - kLanes) << shift(); }

  __device__ static void Sync() {
    if (kLanes > 1) __syncwarp(mask());
  }
  __device__ static unsigned Ballot(bool vote) {
    return kLanes == 1 ? vote : (__ballot_sync(mask(), vote) & mask()) >> shift();
  }

  // The value that another lane holds.
  template <typename T>
  __device__ static T From(int source, T value) {
    if (kLanes == 1) return value;
    unsigned words[sizeof(T) / 4];
    memcpy(words, &value, sizeof(T));
#pragma unroll
    for (unsigned& word : words) word = __shfl_sync(mask(), word, source, kLanes);
    memcpy(&value, words, sizeof(T));
    return value;
  }

  // The sum over this lane and those before it.
  template <typename Count>
  __device__ static Count SumThrough(Count value) {
    if constexpr (kLanes > 1) {
      // For a power of two the scan only shuffles, so its storage is empty and need not be shared.
      typename cub::WarpScan<Count, kLanes>::TempStorage unused;
      cub::WarpScan<Count, kLanes>(unused).InclusiveSum(value, value);
    }
    return value;
  }

  template <typename T, typename Combine>
  __device__ static T Reduce(T value, Combine combine) {
#pragma unroll
    for (int step = kLanes / 2; step > 0; step /= 2)
      value = combine(value, From(lane() ^ step, value));
    return value;
  }
};

template <typename Count>
struct BlockSums {
  Count before, all;
};

// The sums over the earlier threads of a block and over all of them.
template <int kWarps, typename Count>
__device__ BlockSums<Count> SumOverBlock(Count own) {
  using Warp = Lanes<kWarpSize>;
  const Count through = Warp::SumThrough(own);
  if (kWarps == 1) return {through - own, Warp::From(kWarpSize - 1, through)};
  __shared__ Count warp_sums[kWarps];
  const int warp = threadIdx.x / kWarpSize;
  __syncthreads();
  if (Lane() == kWarpSize - 1) warp_sums[warp] = through;
  __syncthreads();
  const Count sum = Lane() < kWarps ? warp_sums[Lane()] : 0, sums = Warp::SumThrough(sum);
  return {Warp::From(warp, sums - sum) + through - own, Warp::From(kWarpSize - 1, sums)};
}

// Positions in one matrix. They are unsigned so that stepping past the end cannot overflow.
struct Span {
  unsigned begin = 0, end = 0;

  __device__ unsigned size() const { return end - begin; }
};

// Empty if there is no such row.
__device__ inline Span RowOf(const CsrPattern& matrix, unsigned rows, unsigned row) {
  if (row >= rows) return {};
  return {static_cast<unsigned>(matrix.indptr[row]), static_cast<unsigned>(matrix.indptr[row + 1])};
}

// The first position of `span` that holds `column` or a later one.
__device__ inline unsigned FirstFrom(const int32_t* indices, Span span, int64_t column) {
  return PartitionPoint(span.begin, span.end, [&](unsigned at) { return indices[at] < column; });
}

// The last of `count` ascending values that does not exceed `value`; the first if all do.
__device__ inline unsigned LastUpTo(const int32_t* values, unsigned count, int32_t value) {
  unsigned at = 0;
  for (unsigned half; count > 1; count -= half) {
    half = count / 2;
    at += values[at + half] <= value ? half : 0;
  }
  return at;
}

// Gives every batch element the same number of blocks.
struct BlockGrid {
  BlockGrid(int64_t elements, int64_t blocks) : per_element(blocks), count(elements * blocks) {
    Require(elements * blocks <= std::numeric_limits<int>::max(),
            "too many batch elements for the GPU kernels");
  }
  __device__ unsigned element() const { return blockIdx.x / per_element; }
  __device__ int64_t block() const { return blockIdx.x % per_element; }

  unsigned per_element, count;
};

}  // namespace ndsparse::gpu
