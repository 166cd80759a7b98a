// Triangular solves. A system is one matrix with one right-hand side.
#include <cuda/atomic>

#include "common/binding.h"
#include "common/solvers.h"
#include "gpu/runtime/api.h"
#include "gpu/solvers/lanes.cuh"

namespace ndsparse::gpu::solvers {
namespace {

using Buffer = ffi::AnyBuffer;
using Flag = cuda::atomic_ref<int, cuda::thread_scope_device>;

constexpr int kWarps = 8;
// With so many systems, or so few rows, a warp for each system wastes little.
constexpr int kManySystems = 1024, kFewRows = 256;
// What a block gets without asking.
constexpr size_t kSharedBytes = 48 * 1024;

template <typename T>
struct Systems {
  SquareMatrices matrices;
  PerElement<const T> values, sides;
  PerElement<T> solutions;
  int64_t width, count;
  bool lower, unit;
};

// Rows and columns go by their step: their number in the order of substitution.
constexpr unsigned kNoStep = ~0u;

template <typename T>
struct Entry {
  unsigned step;
  T value;
};

template <typename T>
struct Row {
  unsigned step;
  int begin, length;
  T side;
};

template <typename T>
struct System {
  __device__ System(const Systems<T>& all, int64_t number)
      : all(all),
        matrix(all.matrices[number / all.width]),
        data(all.values[number / all.width]),
        b(all.sides[number / all.width] + number % all.width),
        x(all.solutions[number / all.width] + number % all.width) {}

  // From a step to its row or column, and back.
  __device__ unsigned Mirror(unsigned i) const { return all.lower ? i : matrix.size - 1 - i; }
  __device__ T& Unknown(unsigned step) const { return x[Mirror(step) * all.width]; }

  __device__ Row<T> LoadRow(unsigned step) const {
    const int number = Mirror(step), begin = matrix.Start(number);
    return {step, begin, matrix.Start(number + 1) - begin, b[number * all.width]};
  }

  // Entries come in the order in which their unknowns are solved.
  __device__ Entry<T> LoadEntry(const Row<T>& row, int64_t i) const {
    if (i >= row.length) return {kNoStep, T{}};
    const int at = row.begin + (all.lower ? i : row.length - 1 - i);
    return {Mirror(__ldg(matrix.columns + at)), data[at]};
  }

  // `last` is the diagonal, if the row has one.
  __device__ T Solution(const Row<T>& row, T sum, const Entry<T>& last) const {
    return all.unit ? row.side - sum
                    : (row.side - sum) / (last.step == row.step ? last.value : T{});
  }

