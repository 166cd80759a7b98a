// Reading compressed rows that may be corrupt.
#pragma once

#include <algorithm>

#include "common/coordinates.h"

namespace ndsparse::cpu {

// The rows of one batch element. Whatever indptr holds, reading stays inside `columns`.
template <typename Index>
struct Rows {
  const Index *columns, *indptr;
  int64_t rows, nse;

  int64_t Start(int64_t row, int64_t low, int64_t high) const {
    return std::clamp<int64_t>(indptr[row], low, high);
  }
  int64_t used() const { return rows ? Start(rows, 0, nse) : 0; }
};

// An operand, by the batch elements of `result`.
template <typename Index>
class Matrices {
 public:
  Matrices(const ffi::AnyBuffer& indices, const ffi::AnyBuffer& indptr,
           const ffi::AnyBuffer& result, int64_t n_batch)
      : first_{DataOf<Index>(indices), DataOf<Index>(indptr),
               AsIndex<Index>(TrailingDim(indptr, 1) - 1), AsIndex<Index>(TrailingDim(indices, 1))},
        map_indices_(indices, result, n_batch),
        map_indptr_(indptr, result, n_batch) {
    Require(indices.element_type() == result.element_type() &&
                indptr.element_type() == result.element_type(),
            "indices and indptr need one type");
  }

  Rows<Index> operator[](int64_t element) const {
    return {first_.columns + map_indices_(element) * first_.nse,
            first_.indptr + map_indptr_(element) * (first_.rows + 1), first_.rows, first_.nse};
  }

 private:
  Rows<Index> first_;
  BatchMap map_indices_, map_indptr_;
};

}  // namespace ndsparse::cpu
