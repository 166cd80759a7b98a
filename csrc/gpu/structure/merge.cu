// The union or intersection of two canonical patterns, along the merge path.
//
// Both inputs are merged whole, with padding as the largest key and `a` first among equals. Each
// step then decides alone whether it gives a result, by looking at its neighbour in the other list.
#include <cub/block/block_scan.cuh>

#include "common/binding.h"
#include "common/keys.h"
#include "gpu/structure/tiles.cuh"

namespace ndsparse::gpu {
namespace {

// Odd, so that the threads of a warp start in different banks of shared memory.
constexpr int kStepsPerThread = 7;
constexpr uint64_t kNoEntry = ~uint64_t{0};

template <typename Index>
struct Operand {
  const Index* indices;
  BatchMap map;
  int64_t nse;
  Index* source;
};

template <typename Index>
struct MergeProblem {
  Operand<Index> a, b;
  Index* merged;
  int64_t nse;
  bool intersect;
  PerAxis<Index> extents;
  PerAxis<KeyField> fields;

  __device__ const Index* RowsOf(const Operand<Index>& operand, int64_t element) const {
    return operand.indices + operand.map(element) * operand.nse * extents.rank;
  }
  // Where the coordinates do not fit a word, the key of a row is its address.
  __device__ uint64_t AddressKey(const Index* row) const {
    return IsEntry(row, extents, Rank<0>{extents.rank}) ? reinterpret_cast<uint64_t>(row)
                                                        : kNoEntry;
  }
  template <bool kPacked>
  __device__ bool Less(uint64_t left, uint64_t right) const {
    if (kPacked || left == kNoEntry || right == kNoEntry) return left < right;
    return Precedes(reinterpret_cast<const Index*>(left), reinterpret_cast<const Index*>(right),
                    Rank<0>{extents.rank});
  }
};

// For each tile, the number of rows of `a` that come before it.
template <typename Index>
__global__ void CutKernel(Tiling tiling, const __grid_constant__ MergeProblem<Index> problem,
                          int64_t* cuts) {
  const unsigned id = blockIdx.x * blockDim.x + threadIdx.x;
  if (id >= tiling.count) return;
  const Tile tile = tiling[id];
  const Index *a = problem.RowsOf(problem.a, tile.element),
              *b = problem.RowsOf(problem.b, tile.element);
  const int rank = problem.extents.rank;
  cuts[id] = PartitionPoint(std::max<int64_t>(0, tile.begin - problem.b.nse),
                            std::min(tile.begin, problem.a.nse), [&](int64_t i) {
                              return !problem.template Less<false>(
                                  problem.AddressKey(b + (tile.begin - i - 1) * rank),
                                  problem.AddressKey(a + i * rank));
                            });
}

// Fills keys[0, count) from the rows of `a`, and of `b` from keys[split] on.
template <int kThreads, bool kPacked, typename Index>
__device__ void LoadKeys(const MergeProblem<Index>& problem, const Index* a, const Index* b,
                         int split, int count, uint64_t* keys) {
  const int rank = problem.extents.rank;
  const Index* rows[kStepsPerThread];
  uint64_t own[kStepsPerThread];
#pragma unroll
  for (int k = 0; k < kStepsPerThread; ++k) {
    const int i = min(Striped<kThreads>(k), count - 1);
    rows[k] = i < split ? a + i * rank : b + (i - split) * rank;
    own[k] = kPacked ? 0 : reinterpret_cast<uint64_t>(rows[k]);
  }
  for (int axis = 0; axis < rank; ++axis) {
    const std::make_unsigned_t<Index> extent = problem.extents[axis];
    const int shift = problem.fields[axis].shift;
#pragma unroll
    for (int k = 0; k < kStepsPerThread; ++k) {
      const std::make_unsigned_t<Index> coordinate = __ldg(rows[k] + axis);
      own[k] |= coordinate >= extent ? kNoEntry : kPacked ? uint64_t{coordinate} << shift : 0;
    }
  }
#pragma unroll
  for (int k = 0; k < kStepsPerThread; ++k) {
    if (Striped<kThreads>(k) < count) keys[Striped<kThreads>(k)] = own[k];
  }
}

// The key of a row just outside a tile, which may be outside its array too.
template <bool kPacked, typename Index>
__device__ uint64_t NeighbourKey(const MergeProblem<Index>& problem, const Index* rows, int64_t at,
                                 int64_t nse) {
  if (!IsBelow(at, nse)) return kNoEntry;
  const Rank<0> rank{problem.extents.rank};
  const uint64_t address = problem.AddressKey(rows + at * rank);
  return kPacked && address != kNoEntry ? PackKey(rows + at * rank, problem.fields, rank) : address;
}

template <int kThreads, bool kPacked, typename Index>
__global__ void __launch_bounds__(kThreads)
    MergeKernel(Tiling tiling, TileChain chain, const __grid_constant__ MergeProblem<Index> problem,
                const int64_t* cuts) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan;
  // The row of `a` before the tile, the tile's rows of `a` and of `b`, and the next row of `b`.
  __shared__ uint64_t keys[kThreads * kStepsPerThread + 2];
  // Positions within the tile, or -1.
  __shared__ short2 results[kThreads * kStepsPerThread];

