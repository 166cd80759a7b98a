// Where the chosen blocks of a block-diagonal matrix lie, and whether they fit their capacities.
// ndsparse/_kernels/structure/choose_blocks.py describes the operands. The host must see the
// totals, so this handler waits for the stream and cannot be part of a CUDA graph.
#include <string_view>

#include "common/coordinates.h"
#include "common/limit.h"
#include "gpu/runtime/api.h"
#include "gpu/runtime/device.cuh"
#include "gpu/runtime/fetch.h"

namespace ndsparse::gpu {
namespace {

using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<Buffer>;

// Rows, columns and entries.
constexpr int kAxes = 3;
constexpr int kThreads = 256;

template <typename Index>
struct Numbers {
  const Index* data;
  int64_t count;

  explicit Numbers(const Buffer& buffer)
      : data(DataOf<Index>(buffer)), count(buffer.element_count()) {}
  __device__ Index operator[](int64_t i) const { return IsBelow(i, count) ? data[i] : 0; }
};

template <typename Index>
struct Runs {
  Index *starts[kAxes], *offsets[kAxes];
};

struct Totals {
  int64_t strays, lengths[kAxes];
};

// A warp turns the lengths in offsets[1 .. count] into their running sums, and returns the total.
template <typename Index>
__device__ uint64_t Accumulate(Index* offsets, int count) {
  uint64_t total = 0;
  for (int first = 1; first <= count; first += kWarpSize) {
    const int at = first + Lane();
    uint64_t sum = at <= count ? offsets[at] : 0;
    for (int step = 1; step < kWarpSize; step *= 2) {
      const uint64_t earlier = __shfl_up_sync(kWholeWarp, sum, step);
      if (Lane() >= step) sum += earlier;
    }
    if (at <= count) offsets[at] = total + sum;
    total += __shfl_sync(kWholeWarp, sum, kWarpSize - 1);
  }
  return total;
}

// One block does all the work.
template <typename Id, typename Index>
__global__ void ChooseKernel(const Id* ids, const bool* where, int count, Numbers<Index> rows,
                             Numbers<Index> columns, Numbers<Index> indptr,
                             const __grid_constant__ Runs<Index> runs, Totals* totals) {
  const int64_t blocks = rows.count - 1;
  int strays = 0;
  for (int first = 0; first < count; first += kThreads) {
    const int i = first + threadIdx.x;
    bool is_stray = false;
    if (i < count) {
      const int64_t id = ids[i] < 0 ? ids[i] + blocks : ids[i];
      const bool is_chosen = where[i] && IsBelow(id, blocks);
      is_stray = where[i] && !is_chosen;
      const int64_t from = is_chosen ? id : 0, to = from + is_chosen;
      const Index begins[] = {rows[from], columns[from], indptr[rows[from]]};
      const Index ends[] = {rows[to], columns[to], indptr[rows[to]]};
      for (int axis = 0; axis < kAxes; ++axis) {
        runs.starts[axis][i] = begins[axis];
        runs.offsets[axis][i + 1] = static_cast<uint64_t>(ends[axis]) - begins[axis];
      }
    }
    strays += __syncthreads_count(is_stray);
  }
  if (threadIdx.x == 0) totals->strays = strays;
  if (const int axis = threadIdx.x / kWarpSize; axis < kAxes) {
    const uint64_t total = Accumulate(runs.offsets[axis], count);
    if (Lane() == 0) runs.offsets[axis][0] = 0, totals->lengths[axis] = total;
  }
}

// `results` are the starts and offsets of each axis in turn. `messages` has a line for ids out of
// range, and one for each of the `capacities`.
void ChooseBlocks(Stream stream, Buffer ids, Buffer where, Buffer rows, Buffer columns,
                  Buffer indptr, Result workspace, ffi::RemainingRets results, Integers capacities,
                  std::string_view messages) {
  const int count = AsIndex<int>(ids.element_count());
  Require(where.element_type() == ffi::PRED && where.element_count() == ids.element_count() &&
              columns.element_type() == rows.element_type() &&
              indptr.element_type() == rows.element_type() && results.size() == 2 * kAxes &&
              capacities.size() == kAxes && workspace->size_bytes() >= sizeof(Totals),
          "the operands do not describe a choice of blocks");
  WithIndexType(rows, [&](auto index) {
    using Index = decltype(index);
    const auto result = [&](int i, size_t length) {
      const Buffer buffer = *results.get<Buffer>(i).value();
      Require(buffer.size_bytes() == length * sizeof(Index), "a result does not match the ids");
      return DataOf<Index>(buffer);
    };
    Runs<Index> runs;
    for (int axis = 0; axis < kAxes; ++axis) {
      runs.starts[axis] = result(2 * axis, count);
      runs.offsets[axis] = result(2 * axis + 1, count + size_t{1});
    }
    WithIndexType(ids, [&](auto id) {
      ChooseKernel<<<1, kThreads, 0, stream>>>(
          DataOf<decltype(id)>(ids), DataOf<bool>(where), count, Numbers<Index>(rows),
          Numbers<Index>(columns), Numbers<Index>(indptr), runs, DataOf<Totals>(*workspace));
    });
  });
  ThrowIfLaunchFailed();

  const Totals totals = *Fetch(stream, DataOf<Totals>(*workspace), 1);
  int64_t counts[1 + kAxes] = {static_cast<int64_t>(totals.strays)}, limits[1 + kAxes] = {0};
  std::copy_n(totals.lengths, kAxes, counts + 1);
  std::copy_n(capacities.begin(), kAxes, limits + 1);
  RequireWithinLimits(counts, {limits, 1 + kAxes}, messages);
}

NDSPARSE_HANDLER(choose_blocks, ChooseBlocks,
                 BindStream()
                     .Arg<Buffer>()
                     .Arg<Buffer>()
                     .Arg<Buffer>()
                     .Arg<Buffer>()
                     .Arg<Buffer>()
                     .Ret<Buffer>()
                     .RemainingRets()
                     .Attr<Integers>("capacities")
                     .Attr<std::string_view>("messages"));

}  // namespace
}  // namespace ndsparse::gpu
