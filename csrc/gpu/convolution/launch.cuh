// What the convolution kernels share: numbering their blocks, and 16-byte vectors of channels.
#pragma once

#include "common/convolution.h"
#include "gpu/runtime/api.h"
#include "gpu/runtime/device.cuh"
#include "gpu/spmm/values.cuh"

namespace ndsparse::gpu::convolution {

using products::BitCast;
using products::kPerVector;
using products::Pack;
using products::RowAt;

// Takes the next digit off a number in mixed radix.
__device__ inline unsigned TakeDigit(unsigned& number, unsigned radix) {
  const unsigned digit = number % radix;
  number /= radix;
  return digit;
}

__device__ inline int Warp() { return threadIdx.x / kWarpSize; }

template <typename T>
__device__ uint4 LoadVector(const T* address) {
  return __ldg(reinterpret_cast<const uint4*>(address));
}

template <typename T, int kSize>
__device__ void StoreRounded(T* address, const Pack<float, kSize>& sums) {
  Pack<T, kSize> rounded;
#pragma unroll
  for (int i = 0; i < kSize; ++i) rounded.at[i] = static_cast<T>(sums.at[i]);
  *reinterpret_cast<Pack<T, kSize>*>(address) = rounded;
}

template <typename T>
void RequireWholeVectors(const Neighbours<T>& job) {
  Require(job.channels % kPerVector<T> == 0 && job.out_channels % kPerVector<T> == 0,
          "the channels must fill whole vectors");
  AsIndex<int32_t>(std::max(job.channels, job.out_channels) * sizeof(T));
}

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
};

// A kernel that asks for `shared_bytes` may have no static shared memory.
template <typename... Parameters, typename... Arguments>
void Launch(Stream stream, Grid grid, void (*kernel)(Parameters...),
            const Arguments&... arguments) {
  Require(grid.blocks <= std::numeric_limits<int>::max(), "too much work for one GPU kernel");
  if (grid.shared_bytes > 0) {
    // Always the same limit, since another thread may be about to launch this kernel.
    ThrowIfFailed(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                       MostSharedBytes()));
  }
  kernel<<<grid.blocks, grid.threads, grid.shared_bytes, stream>>>(arguments...);
  ThrowIfLaunchFailed();
}

}  // namespace ndsparse::gpu::convolution
