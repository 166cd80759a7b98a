// The neighbours of points: those within a radius, and the k nearest.
#include <cub/block/block_scan.cuh>

#include "common/binding.h"
#include "gpu/spatial/nearest.cuh"
#include "gpu/spatial/within.cuh"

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
#pragma unroll
  for (int held = 0; held < kPerLane; ++held) {
#pragma unroll 4
    for (int lane = 0; lane < min(count - held * kWarpSize, kWarpSize); ++lane) {
      const int other = __shfl_sync(kWholeWarp, own[held], lane);
#pragma unroll
      for (int k = 0; k < kPerLane; ++k) ranks[k] += other < own[k];
    }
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
  if (count <= 2 * kWarpSize) return SortByRank<2>(from, count, to);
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

constexpr int kWarpsThatSearch = 2;

// A warp takes a leaf of queries. The first pass counts, and the second lists the long rows.
template <typename T>
__global__ void __launch_bounds__(kWarpsThatSearch* kWarpSize)
    WithinKernel(Tiling tiling, const __grid_constant__ NeighbourJob<T> job,
                 const __grid_constant__ Forest<T> queries,
                 const __grid_constant__ Forest<T> points,
                 const __grid_constant__ RadiusRows<T> out, bool is_first) {
  __shared__ Point<T> staged[kWarpsThatSearch][kWarpSize];
  const unsigned warp = threadIdx.x / kWarpSize, id = blockIdx.x * kWarpsThatSearch + warp;
  if (id >= tiling.count) return;
  const Tile tile = tiling[id];
  Point<T> point = queries[tile.element].PointAt(tile.number, Lane());
  const int rows = job.queries.count, row = point.index;
  int32_t* indptr = out.all_indptr[tile.element];
  int32_t* found = out.waiting + (tile.element * rows + row) * out.stride;
  int room = out.stride;
  if (!is_first) {
    if (indptr[rows] > out.nse) return;
    found = out.all_indices[tile.element] + indptr[row], room = indptr[row + 1] - indptr[row];
    if (room <= out.stride) point.group = kNoGroup;
  }
  int count = 0;
  if (__any_sync(kWholeWarp, point.group != kNoGroup)) {
    RadiusSearch<T> search(points[tile.element], *out.limits[tile.element], found, room,
                           staged[warp]);
    count = search.Run(job.QueryFor(tile.element, point));
  }
  if (is_first && tile.begin + Lane() < rows) indptr[row + 1] = count;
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

// A warp takes a row.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    SortRowsKernel(Tiling tiling, const __grid_constant__ RadiusRows<T> out) {
  if (WarpId() >= tiling.count) return;
  const Tile tile = tiling[WarpId()];
  const int32_t* indptr = out.all_indptr[tile.element];
  const int begin = indptr[tile.number], count = indptr[tile.number + 1] - begin;
  if (indptr[tiling.per_element] > out.nse) return;
  int32_t* row = out.all_indices[tile.element] + begin;
  SortRow(count > out.stride ? row : out.waiting + int64_t{WarpId()} * out.stride, count, row);
}

template <typename T>
__global__ void PadColumnsKernel(Tiling tiling, const __grid_constant__ RadiusRows<T> out, int rows,
                                 int columns) {
  const Tile tile = tiling[blockIdx.x];
  const int total = out.all_indptr[tile.element][rows];
  const int64_t begin = std::max<int64_t>(tile.begin, total > out.nse ? 0 : total);
  const int64_t end = std::min<int64_t>(tile.begin + tiling.size, out.nse);
  int32_t* indices = out.all_indices[tile.element];
  for (int64_t i = begin + threadIdx.x; i < end; i += kThreads) indices[i] = columns;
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
    const Forest<T> ordered =
        is_one_set ? forest : BuildForest(stream, scratch, job.queries, job.elements);
    const Tiling leaves(job.elements, rows, kWarpSize);
    const auto search = [&](bool is_first) {
      WithinKernel<<<CeilDiv(leaves.count, kWarpsThatSearch), kWarpsThatSearch * kWarpSize, 0,
                     stream>>>(leaves, job, ordered, forest, out, is_first);
    };
    search(true);
    LengthsToEndsKernel<<<scan.count, kThreads, 0, stream>>>(scan, chain, out.all_indptr, rows);
    search(false);
    SortRowsKernel<<<BlocksForWarps(each.count), kThreads, 0, stream>>>(each, out);
    PadColumnsKernel<<<slots.count, kThreads, 0, stream>>>(slots, out, rows, job.points.count);
  });
  ThrowIfLaunchFailed();
}

// A warp takes a query.
// columns: (*batch, queries, k). farthest: (*batch, queries).
template <typename T>
__global__ void __launch_bounds__(kThreads)
    NearestKernel(Tiling tiling, const __grid_constant__ NeighbourJob<T> job,
                  const __grid_constant__ Forest<T> forest, int k,
                  const __grid_constant__ PerElement<int32_t> all_columns,
                  const __grid_constant__ PerElement<T> all_farthest) {
  if (WarpId() >= tiling.count) return;
  const Tile tile = tiling[WarpId()];
  const Tree<T> tree = forest[tile.element];
  // In the order of the leaves, if there is one, which suits the cache.
  const int place = tile.number, home = job.is_one_set ? place : -1;
  const Point<T> point = job.is_one_set ? tree.PointAt(place / kWarpSize, place % kWarpSize)
                                        : job.queries.At(tile.element, place);
  const Query<T> query = job.QueryFor(tile.element, point);
  int32_t* row = all_columns[tile.element] + int64_t{point.index} * k;
  Neighbour<T> farthest{0, -1};
  int count = 0;
  for (int found = point.group == kNoGroup ? 0 : kWarpSize; count < k && found == kWarpSize;
       count += found) {
    const Neighbour<T> own =
        NearestSearch<T>(tree, home, farthest, min(k - count, kWarpSize)).Run(query);
    found = __popc(__ballot_sync(kWholeWarp, own.index != INT32_MAX));
    if (Lane() < found) row[count + Lane()] = own.index;
    if (found > 0) farthest = OfLane(own, found - 1);
  }
  SortRow(row, count, row);
  for (int64_t i = count + Lane(); i < k; i += kWarpSize) row[i] = job.points.count;
  if (Lane() == 0) all_farthest[tile.element][point.index] = farthest.distance;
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
