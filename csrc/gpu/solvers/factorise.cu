// LU factorisation on a known pattern. Each entry of the factors is its entry of the matrix less
// one dot product of earlier ones, so the entries of one stage are independent and need no atomics.
#include <cooperative_groups.h>

#include "common/binding.h"
#include "common/solvers.h"
#include "gpu/runtime/api.h"
#include "gpu/solvers/lanes.cuh"

namespace ndsparse::gpu::solvers {
namespace {

using Buffer = ffi::AnyBuffer;

constexpr int kThreads = 256;
// So many matrices on one pattern share a wide block, and with it their searches.
constexpr int kSideBySide = 16, kWideThreads = 1024, kGroups = kWideThreads / kSideBySide;

template <typename T>
struct Job {
  SquareMatrices matrices;
  // Each entry's position and row, stage by stage; and where each stage starts.
  PerElement<const int32_t> schedule, starts;
  T* factors;
  int64_t elements;
  int stages;
  // At least 2^fewest_lane_bits lanes share an entry.
  int fewest_lane_bits;
};

// One entry of the schedule. It does not exist past the end of its stage, or if it is corrupt.
struct Task {
  __device__ Task(const SquareRows& matrix, const int32_t* schedule, int64_t number, int end)
      : position(number < end ? schedule[2 * number] : -1),
        row(number < end ? schedule[2 * number + 1] : -1),
        column(IsBelow(position, matrix.nse) ? matrix.columns[position] : -1),
        exists(IsBelow(row, matrix.size) && IsBelow(column, matrix.size)),
        row_begin(exists ? matrix.Start(row) : 0),
        row_end(exists ? matrix.Start(row + 1) : 0) {}

