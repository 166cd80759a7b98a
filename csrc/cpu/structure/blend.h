// Choosing between two values without a branch.
#pragma once

#include <cstdint>
#include <type_traits>

namespace ndsparse::cpu {

// `condition ? a : b` in vector registers. Compilers would branch, which is slow on erratic data.
template <typename T>
T Blend(bool condition, T a, T b) {
  using Bits = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  typedef T Values __attribute__((vector_size(16)));
  typedef Bits Mask __attribute__((vector_size(16)));
  const Mask mask = {-Bits{condition}};
  return Values((Mask(Values{a}) & mask) | (Mask(Values{b}) & ~mask))[0];
}

}  // namespace ndsparse::cpu
