// Sorting entries, and grouping equal ones.
//
// A batch element that fits shared memory is sorted by one block in one kernel. Longer ones take a
// radix sort through global memory. It is ours, not CUB's, because it must stay within elements,
// take their counts from the device, and skip its passes when the input is already in order.
#include <cub/device/device_scan.cuh>

#include "common/binding.h"
#include "gpu/structure/sort_words.cuh"

namespace ndsparse::gpu {
namespace {

template <int kThreads, int kItems>
union BlockSortMemory {
  typename DigitRanker<kThreads>::TempStorage ranker;
  uint32_t list[kThreads * kItems];
};

template <int kThreads, int kItems, typename Index>
__global__ void __launch_bounds__(kThreads)
    BlockSortKernel(const __grid_constant__ SortProblem<Index> problem, TileChain entries,
                    TileChain groups) {
  extern __shared__ uint4 shared_memory[];
  auto& memory = *reinterpret_cast<BlockSortMemory<kThreads, kItems>*>(shared_memory);
  uint32_t* list = memory.list;
  const Tile tile{blockIdx.x, 0, 0};
  const SortElement<uint32_t, Index> element(problem, tile.element);
  const int count = element.template PackTile<kThreads, kItems>(tile, [&](int) { return list; });
  entries.Offset(tile, count);

  bool is_unsorted = false;
  for (int begin = 1; begin < count && !is_unsorted; begin += kThreads) {
    const int i = begin + threadIdx.x;
    is_unsorted = __syncthreads_or(i < count && element.AreOutOfOrder(list[i - 1], list[i]));
  }
  for (int round = 0; is_unsorted && round < problem.key.rounds; ++round) {
    for (int shift = problem.key.LowBit(); shift < problem.key.HighBit(round);
         shift += kDigitBits) {
      uint32_t words[kItems];
#pragma unroll
      for (int k = 0; k < kItems; ++k) words[k] = list[min(WarpStriped<kItems>(k), count - 1)];
      if (round > 0 && shift == problem.key.LowBit()) {
#pragma unroll
        for (int k = 0; k < kItems; ++k) words[k] = element.PositionOf(words[k]);
        element.AddKeys(words, round);
      }
      // The largest word fills the tile: the sort is stable, so these stay last.
#pragma unroll
      for (int k = 0; k < kItems; ++k) words[k] |= WarpStriped<kItems>(k) < count ? 0 : ~0u;
      __syncthreads();
      int ranks[kItems];
      DigitRanker<kThreads>(memory.ranker).RankKeys(words, ranks, DigitAt{shift});
      __syncthreads();
#pragma unroll
      for (int k = 0; k < kItems; ++k) list[ranks[k]] = words[k];
      __syncthreads();
    }
  }
  element.template WriteTile<kThreads, kItems>(tile, list, count, 0, groups);
}

// The radix sort's tiles. Each thread also looks after one digit.
constexpr int kRadixThreads = kDigits, kRadixItems = 12, kRadixTile = kRadixThreads * kRadixItems;

struct RadixState {
  Tiling tiling;
  TileChain entries;
  int64_t nse;
  int* is_unsorted;
  // By element, digit and tile: first how many words there are, then how many come before.
  int64_t* counts;

