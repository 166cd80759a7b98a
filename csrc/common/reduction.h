// The operations of segment_reduce.
#pragma once

#include <cstdint>
#include <limits>
#include <string_view>
#include <type_traits>

#include "common/batch.h"

namespace ndsparse {

// Integers wrap around, which C++ promises only for unsigned ones.
template <typename T>
using Wrapping = typename std::conditional_t<std::is_integral_v<T>, std::make_unsigned<T>,
                                             std::common_type<T>>::type;

template <typename T>
struct Sum {
  using Value = T;
  // Doubles keep a run of millions of floats accurate.
  using Total = std::conditional_t<std::is_same_v<T, float>, double, Wrapping<T>>;
  static constexpr Total kIdentity = 0;
  NDSPARSE_HOST_DEVICE static Total Combine(Total a, Total b) { return a + b; }
};

template <typename T>
struct Product {
  using Value = T;
  using Total = Wrapping<T>;
  static constexpr Total kIdentity = 1;
  NDSPARSE_HOST_DEVICE static Total Combine(Total a, Total b) { return a * b; }
};

template <typename T>
struct Maximum {
  using Value = T;
  using Total = T;
  using Limits = std::numeric_limits<T>;
  static constexpr Total kIdentity = Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
  NDSPARSE_HOST_DEVICE static Total Combine(Total a, Total b) { return b != b ? b : b > a ? b : a; }
};

template <typename T>
struct Minimum {
  using Value = T;
  using Total = T;
  using Limits = std::numeric_limits<T>;
  static constexpr Total kIdentity = Limits::has_infinity ? Limits::infinity() : Limits::max();
  NDSPARSE_HOST_DEVICE static Total Combine(Total a, Total b) { return b != b ? b : b < a ? b : a; }
};

// Calls body(Reduction{}) for the operation named `op` on the type of `values`.
template <typename Body>
void WithReduction(const ffi::AnyBuffer& values, std::string_view op, Body body) {
  const auto with_value = [&](auto zero) {
    using T = decltype(zero);
    if (op == "sum") return body(Sum<T>{});
    if (op == "prod") return body(Product<T>{});
    if (op == "max") return body(Maximum<T>{});
    Require(op == "min", "unknown reduction");
    body(Minimum<T>{});
  };
  const ffi::DataType type = values.element_type();
  if (type == ffi::DataType::F32) return with_value(float{});
  if (type == ffi::DataType::F64) return with_value(double{});
  if (type == ffi::DataType::S32) return with_value(int32_t{});
  Require(type == ffi::DataType::S64, "reduced values must be float32, float64, int32 or int64");
  with_value(int64_t{});
}

}  // namespace ndsparse
