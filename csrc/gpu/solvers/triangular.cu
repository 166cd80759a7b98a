// Triangular solves. A system is one matrix with one right-hand side, and a warp takes one row.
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

template <typename T>
struct Systems {
  SquareMatrices matrices;
  PerElement<const T> values, sides;
  PerElement<T> solutions;
  int64_t width, count;
  bool lower, unit;
};

template <typename T>
struct System {
  __device__ System(const Systems<T>& all, int64_t number)
      : matrix(all.matrices[number / all.width]),
        data(all.values[number / all.width]),
        b(all.sides[number / all.width] + number % all.width),
        x(all.solutions[number / all.width] + number % all.width) {}

  // Calls await(column) before it reads that unknown. Those come nearer the diagonal, and so are
  // solved later, as the lanes go on.
  template <typename Await>
  __device__ void SolveRow(const Systems<T>& all, int row, Await await) const {
    const int begin = matrix.Start(row), length = matrix.Start(row + 1) - begin;
    const T side = b[row * all.width];
    T sum = {}, diagonal = {};
    for (int64_t i = Lane(); i < length; i += kWarpSize) {
      const int at = begin + (all.lower ? i : length - 1 - i), column = __ldg(matrix.columns + at);
      const T value = data[at];
      if (column == row) diagonal = value;
      if (all.lower ? column >= row : column <= row) break;
      if (!IsBelow(column, matrix.size)) continue;
      await(column);
      sum += value * x[column * all.width];
    }
    sum = side - SumOverLanes(sum, kWarpSize);
    if (!all.unit) sum /= SumOverLanes(diagonal, kWarpSize);
    if (Lane() == 0) x[row * all.width] = sum;
  }

  SquareRows matrix;
  const T *data, *b;
  T* x;
};

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    SolveInTurn(const __grid_constant__ Systems<T> all) {
  const int64_t number = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  if (number >= all.count) return;
  const System<T> system(all, number);
  for (int step = 0, size = all.matrices.size; step < size; ++step) {
    system.SolveRow(all, all.lower ? step : size - 1 - step, [](int) {});
    __syncwarp();
  }
}

// Blocks draw rows in the order of substitution as they start. A row waits only for earlier ones,
// which are running or done, so no indices can cause a deadlock. The last flag is the counter.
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
  const int row = all.lower ? step : size - 1 - step;
  int* is_solved = flags + number * size;
  System<T>(all, number).SolveRow(all, row, [&](int column) {
    while (!Flag(is_solved[column]).load(cuda::memory_order_acquire)) __nanosleep(32);
  });
  if (Lane() == 0) Flag(is_solved[row]).store(1, cuda::memory_order_release);
}

// data: (*batch, nse). b, x: (*batch, size, width). flags: one for each unknown, and one more.
void SolveTriangular(Stream stream, Buffer data, Buffer indices, Buffer indptr, Buffer b,
                     ffi::Result<Buffer> x, ffi::Result<Buffer> flags, int64_t n_batch, bool lower,
                     bool unit) {
  const SquareMatrices matrices(indices, indptr, *x, n_batch);
  const int64_t width = TrailingDim(*x, 1), count = BatchSize(*x, n_batch) * width;
  Require(flags->size_bytes() == (x->element_count() + 1) * sizeof(int), "too few flags");
  WithInexactType<cuda::std::complex>(*x, [&](auto zero) {
    const Systems<decltype(zero)> all{matrices,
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
    if (in_turn) {
      SolveInTurn<<<blocks, kWarps * kWarpSize, 0, stream>>>(all);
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
