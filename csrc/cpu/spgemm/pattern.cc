// The pattern of a sparse product: one pass counts each row's columns, and another lists them,
// with or without their values.
#include <algorithm>
#include <limits>

#include "cpu/spgemm/lister.h"

namespace ndsparse::cpu {
namespace {

NDSPARSE_HOT_LOOP int32_t CountRow(const RowWalker walker, int32_t row, uint32_t* marks,
                                   uint32_t stamp) {
  int32_t count = 0;
  walker.ForTerms(row,
                  [&](size_t column) { count += std::exchange(marks[column], stamp) < stamp; });
  return count;
}

class RowCounter {
 public:
  explicit RowCounter(int32_t columns) : marks_(columns) {}

  NDSPARSE_HOT_LOOP void Count(const Flattener flattener, Rows rows, int32_t* counts) {
    for (int32_t row = rows.begin; row < rows.end; ++row) {
      const int32_t count = counts[row] = CountDistinct(flattener, row);
      while (const int64_t run = RepeatsAfter(flattener.walker, row, rows.end).rows) {
        std::fill_n(counts + row + 1, run, count);
        row += run;
      }
    }
  }

 private:
  NDSPARSE_WALK int32_t CountDistinct(const Flattener& flattener, int32_t row) {
    const RowWalker& walker = flattener.walker;
    uint32_t* const marks = marks_.data();
    const uint32_t stamp = marks_.StartRow();
    const int terms =
        flattener.Flatten(row, kMostFlatTerms, CopyColumns(walker.b.indices, columns_));
    if (terms == kNotFlat) return CountRow(walker, row, marks, stamp);
    int32_t count = 0;
#pragma GCC unroll 4
    for (int i = 0; i < terms; ++i) {
      const size_t column = columns_[i];
      if (__builtin_expect(column < walker.columns, 1)) {
        count += std::exchange(marks[column], stamp) < stamp;
      }
    }
    return count;
  }

  ColumnMarks marks_;
  uint32_t columns_[kFlatCapacity];
};

// indptr: (*batch, rows + 1). totals: (*batch); the largest int32 if they overflow.
void Count(ffi::ThreadPool pool, ffi::RemainingArgs operands, int64_t n_batch, int64_t columns,
           ffi::Result<ffi::AnyBuffer> indptr, ffi::Result<ffi::AnyBuffer> totals) {
  const Factors factors = CheckedFactors({operands, *indptr, n_batch}, 0, columns);
  const int64_t length = factors.a.indptr.size();
  int32_t* const out = OutputOf<int32_t>(indptr);
  ForRows<RowCounter>(pool, factors, columns, [&](Rows rows, RowCounter& counter) {
    counter.Count({factors, rows.element}, rows, out + rows.element * length + 1);
  });
  for (int64_t element = 0; element < factors.elements; ++element) {
    int32_t* const starts = out + element * length;
    int64_t total = starts[0] = 0;
    for (int64_t i = 1; i < length; ++i) {
      total += starts[i];
      starts[i] = std::min<int64_t>(total, std::numeric_limits<int32_t>::max());
    }
    DataOf<int32_t>(*totals)[element] = starts[length - 1];
  }
}

// The factors start at operand `first`, and the result's indptr follows them. Calls
// list(flattener, rows, indptr, indices, space) on every run of rows, and pads the indices.
template <typename Space, typename List>
void ListRows(ffi::ThreadPool& pool, const ProductCall& call, size_t first, int64_t columns,
              const List& list) {
  const Factors factors = CheckedFactors(call, first, columns);
  const int64_t nse = TrailingDim(call.result, 1);
  RequireSoundRows(call[first + 4], nse);
  const Batched<const int32_t> indptr(call[first + 4], call.result, call.n_batch);
  PrepareResult(pool, call.result);
  ForRows<Space>(pool, factors, columns, [&](Rows rows, Space& space) {
    const int32_t* const starts = indptr[rows.element];
    int32_t* const out = DataOf<int32_t>(call.result) + rows.element * nse;
    list(Flattener(factors, rows.element), rows, starts, out, space);
    ClearPadding(rows, factors.a.rows(), starts, nse, out, factors.columns);
  });
}

// indices: (*batch, nse).
void Fill(ffi::ThreadPool pool, ffi::RemainingArgs operands, int64_t n_batch, int64_t columns,
          ffi::Result<ffi::AnyBuffer> indices) {
  ListRows<RowLister>(
      pool, {operands, *indices, n_batch}, 0, columns,
      [](const Flattener& flattener, Rows rows, const int32_t* indptr, int32_t* out,
         RowLister& lister) { lister.List(flattener, rows, indptr, out, NoSums{}); });
}

template <typename T>
struct WholeSpace {
  explicit WholeSpace(int32_t columns) : lister(columns), cells(columns) {}

  RowLister lister;
  std::vector<T> cells;
  T products[kFlatCapacity];
};

// The values of both factors come first. indices, data: (*batch, nse).
void Whole(ffi::ThreadPool pool, ffi::RemainingArgs operands, int64_t n_batch, int64_t columns,
           ffi::Result<ffi::AnyBuffer> indices, ffi::Result<ffi::AnyBuffer> data) {
  const ProductCall call{operands, *indices, n_batch};
  const int64_t row_count = TrailingDim(call[3], 1) - 1;
  PrepareResult(pool, *data);
  WithProductType(*data, [&](auto zero) {
    using T = decltype(zero);
    const auto values = ProductValues<T>::From(call[0], call[1], *data, Wanted::kC, n_batch);
    const auto list = [&](const Flattener& flattener, Rows rows, const int32_t* indptr,
                          int32_t* out, WholeSpace<T>& space) {
      const RowSums<T> sums{values.a[rows.element], values.b[rows.element], space.cells.data(),
                            space.products, values.c[rows.element]};
      space.lister.List(flattener, rows, indptr, out, sums);
      ClearPadding(rows, row_count, indptr, values.c.size(), sums.out, zero);
    };
    ListRows<WholeSpace<T>>(pool, call, 2, columns, list);
  });
}

auto BindPool() { return BindProduct(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()); }

NDSPARSE_HANDLER(spgemm_count, Count, BindPool().Ret<ffi::AnyBuffer>());
NDSPARSE_HANDLER(spgemm_fill, Fill, BindPool());
NDSPARSE_HANDLER(spgemm_whole, Whole, BindPool().Ret<ffi::AnyBuffer>());

}  // namespace
}  // namespace ndsparse::cpu