  __device__ int LengthOf(const Tile& tile) const {
    return std::clamp<int64_t>(entries.Total(tile.element) - tile.begin, 0, kRadixTile);
  }
  __device__ int64_t StartOf(const Tile& tile) const { return tile.element * nse + tile.begin; }
  __device__ int64_t& CountOf(int64_t element, int digit, int64_t tile) const {
    return counts[(element * kDigits + digit) * tiling.per_element + tile];
  }
};

template <typename Index>
__global__ void __launch_bounds__(kRadixThreads)
    PackKernel(const __grid_constant__ SortProblem<Index> problem, RadixState state,
               uint64_t* words) {
  const Tile tile = state.tiling[blockIdx.x];
  const SortElement<uint64_t, Index> element(problem, tile.element);
  element.template PackTile<kRadixThreads, kRadixItems>(
      tile, [&](int count) { return words + element.first + state.entries.Offset(tile, count); });
}

template <typename Index>
__global__ void __launch_bounds__(kRadixThreads)
    CheckOrderKernel(const __grid_constant__ SortProblem<Index> problem, RadixState state,
                     const uint64_t* words) {
  if (__syncthreads_or(threadIdx.x == 0 && *static_cast<volatile int*>(state.is_unsorted))) return;
  const Tile tile = state.tiling[blockIdx.x];
  const SortElement<uint64_t, Index> element(problem, tile.element);
  const uint64_t* own = words + state.StartOf(tile);
  bool found = false;
  for (int i = threadIdx.x + (tile.number == 0), length = state.LengthOf(tile); i < length;
       i += kRadixThreads) {
    found |= element.AreOutOfOrder(own[i - 1], own[i]);
  }
  if (__syncthreads_or(found) && threadIdx.x == 0) *state.is_unsorted = 1;
}

template <typename Index>
__global__ void __launch_bounds__(kRadixThreads)
    RepackKernel(const __grid_constant__ SortProblem<Index> problem, RadixState state, int round,
                 uint64_t* words) {
  const Tile tile = state.tiling[blockIdx.x];
  const int length = state.LengthOf(tile);
  if (!*state.is_unsorted || length == 0) return;
  const SortElement<uint64_t, Index> element(problem, tile.element);
  uint64_t *list = words + state.StartOf(tile), own[kRadixItems];
#pragma unroll
  for (int k = 0; k < kRadixItems; ++k) {
    const int i = Striped<kRadixThreads>(k);
    own[k] = i < length ? element.PositionOf(list[i]) : 0;
  }
  element.AddKeys(own, round);
#pragma unroll
  for (int k = 0; k < kRadixItems; ++k) {
    if (Striped<kRadixThreads>(k) < length) list[Striped<kRadixThreads>(k)] = own[k];
  }
}

__device__ void LoadWords(const uint64_t* list, int length, uint64_t (&words)[kRadixItems]) {
#pragma unroll
  for (int k = 0; k < kRadixItems; ++k) {
    const int i = WarpStriped<kRadixItems>(k);
    words[k] = i < length ? __ldg(list + i) : ~uint64_t{0};
  }
}

__global__ void __launch_bounds__(kRadixThreads)
    CountDigitsKernel(RadixState state, DigitAt digit_at, const uint64_t* from) {
  __shared__ int counts[kDigits];
  if (!*state.is_unsorted) return;
  const Tile tile = state.tiling[blockIdx.x];
  const int length = state.LengthOf(tile);
  uint64_t words[kRadixItems];
  LoadWords(from + state.StartOf(tile), length, words);
  counts[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll
  for (int k = 0; k < kRadixItems; ++k) {
    if (WarpStriped<kRadixItems>(k) < length) atomicAdd(&counts[digit_at.Digit(words[k])], 1);
  }
  __syncthreads();
  state.CountOf(tile.element, threadIdx.x, tile.number) = counts[threadIdx.x];
}

// Orders a tile in shared memory first, so that words with one digit leave together.
__global__ void __launch_bounds__(kRadixThreads)
    ScatterKernel(RadixState state, DigitAt digit_at, const uint64_t* from, uint64_t* to) {
  __shared__ DigitRanker<kRadixThreads>::TempStorage ranker;
  __shared__ uint64_t list[kRadixTile];
  __shared__ int64_t displacements[kDigits];
  const Tile tile = state.tiling[blockIdx.x];
  const int length = state.LengthOf(tile);
  if (!*state.is_unsorted || length == 0) return;
  const int64_t target = tile.element * state.nse +
                         state.CountOf(tile.element, threadIdx.x, tile.number) -
                         state.CountOf(tile.element, 0, 0);
  uint64_t words[kRadixItems];
  LoadWords(from + state.StartOf(tile), length, words);
  int ranks[kRadixItems], digit_start[1];
  DigitRanker<kRadixThreads>(ranker).RankKeys(words, ranks, digit_at, digit_start);
  displacements[threadIdx.x] = target - digit_start[0];
#pragma unroll
  for (int k = 0; k < kRadixItems; ++k) list[ranks[k]] = words[k];
  __syncthreads();
  for (int i = threadIdx.x; i < length; i += kRadixThreads) {
    to[displacements[digit_at.Digit(list[i])] + i] = list[i];
  }
}

template <typename Index>
__global__ void __launch_bounds__(kRadixThreads)
    WriteKernel(const __grid_constant__ SortProblem<Index> problem, RadixState state,
                TileChain groups, const uint64_t* packed, const uint64_t* sorted) {
  __shared__ uint64_t list[kRadixTile];
  const Tile tile = state.tiling[blockIdx.x];
  const int length = state.LengthOf(tile);
  const uint64_t* from = (*state.is_unsorted ? sorted : packed) + state.StartOf(tile);
  const uint64_t before = tile.number > 0 && length > 0 ? from[-1] : 0;
  uint64_t words[kRadixItems];
  LoadWords(from, length, words);
#pragma unroll
  for (int k = 0; k < kRadixItems; ++k) list[WarpStriped<kRadixItems>(k)] = words[k];
  __syncthreads();
  SortElement<uint64_t, Index>(problem, tile.element)
      .template WriteTile<kRadixThreads, kRadixItems>(tile, list, length, before, groups);
}

template <typename Index>
void RadixSort(Stream stream, Arena& scratch, const SortProblem<Index>& problem, int64_t elements,
               const Tiling& tiling, const TileChain& entries, const TileChain& groups) {
  const int64_t n_counts = int64_t{tiling.count} * kDigits;
  const RadixState state{tiling, entries, problem.nse, Workspace<int>(scratch, 1),
                         Workspace<int64_t>(scratch, n_counts)};
  uint64_t* const packed = Workspace<uint64_t>(scratch, elements * problem.nse);
  uint64_t *from = packed, *to = Workspace<uint64_t>(scratch, elements * problem.nse);
  size_t scan_bytes = 0;
  const auto scan_counts = [&](void* memory) {
    ThrowIfFailed(cub::DeviceScan::ExclusiveSum(memory, scan_bytes, state.counts, state.counts,
                                                n_counts, stream));
  };
  scan_counts(nullptr);
  void* scan_memory = Workspace<char>(scratch, scan_bytes);
  const auto launch = [&](auto kernel, const auto&... arguments) {
    kernel<<<tiling.count, kRadixThreads, 0, stream>>>(arguments...);
  };

  ThrowIfFailed(cudaMemsetAsync(state.is_unsorted, 0, sizeof(int), stream));
  launch(PackKernel<Index>, problem, state, packed);
  launch(CheckOrderKernel<Index>, problem, state, packed);
  for (int round = 0; round < problem.key.rounds; ++round) {
    if (round > 0) launch(RepackKernel<Index>, problem, state, round, from);
    for (int shift = problem.key.LowBit(); shift < problem.key.HighBit(round);
         shift += kDigitBits) {
      launch(CountDigitsKernel, state, DigitAt{shift}, from);
      scan_counts(scan_memory);
      launch(ScatterKernel, state, DigitAt{shift}, from, to);
      std::swap(from, to);
    }
  }
  launch(WriteKernel<Index>, problem, state, groups, packed, from);
}

template <typename Index>
struct BlockSort {
  void (*kernel)(SortProblem<Index>, TileChain, TileChain) = nullptr;
  int threads = 0, shared_bytes = 0;
};

template <typename Index, int kThreads, int kItems>
BlockSort<Index> BlockSortOf() {
  return {BlockSortKernel<kThreads, kItems, Index>, kThreads,
          sizeof(BlockSortMemory<kThreads, kItems>)};
}

// The smallest block that holds an element, if any does.
template <typename Index>
BlockSort<Index> ChooseBlockSort(int64_t nse) {
  if (nse <= 32 * 4) return BlockSortOf<Index, 32, 4>();
  if (nse <= 128 * 8) return BlockSortOf<Index, 128, 8>();
  if (nse <= 256 * 16) return BlockSortOf<Index, 256, 16>();
  if (nse <= 1024 * 8) return BlockSortOf<Index, 1024, 8>();
  if (nse > 1024 * 16) return {};
  constexpr int kStaticSharedBytes = 4096;
  const auto largest = BlockSortOf<Index, 1024, 16>();
  if (largest.shared_bytes + kStaticSharedBytes > MostSharedBytes()) return {};
  ThrowIfFailed(cudaFuncSetAttribute(largest.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                     largest.shared_bytes));
  return largest;
}

// indices: (*batch, nse, d). kept: (*batch, nse, len(axes)). source, slot: (*batch, nse).
void SortOrGroup(Stream stream, Arena& scratch, ffi::AnyBuffer indices, ffi::AnyBuffer kept,
                 ffi::AnyBuffer source, void* slot, int64_t n_batch, Integers extents,
                 Integers axes, int64_t n_keys) {
  const int64_t elements = BatchSize(indices, n_batch), nse = TrailingDim(indices, 2);
  Require(TrailingDim(indices, 1) == static_cast<int64_t>(extents.size()),
          "each coordinate needs an extent");
  WithIndexType(indices, [&](auto zero) {
    using Index = decltype(zero);
    const Index absent = AsIndex<Index>(nse);
    const BlockSort<Index> block = ChooseBlockSort<Index>(nse);
    const auto [spans, key] = PlanSort(extents, axes, n_keys, nse, block.kernel ? 32 : 64);
    const SortProblem<Index> problem{DataOf<Index>(indices),
                                     DataOf<Index>(kept),
                                     DataOf<Index>(source),
                                     static_cast<Index*>(slot),
                                     nse,
                                     static_cast<int>(n_keys),
                                     key,
                                     PerAxis<Index>(AsIndices<Index>(extents)),
                                     PerAxis<int>(axes),
                                     PerAxis<KeySpan>(spans)};
    const Tiling tiling(elements, nse, block.kernel ? nse : kRadixTile);
    const TileChain entries(stream, scratch, tiling);
    const TileChain groups = slot ? TileChain(stream, scratch, tiling) : entries;
    if (block.kernel) {
      block.kernel<<<tiling.count, block.threads, block.shared_bytes, stream>>>(problem, entries,
                                                                                groups);
    } else {
      RadixSort(stream, scratch, problem, elements, tiling, entries, groups);
    }
    std::vector<Index> kept_extents;
    for (const int64_t axis : axes) kept_extents.push_back(extents[axis]);
    const PerAxis<Index> padding(kept_extents);
    Pad<Index>(stream, elements, entries, nse, slot ? nullptr : problem.kept, padding,
               {problem.source, absent}, {problem.slot, absent});
    if (slot) Pad<Index>(stream, elements, groups, nse, problem.kept, padding);
  });
}

void Sort(Stream stream, ffi::AnyBuffer indices, ffi::Result<ffi::AnyBuffer> sorted,
          ffi::Result<ffi::AnyBuffer> source, ffi::Result<ffi::AnyBuffer> workspace,
          int64_t n_batch, Integers extents, Integers axes, int64_t n_keys) {
  Arena scratch(workspace);
  SortOrGroup(stream, scratch, indices, *sorted, *source, nullptr, n_batch, extents, axes, n_keys);
}

void Group(Stream stream, ffi::AnyBuffer indices, ffi::Result<ffi::AnyBuffer> unique,
           ffi::Result<ffi::AnyBuffer> source, ffi::Result<ffi::AnyBuffer> slot,
           ffi::Result<ffi::AnyBuffer> workspace, int64_t n_batch, Integers extents, Integers axes,
           int64_t n_keys) {
  Arena scratch(workspace);
  SortOrGroup(stream, scratch, indices, *unique, *source, slot->untyped_data(), n_batch, extents,
              axes, n_keys);
}

NDSPARSE_HANDLER(sort, Sort,
                 (WithBuffers<1, 3>(BindStream())
                      .Attr<Integers>("extents")
                      .Attr<Integers>("axes")
                      .Attr<int64_t>("n_keys")),
                 kGraphCompatible);

NDSPARSE_HANDLER(group, Group,
                 (WithBuffers<1, 4>(BindStream())
                      .Attr<Integers>("extents")
                      .Attr<Integers>("axes")
                      .Attr<int64_t>("n_keys")),
                 kGraphCompatible);

}  // namespace
}  // namespace ndsparse::gpu
