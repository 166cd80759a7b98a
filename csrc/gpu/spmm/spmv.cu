// Sparse times vector. A block puts the products of its tile's entries in shared memory, reading
// the matrix in order, and then sums each row there with as many lanes as the tile can spare.
#include "gpu/spmm/carry.cuh"

namespace ndsparse::gpu::products {
namespace {

// Skipping every 33rd slot keeps rows of 8, 16 or 32 entries out of each other's banks.
__host__ __device__ constexpr unsigned Slot(unsigned entry) { return entry + entry / 32; }

template <typename Term>
__device__ Term SumTerms(const Term* terms, int begin, int end, int step) {
  Term sum = {};
#pragma unroll 1
  for (int entry = begin; entry < end; entry += 4 * step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (entry + i * step < end) sum += terms[Slot(entry + i * step)];
    }
  }
  return sum;
}

// So little happens to each entry that every stride had better be a constant.
template <int kThreads, int kPerThread, int kColumnStride, typename T, typename Index>
__device__ void StageTerms(const Product<T>& product, const Reader<Index>& reader, int element,
                           const PathTile& tile, Sum<T>* terms, short* ends) {
  const int64_t first = tile.first_entry + threadIdx.x;
  const Index* column = reader.ColumnAddress(first);
  const T* value = Element<T>(product.values, element) + first;
  const T* x = Element<T>(product.x, element);
  const int n_left = tile.n_entries - threadIdx.x;

  Index columns[kPerThread];
  T values[kPerThread] = {};
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    columns[i] = -1;
    if (i * kThreads < n_left) {
      columns[i] = LoadOnce(column + i * kThreads * kColumnStride);
      values[i] = LoadOnce(value + i * kThreads);
    }
  }
  reader.template StageRowEnds<kColumnStride == 1>(tile, ends);
  Bits<T> fetched[kPerThread] = {};
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    if (reader.IsColumn(columns[i])) {
      fetched[i] = LoadBits<1>(x + static_cast<unsigned>(columns[i]));
    } else {
      values[i] = T{};
    }
  }
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    terms[Slot(threadIdx.x) + Slot(i * kThreads)] =
        static_cast<Sum<T>>(values[i]) * Widen<T, 1>(fetched[i]).at[0];
  }
  __syncthreads();
}

// As few as hold the loads in flight without spilling.
template <typename T, typename Index, int kColumnStride>
constexpr int kRegisters = (sizeof(T) == 8 ? 40 : 56) + (sizeof(Index) == 8 ? 16 : 0) +
                           (kColumnStride == 1 ? 0
                            : sizeof(T) == 8   ? 16
                                               : 8);

template <typename T, typename Index, int kColumnStride, int kThreads, int kPerThread>
__global__ void __maxnreg__((kRegisters<T, Index, kColumnStride>))
    VectorKernel(const __grid_constant__ Product<T> product, GridOrigin origin) {
  __shared__ Sum<T> terms[Slot(kThreads * kPerThread)];
  __shared__ short ends[kThreads * kPerThread + 1];
  const int element = origin.element();
  const Reader<Index> reader(product.pattern, element);
  const PathTile tile = FindTile(product.pattern, product.tiling, reader, element);
  if (tile.first_row == product.pattern.n_rows) return;
  StageTerms<kThreads, kPerThread, kColumnStride>(product, reader, element, tile, terms, ends);

  const int lane_bits = Clamp(__clz(tile.n_rows) - __clz(kThreads) - 1, 0, 5);
  const int lanes = 1 << lane_bits, lane = threadIdx.x & (lanes - 1), in_warp = threadIdx.x % 32;
  T* y = product.ResultRow(element, tile.first_row);
#pragma unroll 1
  for (int first = threadIdx.x - in_warp; first >> lane_bits <= tile.n_rows; first += kThreads) {
    const int row = (first + in_warp) >> lane_bits;
    const bool exists = row <= tile.n_rows;
    const int begin = exists && row ? ends[row - 1] : 0, end = exists ? ends[row] : 0;
    const bool is_long = end - begin > 32 * lanes;
    Pack<Sum<T>, 1> sum = {
        SumOverLanes(SumTerms(terms, begin + lane, is_long ? 0 : end, lanes), lanes)};
    // The whole warp takes the long rows in turn.
    for (unsigned left = __ballot_sync(kWholeWarp, is_long && lane == 0); left; left &= left - 1) {
      const int owner = __ffs(left) - 1;
      const Sum<T> part = SumTerms(terms, __shfl_sync(kWholeWarp, begin, owner) + in_warp,
                                   __shfl_sync(kWholeWarp, end, owner), 32);
      const Sum<T> whole = SumOverLanes(part, 32);
      if (in_warp == owner) sum = {whole};
    }
    if (!exists || lane != 0) continue;
    if (product.Spans(tile, row)) {
      *product.Part(element, tile, row) = sum.at[0];
    } else {
      product.writer.Write(y + row, sum);
    }
  }
}

template <typename T, typename Index>
void Run(const Launch& launch, const Product<T>& product) {
  constexpr int kThreads = sizeof(T) <= 4 ? 128 : 256, kPerThread = sizeof(T) <= 4 ? 12 : 4;
  Require(launch.tiling.size <= kPerThread * kThreads, "the tile is too large for its block");
  const auto kernel = product.pattern.is_csr ? VectorKernel<T, Index, 1, kThreads, kPerThread>
                                             : VectorKernel<T, Index, 2, kThreads, kPerThread>;
  ForEachGrid(launch, launch.tiling.count, 1, [&](dim3 grid, GridOrigin origin) {
    kernel<<<grid, kThreads, 0, launch.stream>>>(product, origin);
  });
}

}  // namespace

void MultiplyVector(const Launch& launch, const Pattern& pattern, const Values& values,
                    const Operand& x, const Output& output, void* carries) {
  WithValueType(launch.type, [&](auto value) {
    using T = decltype(value);
    const Product<T> product(launch, pattern, values, x, output, carries);
    pattern.is_int64 ? Run<T, int64_t>(launch, product) : Run<T, int32_t>(launch, product);
  });
  FinishRows(launch, pattern, output, carries);
}

}  // namespace ndsparse::gpu::products
