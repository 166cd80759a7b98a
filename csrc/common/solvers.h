// Square matrices of compressed rows, as the triangular and factorising kernels read them.
#pragma once

#include "common/per_element.h"

namespace ndsparse {

// One batch element. Whatever the buffers hold, the positions that it gives lie inside them.
struct SquareRows {
  const int32_t *columns, *indptr;
  int32_t size, nse;

  NDSPARSE_HOST_DEVICE int32_t Start(int32_t row) const {
    const int32_t start = indptr[row];
    return start < 0 ? 0 : start < nse ? start : nse;
  }

  // The first position in [begin, end) whose column is not below `column`, or else `end`.
  NDSPARSE_HOST_DEVICE int32_t Search(int32_t begin, int32_t end, int32_t column) const {
    for (int32_t count = end - begin; count > 0;) {
      const int32_t half = count / 2;
      const bool is_before = columns[begin + half] < column;
      begin += is_before ? half + 1 : 0, count = is_before ? count - half - 1 : half;
    }
    return begin;
  }

  // The position of a cell, or -1.
  NDSPARSE_HOST_DEVICE int32_t Find(int32_t row, int32_t column) const {
    const int32_t end = Start(row + 1), at = Search(Start(row), end, column);
    return at < end && columns[at] == column ? at : -1;
  }
};

// indices: (*batch, nse). indptr: (*batch, size + 1).
class SquareMatrices {
 public:
  SquareMatrices(const ffi::AnyBuffer& indices, const ffi::AnyBuffer& indptr,
                 const ffi::AnyBuffer& result, int64_t n_batch)
      : size(AsIndex<int32_t>(TrailingDim(indptr, 1)) - 1),
        nse(AsIndex<int32_t>(TrailingDim(indices, 1))),
        indices_(indices, result, n_batch, {nse}),
        indptr_(indptr, result, n_batch, {size + 1}) {}

  NDSPARSE_HOST_DEVICE SquareRows operator[](int64_t element) const {
    return {indices_[element], indptr_[element], size, nse};
  }

  int32_t size, nse;

 private:
  PerElement<const int32_t> indices_, indptr_;
};

// Calls body(Value{}).
template <template <typename> class Complex, typename Body>
void WithInexactType(const ffi::AnyBuffer& values, Body body) {
  const ffi::DataType type = values.element_type();
  if (type == ffi::F32) return body(float{});
  if (type == ffi::F64) return body(double{});
  if (type == ffi::C64) return body(Complex<float>{});
  Require(type == ffi::C128, "values must be floats or complex numbers of 32 bits or more");
  body(Complex<double>{});
}

}  // namespace ndsparse
