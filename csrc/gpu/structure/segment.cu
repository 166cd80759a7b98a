// Reducing runs of values with equal ids, without atomics and so repeatably.
//
// A block reduces a tile of rows and writes the runs that end inside it. The tile's last run may go
// on, so its total and id become one row of a much shorter problem, and so on until one tile is
// left.
#include "common/binding.h"
#include "common/reduction.h"
#include "gpu/structure/tiles.cuh"

namespace ndsparse::gpu {
namespace {

constexpr int kMostThreads = 256;

// Neighbouring columns, which one thread loads at once from each of its rows.
template <typename T, int kSize>
struct alignas(std::min<size_t>(sizeof(T) * kSize, 16)) Pack {
  T at[kSize];
};
template <int kSize>
constexpr int kRowsPerThread = kSize == 1 ? 8 : 4;

// One level of the reduction. The first reads `values`, the others the totals of the one before.
template <typename Index>
struct Level {
  const void* values;
  const Index* ids;
  BatchMap map_values, map_ids;
  int64_t length;
  bool is_first;
  void* carried_totals;  // Null on the last level.
  Index* carried_ids;
  // For each id, which of the `rows` of values is its own. Null if they come in order.
  const Index* source = nullptr;
  BatchMap map_source;
  int64_t rows = length;
};

// A block is a grid of threads: 2^column_bits packs of columns, by as many groups of rows as that
// leaves.
struct Output {
  void* values;
  int64_t segments, width;
  int column_bits;
  unsigned column_tiles;
};

template <typename Op, int kSize>
__global__ void ClearKernel(Pack<typename Op::Value, kSize>* out, int64_t count) {
  Pack<typename Op::Value, kSize> identity;
  for (int c = 0; c < kSize; ++c) identity.at[c] = Op::kIdentity;
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += step) {
    out[i] = identity;
  }
}

template <typename To, typename From, int kSize>
__device__ Pack<To, kSize> Converted(const Pack<From, kSize> from) {
  Pack<To, kSize> to;
#pragma unroll
  for (int c = 0; c < kSize; ++c) to.at[c] = from.at[c];
  return to;
}

template <typename Op, typename Totals>
__device__ Totals Combined(const Totals earlier, Totals later) {
#pragma unroll
  for (int c = 0; c < sizeof later / sizeof later.at[0]; ++c) {
    later.at[c] = Op::Combine(earlier.at[c], later.at[c]);
  }
  return later;
}

// Each thread reduces a few rows in turn. The totals of their last runs then pass along the block.
template <typename Op, int kSize, typename Index>
__global__ void __launch_bounds__(kMostThreads)
    ReduceKernel(Tiling tiling, const __grid_constant__ Level<Index> level, Output output) {
  using Values = Pack<typename Op::Value, kSize>;
  using Totals = Pack<typename Op::Total, kSize>;
  constexpr int kRows = kRowsPerThread<kSize>;
  __shared__ Totals last_totals[kMostThreads];
  __shared__ Index last_ids[kMostThreads];
  const unsigned id = blockIdx.x / output.column_tiles;
  const Tile tile = tiling[id];
  const int thread = threadIdx.x, columns = 1 << output.column_bits;
  const int first = (thread >> output.column_bits) * kRows;
  const int length = std::min<int64_t>(tiling.size, level.length - tile.begin);
  const int64_t packs = output.width / kSize;
  const int64_t pack = int64_t{blockIdx.x % output.column_tiles} * columns + thread % columns;
  const Index* ids = level.ids + level.map_ids(tile.element) * level.length + tile.begin;
  const int64_t start =
      level.map_values(tile.element) * level.rows * packs + std::min(pack, packs - 1);

  // Rows past the end repeat the last one. They come after all that is written.
  Index segments[kRows + 1];
  int64_t rows[kRows];
#pragma unroll
  for (int k = 0; k <= kRows; ++k) segments[k] = __ldg(ids + min(first + k, length - 1));
#pragma unroll
  for (int k = 0; k < kRows; ++k) rows[k] = tile.begin + min(first + k, length - 1);
  if (level.source) {
    const Index* source = level.source + level.map_source(tile.element) * level.length;
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      rows[k] = std::clamp<int64_t>(__ldg(source + rows[k]), 0, level.rows - 1);
    }
  }
  Totals totals[kRows];
  const auto load = [&](const auto* from) {
#pragma unroll
    for (int k = 0; k < kRows; ++k)
      totals[k] = Converted<typename Op::Total>(from[start + rows[k] * packs]);
  };
  level.is_first ? load(static_cast<const Values*>(level.values))
                 : load(static_cast<const Totals*>(level.values));
#pragma unroll
  for (int k = 1; k < kRows; ++k) {
    if (segments[k] == segments[k - 1]) totals[k] = Combined<Op>(totals[k - 1], totals[k]);
  }

  Totals last = last_totals[thread] = totals[kRows - 1];
  last_ids[thread] = segments[kRows - 1];
  __syncthreads();
  for (int step = columns; step < blockDim.x; step *= 2) {
    const bool joins =
        thread >= step && first < length && last_ids[thread - step] == segments[kRows - 1];
    if (joins) last = Combined<Op>(last_totals[thread - step], last);
    if (!__syncthreads_or(joins)) break;
    last_totals[thread] = last;
    __syncthreads();
  }

