// Reducing runs of values with equal ids, without atomics and so repeatably.
//
// A warp reduces a tile of rows and writes the runs that end inside it. The tile's last run may go
// on, so its total and id become one row of a much shorter problem, and so on until one tile is
// left.
#include "common/binding.h"
#include "common/reduction.h"
#include "gpu/structure/tiles.cuh"

namespace ndsparse::gpu {
namespace {

constexpr int kStepsPerTile = 32, kStepsInFlight = 4;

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

// A warp is a grid of lanes: 2^column_bits columns of values, by as many rows as that leaves.
struct Output {
  void* values;
  int64_t segments, width;
  int column_bits;
  unsigned column_tiles;
};

template <typename Op>
__global__ void ClearKernel(typename Op::Value* out, int64_t count) {
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += step)
    out[i] = Op::kIdentity;
}

template <typename Op, typename Index>
__global__ void ReduceKernel(Tiling tiling, Level<Index> level, Output output) {
  using Value = typename Op::Value;
  using Total = typename Op::Total;
  const unsigned id = WarpId() / output.column_tiles;
  if (id >= tiling.count) return;
  const Tile tile = tiling[id];
  const int columns = 1 << output.column_bits, rows = kWarpSize >> output.column_bits;
  const int own_row = Lane() >> output.column_bits, own_column = Lane() & (columns - 1);
  const int64_t width = output.width,
                column = int64_t{WarpId() % output.column_tiles} * columns + own_column;
  const int length = std::min<int64_t>(tiling.size, level.length - tile.begin);
  const Index* ids = level.ids + level.map_ids(tile.element) * level.length + tile.begin;
  const int64_t first =
      level.map_values(tile.element) * level.rows * width + std::min(column, width - 1);
  const Index* source =
      level.source ? level.source + level.map_source(tile.element) * level.length : nullptr;
  Value* out = static_cast<Value*>(output.values) + tile.element * output.segments * width + column;

  Total open_run = Op::kIdentity;
  for (int begin = 0; begin < length; begin += kStepsInFlight * rows) {
    Total totals[kStepsInFlight];
    Index segments[kStepsInFlight];
    bool starts[kStepsInFlight], ends[kStepsInFlight];
#pragma unroll
    for (int k = 0; k < kStepsInFlight; ++k) {
      const int i = min(begin + k * rows + own_row, length - 1);
      const int64_t row =
          source ? std::clamp<int64_t>(__ldg(source + tile.begin + i), 0, level.rows - 1)
                 : tile.begin + i;
      totals[k] = level.is_first
                      ? static_cast<Total>(
                            __ldg(static_cast<const Value*>(level.values) + first + row * width))
                      : __ldg(static_cast<const Total*>(level.values) + first + row * width);
      segments[k] = __ldg(ids + i);
      starts[k] = __ldg(ids + max(i - 1, 0)) != segments[k];
      ends[k] = __ldg(ids + min(i + 1, length - 1)) != segments[k];
    }
#pragma unroll
    for (int k = 0; k < kStepsInFlight; ++k) {
      const unsigned starts_so_far = __ballot_sync(kWholeWarp, starts[k])
                                     << (kWarpSize - 1 - Lane());
      // How many lanes back this run starts, rounded down to a row; all of them if it was open.
      const auto first_of_row = [&](int lane) { return lane & ~(columns - 1); };
      const int start_lane = Lane() - __clz(starts_so_far);
      const int reach = starts_so_far ? first_of_row(Lane()) - first_of_row(start_lane) : Lane();
      Total total = totals[k];
      for (int step = columns; step < kWarpSize; step *= 2) {
        const Total earlier = __shfl_up_sync(kWholeWarp, total, step);
        if (step <= reach) total = Op::Combine(earlier, total);
      }
      if (!starts_so_far) total = Op::Combine(open_run, total);
      open_run = __shfl_sync(kWholeWarp, total, kWarpSize - columns + own_column);

      const int i = begin + k * rows + own_row;
      if (i >= length || column >= width) continue;
      if (i == length - 1 && level.carried_totals) {
        static_cast<Total*>(level.carried_totals)[id * width + column] = total;
        if (column == 0) level.carried_ids[id] = segments[k];
      } else if ((ends[k] || i == length - 1) && IsBelow(segments[k], output.segments)) {
        Value& result = out[segments[k] * width];
        result = level.is_first ? total : Op::Combine(total, result);
      }
    }
  }
}

template <typename Op, typename Index>
void Reduce(Stream stream, Arena& scratch, int64_t elements, Level<Index> level,
            const Output& output) {
  constexpr int kThreads = kWarpsPerBlock * kWarpSize, kClearedPerThread = 8;
  const int64_t results = elements * output.segments * output.width;
  ClearKernel<Op><<<CeilDiv(results, kThreads * kClearedPerThread), kThreads, 0, stream>>>(
      static_cast<typename Op::Value*>(output.values), results);
  do {
    const Tiling tiling(elements, level.length, kStepsPerTile * (kWarpSize >> output.column_bits));
    const int64_t warps = int64_t{tiling.count} * output.column_tiles;
    Require(warps <= std::numeric_limits<int>::max(), "too many values for the GPU kernels");
    if (tiling.per_element > 1) {
      level.carried_totals = Workspace<typename Op::Total>(scratch, tiling.count * output.width);
      level.carried_ids = Workspace<Index>(scratch, tiling.count);
    }
    ReduceKernel<Op><<<BlocksForWarps(warps), kThreads, 0, stream>>>(tiling, level, output);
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
  const int column_bits = BitsFor(std::min<int64_t>(width, kWarpSize));
  const Output output{reduced.untyped_data(), TrailingDim(reduced, 2), width, column_bits,
                      static_cast<unsigned>(CeilDiv(width, kWarpSize))};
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
      Reduce<decltype(reduction)>(stream, scratch, BatchSize(reduced, n_batch), level, output);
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
