// The pattern of a sparse product: one pass counts each row's columns, and another lists them,
// with or without their values.
#include <algorithm>
#include <cstring>
#include <limits>

#include "cpu/spgemm_rows.h"

namespace ndsparse::cpu {
namespace {

// Lists may be written this far past their end.
constexpr int kSlack = 8;
constexpr int kLongestRanked = 48;

NDSPARSE_HOT_LOOP int32_t CountRow(const RowWalker walker, int32_t row, uint32_t* marks,
                                   uint32_t stamp) {
  int32_t count = 0;
  walker.ForTerms(row,
                  [&](size_t column) { count += std::exchange(marks[column], stamp) != stamp; });
  return count;
}

// Lists the distinct columns in the order in which they come.
NDSPARSE_HOT_LOOP int64_t FindColumns(const RowWalker walker, int32_t row, uint32_t* marks,
                                      uint32_t stamp, int32_t* found) {
  int64_t count = 0;
  walker.ForTerms(row, [&](size_t column) {
    found[count] = column;
    count += std::exchange(marks[column], stamp) != stamp;
  });
  return count;
}

void SetBit(uint64_t* words, size_t bit) { words[bit / 64] |= uint64_t{1} << bit % 64; }

// Stands in for `RowSums` where only the pattern is wanted.
struct NoSums {
  NDSPARSE_HOT_LOOP static void AddAndSetBits(const RowWalker walker, int32_t row,
                                              uint64_t* words) {
    walker.ForTerms(row, [&](size_t column) { SetBit(words, column); });
  }
  static void Add(const RowWalker&, int32_t) {}
  static void Drain(const RowWalker&, const int32_t*, int64_t, int64_t) {}
};

// Sums the values of a row while its columns are listed.
template <typename T>
struct RowSums {
  NDSPARSE_HOT_LOOP void AddAndSetBits(const RowWalker walker, int32_t row, uint64_t* words) const {
    const auto add_terms = [&, a = a, b = b, cells = cells](int64_t entry, int64_t begin,
                                                            int64_t end) {
      const T factor = a[entry];
      walker.ForColumns(walker.b.indices, begin, end, [&](int64_t at, size_t column) {
        cells[column] += factor * b[at];
        SetBit(words, column);
      });
    };
    walker.ForEntries(row, add_terms, b);
  }
  void Add(const RowWalker& walker, int32_t row) const { AddRow(walker, row, a, b, cells); }
  void Drain(const RowWalker& walker, const int32_t* indices, int64_t begin, int64_t end) const {
    DrainCells(cells, walker.columns, indices, begin, end, out);
  }

  const T *a, *b;
  T *cells, *out;
};

// Appends the bits of one word to `out`, and clears them.
NDSPARSE_WALK int32_t* DrainWord(uint64_t* words, uint32_t word, int32_t* out) {
  for (uint64_t bits = std::exchange(words[word], 0); bits; bits &= bits - 1) {
    *out++ = word * 64 + __builtin_ctzll(bits);
  }
  return out;
}

#ifdef NDSPARSE_HAS_AVX
// A fixed number of steps spares most words a mispredicted branch.
__attribute__((target("bmi,popcnt"))) int32_t* DrainWithBmi(uint64_t* words, size_t count,
                                                            int32_t* out) {
  for (uint32_t word = 0; word < count; ++word) {
    uint64_t bits = std::exchange(words[word], 0);
    int32_t* const end = out + __builtin_popcountll(bits);
    do {
      for (int step = 0; step < 4; ++step, bits &= bits - 1) {
        *out++ = word * 64 + __builtin_ia32_tzcnt_u64(bits);
      }
    } while (__builtin_expect(bits != 0, 0));
    out = end;
  }
  return out;
}
#endif

int32_t* DrainWords(uint64_t* words, size_t count, int32_t* out) {
#ifdef NDSPARSE_HAS_AVX
  if (__builtin_cpu_supports("bmi")) return DrainWithBmi(words, count, out);
#endif
  for (size_t word = 0; word < count; ++word) out = DrainWord(words, word, out);
  return out;
}

// Quadratic, but vectorised and free of branches that depend on the data.
void SortByRank(const int32_t* columns, int32_t count, int32_t* sorted) {
  using Lanes = int32_t __attribute__((vector_size(kSlack * 2)));
  Lanes spread[kLongestRanked];
  for (int i = 0; i < count; ++i) spread[i] = Lanes{} + columns[i];
  for (int first = 0; first < count; first += kSlack) {
    Lanes own[2], ranks[2] = {};
    std::memcpy(own, columns + first, sizeof own);
    for (int i = 0; i < count; ++i) {
      ranks[0] -= own[0] > spread[i];
      ranks[1] -= own[1] > spread[i];
    }
    int32_t places[kSlack];
    std::memcpy(places, ranks, sizeof ranks);
    for (int i = 0; i < std::min(kSlack, count - first); ++i)
      sorted[places[i]] = columns[first + i];
  }
}

// Finds rows of the product that need no walk because they repeat the row before: in place, as in
// a matrix of blocks, or one column further on, as on a grid or in a band.
class Repeats {
 public:
  static constexpr int kNone = -1;

