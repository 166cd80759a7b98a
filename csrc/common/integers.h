// Integer arithmetic for host and device code. Free of the XLA headers, which nvcc reads slowly.
#pragma once

#include <cstdint>
#include <type_traits>

#if defined(__CUDACC__) || defined(__HIPCC__)
#define NDSPARSE_HOST_DEVICE __host__ __device__
#else
#define NDSPARSE_HOST_DEVICE
#endif

namespace ndsparse {

// In 64 bits whatever the arguments' types, unless the caller names a narrower `Integer`.
template <typename Integer = int64_t>
NDSPARSE_HOST_DEVICE Integer CeilDiv(std::decay_t<Integer> count, std::decay_t<Integer> step) {
  return (count + step - 1) / step;
}

// The number of bits that hold every value below `count`.
inline int BitsFor(int64_t count) {
  return count <= 1 ? 0 : 64 - __builtin_clzll(static_cast<uint64_t>(count - 1));
}

NDSPARSE_HOST_DEVICE inline uint64_t LowBits(int bits) { return (uint64_t{1} << bits) - 1; }

}  // namespace ndsparse
