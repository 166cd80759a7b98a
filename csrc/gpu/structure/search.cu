// Counting the entries that precede each query, and its inverse for row pointers.
#include "common/binding.h"
#include "common/find_cells.h"
#include "common/per_element.h"
#include "gpu/structure/positions.cuh"

namespace ndsparse::gpu {
namespace {

// indices: (*batch, nse, d). queries: (*batch, q, k). counts: (*batch, q).
template <typename Index>
struct SearchJob {
  __device__ const Index* Query(int64_t element, int64_t at) const {
    return all_queries[element] + at * k;
  }

  __device__ bool IsBefore(const Index* entry, const Index* query) const {
    bool is_less = false, is_entry = true;
    for (int axis = extents.rank - 1; axis >= 0; --axis) {
      const Index own = __ldg(entry + axis);
      is_entry &= IsBelow(own, extents[axis]);
      if (axis < k) is_less = (own < query[axis]) | ((own == query[axis]) & is_less);
    }
    return is_less & is_entry;
  }

  // The bucket of the first cell that does not precede these leading coordinates.
  __device__ int64_t BucketOf(const Index* leading) const {
    int64_t number = 0;
    bool is_inside = true;
    for (int axis = 0; axis < k; ++axis) {
      number =
          number * extents[axis] + is_inside * std::clamp<Index>(leading[axis], 0, extents[axis]);
      is_inside &= IsBelow(leading[axis], extents[axis]);
    }
    return number >> bucket_bits;
  }