  void Start(const RowWalker& walker) {
    if (walker.b.indices == b_.indices && walker.b.indptr == b_.indptr) return;
    b_ = walker.b;
    b_rows_.clear();
  }

  // How far `row` is the one before moved on: 0, 1 or kNone.
  int ShiftOf(const RowWalker& walker, int32_t row) {
    const int shift = ShiftWithin(walker.a, row);
    if (shift != 1) return shift;
    b_rows_.resize(walker.inner, kUnknown);
    for (int64_t entry = walker.a.indptr[row], end = walker.a.indptr[row + 1]; entry < end;
         ++entry) {
      const size_t k = static_cast<uint32_t>(walker.a.indices[entry]);
      if (k == 0 || k >= walker.inner) return kNone;
      if (b_rows_[k] == kMovesOn) continue;
      if (b_rows_[k] == kUnknown) b_rows_[k] = ShiftWithin(b_, k) == 1 ? kMovesOn : kOther;
      if (b_rows_[k] == kOther) return kNone;
    }
    return 1;
  }

 private:
  enum Row : uint8_t { kUnknown, kMovesOn, kOther };

  NDSPARSE_WALK static int ShiftWithin(const CsrPattern& matrix, int64_t row) {
    const int64_t begin = matrix.indptr[row], length = matrix.indptr[row + 1] - begin;
    if (length == 0 || length != begin - matrix.indptr[row - 1]) return kNone;
    const auto step = [&](int64_t at) {
      return static_cast<uint32_t>(matrix.indices[at]) - matrix.indices[at - length];
    };
    const uint32_t shift = step(begin);
    if (shift > 1) return kNone;
    for (int64_t at = begin + 1; at < begin + length; ++at) {
      if (step(at) != shift) return kNone;
    }
    return shift;
  }

  CsrPattern b_{};
  std::vector<Row> b_rows_;
};

struct RowCounter {
  explicit RowCounter(int32_t columns) : marks(columns) {}

  NDSPARSE_HOT_LOOP void Count(const RowWalker& walker, Rows rows, int32_t* counts) {
    repeats.Start(walker);
    for (int32_t row = rows.begin; row < rows.end; ++row) {
      const bool is_repeat = row > rows.begin && repeats.ShiftOf(walker, row) != Repeats::kNone;
      counts[row] =
          is_repeat ? counts[row - 1] : CountRow(walker, row, marks.data(), marks.StartRow());
    }
  }

  ColumnMarks marks;
  Repeats repeats;
};

class RowLister {
 public:
  explicit RowLister(int32_t columns)
      : marks_(columns),
        found_(columns + size_t{kSlack}),
        words_(DivideUp(columns, 64)),
        summary_(DivideUp(words_.size(), 64)) {}

