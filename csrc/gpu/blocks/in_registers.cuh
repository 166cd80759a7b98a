// Sums of products of blocks on ordinary cores, without shared memory or atomics.
#pragma once

#include "common/blocks.h"
#include "gpu/spmm/values.cuh"

namespace ndsparse::gpu::blocks {

using products::Sum;

constexpr int kWarps = 8;

// Small results. A lane is one cell of a result, and takes a share of its terms and of their depth.
struct LaneGrid {
  int depth_lanes, cells, term_lanes, results_per_warp, warps_per_result;
  unsigned warps_per_element;
};

template <typename T, int kDepth>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    SumCells(const __grid_constant__ BlockSums<T> job, LaneGrid grid) {
  const unsigned warp = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  const int64_t element = warp / grid.warps_per_element;
  if (element >= job.elements) return;
  const unsigned own = warp % grid.warps_per_element;
  const int per_term = grid.depth_lanes * grid.cells, per_result = per_term * grid.term_lanes;
  const int depth_lane = Lane() % grid.depth_lanes, term_lane = Lane() % per_result / per_term;
  const int cell = own % grid.warps_per_result * grid.cells + Lane() % per_term / grid.depth_lanes;
  const int64_t result =
      int64_t{own / grid.warps_per_result} * grid.results_per_warp + Lane() / per_result;
  const int depth = kDepth ? kDepth : job.depth, width = job.width, size = job.height * width;
  const bool is_used =
      Lane() / per_result < grid.results_per_warp && result < job.n_results && cell < size;

  Sum<T> total = 0;
  if (is_used) {
    const BlockTerms<T> terms = job[element];
    const T *left = terms.left + cell / width * depth, *right = terms.right + cell % width;
    const int64_t end = terms.Start(result + 1);
#pragma unroll 4
    for (int64_t term = int64_t{terms.Start(result)} + term_lane; term < end;
         term += grid.term_lanes) {
      uint32_t in_left, in_right;
      const bool exists = terms.Find(term, in_left, in_right);
      // No branch, so that the loads of several terms overlap.
      const T* a = left + int64_t{terms.left_ids && !exists ? 0 : in_left} * (job.height * depth);
      const T* b = right + int64_t{exists ? in_right : 0} * (depth * width);
      Sum<T> dot = 0;
      for (int k = kDepth ? 0 : depth_lane; k < depth; k += kDepth ? 1 : grid.depth_lanes) {
        dot += static_cast<Sum<T>>(__ldg(a + k)) * static_cast<Sum<T>>(__ldg(b + k * width));
      }
      total += exists ? dot : 0;
    }
  }
  total = products::SumOverLanes(total, grid.depth_lanes);
  for (int step = 1; step < grid.term_lanes; step *= 2) {
    const Sum<T> later = __shfl_down_sync(kWholeWarp, total, step * per_term);
    if (term_lane + step < grid.term_lanes) total += later;
  }
  if (is_used && term_lane == 0 && depth_lane == 0) {
    job.result[element][result * size + cell] = static_cast<T>(total);
  }
}

// Wide results. A warp takes kTile rows by kTile * 32 columns, so that a load serves four products.
constexpr int kTile = 4;

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    SumTiles(const __grid_constant__ BlockSums<T> job, unsigned row_tiles, unsigned column_tiles) {
  unsigned warp = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  const int row = warp % row_tiles * kTile;
  const int64_t result = (warp /= row_tiles) % job.n_results;
  const int column = (warp /= job.n_results) % column_tiles * kTile * kWarpSize + Lane();
  const int64_t element = warp / column_tiles;
  if (element >= job.elements) return;
  const BlockTerms<T> terms = job[element];
  const int height = job.height, depth = job.depth, width = job.width;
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
        a[i] = __ldg(left + min(row + i, height - 1) * depth + k);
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
