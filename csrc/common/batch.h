// Batch axes. Every operand and result of a kernel starts with the same number of them; an
// operand's axis has the result's size, or size 1 to be shared along it.
#pragma once

#include <cstdint>

#include "common/batch_map.h"
#include "common/handler.h"

namespace ndsparse {

inline int64_t BatchSize(const ffi::AnyBuffer& buffer, int64_t n_batch) {
  int64_t size = 1;
  for (int64_t axis = 0; axis < n_batch; ++axis) size *= buffer.dimensions()[axis];
  return size;
}

}  // namespace ndsparse
