// A batched matrix as the row and the column of each entry; see
// ndsparse/_kernels/layers/entry_list.py.
#pragma once

#include "common/per_element.h"

namespace ndsparse {

// Both are -1 for padding, and for anything else that lies outside the matrix.
struct Cell {
  int32_t row, column;
};

// One batch element.
struct Entries {
  const int32_t *rows, *columns;
  int32_t stride, nse, n_rows, n_columns;

  // Takes any position.
  NDSPARSE_HOST_DEVICE Cell operator[](int64_t entry) const {
    // Without a branch, so that the loads of several entries overlap.
    const bool is_listed = IsBelow(entry, nse);
    const uint32_t at = is_listed ? uint32_t(entry) * stride : 0;
    const Cell cell{rows[at], columns[at]};
    const bool inside = is_listed & (uint32_t(cell.row) < uint32_t(n_rows)) &
                        (uint32_t(cell.column) < uint32_t(n_columns));
    return inside ? cell : Cell{-1, -1};
  }
};

class EntryList {
 public:
  // `rows` and `columns` are (*batch, nse), or both the same pairs (*batch, nse, 2).
  EntryList(const ffi::AnyBuffer& rows, const ffi::AnyBuffer& columns, const ffi::AnyBuffer& result,
            int64_t n_batch, int64_t n_rows, int64_t n_columns)
      : are_pairs_(static_cast<int64_t>(rows.dimensions().size()) == n_batch + 2),
        nse_(AsIndex<int32_t>(TrailingDim(rows, are_pairs_ ? 2 : 1))),
        n_rows_(AsIndex<int32_t>(n_rows)),
        n_columns_(AsIndex<int32_t>(n_columns)),
        rows_(Checked(rows, result, n_batch)),
        columns_(Checked(columns, result, n_batch)) {}

  NDSPARSE_HOST_DEVICE int64_t nse() const { return nse_; }
  NDSPARSE_HOST_DEVICE Entries operator[](int64_t element) const {
    const int32_t stride = are_pairs_ ? 2 : 1, column_offset = are_pairs_ ? 1 : 0;
    return {rows_[element], columns_[element] + column_offset, stride, nse_, n_rows_, n_columns_};
  }

 private:
  using Indices = PerElement<const int32_t>;

  Indices Checked(const ffi::AnyBuffer& buffer, const ffi::AnyBuffer& result,
                  int64_t n_batch) const {
    return are_pairs_ ? Indices(buffer, result, n_batch, {nse_, 2})
                      : Indices(buffer, result, n_batch, {nse_});
  }

  bool are_pairs_;
  int32_t nse_, n_rows_, n_columns_;
  Indices rows_, columns_;
};

}  // namespace ndsparse