  int position, row, column;
  bool exists;
  int row_begin, row_end;
};

// The threads of `team` factorise one matrix. Several lanes share an entry's terms.
template <typename T, typename Team>
__device__ void FactoriseOne(const Job<T>& job, int64_t element, Team team) {
  const SquareRows matrix = job.matrices[element];
  const int32_t *schedule = job.schedule[element], *starts = job.starts[element];
  T* data = job.factors + element * matrix.nse;
  const int threads = team.size();
  for (int stage = 0; stage < job.stages; ++stage) {
    const int begin = max(starts[stage], 0), end = min(starts[stage + 1], matrix.nse);
    // Late stages have few entries, in long rows, so idle threads join them.
    int bits = job.fewest_lane_bits;
    while (1 << bits < kWarpSize && (int64_t{end} - begin) * (2 << bits) <= threads) ++bits;
    const int lanes = 1 << bits, lane = Lane() & (lanes - 1), in_warp = Lane() >> bits;
    const int group = team.thread_rank() >> bits, groups = threads >> bits;
    for (int64_t number = int64_t{begin} + group; number - in_warp < end; number += groups) {
      const Task task(matrix, schedule, number, end);
      T sum = {};
      for (int64_t left = int64_t{task.row_begin} + lane; left < task.row_end; left += lanes) {
        if (!IsBelow(matrix.columns[left], min(task.row, task.column))) break;
        const int above = matrix.Find(matrix.columns[left], task.column);
        if (above >= 0) sum += data[left] * data[above];
      }
      const bool is_in_l = task.exists && task.column < task.row;
      const int pivot = is_in_l ? matrix.Find(task.column, task.column) : -1;
      sum = SumOverLanes(sum, lanes);
      if (!task.exists || lane != 0) continue;
      const T rest = data[task.position] - sum;
      data[task.position] = is_in_l ? rest / (pivot >= 0 ? data[pivot] : T{}) : rest;
    }
    team.sync();
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) FactoriseByBlocks(const __grid_constant__ Job<T> job) {
  FactoriseOne(job, blockIdx.x, cooperative_groups::this_thread_block());
}

template <typename T>
__global__ void __launch_bounds__(kThreads) FactoriseByGrid(const __grid_constant__ Job<T> job) {
  for (int64_t element = 0; element < job.elements; ++element) {
    FactoriseOne(job, element, cooperative_groups::this_grid());
  }
}

// Half a warp finishes one entry of all the matrices. Each lane searches for one term, and then
// adds all the terms in its own matrix, whose values are `own[position * kSideBySide]`.
template <typename T>
__device__ void FinishSideBySide(const SquareRows& matrix, const Task& task, T* own) {
  constexpr int kInFlight = 32 / sizeof(T);
  const auto at = [&](unsigned position) -> T& { return own[uint64_t{position} * kSideBySide]; };
  const int lane = Lane() % kSideBySide, last_pivot = min(task.row - 1, task.column);
  T rest = task.exists ? at(task.position) : T{};
  int pivot = -1;
  bool has_more = true;
  for (unsigned first = task.row_begin; __any_sync(kWholeWarp, has_more); first += kSideBySide) {
    const int middle = has_more && first + lane < task.row_end ? matrix.columns[first + lane] : -1;
    const bool is_searched = middle >= 0 && middle <= last_pivot;
    int above = is_searched ? matrix.Find(middle, task.column) : -1;
    // An entry of L comes last among its own terms, and there the search finds its pivot.
    if (middle == task.column) pivot = max(pivot, above), above = -1;
    has_more =
        __shfl_sync(kWholeWarp, is_searched && middle < last_pivot, kSideBySide - 1, kSideBySide);
    const unsigned votes = __ballot_sync(kWholeWarp, above >= 0);
    const unsigned in_either_half = votes | votes >> kSideBySide;
#pragma unroll
    for (int skipped = 0; skipped < kSideBySide; skipped += kInFlight) {
      if (!(in_either_half >> skipped & ((1 << kInFlight) - 1))) continue;
      const T* lefts = &at(first) + skipped * kSideBySide;
      T in_l[kInFlight] = {}, in_u[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int found = __shfl_sync(kWholeWarp, above, skipped + i, kSideBySide);
        if (found >= 0) in_l[i] = lefts[i * kSideBySide], in_u[i] = at(found);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) rest -= in_l[i] * in_u[i];
    }
  }
  for (int mask = 1; mask < kSideBySide; mask *= 2) {
    pivot = max(pivot, __shfl_xor_sync(kWholeWarp, pivot, mask));
  }
  if (!task.exists) return;
  at(task.position) = task.column < task.row ? rest / (pivot >= 0 ? at(pivot) : T{}) : rest;
}

// Copies every kGroups-th value from `first` on, with several loads in flight.
template <typename T>
__device__ void CopyStrided(const T* from, int from_stride, T* to, int to_stride, int64_t first,
                            int count) {
  constexpr int kInFlight = 32 / sizeof(T);
  for (; first < count; first += kInFlight * kGroups) {
    T values[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kGroups < count) values[i] = from[(first + i * kGroups) * from_stride];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kGroups < count) to[(first + i * kGroups) * to_stride] = values[i];
    }
  }
}

// For matrices on one pattern. A block interleaves its matrices' values in its part of `workspace`.
template <typename T>
__global__ void __launch_bounds__(kWideThreads)
    FactoriseSideBySide(const __grid_constant__ Job<T> job, T* workspace) {
  const SquareRows matrix = job.matrices[0];
  const int32_t *schedule = job.schedule[0], *starts = job.starts[0];
  const int lane = threadIdx.x % kSideBySide, group = threadIdx.x / kSideBySide;
  T* values = workspace + int64_t{blockIdx.x} * kSideBySide * matrix.nse;
  for (int64_t first = int64_t{blockIdx.x} * kSideBySide; first < job.elements;
       first += gridDim.x * kSideBySide) {
    // Spare lanes repeat the last matrix.
    const T* given = job.factors + std::min(first + lane, job.elements - 1) * matrix.nse;
    CopyStrided(given, 1, values + lane, kSideBySide, group, matrix.nse);
    __syncthreads();
    for (int stage = 0; stage < job.stages; ++stage) {
      const int begin = max(starts[stage], 0), end = min(starts[stage + 1], matrix.nse);
      for (int64_t number = int64_t{begin} + group; number - Lane() / kSideBySide < end;
           number += kGroups) {
        FinishSideBySide(matrix, Task(matrix, schedule, number, end), values + lane);
      }
      __syncthreads();
    }
    // Now neighbouring threads write neighbouring values of one matrix.
    const int k = threadIdx.x / kGroups;
    if (first + k < job.elements) {
      T* factors = job.factors + (first + k) * matrix.nse;
      CopyStrided(values + k, kSideBySide, factors, 1, threadIdx.x % kGroups, matrix.nse);
    }
    __syncthreads();
  }
}

// data, factors: (*batch, nse). schedule: (*batch, nse, 2). starts: (*batch, stages + 1).
void Factorise(Stream stream, ffi::ScratchAllocator scratch, Buffer data, Buffer indices,
               Buffer indptr, Buffer schedule, Buffer starts, ffi::Result<Buffer> factors,
               int64_t n_batch) {
  const SquareMatrices matrices(indices, indptr, *factors, n_batch);
  const int64_t elements = BatchSize(*factors, n_batch), stages = TrailingDim(starts, 1) - 1;
  Require(data.untyped_data() == factors->untyped_data() && TrailingDim(data, 1) == matrices.nse,
          "the factors must take the place of the values");
  const int lane_bits =
      BitsFor(std::clamp<int64_t>(matrices.nse / std::max(matrices.size, 1) / 4, 1, kWarpSize));
  const int64_t processors = DeviceAttribute(cudaDevAttrMultiProcessorCount);
  bool is_shared = true;
  for (const Buffer* buffer : {&indices, &indptr, &schedule, &starts}) {
    is_shared &= BatchSize(*buffer, n_batch) == 1;
  }
  WithInexactType<cuda::std::complex>(*factors, [&](auto zero) {
    using T = decltype(zero);
    Job<T> job{matrices,
               {schedule, *factors, n_batch, {matrices.nse, 2}},
               {starts, *factors, n_batch, {stages + 1}},
               DataOf<T>(*factors),
               elements,
               AsIndex<int32_t>(stages),
               lane_bits};
    // The whole grid takes each matrix in turn if a stage has work for more blocks than that idles.
    const int64_t busy_blocks =
        (int64_t{matrices.nse} << lane_bits) / (std::max<int64_t>(stages, 1) * kThreads);
    if (std::min(busy_blocks, processors) > 4 * elements) {
      int per_processor = 0;
      ThrowIfFailed(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_processor,
                                                                  FactoriseByGrid<T>, kThreads, 0));
      void* arguments[] = {&job};
      const unsigned blocks = std::min(busy_blocks, processors * std::min(per_processor, 4));
      return ThrowIfFailed(
          cudaLaunchCooperativeKernel(FactoriseByGrid<T>, blocks, kThreads, arguments, 0, stream));
    }
    if (is_shared && elements > processors) {
      const unsigned blocks = std::min(CeilDiv(elements, kSideBySide), processors);
      FactoriseSideBySide<<<blocks, kWideThreads, 0, stream>>>(
          job, Workspace<T>(scratch, int64_t{blocks} * kSideBySide * matrices.nse));
    } else {
      FactoriseByBlocks<<<AsIndex<int32_t>(elements), kThreads, 0, stream>>>(job);
    }
  });
  ThrowIfLaunchFailed();
}

NDSPARSE_HANDLER(factorise, Factorise, (WithBuffers<5, 1>(BindStreamAndScratch())));

}  // namespace
}  // namespace ndsparse::gpu::solvers
