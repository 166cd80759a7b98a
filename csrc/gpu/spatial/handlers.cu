// The neighbours of points: those within a radius, and the k nearest. A warp takes a point.
#include <cub/block/block_scan.cuh>

#include "common/binding.h"
#include "gpu/spatial/walk.cuh"

namespace ndsparse::gpu {
namespace {

using Buffer = ffi::AnyBuffer;

constexpr int kThreads = kWarpsPerBlock * kWarpSize;

// Each number's place is the count of the smaller ones.
template <int kPerLane>
__device__ void SortByRank(const int32_t* from, int count, int32_t* to) {
  int own[kPerLane], ranks[kPerLane] = {};
#pragma unroll
  for (int k = 0; k < kPerLane; ++k) own[k] = from[min(k * kWarpSize + Lane(), count - 1)];
  for (int i = 0; i < count; ++i) {
    const int other = from[i];
#pragma unroll
    for (int k = 0; k < kPerLane; ++k) ranks[k] += other < own[k];
  }
  __syncwarp();
#pragma unroll
  for (int k = 0; k < kPerLane; ++k) {
    if (k * kWarpSize + Lane() < count) to[ranks[k]] = own[k];
  }
}

// A warp sorts distinct numbers, perhaps in place.
__device__ void SortRow(const int32_t* from, int count, int32_t* to) {
  __syncwarp();
  if (count == 0) return;
  if (count <= kWarpSize) return SortByRank<1>(from, count, to);
  if (count <= 4 * kWarpSize) return SortByRank<4>(from, count, to);
  for (int64_t i = Lane(); i < count; i += kWarpSize) to[i] = from[i];
  // A bitonic network in which every exchange ascends, so that any length will do.
  for (unsigned half = 1; half < count; half *= 2) {
    for (unsigned step = half; step > 0; step /= 2) {
      __syncwarp();
      for (unsigned i = Lane(); i < count; i += kWarpSize) {
        const unsigned j = i ^ (step == half ? 2 * half - 1 : step);
        if (i >= j || j >= count) continue;
        const int a = to[i], b = to[j];
        if (a > b) to[i] = b, to[j] = a;
      }
    }
  }
}

// limits: (*batch,). indices: (*batch, nse). indptr: (*batch, queries + 1).
template <typename T>
struct RadiusRows {
  PerElement<const T> limits;
  PerElement<int32_t> all_indices, all_indptr;
  int nse;
  // The first `stride` neighbours of each point wait here, which spares most a second search.
  int32_t* waiting;
  int stride;
};

// Writes at most `room` neighbours, and counts all.
template <typename T>
__device__ int ListWithin(Walk<T>& walk, T limit, int32_t* found, int room) {
  unsigned count = 0;
  const Neighbour<T> bound{fmin(limit, std::numeric_limits<T>::max()), INT32_MAX};
  walk.template Run<false>(bound, [&](Neighbour<T> own, bool is_near) {
    const unsigned near = __ballot_sync(kWholeWarp, is_near);
    const unsigned place = count + CountEarlierLanes(near);
    if (is_near && place < room) found[place] = own.index;
    count = min(count + __popc(near), unsigned{INT32_MAX});
  });
  return count;
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    CountWithinKernel(Tiling tiling, const __grid_constant__ NeighbourJob<T> job,
                      const __grid_constant__ Forest<T> forest,
                      const __grid_constant__ RadiusRows<T> out) {
  if (WarpId() >= tiling.count) return;
  const Tile tile = tiling[WarpId()];
  Walk<T> walk(job, forest, tile.element, tile.number);
  int32_t* waiting = out.waiting + int64_t{WarpId()} * out.stride;
  const int count = ListWithin(walk, *out.limits[tile.element], waiting, out.stride);
  if (Lane() == 0) out.all_indptr[tile.element][walk.row() + 1] = count;
}

constexpr int kRowsPerThread = 4;

// Turns the lengths in indptr[1:] into ends, which stop at the limit of their type.
__global__ void __launch_bounds__(kThreads)
    LengthsToEndsKernel(Tiling tiling, TileChain chain, PerElement<int32_t> all_indptr, int rows) {
  using Scan = cub::BlockScan<int64_t, kThreads>;
  __shared__ Scan::TempStorage memory;
  const Tile tile = tiling[blockIdx.x];
  int32_t* indptr = all_indptr[tile.element];
  const int64_t first = tile.begin + threadIdx.x * kRowsPerThread;
  int64_t ends[kRowsPerThread], total;
  for (int k = 0; k < kRowsPerThread; ++k) ends[k] = first + k < rows ? indptr[first + k + 1] : 0;
  Scan(memory).InclusiveSum(ends, ends, total);
  const int64_t before = chain.Offset(tile, total);
  if (first == 0) indptr[0] = 0;
  for (int k = 0; k < kRowsPerThread && first + k < rows; ++k) {
    indptr[first + k + 1] = std::min<int64_t>(before + ends[k], INT32_MAX);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    ListWithinKernel(Tiling tiling, const __grid_constant__ NeighbourJob<T> job,
                     const __grid_constant__ Forest<T> forest,
                     const __grid_constant__ RadiusRows<T> out) {
  if (WarpId() >= tiling.count) return;
  const Tile tile = tiling[WarpId()];
  const int32_t* indptr = out.all_indptr[tile.element];
  if (indptr[job.queries.count] > out.nse) return;
  Walk<T> walk(job, forest, tile.element, tile.number);
  const int count = indptr[walk.row() + 1] - indptr[walk.row()];
  int32_t* row = out.all_indices[tile.element] + indptr[walk.row()];
  if (count > out.stride) ListWithin(walk, *out.limits[tile.element], row, count);
  SortRow(count > out.stride ? row : out.waiting + int64_t{WarpId()} * out.stride, count, row);
}

__global__ void PadColumnsKernel(Tiling tiling, PerElement<int32_t> all_indices,
                                 PerElement<int32_t> all_indptr, int rows, int columns, int nse) {
  const Tile tile = tiling[blockIdx.x];
  const int total = all_indptr[tile.element][rows];
  const int64_t begin = std::max<int64_t>(tile.begin, total > nse ? 0 : total);
  const int64_t end = std::min<int64_t>(tile.begin + tiling.size, nse);
  for (int64_t i = begin + threadIdx.x; i < end; i += kThreads)
    all_indices[tile.element][i] = columns;
}

void PointsWithin(Stream stream, Buffer queries, Buffer query_groups, Buffer points,
                  Buffer point_groups, Buffer shifts, Buffer surely_nearest, Buffer limit,
                  ffi::Result<Buffer> indices, ffi::Result<Buffer> indptr,
                  ffi::Result<Buffer> workspace, int64_t n_batch, bool is_one_set, int64_t nse) {
  Require(nse < INT32_MAX, "the capacity does not fit the index type");
  Arena scratch(workspace);
  WithPositionType(points, [&](auto zero) {
    using T = decltype(zero);
    const NeighbourJob<T> job({queries, query_groups, points, point_groups, shifts, surely_nearest},
                              *indices, n_batch, is_one_set);
    const int rows = job.queries.count;
    const int stride = std::min<int64_t>(CeilDiv(2 * nse, rows), job.points.count);
    const RadiusRows<T> out{{limit, *indices, n_batch, {}},
                            {*indices, *indices, n_batch, {nse}},
                            {*indptr, *indices, n_batch, {int64_t{rows} + 1}},
                            static_cast<int>(nse),
                            Workspace<int32_t>(scratch, job.elements * rows * stride),
                            stride};
    const Tiling each(job.elements, rows, 1), scan(job.elements, rows, kThreads * kRowsPerThread);
    const Tiling slots(job.elements, nse, 16 * kThreads);
    const TileChain chain(stream, scratch, scan);
    const Forest<T> forest = BuildForest(stream, scratch, job.points, job.elements);
    CountWithinKernel<<<BlocksForWarps(each.count), kThreads, 0, stream>>>(each, job, forest, out);
    LengthsToEndsKernel<<<scan.count, kThreads, 0, stream>>>(scan, chain, out.all_indptr, rows);
    ListWithinKernel<<<BlocksForWarps(each.count), kThreads, 0, stream>>>(each, job, forest, out);
    PadColumnsKernel<<<slots.count, kThreads, 0, stream>>>(slots, out.all_indices, out.all_indptr,
                                                           rows, job.points.count, nse);
  });
  ThrowIfLaunchFailed();
}

template <typename T>
__device__ Neighbour<T> OfLane(Neighbour<T> own, int lane) {
  return {__shfl_sync(kWholeWarp, own.distance, lane), __shfl_sync(kWholeWarp, own.index, lane)};
}

// Sorts the lanes, with a bitonic network.
template <typename T>
__device__ Neighbour<T> SortLanes(Neighbour<T> own) {
#pragma unroll
  for (int half = 1; half < kWarpSize; half *= 2) {
#pragma unroll
    for (int step = half; step > 0; step /= 2) {
      const Neighbour<T> other = OfLane(own, Lane() ^ (step == half ? 2 * half - 1 : step));
      if (Precedes(other, own) == ((Lane() & step) == 0)) own = other;
    }
  }
  return own;
}

// The `wanted` nearest neighbours that come after `floor`, in order along the lanes.
template <typename T>
__device__ Neighbour<T> NearestAfter(Walk<T>& walk, Neighbour<T> floor, int wanted) {
  constexpr Neighbour<T> kNone{std::numeric_limits<T>::max(), INT32_MAX};
  Neighbour<T> list = kNone, bound = kNone;
  bool is_empty = true;
  walk.template Run<true>(bound, [&](Neighbour<T> own, bool is_near) {
    is_near &= Precedes(floor, own);
    unsigned near = __ballot_sync(kWholeWarp, is_near);
    if (!near) return;
    if (is_empty) {
      is_empty = false, near = 0;
      list = SortLanes(is_near ? own : Neighbour<T>(kNone));
    }
    for (; near; near &= near - 1) {
      const Neighbour<T> added = OfLane(own, __ffs(near) - 1), before = OfLane(list, Lane() - 1);
      if (Precedes(added, list)) list = Lane() > 0 && Precedes(added, before) ? before : added;
    }
    bound = OfLane(list, wanted - 1);
  });
  return Lane() < wanted ? list : Neighbour<T>(kNone);
}

// columns: (*batch, queries, k). farthest: (*batch, queries).
template <typename T>
__global__ void __launch_bounds__(kThreads)
    NearestKernel(Tiling tiling, const __grid_constant__ NeighbourJob<T> job,
                  const __grid_constant__ Forest<T> forest, int k,
                  const __grid_constant__ PerElement<int32_t> all_columns,
                  const __grid_constant__ PerElement<T> all_farthest) {
  if (WarpId() >= tiling.count) return;
  const Tile tile = tiling[WarpId()];
  Walk<T> walk(job, forest, tile.element, tile.number);
  int32_t* row = all_columns[tile.element] + int64_t{walk.row()} * k;
  Neighbour<T> farthest{0, -1};
  int count = 0;
  for (int found = kWarpSize; count < k && found == kWarpSize; count += found) {
    const Neighbour<T> own = NearestAfter(walk, farthest, min(k - count, kWarpSize));
    found = __popc(__ballot_sync(kWholeWarp, own.index != INT32_MAX));
    if (Lane() < found) row[count + Lane()] = own.index;
    if (found > 0) farthest = OfLane(own, found - 1);
  }
  SortRow(row, count, row);
  for (int64_t i = count + Lane(); i < k; i += kWarpSize) row[i] = job.points.count;
  if (Lane() == 0) all_farthest[tile.element][walk.row()] = farthest.distance;
}

void NearestPoints(Stream stream, Buffer queries, Buffer query_groups, Buffer points,
                   Buffer point_groups, Buffer shifts, Buffer surely_nearest,
                   ffi::Result<Buffer> columns, ffi::Result<Buffer> farthest,
                   ffi::Result<Buffer> workspace, int64_t n_batch, bool is_one_set, int64_t k) {
  Arena scratch(workspace);
  WithPositionType(points, [&](auto zero) {
    using T = decltype(zero);
    const NeighbourJob<T> job({queries, query_groups, points, point_groups, shifts, surely_nearest},
                              *columns, n_batch, is_one_set);
    const int rows = job.queries.count;
    const Forest<T> forest = BuildForest(stream, scratch, job.points, job.elements);
    const Tiling each(job.elements, rows, 1);
    NearestKernel<T><<<BlocksForWarps(each.count), kThreads, 0, stream>>>(
        each, job, forest, AsIndex<int32_t>(k), {*columns, *columns, n_batch, {rows, k}},
        {*farthest, *columns, n_batch, {rows}});
  });
  ThrowIfLaunchFailed();
}

NDSPARSE_HANDLER(points_within, PointsWithin,
                 (WithBuffers<7, 3>(BindStream()).Attr<bool>("is_one_set").Attr<int64_t>("nse")),
                 kGraphCompatible);
NDSPARSE_HANDLER(nearest_points, NearestPoints,
                 (WithBuffers<6, 3>(BindStream()).Attr<bool>("is_one_set").Attr<int64_t>("k")),
                 kGraphCompatible);

}  // namespace
}  // namespace ndsparse::gpu
