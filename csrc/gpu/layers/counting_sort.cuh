// Listing a matrix's entries as (column, row) pairs in the order of the columns, padding last.
//
// gpu/spmm/by_column.cu is the general way. Up to two million entries, its several launches make
// attention slower by up to a third. This is one kernel, and runs beside the walk along the rows.
#pragma once

#include <cooperative_groups.h>

#include <cub/block/block_scan.cuh>

#include "gpu/layers/chain.cuh"

namespace ndsparse::gpu {
namespace {

constexpr int kListedAtOnce = 4, kListedByBlock = kListedAtOnce * kLayerThreads;

struct Transposition {
  Transposition(Buffer rows, Buffer columns, Buffer pairs, Buffer ranks, Buffer scratch,
                int64_t n_batch, int64_t n_rows, int64_t n_columns)
      : list(rows, columns, pairs, n_batch, n_rows, n_columns),
        elements(BatchSize(pairs, n_batch)),
        n_columns(n_columns),
        pairs(DataOf<int2>(pairs)),
        ranks(DataOf<int>(ranks)),
        scratch(scratch.untyped_data()),
        scratch_bytes(scratch.size_bytes()) {
    const size_t count = elements * list.nse();
    Require(pairs.size_bytes() == count * sizeof(int2) && ranks.size_bytes() == count * sizeof(int),
            "each entry needs a pair and a rank");
    AsIndex<int32_t>(elements * CeilDiv(list.nse(), kListedByBlock));
  }

  EntryList list;
  int64_t elements, n_columns;
  int2* pairs;
  int* ranks;  // Each entry's place within its column.
  void* scratch;
  size_t scratch_bytes;
};

// Calls use(element, entry, cell, fetch(element, entry, cell)), with several fetches in flight.
// Padding is not fetched.
template <typename Fetch, typename Use>
__device__ void ForEachEntry(const Transposition& job, Fetch fetch, Use use) {
  const unsigned rounds = CeilDiv(job.list.nse(), kListedByBlock);
  for (unsigned round = blockIdx.x; round < job.elements * rounds; round += gridDim.x) {
    const unsigned element = round / rounds, first = round % rounds * kListedByBlock + threadIdx.x;
    const Entries matrix = job.list[element];
    Cell cells[kListedAtOnce];
    int fetched[kListedAtOnce];
#pragma unroll
    for (int i = 0; i < kListedAtOnce; ++i) cells[i] = matrix[first + i * kLayerThreads];
#pragma unroll
    for (int i = 0; i < kListedAtOnce; ++i) {
      fetched[i] = cells[i].row < 0 ? 0 : fetch(element, first + i * kLayerThreads, cells[i]);
    }
#pragma unroll
    for (int i = 0; i < kListedAtOnce; ++i) {
      const unsigned entry = first + i * kLayerThreads;
      if (entry < matrix.nse) use(element, entry, cells[i], fetched[i]);
    }
  }
}

// Replaces `count` quads of counts by the sums of those before them, and returns their total.
__device__ unsigned ScanInPlace(uint4* counts, int64_t count) {
  using Scan = cub::BlockScan<unsigned, kLayerThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage memory;
  unsigned before = 0;
  for (int64_t at = threadIdx.x; at - threadIdx.x < count; at += kLayerThreads) {
    const uint4 own = at < count ? counts[at] : uint4{};
    unsigned start, total;
    Scan(memory).ExclusiveSum(own.x + own.y + own.z + own.w, start, total);
    start += before, before += total;
    const unsigned middle = start + own.x + own.y;
    if (at < count) counts[at] = {start, start + own.x, middle, middle + own.z};
    __syncthreads();
  }
  return before;
}

constexpr int kMostCountingBlocks = 512;

// The scratch has a total for each block, and then `quads` quads of counts: one count for each
// column of each element, and one more. A block scans 2^share_bits quads.
__global__ void __launch_bounds__(kLayerThreads, 12)
    CountingSort(const __grid_constant__ Transposition job, int64_t quads, int share_bits) {
  __shared__ alignas(16) unsigned block_starts[kMostCountingBlocks];
  const auto grid = cooperative_groups::this_grid();
  unsigned *totals = static_cast<unsigned*>(job.scratch), *counts = totals + kMostCountingBlocks;
  uint4* const count_quads = reinterpret_cast<uint4*>(counts);
  const auto ranks = [&](unsigned element) { return job.ranks + element * job.list.nse(); };
  AdmitNext();
  for (int64_t at = ThreadNumber(); at < quads; at += grid.num_threads()) count_quads[at] = {};
  grid.sync();

  ForEachEntry(
      job,
      [&](unsigned element, unsigned, Cell cell) {
        return atomicAdd(counts + element * job.n_columns + cell.column, 1);
      },
      [&](unsigned element, unsigned entry, Cell, int rank) { ranks(element)[entry] = rank; });
  grid.sync();

  const int64_t share = int64_t{1} << share_bits, first = blockIdx.x * share;
  const unsigned total = ScanInPlace(count_quads + first, min(share, quads - first));
  if (threadIdx.x == 0) totals[blockIdx.x] = total;
  grid.sync();

  for (int block = threadIdx.x; block < kMostCountingBlocks; block += kLayerThreads) {
    block_starts[block] = block < gridDim.x ? totals[block] : 0;
  }
  __syncthreads();
  ScanInPlace(reinterpret_cast<uint4*>(block_starts), kMostCountingBlocks / 4);
  // The running sums may wrap around, but their differences are right.
  const auto start_of = [&](unsigned element, unsigned column) {
    const auto before = [&](unsigned at) {
      return block_starts[at / 4 >> share_bits] + counts[at];
    };
    const unsigned first_column = element * job.n_columns;
    return before(first_column + column) - before(first_column);
  };
  ForEachEntry(
      job,
      [&](unsigned element, unsigned entry, Cell cell) {
        return start_of(element, cell.column) + ranks(element)[entry];
      },
      [&](unsigned element, unsigned entry, Cell cell, int place) {
        int2* pairs = job.pairs + element * job.list.nse();
        if (cell.row >= 0) pairs[place] = {cell.column, cell.row};
        if (entry >= start_of(element, job.n_columns)) pairs[entry] = {-1, -1};
      });
}

// Quick while one element's pairs fit L2. The order within a column varies from run to run. It must
// begin the chain, and takes little of the device, so that the next kernel can run beside it.
void TransposeByCounting(Chain& chain, const Transposition& job) {
  constexpr int kBlocksPerProcessor = 2;
  const int64_t quads = AsIndex<int32_t>(job.elements * job.n_columns) / 4 + 1;
  Require(job.scratch_bytes >= (kMostCountingBlocks + 4 * quads) * sizeof(unsigned),
          "each column needs a count");
  int device, processors;
  ThrowIfFailed(cudaGetDevice(&device));
  ThrowIfFailed(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
  const int blocks = std::min(kBlocksPerProcessor * processors, kMostCountingBlocks);
  chain.LaunchCooperative(blocks, CountingSort, job, quads, BitsFor(CeilDiv(quads, blocks)));
}

}  // namespace
}  // namespace ndsparse::gpu
