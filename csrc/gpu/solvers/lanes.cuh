// Sums over neighbouring lanes, for real and complex numbers alike.
#pragma once

#include <cuda/std/complex>

#include "gpu/runtime/device.cuh"

namespace ndsparse::gpu::solvers {

// The whole warp calls; `lanes` is a power of two.
template <typename T>
__device__ T SumOverLanes(T value, int lanes) {
  for (int mask = 1; mask < lanes; mask *= 2) value += __shfl_xor_sync(kWholeWarp, value, mask);
  return value;
}

template <typename Real>
__device__ cuda::std::complex<Real> SumOverLanes(cuda::std::complex<Real> value, int lanes) {
  return {SumOverLanes(value.real(), lanes), SumOverLanes(value.imag(), lanes)};
}

}  // namespace ndsparse::gpu::solvers
