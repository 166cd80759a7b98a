// Finding the entries, within runs, whose coordinates are among those of some lists. A warp takes
// a run.
#include "common/binding.h"
#include "common/matches.h"
#include "gpu/structure/tiles.cuh"

namespace ndsparse::gpu {
namespace {

using Buffer = ffi::AnyBuffer;

// The matches of the entry at `position`, or none past `end`.
template <typename Index>
__device__ int64_t MatchesAt(const MatchJob<Index>& job, int64_t element, int64_t position,
                             int64_t end, Interval* places) {
  if (position >= end) return 0;
  const auto find = [&](int list, Index coordinate) {
    const Index* wanted = job.all_wanted[element] + job.bounds[list];
    const int64_t length = job.bounds[list + 1] - job.bounds[list];
    const int64_t first =
        PartitionPoint<int64_t>(0, length, [&](int64_t i) { return wanted[i] < coordinate; });
    const auto is_equal = [&](int64_t i) { return i < length && wanted[i] == coordinate; };
    if (!is_equal(first + 1)) return Interval{first, first + is_equal(first)};
    return Interval{first, PartitionPoint(first + 2, length, is_equal)};
  };
  return job.Match(job.all_indices[element] + position * job.rank, find, places);
}

// The sum over this lane and the earlier ones.
__device__ int64_t SumThroughLane(int64_t own) {
  for (int step = 1; step < kWarpSize; step *= 2) {
    const int64_t earlier = __shfl_up_sync(kWholeWarp, own, step);
    if (Lane() >= step) own += earlier;
  }
  return own;
}

template <typename Index>
__global__ void CountMatchesKernel(Tiling tiling, const __grid_constant__ MatchJob<Index> job,
                                   PerElement<Index> counts) {
  if (WarpId() >= tiling.count) return;
  const Tile tile = tiling[WarpId()];
  const Interval entries = job.Run(tile.element, tile.number);
  Interval places[kMostLists];
  int64_t total = 0;
  for (int64_t at = entries.begin + Lane(); at < entries.end; at += kWarpSize) {
    total += MatchesAt(job, tile.element, at, entries.end, places);
  }
  total = SumThroughLane(total);
  if (Lane() == kWarpSize - 1) counts[tile.element][tile.number] = total;
}

template <typename Index>
__global__ void ListMatchesKernel(Tiling tiling, const __grid_constant__ MatchJob<Index> job,
                                  const __grid_constant__ MatchSlots<Index> out) {
  if (WarpId() >= tiling.count) return;
  const Tile tile = tiling[WarpId()];
  const Interval entries = job.Run(tile.element, tile.number);
  Interval slots = out.Of(tile.element, tile.number), places[kMostLists];
  for (int64_t first = entries.begin; first < entries.end && slots.begin < slots.end;
       first += kWarpSize) {
    const int64_t matches = MatchesAt(job, tile.element, first + Lane(), entries.end, places);
    const int64_t end = slots.begin + SumThroughLane(matches);
    job.Write(first + Lane(), places, {end - matches, std::min(end, slots.end)},
              out.all_positions[tile.element], out.all_places[tile.element]);
    slots.begin = __shfl_sync(kWholeWarp, end, kWarpSize - 1);
  }
}

// counts: (*batch, runs).
void CountMatches(Stream stream, Buffer indices, Buffer starts, Buffer lengths, Buffer wanted,
                  ffi::Result<Buffer> counts, int64_t n_batch, Integers columns, Integers ends) {
  WithIndexType(indices, [&](auto zero) {
    using Index = decltype(zero);
    const MatchJob<Index> job(indices, starts, lengths, wanted, *counts, n_batch, columns, ends);
    const Tiling tiling(job.elements, job.runs, 1);
    CountMatchesKernel<<<BlocksForWarps(tiling.count), kWarpsPerBlock * kWarpSize, 0, stream>>>(
        tiling, job, PerElement<Index>(*counts, *counts, n_batch, {job.runs}));
  });
  ThrowIfLaunchFailed();
}

void ListMatches(Stream stream, Buffer indices, Buffer starts, Buffer lengths, Buffer wanted,
                 Buffer offsets, ffi::Result<Buffer> positions, ffi::Result<Buffer> places,
                 int64_t n_batch, Integers columns, Integers ends, int64_t size) {
  WithIndexType(indices, [&](auto zero) {
    using Index = decltype(zero);
    const MatchJob<Index> job(indices, starts, lengths, wanted, *positions, n_batch, columns, ends);
    const MatchSlots<Index> out(job, offsets, *positions, *places, n_batch, size);
    for (const Buffer& result : {*positions, *places}) {
      ThrowIfFailed(cudaMemsetAsync(result.untyped_data(), -1, result.size_bytes(), stream));
    }
    const Tiling tiling(job.elements, job.runs, 1);
    ListMatchesKernel<<<BlocksForWarps(tiling.count), kWarpsPerBlock * kWarpSize, 0, stream>>>(
        tiling, job, out);
  });
  ThrowIfLaunchFailed();
}

NDSPARSE_HANDLER(count_matches, CountMatches,
                 (WithBuffers<4, 1>(BindStream()).Attr<Integers>("columns").Attr<Integers>("ends")),
                 kGraphCompatible);
NDSPARSE_HANDLER(list_matches, ListMatches,
                 (WithBuffers<5, 2>(BindStream())
                      .Attr<Integers>("columns")
                      .Attr<Integers>("ends")
                      .Attr<int64_t>("size")),
                 kGraphCompatible);

}  // namespace
}  // namespace ndsparse::gpu
