// Products of blocks of little depth. With the depth known to the compiler, all the loads of a term
// are in flight together, and its cache lines are fetched once.
#pragma once

#include "common/blocks.h"
#include "gpu/blocks/packs.cuh"

namespace ndsparse::gpu::blocks {

constexpr int kShallowDepth = 8;

// A row of a left block, whose values are `stride` apart, times the columns at `right`. A `kDepth`
// of zero stands for any `depth`.
template <typename T, int kDepth, Quads kQuads, bool kIsStrided = false>
__device__ auto RowTimesColumns(const T* left, unsigned stride, const T* right, unsigned depth,
                                unsigned width) {
  constexpr int kCells = CellsPerThread(kQuads);
  constexpr int kStep = kDepth > 0 && kDepth % 4 == 0 && sizeof(T) < 8 ? 4 : 1;
  Pack<Sum<T>, kCells> dots = {};
#pragma unroll(kDepth ? kDepth : 2)
  for (unsigned first = 0; first < (kDepth ? kDepth : depth); first += kStep) {
    Pack<Sum<T>, kStep> row, column;
    if constexpr (!kIsStrided) row = LoadPack<T, kStep>(left + first);
    if constexpr (kQuads == Quads::kAlongDepth) column = LoadPack<T, kStep>(right + first);
#pragma unroll
    for (int k = 0; k < kStep; ++k) {
      if constexpr (kIsStrided) row.at[k] = LoadPack<T, 1>(left + (first + k) * stride).at[0];
      if constexpr (kQuads == Quads::kAlongDepth) {
        dots.at[0] += row.at[k] * column.at[k];
      } else {
        const auto across = LoadPack<T, kCells>(right + (first + k) * width);
#pragma unroll
        for (int j = 0; j < kCells; ++j) dots.at[j] += row.at[k] * across.at[j];
      }
    }
  }
  return dots;
}

// A thread is one cell of a result, or four. In long rows, 2^lane_bits threads share its terms.
template <typename T, int kDepth, Quads kQuads, bool kIsTransposed>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 2 : 4)
    SumShallowCells(const __grid_constant__ BlockSums<T> job, unsigned blocks_per_element,
                    int lane_bits) {
  constexpr int kCells = CellsPerThread(kQuads);
  const unsigned width = kQuads == Quads::kAlongDepth ? 1 : job.width, height = job.height;
  const unsigned element = blockIdx.x / blocks_per_element, lanes = 1 << lane_bits;
  const unsigned thread = blockIdx.x % blocks_per_element * kThreads + threadIdx.x;
  const unsigned place = (thread >> lane_bits) * kCells, lane = thread & (lanes - 1);
  const unsigned result = place / (height * width), cell = place % (height * width);
  const bool has_result = result < job.n_results;
  const BlockTerms<T> terms = job[element];
  const T* left = terms.left + cell / width * (kIsTransposed ? 1 : kDepth);
  const T* right = terms.right + cell % width;
  const unsigned begin = has_result ? terms.Start(result) : 0;
  const unsigned end = has_result ? terms.Start(result + 1) : 0;
  Pack<Sum<T>, kCells> total = {};
  for (unsigned first = begin + lane; first < end; first += kTermsInFlight * lanes) {
    unsigned in_left[kTermsInFlight], in_right[kTermsInFlight];
#pragma unroll
    for (int i = 0; i < kTermsInFlight; ++i) {
      const unsigned term = first + i * lanes;
      in_left[i] = term >= end ? ~0u : kIsTransposed ? __ldg(terms.left_ids + term) : term;
      in_right[i] = term >= end ? ~0u : __ldg(terms.right_ids + term);
    }
    // No branch, so that the loads of all these terms overlap.
#pragma unroll
    for (int i = 0; i < kTermsInFlight; ++i) {
      const bool exists = (in_left[i] < terms.n_left) & (in_right[i] < terms.n_right);
      const auto dots = RowTimesColumns<T, kDepth, kQuads, kIsTransposed>(
          RowAt(left, exists ? in_left[i] : 0, height * kDepth * sizeof(T)), height,
          RowAt(right, exists ? in_right[i] : 0, kDepth * width * sizeof(T)), kDepth, width);
      if (exists) total += dots;
    }
  }
#pragma unroll
  for (Sum<T>& sum : total.at) sum = products::SumOverLanes(sum, lanes);
  if (has_result && lane == 0) StorePack(job.result[element] + place, total);
}

constexpr int kMostSamples = 1024;

// Small results of one term each. A block first fetches the ids of its `per_block` results, so that
// no later load waits for memory twice. Then each thread keeps to its cells through all of them.
template <typename T, int kDepth, Quads kQuads>
__global__ void __launch_bounds__(kThreads)
    SampleCells(const __grid_constant__ BlockSums<T> job, unsigned blocks_per_element,
                unsigned per_block) {
  constexpr int kCells = CellsPerThread(kQuads);
  constexpr unsigned kPadding = ~0u;
  using Sums = Pack<Sum<T>, kCells>;
  __shared__ uint2 ids[kMostSamples];
  const unsigned width = job.width, depth = kDepth ? kDepth : job.depth, size = job.height * width;
  const unsigned element = blockIdx.x / blocks_per_element;
  const unsigned start = blockIdx.x % blocks_per_element * per_block;
  const unsigned count = min(per_block, job.n_results - start);
  const BlockTerms<T> terms = job[element];
  for (unsigned i = threadIdx.x; i < count; i += blockDim.x) {
    uint2 pair;
    ids[i] = terms.Find(start + i, pair.x, pair.y) ? pair : uint2{kPadding, 0};
  }
  const unsigned at_once = blockDim.x * kCells / size, cell = threadIdx.x * kCells % size;
  const T *left = terms.left + cell / width * depth, *right = terms.right + cell % width;
  T* const out = job.result[element] + uint64_t{start} * size + cell;
  __syncthreads();
  for (unsigned first = threadIdx.x * kCells / size; first < count;
       first += kTermsInFlight * at_once) {
    Sums sums[kTermsInFlight];
    bool exists[kTermsInFlight];
#pragma unroll
    for (int i = 0; i < kTermsInFlight; ++i) {
      const uint2 pair = ids[min(first + i * at_once, count - 1)];
      exists[i] = pair.x != kPadding;
      sums[i] = RowTimesColumns<T, kDepth, kQuads>(
          RowAt(left, exists[i] ? pair.x : 0, job.height * depth * sizeof(T)), 1,
          RowAt(right, pair.y, depth * width * sizeof(T)), depth, width);
    }
#pragma unroll
    for (int i = 0; i < kTermsInFlight; ++i) {
      const unsigned result = first + i * at_once;
      if (result < count) StorePack(out + result * size, exists[i] ? sums[i] : Sums{});
    }
  }
}

}  // namespace ndsparse::gpu::blocks