  if (pack >= packs) return;
  Values* out = static_cast<Values*>(output.values) + tile.element * output.segments * packs + pack;
#pragma unroll
  for (int k = 0; k < kRows; ++k) {
    const bool is_last = first + k == length - 1;
    if (!is_last && segments[k] == segments[k + 1]) continue;
    Totals total = totals[k];
    if (thread >= columns && last_ids[thread - columns] == segments[k]) {
      total = Combined<Op>(last_totals[thread - columns], total);
    }
    if (is_last && level.carried_totals) {
      static_cast<Totals*>(level.carried_totals)[id * packs + pack] = total;
      if (pack == 0) level.carried_ids[id] = segments[k];
    } else if (IsBelow(segments[k], output.segments)) {
      Values& result = out[segments[k] * packs];
      if (!level.is_first) total = Combined<Op>(total, Converted<typename Op::Total>(result));
      result = Converted<typename Op::Value>(total);
    }
  }
}

template <typename Op, int kSize, typename Index>
void Reduce(Stream stream, Arena& scratch, int64_t elements, Level<Index> level, Output output) {
  constexpr int kClearedPerThread = 8;
  const int64_t packs = output.width / kSize, results = elements * output.segments * packs;
  output.column_bits = BitsFor(std::min<int64_t>(packs, kWarpSize));
  output.column_tiles = CeilDiv(packs, kWarpSize);
  ClearKernel<Op><<<CeilDiv(results, kMostThreads * kClearedPerThread), kMostThreads, 0, stream>>>(
      static_cast<Pack<typename Op::Value, kSize>*>(output.values), results);
  do {
    const int64_t needed = CeilDiv(level.length, kRowsPerThread<kSize>) << output.column_bits;
    const int threads = std::min<int64_t>(CeilDiv(needed, kWarpSize) * kWarpSize, kMostThreads);
    const Tiling tiling(elements, level.length,
                        kRowsPerThread<kSize> * (threads >> output.column_bits));
    const int blocks = AsIndex<int32_t>(int64_t{tiling.count} * output.column_tiles);
    if (tiling.per_element > 1) {
      level.carried_totals = Workspace<typename Op::Total>(scratch, tiling.count * output.width);
      level.carried_ids = Workspace<Index>(scratch, tiling.count);
    }
    ReduceKernel<Op, kSize><<<blocks, threads, 0, stream>>>(tiling, level, output);
    level = {level.carried_totals,
             level.carried_ids,
             {},
             {},
             tiling.per_element,
             false,
             nullptr,
             nullptr};
  } while (level.values);
  ThrowIfLaunchFailed();
}

// values: (*batch, rows, width). source, ids: (*batch, n). reduced: (*batch, segments, width).
// Without a source, the rows are as many as the ids.
void ReduceBuffers(Stream stream, Arena scratch, ffi::AnyBuffer values,
                   const ffi::AnyBuffer* source, ffi::AnyBuffer ids, ffi::AnyBuffer reduced,
                   int64_t n_batch, std::string_view op) {
  const int64_t n = TrailingDim(ids, 1), width = TrailingDim(values, 1);
  Require(source ? TrailingDim(*source, 1) == n && source->element_type() == ids.element_type()
                 : TrailingDim(values, 2) == n,
          "each value needs an id");
  const Output output{reduced.untyped_data(), TrailingDim(reduced, 2), width};
  const auto addresses = reinterpret_cast<uintptr_t>(values.untyped_data()) |
                         reinterpret_cast<uintptr_t>(output.values);
  WithIndexType(ids, [&](auto zero) {
    using Index = decltype(zero);
    const Level<Index> level{values.untyped_data(),
                             DataOf<Index>(ids),
                             BatchMap(values, reduced, n_batch),
                             BatchMap(ids, reduced, n_batch),
                             n,
                             true,
                             nullptr,
                             nullptr,
                             source ? DataOf<Index>(*source) : nullptr,
                             BatchMap(source ? *source : ids, reduced, n_batch),
                             TrailingDim(values, 2)};
    WithReduction(values, op, [&](auto reduction) {
      using Op = decltype(reduction);
      const int64_t elements = BatchSize(reduced, n_batch);
      if constexpr (std::is_same_v<typename Op::Value, float>) {
        if (width % 4 == 0 && addresses % 16 == 0)
          return Reduce<Op, 4>(stream, scratch, elements, level, output);
      }
      Reduce<Op, 1>(stream, scratch, elements, level, output);
    });
  });
}

void SegmentReduce(Stream stream, ffi::AnyBuffer values, ffi::AnyBuffer ids,
                   ffi::Result<ffi::AnyBuffer> reduced, ffi::Result<ffi::AnyBuffer> workspace,
                   int64_t n_batch, std::string_view op) {
  ReduceBuffers(stream, Arena(workspace), values, nullptr, ids, *reduced, n_batch, op);
}

void SumSorted(Stream stream, ffi::AnyBuffer values, ffi::AnyBuffer source, ffi::AnyBuffer ids,
               ffi::Result<ffi::AnyBuffer> sums, ffi::Result<ffi::AnyBuffer> workspace,
               int64_t n_batch) {
  ReduceBuffers(stream, Arena(workspace), values, &source, ids, *sums, n_batch, "sum");
}

NDSPARSE_HANDLER(segment_reduce, SegmentReduce,
                 (WithBuffers<2, 2>(BindStream()).Attr<std::string_view>("op")), kGraphCompatible);
NDSPARSE_HANDLER(sum_sorted, SumSorted, (WithBuffers<3, 2>(BindStream())), kGraphCompatible);

}  // namespace
}  // namespace ndsparse::gpu
