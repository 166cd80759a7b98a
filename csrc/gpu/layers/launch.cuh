// Launching one thread for each item of a flat range.
#pragma once

#include "common/layers.h"
#include "gpu/runtime/floats.cuh"
#include "gpu/structure/tiles.cuh"

namespace ndsparse::gpu {

using Buffer = ffi::AnyBuffer;

constexpr int kLayerWarps = 4, kLayerThreads = kLayerWarps * kWarpSize;

__device__ inline int64_t ThreadNumber() {
  return int64_t{blockIdx.x} * kLayerThreads + threadIdx.x;
}

// Takes the next digit off a number in mixed radix.
__device__ inline int64_t TakeDigit(int64_t& number, int64_t radix) {
  const int64_t digit = number % radix;
  number /= radix;
  return digit;
}

template <typename... Parameters, typename... Arguments>
void Launch(Stream stream, dim3 grid, void (*kernel)(Parameters...),
            const Arguments&... arguments) {
  kernel<<<grid, kLayerThreads, 0, stream>>>(arguments...);
  ThrowIfLaunchFailed();
}

template <typename... Parameters, typename... Arguments>
void Launch(Stream stream, int64_t threads, void (*kernel)(Parameters...),
            const Arguments&... arguments) {
  const int64_t blocks = CeilDiv(threads, kLayerThreads);
  Require(blocks <= std::numeric_limits<int>::max(), "too much work for one GPU kernel");
  Launch(stream, dim3(blocks), kernel, arguments...);
}

}  // namespace ndsparse::gpu