  const Systems<T>& all;
  SquareRows matrix;
  const T *data, *b;
  T* x;
};

// A warp takes a system in runs of 32 rows, one for each lane, so independent rows finish together.
// With `kIsSmall` the unknowns are read back from shared memory.
template <typename T, bool kIsSmall>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    SolveInTurn(const __grid_constant__ Systems<T> all) {
  constexpr int kInFlight = sizeof(T) == 4 ? 8 : 4;
  extern __shared__ uint4 memory[];
  const unsigned size = all.matrices.size, warp = threadIdx.x / kWarpSize;
  const int64_t number = int64_t{blockIdx.x} * kWarps + warp;
  if (number >= all.count) return;
  const System<T> system(all, number);
  const auto unknown = [&](unsigned step) -> T& {
    return kIsSmall ? reinterpret_cast<T*>(memory)[warp * size + step] : system.Unknown(step);
  };
  for (unsigned first = 0; first < size; first += kWarpSize) {
    bool is_open = first + Lane() < size;
    const Row<T> row = is_open ? system.LoadRow(first + Lane()) : Row<T>{};
    T sum = {};
    int64_t used = 0;
    // The unknowns of earlier runs.
    for (bool has_more = true; has_more;) {
      Entry<T> entries[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) entries[i] = system.LoadEntry(row, used + i);
#pragma unroll
      for (const Entry<T>& entry : entries) {
        has_more &= entry.step < first;
        if (has_more) sum += entry.value * unknown(entry.step), ++used;
      }
    }
    // Those of this run, as they appear. The first open row never waits, whatever the indices.
    Entry<T> next = system.LoadEntry(row, used), after = system.LoadEntry(row, used + 1);
    for (unsigned open; (open = __ballot_sync(kWholeWarp, is_open)); __syncwarp()) {
      const bool is_needed = is_open && next.step < row.step;
      if (is_needed && (next.step < first || !(open >> (next.step - first) & 1))) {
        sum += next.value * unknown(next.step);
        next = after, after = system.LoadEntry(row, ++used + 1);
      }
      if (is_open && next.step >= row.step) {
        unknown(row.step) = system.Solution(row, sum, next);
        is_open = false;
      }
    }
  }
  for (unsigned step = Lane(); kIsSmall && step < size; step += kWarpSize) {
    system.Unknown(step) = unknown(step);
  }
}

// A warp takes one row. Blocks draw rows in the order of substitution as they start. A row waits
// only for earlier ones, which are running or done, so no indices can cause a deadlock. The last
// flag is the counter.
template <typename T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    SolveWhenReady(const __grid_constant__ Systems<T> all, int* flags) {
  const int size = all.matrices.size;
  __shared__ int ticket;
  if (threadIdx.x == 0) ticket = atomicAdd(flags + all.count * size, 1);
  __syncthreads();
  const int64_t task = int64_t{ticket} * kWarps + threadIdx.x / kWarpSize;
  const int64_t number = task % all.count, step = task / all.count;
  if (step >= size) return;
  const System<T> system(all, number);
  const Row<T> row = system.LoadRow(step);
  int* is_solved = flags + number * size;
  T sum = {};
  Entry<T> entry;
  for (int64_t i = Lane(); (entry = system.LoadEntry(row, i)).step < row.step; i += kWarpSize) {
    while (!Flag(is_solved[entry.step]).load(cuda::memory_order_acquire)) __nanosleep(32);
    sum += entry.value * system.Unknown(entry.step);
  }
  const unsigned holders = __ballot_sync(kWholeWarp, entry.step == row.step);
  sum = SumOverLanes(sum, kWarpSize);
  if (Lane() != max(__ffs(holders) - 1, 0)) return;
  system.Unknown(step) = system.Solution(row, sum, entry);
  Flag(is_solved[step]).store(1, cuda::memory_order_release);
}

// data: (*batch, nse). b, x: (*batch, size, width). flags: one for each unknown, and one more.
void SolveTriangular(Stream stream, Buffer data, Buffer indices, Buffer indptr, Buffer b,
                     ffi::Result<Buffer> x, ffi::Result<Buffer> flags, int64_t n_batch, bool lower,
                     bool unit) {
  const SquareMatrices matrices(indices, indptr, *x, n_batch);
  const int64_t width = TrailingDim(*x, 1), count = BatchSize(*x, n_batch) * width;
  Require(flags->size_bytes() == (x->element_count() + 1) * sizeof(int), "too few flags");
  WithInexactType<cuda::std::complex>(*x, [&](auto zero) {
    using T = decltype(zero);
    const Systems<T> all{matrices,
                         {data, *x, n_batch, {matrices.nse}},
                         {b, *x, n_batch, {matrices.size, width}},
                         {*x, *x, n_batch, {matrices.size, width}},
                         width,
                         count,
                         lower,
                         unit};
    const bool in_turn = count >= kManySystems || matrices.size <= kFewRows;
    const unsigned blocks =
        AsIndex<int32_t>(CeilDiv(count * (in_turn ? 1 : matrices.size), kWarps));
    const size_t bytes = kWarps * sizeof(T) * matrices.size;
    if (in_turn && bytes <= kSharedBytes) {
      SolveInTurn<T, true><<<blocks, kWarps * kWarpSize, bytes, stream>>>(all);
    } else if (in_turn) {
      SolveInTurn<T, false><<<blocks, kWarps * kWarpSize, 0, stream>>>(all);
    } else {
      ThrowIfFailed(cudaMemsetAsync(flags->untyped_data(), 0, flags->size_bytes(), stream));
      SolveWhenReady<<<blocks, kWarps * kWarpSize, 0, stream>>>(all, DataOf<int>(*flags));
    }
  });
  ThrowIfLaunchFailed();
}

NDSPARSE_HANDLER(solve_triangular, SolveTriangular,
                 (WithBuffers<4, 2>(BindStream()).Attr<bool>("lower").Attr<bool>("unit")),
                 kGraphCompatible);

}  // namespace
}  // namespace ndsparse::gpu::solvers