  PerElement<const Index> all_indices, all_queries;
  BatchMap map_indices;
  Index* counts;
  Index nse;
  int64_t q;
  int k;
  PerAxis<Index> extents;
  // For each pattern, the entries before each bucket of consecutive cells, and all. May be null.
  Index* directory = nullptr;
  int64_t buckets = 0;
  int bucket_bits = 0;
};

template <typename Index>
__global__ void DirectoryKernel(Tiling tiling, const __grid_constant__ SearchJob<Index> job,
                                const Index* indices) {
  if (WarpId() >= tiling.count) return;
  const Tile tile = tiling[WarpId()];
  const int64_t bucket = tile.begin + Lane();
  if (bucket > job.buckets) return;
  const Rank<0> rank{job.extents.rank};
  const Index* rows = indices + tile.element * job.nse * rank;
  job.directory[tile.element * (job.buckets + 1) + bucket] =
      PartitionPoint<Index>(0, job.nse, [&](int64_t i) {
        return IsEntry(rows + i * rank, job.extents, rank) &
               (job.BucketOf(rows + i * rank) < bucket);
      });
}

// Ascending queries take the same turns for most of the way, so a warp shares those loads.
template <typename Index>
__global__ void SearchKernel(Tiling tiling, const __grid_constant__ SearchJob<Index> job) {
  if (WarpId() >= tiling.count) return;
  const Tile tile = tiling[WarpId()];
  const int64_t at = tile.begin + Lane();
  if (at >= job.q) return;
  const Index *rows = job.all_indices[tile.element], *query = job.Query(tile.element, at);
  Index low = 0, high = job.nse;
  if (job.directory) {
    const Index* starts =
        job.directory + job.map_indices(tile.element) * (job.buckets + 1) + job.BucketOf(query);
    low = starts[0], high = starts[1];
  }
  job.counts[tile.element * job.q + at] = PartitionPoint(
      low, high, [&](int64_t i) { return job.IsBefore(rows + i * job.extents.rank, query); });
}

// With few queries, the time goes to waiting for one load after another. So 2^bits lanes share a
// query, and cut its range into as many parts at each turn.
template <typename Index>
__global__ void SharedSearchKernel(Tiling tiling, const __grid_constant__ SearchJob<Index> job,
                                   int bits) {
  if (WarpId() >= tiling.count) return;
  const Tile tile = tiling[WarpId()];
  const int64_t at = std::min(tile.begin + (Lane() >> bits), job.q - 1);
  const Index *rows = job.all_indices[tile.element], *query = job.Query(tile.element, at);
  const int part = Lane() & LowBits(bits);
  const unsigned sharers = LowBits(1 << bits) << (Lane() - part);
  int64_t low = 0, high = job.nse;
  while (__any_sync(kWholeWarp, low < high)) {
    const int64_t step = ((high - low) >> bits) + 1, last = low + (part + 1) * step - 1;
    const bool is_before = last < high && job.IsBefore(rows + last * job.extents.rank, query);
    low += __popc(__ballot_sync(kWholeWarp, is_before) & sharers) * step;
    high = std::min(high, low + step - 1);
  }
  if (part == 0) job.counts[tile.element * job.q + at] = low;
}

// Spares many queries most of their turns, if `scratch` has the room.
template <typename Index>
void AddDirectory(Stream stream, Arena scratch, SearchJob<Index>& job,
                  const ffi::AnyBuffer& indices, int64_t patterns) {
  constexpr int kEntriesPerBucket = 4;
  int64_t cells = 1;
  for (int axis = 0; axis < job.k; ++axis) {
    if (__builtin_mul_overflow(cells, job.extents.values[axis], &cells)) return;
  }
  if (cells == 0) return;
  while (cells >> job.bucket_bits > job.nse / kEntriesPerBucket) ++job.bucket_bits;
  job.buckets = (cells >> job.bucket_bits) + 1;
  const auto memory = scratch.Allocate(patterns * (job.buckets + 1) * sizeof(Index), 16);
  if (!memory) return;
  job.directory = static_cast<Index*>(*memory);
  const Tiling tiling(patterns, job.buckets + 1, kWarpSize);
  DirectoryKernel<<<BlocksForWarps(tiling.count), kWarpsPerBlock * kWarpSize, 0, stream>>>(
      tiling, job, DataOf<Index>(indices));
}

void Search(Stream stream, ffi::AnyBuffer indices, ffi::AnyBuffer queries,
            ffi::Result<ffi::AnyBuffer> counts, ffi::Result<ffi::AnyBuffer> workspace,
            int64_t n_batch, Integers extents) {
  const int64_t d = extents.size(), q = TrailingDim(queries, 2), k = TrailingDim(queries, 1);
  const int64_t nse = TrailingDim(indices, 2), elements = BatchSize(*counts, n_batch);
  Require(k <= d, "each coordinate needs an extent");
  constexpr int kThreads = kWarpsPerBlock * kWarpSize, kBitsOfThreadsAtOnce = 17;
  const int sharing_bits = std::min(kBitsOfThreadsAtOnce - BitsFor(elements * q), 5);
  WithIndexType(indices, [&](auto zero) {
    using Index = decltype(zero);
    SearchJob<Index> job{{indices, *counts, n_batch, {nse, d}},
                         {queries, *counts, n_batch, {q, k}},
                         {indices, *counts, n_batch},
                         DataOf<Index>(*counts),
                         AsIndex<Index>(nse),
                         q,
                         static_cast<int>(k),
                         PerAxis<Index>(AsIndices<Index>(extents))};
    if (sharing_bits >= 2) {
      const Tiling tiling(elements, q, kWarpSize >> sharing_bits);
      SharedSearchKernel<<<BlocksForWarps(tiling.count), kThreads, 0, stream>>>(tiling, job,
                                                                                sharing_bits);
      return;
    }
    AddDirectory(stream, Arena(workspace), job, indices, BatchSize(indices, n_batch));
    const Tiling tiling(elements, q, kWarpSize);
    SearchKernel<<<BlocksForWarps(tiling.count), kThreads, 0, stream>>>(tiling, job);
  });
  ThrowIfLaunchFailed();
}

template <typename Index>
__global__ void ExpandKernel(Tiling tiling, const Index* __restrict__ indptr, Index rows,
                             int64_t nse, Index* row_of) {
  if (WarpId() >= tiling.count) return;
  const Tile tile = tiling[WarpId()];
  ForEachPosition(
      tiling, tile, indptr + tile.element * (int64_t{rows} + 1), rows, nse,
      [&](int64_t position, Index row) { row_of[tile.element * nse + position] = row; });
}

// indptr: (*batch, rows + 1). row_of: (*batch, nse).
void Expand(Stream stream, ffi::AnyBuffer indptr, ffi::Result<ffi::AnyBuffer> row_of,
            int64_t n_batch, int64_t nse) {
  const int64_t elements = BatchSize(indptr, n_batch);
  const Tiling tiling = TilePositions(elements, nse);
  WithIndexType(indptr, [&](auto zero) {
    using Index = decltype(zero);
    ExpandKernel<<<BlocksForWarps(tiling.count), kWarpsPerBlock * kWarpSize, 0, stream>>>(
        tiling, DataOf<Index>(indptr), AsIndex<Index>(TrailingDim(indptr, 1) - 1), nse,
        DataOf<Index>(*row_of));
  });
  ThrowIfLaunchFailed();
}

template <typename Index>
__global__ void FindKernel(Tiling tiling, const __grid_constant__ CellSearch<Index> job) {
  if (WarpId() >= tiling.count) return;
  const Tile tile = tiling[WarpId()];
  const int64_t at = tile.begin + Lane(), element = tile.element;
  if (at >= job.count) return;
  job.all_found[element][at] =
      job.Find(job.all_indices[element], job.all_indptr[element], job.all_cells[element] + 2 * at);
}

void FindCells(Stream stream, ffi::AnyBuffer indices, ffi::AnyBuffer indptr, ffi::AnyBuffer cells,
               ffi::Result<ffi::AnyBuffer> found, int64_t n_batch) {
  WithIndexType(indices, [&](auto zero) {
    const CellSearch<decltype(zero)> job(indices, indptr, cells, *found, n_batch);
    const Tiling tiling(BatchSize(*found, n_batch), job.count, kWarpSize);
    FindKernel<<<BlocksForWarps(tiling.count), kWarpsPerBlock * kWarpSize, 0, stream>>>(tiling,
                                                                                        job);
  });
  ThrowIfLaunchFailed();
}

NDSPARSE_HANDLER(find_cells, FindCells, (WithBuffers<3, 1>(BindStream())), kGraphCompatible);

NDSPARSE_HANDLER(search, Search, (WithBuffers<2, 2>(BindStream()).Attr<Integers>("extents")),
                 kGraphCompatible);

NDSPARSE_HANDLER(expand, Expand, (WithBuffers<1, 1>(BindStream()).Attr<int64_t>("nse")),
                 kGraphCompatible);

}  // namespace
}  // namespace ndsparse::gpu
