// Finding cells of compressed rows.
#pragma once

#include "common/per_element.h"

namespace ndsparse {

// indices: (*batch, nse). indptr: (*batch, rows + 1). cells: (*batch, q, 2). found: (*batch, q).
template <typename Index>
struct CellSearch {
  using Buffer = ffi::AnyBuffer;

  CellSearch(const Buffer& indices, const Buffer& indptr, const Buffer& cells, const Buffer& found,
             int64_t n_batch)
      : nse(AsIndex<Index>(TrailingDim(indices, 1))),
        rows(TrailingDim(indptr, 1) - 1),
        count(TrailingDim(found, 1)),
        all_indices(indices, found, n_batch, {nse}),
        all_indptr(indptr, found, n_batch, {rows + 1}),
        all_cells(cells, found, n_batch, {count, 2}),
        all_found(found, found, n_batch, {count}) {}

  // The position of a cell, or `nse`.
  NDSPARSE_HOST_DEVICE Index Find(const Index* columns, const Index* indptr,
                                  const Index* cell) const {
    if (!IsBelow(cell[0], rows)) return nse;
    int64_t low = indptr[cell[0]], end = indptr[cell[0] + 1];
    if (low < 0 || end <= low || end > nse) return nse;
    for (int64_t size = end - low; size > 1; size -= size / 2) {
      low += columns[low + size / 2] <= cell[1] ? size / 2 : 0;
    }
    return columns[low] == cell[1] ? low : nse;
  }

  int64_t nse, rows, count;
  PerElement<const Index> all_indices, all_indptr, all_cells;
  PerElement<Index> all_found;
};

}  // namespace ndsparse
