// Rows of a sparse product that need no walk because they repeat the row before: in place, as in a
// matrix of blocks, or one column further on, as on a grid or in a band.
#pragma once

#include "cpu/spgemm/rows.h"

namespace ndsparse::cpu {

// How many rows after `row`, up to `most`, are each the one before with `shift` added.
NDSPARSE_WALK int64_t ShiftedRows(const CsrPattern& matrix, int64_t row, int64_t most,
                                  uint32_t shift) {
  const int32_t* const starts = matrix.indptr + row;
  const int32_t length = starts[1] - starts[0];
  int64_t rows = 0;
  while (rows < most && starts[rows + 2] - starts[rows + 1] == length) ++rows;
  const int32_t* const columns = matrix.indices + starts[0];
  const auto excess = [&](int64_t at) {
    return static_cast<uint32_t>(columns[at + length]) - columns[at] - shift;
  };
  // Nearly always they all are, which a loop without an exit finds sooner.
  uint32_t differences = 0;
  for (int64_t at = 0; at < rows * length; ++at) differences |= excess(at);
  if (differences == 0) return rows;
  int64_t at = 0;
  while (excess(at) == 0) ++at;
  return at / length;
}

// The next `rows` rows are each the one before with `shift` added, and so are their terms.
struct Repeats {
  int64_t rows = 0;
  uint32_t shift = 0;
};

// Like `ShiftedRows`, for the product.
NDSPARSE_HOT_LOOP inline int64_t RepeatingRows(const RowWalker& walker, int64_t row, int64_t most,
                                               uint32_t shift) {
  const CsrPattern& a = walker.a;
  int64_t rows = ShiftedRows(a, row, most, shift);
  for (int64_t entry = a.indptr[row]; shift && rows && entry < a.indptr[row + 1]; ++entry) {
    const size_t k = static_cast<uint32_t>(a.indices[entry]);
    if (k >= walker.inner) return 0;
    rows = ShiftedRows(walker.b, k, std::min<int64_t>(rows, walker.inner - 1 - k), 1);
  }
  return rows;
}

// Those between `row` and `end`.
NDSPARSE_WALK Repeats RepeatsAfter(const RowWalker& walker, int64_t row, int64_t end) {
  // Few enough to stay in the cache, and to waste little if the second look finds none.
  constexpr int64_t kLongestRun = 32;
  const int32_t* const starts = walker.a.indptr + row;
  if (row + 1 >= end || starts[0] == starts[1] || starts[2] - starts[1] != starts[1] - starts[0])
    return {};
  const uint32_t shift =
      static_cast<uint32_t>(walker.a.indices[starts[1]]) - walker.a.indices[starts[0]];
  if (shift > 1 || !RepeatingRows(walker, row, 1, shift)) return {};
  return {1 + RepeatingRows(walker, row + 1, std::min(kLongestRun, end - row - 1) - 1, shift),
          shift};
}

}  // namespace ndsparse::cpu
