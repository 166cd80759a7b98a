// Choosing between two values without a branch.
#pragma once

#include <cstdint>
#include <type_traits>

namespace ndsparse::cpu {

// `condition ? a : b`, by masking bits. Compilers would branch, which is slow on erratic data.
template <typename T>
T Blend(bool condition, T a, T b) {
  if constexpr (std::is_pointer_v<T>) {
    return reinterpret_cast<T>(
        Blend(condition, reinterpret_cast<intptr_t>(a), reinterpret_cast<intptr_t>(b)));
  } else if constexpr (std::is_integral_v<T>) {
    return b ^ ((a ^ b) & -T{condition});
  } else {
    // Floats stay in vector registers.
    using Bits = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
    typedef T Values __attribute__((vector_size(16)));
    typedef Bits Mask __attribute__((vector_size(16)));
    const Mask mask = {-Bits{condition}};
    return Values((Mask(Values{a}) & mask) | (Mask(Values{b}) & ~mask))[0];
  }
}

}  // namespace ndsparse::cpu
