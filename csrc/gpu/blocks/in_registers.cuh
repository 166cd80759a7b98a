// Sums of products of blocks on ordinary cores, without shared memory or atomics.
#pragma once

#include "common/blocks.h"
#include "gpu/blocks/packs.cuh"

namespace ndsparse::gpu::blocks {

// The steps from one row of a left block to the next, and from one column to the next.
template <typename T>
__device__ int2 LeftStrides(const BlockSums<T>& job) {
  return job.kind == BlockKind::kTransposed ? int2{1, job.height} : int2{job.depth, 1};
}

// Small results of deep blocks. A lane is one cell, and takes a share of its terms and their depth.
// With short rows a warp takes several turns, since finding its place costs as much as one of them.
struct LaneGrid {
  int depth_lanes, cells, term_lanes, results_per_turn, turns, warps_per_result;
  unsigned warps_per_element;
};

// The warp asks for the start of a range at once. Its lanes alone keep too few bytes in flight.
template <typename T>
__device__ void PrefetchToL2(const T* data, int64_t begin, int64_t end) {
  constexpr int kPerLine = 128 / sizeof(T), kMostLines = 256;
  end = std::min(end, begin + kMostLines * kPerLine);
  for (int64_t i = begin + Lane() * kPerLine; i < end; i += kWarpSize * kPerLine) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(data + i));
  }
}

// Without `kHasLeftIds`, the loads of the left blocks need not wait for any id.
template <typename T, bool kHasLeftIds, Quads kQuads = Quads::kNone>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 2 : 4)
    SumCells(const __grid_constant__ BlockSums<T> job, LaneGrid grid) {
  constexpr int kCells = CellsPerThread(kQuads);
  constexpr int kStep = kQuads == Quads::kAlongDepth ? 4 : 1;
  using Sums = Pack<Sum<T>, kCells>;
  const unsigned warp = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  const unsigned element = warp / grid.warps_per_element, own = warp % grid.warps_per_element;
  if (element >= job.elements) return;
  const int per_term = grid.depth_lanes * grid.cells, per_result = per_term * grid.term_lanes;
  const int depth_lane = Lane() % grid.depth_lanes, term_lane = Lane() % per_result / per_term;
  const int cell =
      (own % grid.warps_per_result * grid.cells + Lane() % per_term / grid.depth_lanes) * kCells;
  const int depth = job.depth, width = job.width, size = job.height * width;
  const bool has_cell = Lane() / per_result < grid.results_per_turn && cell < size;
  const BlockTerms<T> terms = job[element];
  const int2 strides = kHasLeftIds ? LeftStrides(job) : int2{depth, 1};
  const T *left = terms.left + cell / width * strides.x, *right = terms.right + cell % width;
  const unsigned left_size = job.height * depth, right_size = depth * width;
  T* out = job.result[element] + cell;

  const auto terms_of = [&](unsigned result) {
    if (!has_cell || result >= job.n_results) return uint2{0, 0};
    return uint2{unsigned(terms.Start(result)), unsigned(terms.Start(result + 1))};
  };
  const unsigned count = grid.turns * grid.results_per_turn;
  const unsigned first_result = own / grid.warps_per_result * count;
  unsigned result = first_result + Lane() / per_result;
  uint2 upcoming = terms_of(result);
  if constexpr (!kHasLeftIds) {
    const int64_t begin = terms.Start(first_result);
    const int64_t end = terms.Start(min(first_result + count, unsigned(job.n_results)));
    PrefetchToL2(terms.right_ids, begin, end);
    PrefetchToL2(terms.left, begin * left_size, end * left_size);
  }
  for (int turn = 0; turn < grid.turns; ++turn, result += grid.results_per_turn) {
    const unsigned begin = upcoming.x, end = upcoming.y;
    upcoming = terms_of(result + grid.results_per_turn);
    Sums total = {};
    for (unsigned first = begin + term_lane; first < end;
         first += kTermsInFlight * grid.term_lanes) {
      // No branch, so that the loads of all these terms overlap.
      const T *a[kTermsInFlight], *b[kTermsInFlight];
      bool exists[kTermsInFlight];
#pragma unroll
      for (int i = 0; i < kTermsInFlight; ++i) {
        const unsigned wanted = first + i * grid.term_lanes, term = min(wanted, end - 1);
        const unsigned in_left = kHasLeftIds ? __ldg(terms.left_ids + term) : term;
        const unsigned in_right = __ldg(terms.right_ids + term);
        const bool has_left = !kHasLeftIds || in_left < terms.n_left;
        exists[i] = (wanted < end) & has_left & (in_right < terms.n_right);
        a[i] = left + uint64_t{has_left ? in_left : 0} * left_size;
        b[i] = right + uint64_t{min(in_right, terms.n_right - 1u)} * right_size;
      }
      Sums dots[kTermsInFlight] = {};
#pragma unroll 2
      for (int k = depth_lane * kStep; k < depth; k += grid.depth_lanes * kStep) {
#pragma unroll
        for (int i = 0; i < kTermsInFlight; ++i) {
          const auto x = LoadPack<T, kStep>(a[i] + k * strides.y);
          const auto y = LoadPack<T, kStep * kCells>(b[i] + k * width);
#pragma unroll
          for (int j = 0; j < kStep * kCells; ++j)
            dots[i].at[j % kCells] += x.at[j % kStep] * y.at[j];
        }
      }
#pragma unroll
      for (int i = 0; i < kTermsInFlight; ++i) total += exists[i] ? dots[i] : Sums{};
    }
#pragma unroll
    for (Sum<T>& sum : total.at) {
      sum = products::SumOverLanes(sum, grid.depth_lanes);
      for (int step = 1; step < grid.term_lanes; step *= 2) {
        const Sum<T> later = __shfl_down_sync(kWholeWarp, sum, step * per_term);
        if (term_lane + step < grid.term_lanes) sum += later;
      }
    }
    if (has_cell && result < job.n_results && term_lane == 0 && depth_lane == 0) {
      StorePack(out + int64_t{result} * size, total);
    }
  }
}