  const Tile tile = tiling[blockIdx.x];
  const int rank = problem.extents.rank;
  const int steps = std::min<int64_t>(tiling.size, problem.a.nse + problem.b.nse - tile.begin);
  const int64_t first_a = cuts[blockIdx.x], first_b = tile.begin - first_a;
  const int64_t last_a =
      tile.number + 1 < tiling.per_element ? cuts[blockIdx.x + 1] : problem.a.nse;
  // Only unsorted input makes cuts that need clamping.
  const int count_a = std::clamp<int64_t>(last_a - first_a, 0, steps), count_b = steps - count_a;
  const Index* all_a = problem.RowsOf(problem.a, tile.element);
  const Index* all_b = problem.RowsOf(problem.b, tile.element);
  const Index *a = all_a + first_a * rank, *b = all_b + first_b * rank;
  uint64_t *keys_a = keys + 1, *keys_b = keys_a + count_a;

  LoadKeys<kThreads, kPacked>(problem, a, b, count_a, steps, keys_a);
  if (threadIdx.x < 2) {
    const bool is_a = threadIdx.x == 0;
    keys[is_a ? 0 : steps + 1] =
        NeighbourKey<kPacked>(problem, is_a ? all_a : all_b, is_a ? first_a - 1 : first_b + count_b,
                              is_a ? problem.a.nse : problem.b.nse);
  }
  __syncthreads();

  const auto less = [&](uint64_t x, uint64_t y) { return problem.template Less<kPacked>(x, y); };
  const int start = min(static_cast<int>(threadIdx.x) * kStepsPerThread, steps);
  int i = PartitionPoint(max(0, start - count_b), min(start, count_a),
                         [&](int at) { return !less(keys_b[start - at - 1], keys_a[at]); });
  int j = start - i;
  uint64_t previous_a = keys_a[i - 1], next_a = keys_a[i], next_b = keys_b[j];
  short2 own[kStepsPerThread];
  unsigned gives_result = 0;
#pragma unroll
  for (int k = 0; k < kStepsPerThread; ++k) {
    if (start + k >= steps) continue;
    if (j == count_b || (i < count_a && !less(next_b, next_a))) {
      const bool matches = next_b != kNoEntry && !less(next_a, next_b);
      gives_result |= unsigned{next_a != kNoEntry && (matches || !problem.intersect)} << k;
      own[k] = make_short2(i, matches ? j : -1);
      previous_a = next_a;
      next_a = keys_a[++i];
    } else {
      const bool repeats = previous_a != kNoEntry && !less(previous_a, next_b);
      gives_result |= unsigned{next_b != kNoEntry && !repeats && !problem.intersect} << k;
      own[k] = make_short2(-1, j);
      next_b = keys_b[++j];
    }
  }
  int place, count;
  Scan(scan).ExclusiveSum(__popc(gives_result), place, count);
#pragma unroll
  for (int k = 0; k < kStepsPerThread; ++k) {
    if (gives_result >> k & 1) results[place++] = own[k];
  }