  template <typename Sums>
  NDSPARSE_HOT_LOOP void List(const RowWalker& walker, Rows rows, const int32_t* indptr,
                              int32_t* indices, const Sums sums) {
    repeats_.Start(walker);
    for (int32_t row = rows.begin; row < rows.end; ++row) {
      const int64_t begin = indptr[row], count = indptr[row + 1] - begin;
      if (count == 0) continue;
      int32_t* const out = indices + begin;
      const bool may_repeat = row > rows.begin && count == begin - indptr[row - 1];
      const int shift = may_repeat ? repeats_.ShiftOf(walker, row) : Repeats::kNone;
      if (shift != Repeats::kNone) {
        std::transform(out - count, out, out, [shift](uint32_t column) { return column + shift; });
        sums.Add(walker, row);
      } else if (count > kLongestRanked && static_cast<size_t>(count) >= words_.size()) {
        sums.AddAndSetBits(walker, row, words_.data());
        Keep(DrainWords(words_.data(), words_.size(), found_.data()) - found_.data(), count, out);
      } else {
        ListSparseRow(walker, row, count, out);
        sums.Add(walker, row);
      }
      sums.Drain(walker, indices, begin, begin + count);
    }
  }

 private:
  // Past this, scanning an almost empty bitmap takes longer than comparing.
  static constexpr size_t kSummaryWordsPerColumn = 32;

  // Only corrupt indices make a row differ in length from its count.
  void Keep(int64_t found, int64_t room, int32_t* out) const {
    std::fill(std::copy_n(found_.data(), std::min(found, room), out), out + room, 0);
  }

  void ListSparseRow(const RowWalker& walker, int32_t row, int64_t room, int32_t* out) {
    const int64_t count = FindColumns(walker, row, marks_.data(), marks_.StartRow(), found_.data());
    if (count == room && count <= kLongestRanked) return SortByRank(found_.data(), count, out);
    SortInPlace(found_.data(), count);
    Keep(count, room, out);
  }

  void SortInPlace(int32_t* columns, int64_t count) {
    if (summary_.size() > kSummaryWordsPerColumn * count)
      return std::sort(columns, columns + count);
    for (int64_t i = 0; i < count; ++i) {
      SetBit(words_.data(), columns[i]);
      SetBit(summary_.data(), columns[i] / 64);
    }
    for (size_t group = 0, end = summary_.size(); group < end; ++group) {
      for (uint64_t used = std::exchange(summary_[group], 0); used; used &= used - 1) {
        columns = DrainWord(words_.data(), group * 64 + __builtin_ctzll(used), columns);
      }
    }
  }

  ColumnMarks marks_;
  Repeats repeats_;
  std::vector<int32_t> found_;
  // A bit for each column, and a summary bit for each word of those. Clear between rows.
  std::vector<uint64_t> words_, summary_;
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
// list(walker, rows, indptr, indices, space) on every run of rows, and pads the indices.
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
    list(RowWalker(factors, rows.element), rows, starts, out, space);
    ClearPadding(rows, factors.a.rows(), starts, nse, out, factors.columns);
  });
}

// indices: (*batch, nse).
void Fill(ffi::ThreadPool pool, ffi::RemainingArgs operands, int64_t n_batch, int64_t columns,
          ffi::Result<ffi::AnyBuffer> indices) {
  ListRows<RowLister>(pool, {operands, *indices, n_batch}, 0, columns,
                      [](const RowWalker& walker, Rows rows, const int32_t* indptr, int32_t* out,
                         RowLister& lister) { lister.List(walker, rows, indptr, out, NoSums{}); });
}

template <typename T>
struct WholeSpace {
  explicit WholeSpace(int32_t columns) : lister(columns), cells(columns) {}

  RowLister lister;
  std::vector<T> cells;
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
    const auto list = [&](const RowWalker& walker, Rows rows, const int32_t* indptr, int32_t* out,
                          WholeSpace<T>& space) {
      const RowSums<T> sums{values.a[rows.element], values.b[rows.element], space.cells.data(),
                            values.c[rows.element]};
      space.lister.List(walker, rows, indptr, out, sums);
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
