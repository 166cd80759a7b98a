// The transposed product by atomic additions, for operands too narrow or small to repay a sort.
#include "gpu/spmm/coordinates.cuh"

namespace ndsparse::gpu::products {
namespace {

constexpr int kInFlight = 4;
constexpr int kCombineThreads = 256;

template <typename T>
struct Problem {
  Pattern pattern;
  Values values;
  Operand x;
  Sum<T>* sums;
  Sum<T> alpha;
  bool scales;
  int width;
  PathTiling tiling;
};

template <typename Real>
__device__ void AddAtomically(Real* target, Pack<Real, 1> terms) {
  atomicAdd(target, terms.at[0]);
}

template <typename Real>
__device__ void AddAtomically(Complex<Real>* target, Pack<Complex<Real>, 1> terms) {
  atomicAdd(&target->re, terms.at[0].re);
  atomicAdd(&target->im, terms.at[0].im);
}

__device__ void AddAtomically(float* target, Pack<float, 4> terms) {
#if __CUDA_ARCH__ >= 900
  atomicAdd(reinterpret_cast<float4*>(target), BitCast<float4>(terms));
#else
  for (int i = 0; i < 4; ++i) atomicAdd(target + i, terms.at[i]);
#endif
}

template <typename T, int kSize>
__global__ void ScatterKernel(const __grid_constant__ Problem<T> problem, StagedCoordinates staged,
                              GridOrigin origin) {
  const Pattern& pattern = problem.pattern;
  const int element = origin.element();
  const PathTile tile = staged.Fill(pattern, problem.tiling, element);

  const int64_t width = problem.width;
  const unsigned lanes = min(problem.width / kSize, blockDim.x), n_groups = blockDim.x / lanes;
  const unsigned group = threadIdx.x / lanes,
                 offset = (origin.slice() * lanes + threadIdx.x % lanes) * kSize;
  if (group >= n_groups || offset >= width) return;
  const T* values = Element<T>(problem.values, element) + tile.first_entry;
  const T* x = Element<T>(problem.x, element) + offset;
  Sum<T>* sums = problem.sums + width * element * pattern.n_columns + offset;

  for (int first = group; first < tile.n_entries; first += kInFlight * n_groups) {
    Bits<T> value[kInFlight];
    Bits<Pack<T, kSize>> fetched[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int entry = min(first + i * n_groups, tile.n_entries - 1);
      value[i] = LoadBits<1>(values + entry);
      fetched[i] = LoadBits<kSize>(x + staged.rows[entry] * width);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int entry = first + i * n_groups;
      if (entry >= tile.n_entries || staged.columns[entry] < 0) continue;
      Sum<T> factor = Widen<T, 1>(value[i]).at[0];
      if (problem.scales) factor = problem.alpha * factor;
      auto terms = Widen<T, kSize>(fetched[i]);
#pragma unroll
      for (int j = 0; j < kSize; ++j) terms.at[j] = factor * terms.at[j];
      AddAtomically(sums + staged.columns[entry] * width, terms);
    }
  }
}

// Writes `sums`, or zeros if there are none.
template <typename T>
__global__ void CombineKernel(Writer<T> writer, const Sum<T>* sums, int64_t count) {
  const int64_t step = int64_t{gridDim.x} * kCombineThreads;
#pragma unroll 4
  for (int64_t i = int64_t{blockIdx.x} * kCombineThreads + threadIdx.x; i < count; i += step) {
    writer.Write(writer.data() + i, Pack<Sum<T>, 1>{sums ? LoadOnce(sums + i) : Sum<T>{}});
  }
}

template <typename T>
void Combine(const Launch& launch, const Output& output, const Sum<T>* sums, int64_t count) {
  const int64_t blocks = CeilDiv(count, 4 * kCombineThreads);
  CombineKernel<<<blocks, kCombineThreads, 0, launch.stream>>>(Writer<T>(output), sums, count);
}

template <typename T, int kSize>
void Scatter(const Launch& launch, const Problem<T>& problem) {
  const int slices = CeilDiv(launch.width / kSize, launch.threads);
  const StagedCoordinates staged(launch.tiling.size);
  ForEachGrid(launch, launch.tiling.count, slices, [&](dim3 grid, GridOrigin origin) {
    ScatterKernel<T, kSize>
        <<<grid, launch.threads, staged.bytes(), launch.stream>>>(problem, staged, origin);
  });
}

template <typename T>
void Scatter(const Launch& launch, const Problem<T>& problem) {
  if constexpr (std::is_same_v<Sum<T>, float>) {
    if (RowsAreAligned<float>(launch.width, problem.x.data, problem.sums)) {
      return Scatter<T, 4>(launch, problem);
    }
  }
  Scatter<T, 1>(launch, problem);
}

}  // namespace

void MultiplyTransposed(const Launch& launch, const Pattern& pattern, const Values& values,
                        const Operand& x, const Output& output, void* sums) {
  const int64_t count = int64_t{launch.batch} * pattern.n_columns * launch.width;
  WithValueType(launch.type, [&](auto value) {
    using T = decltype(value);
    constexpr bool kInPlace = std::is_same_v<T, Sum<T>>;
    auto* target = static_cast<Sum<T>*>(kInPlace ? output.data : sums);
    if (!kInPlace || output.beta == 0.0) {
      cudaMemsetAsync(target, 0, count * sizeof(Sum<T>), launch.stream);
    } else if (output.beta != 1.0) {
      Combine<T>(launch, {output.data, 1.0, output.beta}, nullptr, count);
    }
    Scatter<T>(launch, {pattern, values, x, target, Writer<T>::Convert(output.alpha),
                        kInPlace && output.alpha != 1.0, launch.width, launch.tiling});
    if (!kInPlace) Combine<T>(launch, output, target, count);
  });
}

}  // namespace ndsparse::gpu::products