  const int64_t offset = chain.Offset(tile, count), at = tile.element * problem.nse + offset;
  count = std::clamp<int64_t>(problem.nse - offset, 0, count);
  for (int r = threadIdx.x; r < count; r += kThreads) {
    const short2 from = results[r];
    problem.a.source[at + r] = from.x < 0 ? problem.a.nse : first_a + from.x;
    problem.b.source[at + r] = from.y < 0 ? problem.b.nse : first_b + from.y;
  }
  WriteRows(problem.merged + at * rank, count, rank, threadIdx.x, kThreads, [&](int axis) {
    return [&, axis](int r) {
      const short2 from = results[r];
      return __ldg((from.x < 0 ? b + from.y * rank : a + from.x * rank) + axis);
    };
  });
}

// a: (*batch, nse_a, d). b: (*batch, nse_b, d). merged: (*batch, nse, d). sources: (*batch, nse).
void Merge(Stream stream, ffi::AnyBuffer a, ffi::AnyBuffer b, ffi::Result<ffi::AnyBuffer> merged,
           ffi::Result<ffi::AnyBuffer> source_a, ffi::Result<ffi::AnyBuffer> source_b,
           ffi::Result<ffi::AnyBuffer> workspace, int64_t n_batch, Integers extents,
           bool intersect) {
  Arena scratch(workspace);
  const int64_t rank = extents.size(), elements = BatchSize(*merged, n_batch);
  Require(TrailingDim(a, 1) == rank && TrailingDim(b, 1) == rank,
          "each coordinate needs an extent");
  Require(a.element_type() == b.element_type(), "merged indices need one type");
  const KeyLayout layout(extents);
  WithIndexType(a, [&](auto zero) {
    using Index = decltype(zero);
    const auto operand = [&](const ffi::AnyBuffer& indices, const ffi::AnyBuffer& source) {
      return Operand<Index>{DataOf<Index>(indices), BatchMap(indices, *merged, n_batch),
                            AsIndex<Index>(TrailingDim(indices, 2)), DataOf<Index>(source)};
    };
    const MergeProblem<Index> problem{operand(a, *source_a),
                                      operand(b, *source_b),
                                      DataOf<Index>(*merged),
                                      AsIndex<Index>(TrailingDim(*merged, 2)),
                                      intersect,
                                      PerAxis<Index>(AsIndices<Index>(extents)),
                                      PerAxis<KeyField>(layout.Fields())};
    const int64_t steps = problem.a.nse + problem.b.nse;
    WithBlockSize<kStepsPerThread>(steps, [&](auto threads) {
      constexpr int kThreads = decltype(threads)::value, kCutThreads = 64;
      const Tiling tiling(elements, steps, kThreads * kStepsPerThread);
      const TileChain chain(stream, scratch, tiling);
      int64_t* cuts = Workspace<int64_t>(scratch, tiling.count);
      CutKernel<<<CeilDiv(tiling.count, kCutThreads), kCutThreads, 0, stream>>>(tiling, problem,
                                                                                cuts);
      const auto kernel = layout.fits_word() ? MergeKernel<kThreads, true, Index>
                                             : MergeKernel<kThreads, false, Index>;
      kernel<<<tiling.count, kThreads, 0, stream>>>(tiling, chain, problem, cuts);
      Pad<Index>(stream, elements, chain, problem.nse, problem.merged, problem.extents,
                 {problem.a.source, static_cast<Index>(problem.a.nse)},
                 {problem.b.source, static_cast<Index>(problem.b.nse)});
    });
  });
}

NDSPARSE_HANDLER(
    merge, Merge,
    (WithBuffers<2, 4>(BindStream()).Attr<Integers>("extents").Attr<bool>("intersect")),
    kGraphCompatible);

}  // namespace
}  // namespace ndsparse::gpu
