// The floating-point types that the layers' kernels store, and sum as float32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "gpu/runtime/api.h"

namespace ndsparse::gpu {

// Calls body(T{}).
template <typename Body>
void WithFloatType(const ffi::AnyBuffer& values, Body body) {
  if (values.element_type() == ffi::F16) return body(__half{});
  if (values.element_type() == ffi::BF16) return body(__nv_bfloat16{});
  Require(values.element_type() == ffi::F32, "values must be float32, float16 or bfloat16");
  body(float{});
}

}  // namespace ndsparse::gpu