// Wide results. A warp takes kTile rows by kTile * 32 columns, so that a load serves four products.
constexpr int kTile = 4;

template <typename T>
__global__ void __launch_bounds__(kThreads)
    SumTiles(const __grid_constant__ BlockSums<T> job, unsigned row_tiles, unsigned column_tiles) {
  unsigned warp = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  const int row = warp % row_tiles * kTile;
  const int64_t result = (warp /= row_tiles) % job.n_results;
  const int column = (warp /= job.n_results) % column_tiles * kTile * kWarpSize + Lane();
  const int64_t element = warp / column_tiles;
  if (element >= job.elements) return;
  const BlockTerms<T> terms = job[element];
  const int height = job.height, depth = job.depth, width = job.width;
  const int2 strides = LeftStrides(job);
  Sum<T> sums[kTile][kTile] = {};
  for (int term = terms.Start(result), end = terms.Start(result + 1); term < end; ++term) {
    uint32_t in_left, in_right;
    if (!terms.Find(term, in_left, in_right)) continue;
    const T* left = terms.left + int64_t{in_left} * height * depth;
    const T* right = terms.right + int64_t{in_right} * depth * width;
#pragma unroll 2
    for (int k = 0; k < depth; ++k) {
      Sum<T> a[kTile], b[kTile];
#pragma unroll
      for (int i = 0; i < kTile; ++i) {
        a[i] = __ldg(left + min(row + i, height - 1) * strides.x + k * strides.y);
        b[i] = __ldg(right + k * width + min(column + i * kWarpSize, width - 1));
      }
#pragma unroll
      for (int i = 0; i < kTile * kTile; ++i)
        sums[i / kTile][i % kTile] += a[i / kTile] * b[i % kTile];
    }
  }
  T* out = job.result[element] + result * height * width;
#pragma unroll
  for (int i = 0; i < kTile * kTile; ++i) {
    const int y = row + i / kTile, x = column + i % kTile * kWarpSize;
    if (y < height && x < width) out[y * width + x] = static_cast<T>(sums[i / kTile][i % kTile]);
  }
}

}  // namespace ndsparse::gpu::blocks
