// Loading and storing one or four values of a block at a time.
#pragma once

#include "gpu/spmm/values.cuh"

namespace ndsparse::gpu::blocks {

using products::LoadBits;
using products::Pack;
using products::RowAt;
using products::Sum;
using products::Widen;

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kTermsInFlight = 4;

// Along which axis a lane loads four values at once, if any.
enum class Quads { kNone, kAlongWidth, kAlongDepth };

constexpr int CellsPerThread(Quads quads) { return quads == Quads::kAlongWidth ? 4 : 1; }

template <typename T, int kSize>
__device__ Pack<Sum<T>, kSize> LoadPack(const T* address) {
  if constexpr (kSize == 1) {
    return {{static_cast<Sum<T>>(__ldg(address))}};
  } else {
    return Widen<T, kSize>(LoadBits<kSize>(address));
  }
}

template <typename T, int kSize>
__device__ void StorePack(T* address, const Pack<Sum<T>, kSize>& sums) {
  Pack<T, kSize> rounded;
#pragma unroll
  for (int i = 0; i < kSize; ++i) rounded.at[i] = static_cast<T>(sums.at[i]);
  *reinterpret_cast<Pack<T, kSize>*>(address) = rounded;
}

}  // namespace ndsparse::gpu::blocks
