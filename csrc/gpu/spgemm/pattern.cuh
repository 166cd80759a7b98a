// The pattern of a sparse product. Rows start with the smallest group of lanes that suits their
// average, and each kernel queues those that are too long for it, so the host never has to see a
// row's length.
#pragma once

#include "gpu/spgemm/long_rows.cuh"
#include "gpu/spgemm/short_rows.cuh"

namespace ndsparse::gpu {

// The total that stands for corrupt row pointers.
constexpr int32_t kCorruptTotal = -1;

__global__ void PadColumnsKernel(const __grid_constant__ PatternJob job, BlockGrid grid) {
  const unsigned used =
      job.corrupt.In(grid.element()) ? 0 : job.indptr[grid.element()][job.factors.a.rows()];
  int32_t* const out = job.out[grid.element()];
  for (int64_t at = used + grid.block() * blockDim.x + threadIdx.x; at < job.out.size();
       at += int64_t{grid.per_element} * blockDim.x) {
    out[at] = job.factors.columns;
  }
}

constexpr int kSumWarps = 8, kSumItems = 8, kSumTile = kSumWarps * kWarpSize * kSumItems;

// Turns counts into row pointers, in place. Sums stop at the largest int32.
__global__ void __launch_bounds__(kSumWarps* kWarpSize)
    SumCountsKernel(const __grid_constant__ PatternJob job, Tiling tiling, TileChain chain,
                    int32_t* totals) {
  constexpr int64_t kLargest = std::numeric_limits<int32_t>::max();
  const Tile tile = tiling[blockIdx.x];
  const bool is_corrupt = job.corrupt.In(tile.element);
  const int64_t first = tile.begin + threadIdx.x * kSumItems, length = job.out.size();
  int32_t* const starts = job.out[tile.element];

  int32_t counts[kSumItems];
  int64_t own = 0;
#pragma unroll
  for (int k = 0; k < kSumItems; ++k) {
    own += counts[k] = !is_corrupt && first + k > 0 && first + k < length ? starts[first + k] : 0;
  }
  const auto [before, all] = SumOverBlock<kSumWarps>(own);
  int64_t sum = before + chain.Offset(tile, min(all, kLargest));
#pragma unroll
  for (int k = 0; k < kSumItems; ++k) {
    sum = min(sum + counts[k], kLargest);
    if (first + k < length) starts[first + k] = sum;
    if (first + k == length - 1) totals[tile.element] = is_corrupt ? kCorruptTotal : sum;
  }
}

template <int kLanes, typename Longer>
void WalkShortRows(Stream stream, const PatternJob& job, int64_t rows, RowQueue queue,
                   Longer longer) {
  const int64_t needed = CeilDiv(rows, Lanes<kLanes>::kPerBlock);
  const unsigned blocks = queue.rows ? std::min(needed, kStandbyBlocks) : needed;
  ShortRowsKernel<kLanes><<<blocks, kProductThreads, 0, stream>>>(job, queue, longer);
}

template <int kWarps>
void WalkLongRows(Stream stream, const PatternJob& job, int64_t rows, RowQueue queue,
                  const Reach* reaches) {
  const unsigned blocks =
      std::min(rows, kWarps == kManyWarps ? kStandbyBlocks / 8 : kStandbyBlocks);
  LongRowsKernel<kWarps><<<blocks, kWarps * kWarpSize, 0, stream>>>(job, queue, reaches);
}

// Checks `matrices`, and then counts or lists every row.
inline void WalkRows(Stream stream, ffi::ScratchAllocator& scratch, PatternJob& job,
                     std::initializer_list<CsrBatch> matrices) {
  constexpr int kQueues = 5;
  const int64_t rows = job.factors.elements * job.factors.a.rows();
  Require(rows <= std::numeric_limits<unsigned>::max(), "too many rows for the GPU kernels");
  const int64_t zeros = kQueues + matrices.size() * job.factors.elements;
  unsigned* const memory = Workspace<unsigned>(scratch, zeros + kQueues * rows);
  const auto queue = [&](int i) { return RowQueue{memory + zeros + i * rows, memory + i}; };
  ThrowIfFailed(cudaMemsetAsync(memory, 0, zeros * sizeof(unsigned), stream));
  job.corrupt = FlagRows(stream, matrices, memory + kQueues);

  const double terms = job.factors.TermsPerRow();
  RowQueue waiting = queue(0);
  if (terms <= kTermsForOneLane) {
    WalkShortRows<1>(stream, job, rows, {}, waiting);
  } else if (terms <= kTermsForFourLanes) {
    WalkShortRows<4>(stream, job, rows, {}, waiting);
  } else {
    waiting = {};
  }
  WalkShortRows<kFewLanes>(stream, job, rows, waiting, queue(1));
  const LongRows longer{queue(2), queue(3), queue(4), Workspace<Reach>(scratch, rows)};
  WalkShortRows<kWarpSize>(stream, job, rows, queue(1), longer);
  WalkLongRows<1>(stream, job, rows, longer.for_one_warp, longer.reaches);
  WalkLongRows<kFewWarps>(stream, job, rows, longer.for_few_warps, longer.reaches);
  WalkLongRows<kManyWarps>(stream, job, rows, longer.for_many_warps, longer.reaches);
}

inline void CountColumns(Stream stream, ffi::ScratchAllocator& scratch, const Factors& factors,
                         const Batched<int32_t>& indptr, int32_t* totals) {
  PatternJob job{factors, factors.a.indptr, indptr, true};
  WalkRows(stream, scratch, job, {factors.a, factors.b});
  const Tiling tiling(factors.elements, indptr.size(), kSumTile);
  const TileChain chain(stream, scratch, tiling);
  SumCountsKernel<<<tiling.count, kSumWarps * kWarpSize, 0, stream>>>(job, tiling, chain, totals);
  ThrowIfLaunchFailed();
}

// `indices` is the writable form of those of `c`.
inline void ListColumns(Stream stream, ffi::ScratchAllocator& scratch, const Factors& factors,
                        const CsrBatch& c, const Batched<int32_t>& indices) {
  PatternJob job{factors, c.indptr, indices, false};
  WalkRows(stream, scratch, job, {factors.a, factors.b, c});
  const BlockGrid grid(factors.elements, std::min(CeilDiv(c.nse(), 4096), kStandbyBlocks));
  PadColumnsKernel<<<grid.count, kProductThreads, 0, stream>>>(job, grid);
  ThrowIfLaunchFailed();
}

}  // namespace ndsparse::gpu
