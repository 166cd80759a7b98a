// Lists a matrix's entries by column, so that a transposed product, or the gradient of attention,
// can gather instead of scatter.
#include <cub/block/block_radix_sort.cuh>
#include <cub/device/device_radix_sort.cuh>

#include "gpu/spmm/coordinates.cuh"

namespace ndsparse::gpu::products {
namespace {

// Batch elements with at most this many entries are each sorted by one block.
constexpr int kLargestBlockSort = 8192;

struct Listing {
  Pattern pattern;
  Values values;
  int value_bytes;  // 0 to list positions instead
  int* keys;
  void* payloads;
  bool rows_only;
  int element_step;  // What one batch element adds to the keys.
  PathTiling tiling;
};

__global__ void ListKernel(const __grid_constant__ Listing listing, StagedCoordinates staged,
                           GridOrigin origin) {
  const Pattern& pattern = listing.pattern;
  const int element = origin.element();
  const PathTile tile = staged.Fill(pattern, listing.tiling, element);
  const int64_t first = element * pattern.nse + tile.first_entry;
#pragma unroll 4
  for (int entry = threadIdx.x; entry < tile.n_entries; entry += blockDim.x) {
    const int64_t at = first + entry;
    unsigned value = tile.first_entry + entry;
    if (listing.value_bytes == 4)
      value = LoadOnce(reinterpret_cast<const unsigned*>(listing.values.data) + at);
    if (listing.value_bytes == 2)
      value = LoadOnce(reinterpret_cast<const uint16_t*>(listing.values.data) + at);
    const int column = staged.columns[entry];
    listing.keys[at] = element * listing.element_step + (column < 0 ? pattern.n_columns : column);
    const unsigned row = staged.rows[entry];
    if (listing.rows_only) {
      static_cast<unsigned*>(listing.payloads)[at] = row;
    } else {
      static_cast<uint64_t*>(listing.payloads)[at] = uint64_t{value} << 32 | row;
    }
  }
  // A stale key would carry its entry into another batch element.
  for (int64_t entry = threadIdx.x; entry < tile.n_skipped; entry += blockDim.x) {
    listing.keys[first + tile.n_entries + entry] =
        element * listing.element_step + pattern.n_columns;
  }
}

template <typename Payload>
__device__ void MovePayload(const ColumnOrder& order, int64_t from, int64_t to) {
  static_cast<Payload*>(order.payloads[0])[to] =
      __ldg(static_cast<Payload*>(order.payloads[1]) + from);
}

template <int kThreads, int kPerThread>
__global__ void __launch_bounds__(kThreads) BlockSortKernel(ColumnOrder order, int nse) {
  using Sort = cub::BlockRadixSort<unsigned, kThreads, kPerThread, uint16_t, 5>;
  __shared__ typename Sort::TempStorage scratch;
  const int64_t first = int64_t{blockIdx.x} * nse;
  unsigned keys[kPerThread];
  uint16_t sources[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    sources[i] = threadIdx.x * kPerThread + i;
    // The sort is stable, so the fillers stay last.
    keys[i] = sources[i] < nse ? __ldg(order.keys[1] + first + sources[i]) : ~0u;
  }
  Sort(scratch).SortBlockedToStriped(keys, sources, 0, order.column_bits);
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    if (const int entry = i * kThreads + threadIdx.x; entry < nse) {
      order.keys[0][first + entry] = keys[i];
      if (order.rows_only) {
        MovePayload<unsigned>(order, first + sources[i], first + entry);
      } else {
        MovePayload<uint64_t>(order, first + sources[i], first + entry);
      }
    }
  }
}

void SortInBlocks(const Launch& launch, int nse, const ColumnOrder& order) {
  const unsigned blocks = launch.batch;
  if (nse <= 512) {
    BlockSortKernel<64, 8><<<blocks, 64, 0, launch.stream>>>(order, nse);
  } else if (nse <= 2048) {
    BlockSortKernel<128, 16><<<blocks, 128, 0, launch.stream>>>(order, nse);
  } else {
    BlockSortKernel<512, kLargestBlockSort / 512><<<blocks, 512, 0, launch.stream>>>(order, nse);
  }
}

template <typename Payload>
void SortAcrossDevice(const Launch& launch, int count, int key_bits, int start,
                      const ColumnOrder& order) {
  cub::DoubleBuffer<unsigned> keys(reinterpret_cast<unsigned*>(order.keys[start]),
                                   reinterpret_cast<unsigned*>(order.keys[1 - start]));
  cub::DoubleBuffer<Payload> payloads(static_cast<Payload*>(order.payloads[start]),
                                      static_cast<Payload*>(order.payloads[1 - start]));
  size_t bytes = order.scratch_bytes;
  const cudaError_t status = cub::DeviceRadixSort::SortPairs(order.scratch, bytes, keys, payloads,
                                                             count, 0, key_bits, launch.stream);
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("sorting by column: ") + cudaGetErrorString(status));
  }
  if (payloads.Current() == order.payloads[0]) return;
  cudaMemcpyAsync(order.keys[0], order.keys[1], count * sizeof(int), cudaMemcpyDeviceToDevice,
                  launch.stream);
  cudaMemcpyAsync(order.payloads[0], order.payloads[1], count * sizeof(Payload),
                  cudaMemcpyDeviceToDevice, launch.stream);
}

}  // namespace

void OrderByColumn(const Launch& launch, const Pattern& pattern, const Values& values,
                   const ColumnOrder& order) {
  const bool in_blocks = pattern.nse <= kLargestBlockSort;
  int key_bits = order.column_bits;
  while (!in_blocks && (launch.batch - 1) >> (key_bits - order.column_bits)) ++key_bits;
  Require(key_bits < 32 && launch.batch * pattern.nse <= INT32_MAX, "too many entries to sort");
  // CUB swaps the buffers for every 8 bits. Starting in the right one saves a final copy.
  const int start = in_blocks ? 1 : CeilDiv(key_bits, 8) % 2;

  const int value_bytes = !values.data ? 0 : launch.type == ValueType::kF32 ? 4 : 2;
  const int element_step = in_blocks || launch.batch == 1 ? 0 : 1 << order.column_bits;
  const Listing listing = {
      pattern,         values,       value_bytes,  order.keys[start], order.payloads[start],
      order.rows_only, element_step, launch.tiling};
  const StagedCoordinates staged(launch.tiling.size);
  ForEachGrid(launch, launch.tiling.count, 1, [&](dim3 grid, GridOrigin origin) {
    ListKernel<<<grid, launch.threads, staged.bytes(), launch.stream>>>(listing, staged, origin);
  });
  if (in_blocks) return SortInBlocks(launch, pattern.nse, order);
  const auto sort = order.rows_only ? SortAcrossDevice<unsigned> : SortAcrossDevice<uint64_t>;
  sort(launch, launch.batch * pattern.nse, key_bits, start, order);
}

}  // namespace ndsparse::gpu::products
