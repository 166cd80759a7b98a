// A typed buffer, addressed by the batch elements of a result.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "common/coordinates.h"

namespace ndsparse {

template <typename T>
class PerElement {
 public:
  // Checks that one element of `buffer` has the given shape.
  PerElement(const ffi::AnyBuffer& buffer, const ffi::AnyBuffer& result, int64_t n_batch,
             std::initializer_list<int64_t> shape)
      : data_(DataOf<T>(buffer)), map_(buffer, result, n_batch) {
    const auto sizes = buffer.dimensions();
    Require(sizes.size() == n_batch + shape.size() &&
                std::equal(shape.begin(), shape.end(), sizes.begin() + n_batch),
            "the shapes of the operands do not agree");
    Require(ffi::ByteWidth(buffer.element_type()) == sizeof(T), "an operand has the wrong dtype");
    for (const int64_t size : shape) size_ *= size;
  }

  // No two elements of the result share one of this buffer.
  bool is_own() const { return map_.is_identity(); }

  NDSPARSE_HOST_DEVICE T* operator[](int64_t element) const {
    return data_ + map_(element) * size_;
  }

 private:
  T* data_;
  int64_t size_ = 1;
  BatchMap map_;
};

}  // namespace ndsparse
