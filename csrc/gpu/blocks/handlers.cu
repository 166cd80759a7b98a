// Chooses a kernel for sums of products of blocks. Each gives the same bits on every run.
#include "common/binding.h"
#include "common/real_view.h"
#include "gpu/blocks/in_registers.cuh"
#include "gpu/blocks/on_tensor_cores.cuh"
#include "gpu/blocks/shallow.cuh"
#include "gpu/runtime/floats.cuh"
#include "gpu/runtime/launch.cuh"

namespace ndsparse::gpu::blocks {
namespace {

using Buffer = ffi::AnyBuffer;

constexpr int kLongDepth = 16;

unsigned BlocksFor(int64_t warps) { return CeilDiv(AsIndex<int32_t>(warps), kWarps); }

template <typename T, bool kHasLeftIds>
auto CellKernel(Quads quads) {
  if constexpr (sizeof(T) < 8) {
    if (quads == Quads::kAlongWidth) return SumCells<T, kHasLeftIds, Quads::kAlongWidth>;
    if (quads == Quads::kAlongDepth) return SumCells<T, kHasLeftIds, Quads::kAlongDepth>;
  }
  return SumCells<T, kHasLeftIds>;
}

template <typename T>
Quads QuadsFor(const BlockSums<T>& job) {
  if (sizeof(T) == 8) return Quads::kNone;
  if (job.width % 4 == 0) return Quads::kAlongWidth;
  const bool is_along_rows = job.width == 1 && job.kind != BlockKind::kTransposed;
  return is_along_rows && job.depth % 4 == 0 ? Quads::kAlongDepth : Quads::kNone;
}

template <typename T>
void LaunchCells(Stream stream, const BlockSums<T>& job) {
  constexpr int kEnoughWarps = 1 << 14, kMostTurns = 8, kTermsPerLane = 3 * kTermsInFlight;
  if (job.kind == BlockKind::kTransposed && job.width == 1 && job.height % 4 == 0) {
    return LaunchCells(stream, job.Flipped());
  }
  const Quads quads = QuadsFor(job);
  const int size = job.height * job.width / CellsPerThread(quads);
  LaneGrid grid;
  // Lanes along the depth read whole lines of the blocks.
  const auto lanes_for = [](int count) { return 1 << (BitsFor(std::min(count, 8) + 1) - 1); };
  const bool is_deep =
      job.depth >= kLongDepth && job.width < 8 && job.kind != BlockKind::kTransposed;
  grid.depth_lanes = quads == Quads::kAlongDepth ? lanes_for(job.depth / 4)
                     : quads == Quads::kAlongWidth && job.height == 1
                         ? lanes_for((job.depth + 1) / 2)
                     : is_deep ? 8
                               : 1;
  grid.cells = std::min(size, kWarpSize / grid.depth_lanes);
  const int slots = kWarpSize / (grid.depth_lanes * grid.cells);
  const int mean_terms = job.n_terms / job.n_results;
  grid.term_lanes = std::clamp(mean_terms / kTermsPerLane, 1, slots);
  grid.results_per_turn = slots / grid.term_lanes;
  grid.term_lanes = slots / grid.results_per_turn;
  grid.warps_per_result = CeilDiv(size, grid.cells);
  const int64_t all_turns = CeilDiv(job.n_results, grid.results_per_turn);
  grid.turns = std::clamp<int64_t>(
      std::min(all_turns, job.elements * all_turns * grid.warps_per_result / kEnoughWarps), 1,
      CeilDiv(kMostTurns, std::max(mean_terms, 1)));
  grid.warps_per_element = AsIndex<int32_t>(CeilDiv(all_turns, grid.turns) * grid.warps_per_result);
  const auto kernel =
      job.kind == BlockKind::kRows ? CellKernel<T, false>(quads) : CellKernel<T, true>(quads);
  const unsigned blocks = BlocksFor(job.elements * grid.warps_per_element);
  kernel<<<blocks, kThreads, 0, stream>>>(job, grid);
}

// Calls `function` with `depth` as a constant, or with zero if it is not shallow.
template <int kDepth = kShallowDepth, typename Function>
void WithDepth(int depth, const Function& function) {
  if constexpr (kDepth > 0) {
    if (depth != kDepth) return WithDepth<kDepth - 1>(depth, function);
  }
  function(std::integral_constant<int, kDepth>{});
}

template <typename T, int kDepth, Quads kQuads>
void LaunchSamples(Stream stream, const BlockSums<T>& job, int threads_per_result) {
  constexpr int kTurns = 16;
  const int at_once = kThreads / threads_per_result;
  const unsigned per_block = std::min(at_once * kTurns, kMostSamples);
  const unsigned blocks = CeilDiv(job.n_results, per_block);
  Launch(stream, {job.elements * blocks, at_once * threads_per_result},
         SampleCells<T, kDepth, kQuads>, job, blocks, per_block);
}

template <typename T, int kDepth, Quads kQuads>
void LaunchShallowSums(Stream stream, const BlockSums<T>& job, int threads_per_result) {
  constexpr int kTermsPerLane = 32;
  const int mean_terms = job.n_terms / job.n_results;
  const int lane_bits = BitsFor(std::clamp<int>(CeilDiv(mean_terms, kTermsPerLane), 1, kWarpSize));
  const int64_t threads = int64_t{job.n_results} * threads_per_result << lane_bits;
  // The kernel counts its threads and their cells in 32 bits.
  if (threads >= 1 << 29) return LaunchCells(stream, job);
  const unsigned blocks = CeilDiv(threads, kThreads);
  const auto kernel = job.kind == BlockKind::kTransposed
                          ? SumShallowCells<T, kDepth, kQuads, true>
                          : SumShallowCells<T, kDepth, kQuads, false>;
  Launch(stream, {job.elements * blocks, kThreads}, kernel, job, blocks, lane_bits);
}

template <typename T, int kDepth, Quads kQuads>
void LaunchNarrowWith(Stream stream, const BlockSums<T>& job) {
  const int threads_per_result = job.height * job.width / CellsPerThread(kQuads);
  if (job.kind == BlockKind::kSampled) {
    if (job.depth < kLongDepth && threads_per_result <= kThreads) {
      return LaunchSamples<T, kDepth, kQuads>(stream, job, threads_per_result);
    }
  } else if constexpr (kDepth > 0) {
    return LaunchShallowSums<T, kDepth, kQuads>(stream, job, threads_per_result);
  }
  LaunchCells(stream, job);
}

template <typename T>
void LaunchNarrow(Stream stream, const BlockSums<T>& job) {
  WithDepth(job.depth, [&](auto depth) {
    constexpr int kDepth = decltype(depth)::value;
    if constexpr (sizeof(T) < 8) {
      if (job.width % 4 == 0) return LaunchNarrowWith<T, kDepth, Quads::kAlongWidth>(stream, job);
      if constexpr (kDepth > 0 && kDepth % 4 == 0) {
        if (job.width == 1) return LaunchNarrowWith<T, kDepth, Quads::kAlongDepth>(stream, job);
      }
    }
    LaunchNarrowWith<T, kDepth, Quads::kNone>(stream, job);
  });
}

template <typename T>
void LaunchTiles(Stream stream, const BlockSums<T>& job) {
  const int64_t rows = CeilDiv(job.height, kTile), columns = CeilDiv(job.width, kTile * kWarpSize);
  const unsigned blocks = BlocksFor(job.elements * job.n_results * rows * columns);
  SumTiles<<<blocks, kThreads, 0, stream>>>(job, rows, columns);
}

template <typename T, int kWarpCount>
void LaunchOnTensorCores(Stream stream, const BlockSums<T>& job) {
  const int64_t rows = CeilDiv(job.height, kRows);
  const int64_t columns = CeilDiv(job.width, kWarpCount * kColumnsPerWarp);
  const unsigned blocks = AsIndex<int32_t>(job.elements * job.n_results * rows * columns);
  SumOnTensorCores<T, kWarpCount>
      <<<blocks, kWarpCount * kWarpSize, 0, stream>>>(job, rows, columns);
}

void SumOfKind(BlockKind kind, Stream stream, Buffer left, Buffer right, Buffer left_ids,
               Buffer right_ids, Buffer offsets, Buffer sums, int64_t n_batch) {
  const RealView real_left(left), real_right(right), real_sums(sums);
  const auto with_type = [&](auto zero) {
    using T = decltype(zero);
    const BlockSums<T> job(*real_left, *real_right, left_ids, right_ids, offsets, *real_sums,
                           n_batch, kind);
    if constexpr (sizeof(T) == 2) {
      const bool fits =
          kind != BlockKind::kTransposed && job.height >= kPiece &&
          products::RowsAreAligned<T>(job.depth, left.untyped_data(), nullptr) &&
          products::RowsAreAligned<T>(job.width, right.untyped_data(), sums.untyped_data());
      if (fits && HasTensorCores(SumOnTensorCores<T, 1>)) {
        const bool is_wide = job.width > 2 * kColumnsPerWarp;
        return (is_wide ? LaunchOnTensorCores<T, 4> : LaunchOnTensorCores<T, 1>)(stream, job);
      }
    }
    (job.width >= kWarpSize ? LaunchTiles<T> : LaunchNarrow<T>)(stream, job);
  };
  (*real_left).element_type() == ffi::F64 ? with_type(double{})
                                          : WithFloatType(*real_left, with_type);
  ThrowIfLaunchFailed();
}

void Sums(Stream stream, Buffer left, Buffer right, Buffer left_ids, Buffer right_ids,
          Buffer offsets, ffi::Result<Buffer> sums, int64_t n_batch, bool is_sampled) {
  const BlockKind kind = is_sampled ? BlockKind::kSampled : BlockKind::kRows;
  SumOfKind(kind, stream, left, right, left_ids, right_ids, offsets, *sums, n_batch);
}

void TransposedSums(Stream stream, Buffer left, Buffer right, Buffer left_ids, Buffer right_ids,
                    Buffer offsets, ffi::Result<Buffer> sums, int64_t n_batch) {
  SumOfKind(BlockKind::kTransposed, stream, left, right, left_ids, right_ids, offsets, *sums,
            n_batch);
}

NDSPARSE_HANDLER(block_sums, Sums, (WithBuffers<5, 1>(BindStream()).Attr<bool>("is_sampled")),
                 kGraphCompatible);
NDSPARSE_HANDLER(block_product_transposed, TransposedSums, (WithBuffers<5, 1>(BindStream())),
                 kGraphCompatible);

}  // namespace
}  // namespace ndsparse::gpu::blocks
