// Listing the sorted columns of each row of a sparse product. Short rows are ranked, long ones go
// through a bitmap of all columns, and those that repeat the row before are copied.
#pragma once

#include "cpu/spgemm/sums.h"

namespace ndsparse::cpu {

// Lists may be written this far past their end.
constexpr int kSlack = 8;

// Lists the distinct columns in the order in which they come.
NDSPARSE_HOT_LOOP inline int64_t FindColumns(const RowWalker walker, int32_t row, uint32_t* marks,
                                             uint32_t stamp, int32_t* found) {
  int64_t count = 0;
  walker.ForTerms(row, [&](size_t column) {
    found[count] = column;
    count += std::exchange(marks[column], stamp) < stamp;
  });
  return count;
}

// Appends the bits of one word to `out`, and clears them.
NDSPARSE_WALK int32_t* DrainWord(uint64_t* words, uint32_t word, int32_t* out) {
  for (uint64_t bits = std::exchange(words[word], 0); bits; bits &= bits - 1) {
    *out++ = word * 64 + __builtin_ctzll(bits);
  }
  return out;
}

#ifdef NDSPARSE_HAS_AVX
// A fixed number of steps spares most words a mispredicted branch.
__attribute__((target("bmi,popcnt"))) inline int32_t* DrainWithBmi(uint64_t* words, size_t count,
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

inline int32_t* DrainWords(uint64_t* words, size_t count, int32_t* out) {
#ifdef NDSPARSE_HAS_AVX
  if (__builtin_cpu_supports("bmi")) return DrainWithBmi(words, count, out);
#endif
  for (size_t word = 0; word < count; ++word) out = DrainWord(words, word, out);
  return out;
}

class RowLister {
 public:
  explicit RowLister(int32_t columns)
      : marks_(columns),
        found_(columns + size_t{kSlack}),
        words_(CeilDiv(columns, 64)),
        summary_(CeilDiv(words_.size(), 64)) {}

  template <typename Sums>
  NDSPARSE_HOT_LOOP void List(const Flattener flattener, Rows rows, const int32_t* indptr,
                              int32_t* indices, const Sums sums) {
    const RowWalker& walker = flattener.walker;
    for (int32_t row = rows.begin; row < rows.end; ++row) {
      const int64_t begin = indptr[row], count = indptr[row + 1] - begin;
      if (count == 0) continue;
      const int terms = RankRow(flattener, row, count, indices + begin, sums);
      if (terms == kNotFlat) {
        ListLongRow(walker, row, count, indices + begin, sums);
        sums.Drain(walker, indices, begin, begin + count);
      } else {
        sums.AddProducts(ranker_.places(), terms, begin, count);
      }
      for (Repeats run; (run = RepeatsAfter(walker, row, rows.end)).rows; row += run.rows) {
        const int64_t first = indptr[row + 1];
        if (indptr[row + 1 + run.rows] - first != run.rows * count) break;
        Repeat(run, indices + first, count);
        if (terms != kNotFlat) {
          sums.AddRepeats(walker, row, run, ranker_.places(), first, count);
          continue;
        }
        for (int64_t i = 0; i < run.rows; ++i) {
          sums.Add(walker, row + 1 + i);
          sums.Drain(walker, indices, first + i * count, first + (i + 1) * count);
        }
      }
    }
  }

 private:
  // With more, one walk over a dense row of cells costs less than ranking each term.
  static constexpr int64_t kMostTermsPerColumn = 4;
  // Past this, scanning an almost empty bitmap takes longer than comparing.
  static constexpr size_t kSummaryWordsPerColumn = 32;

  // The `count` columns before `out` are those of the row that repeats.
  NDSPARSE_WALK static void Repeat(Repeats run, int32_t* out, int64_t count) {
    for (int64_t i = 0; i < run.rows; ++i) {
      const uint32_t shift = run.shift * (i + 1);
      std::transform(out - count, out, out + i * count,
                     [shift](uint32_t column) { return column + shift; });
    }
  }

  // Only corrupt indices make a row differ in length from its count.
  void Keep(int64_t found, int64_t room, int32_t* out) const {
    std::fill(std::copy_n(found_.data(), std::min(found, room), out), out + room, 0);
  }

  template <typename Sums>
  NDSPARSE_WALK int RankRow(const Flattener& flattener, int32_t row, int64_t count, int32_t* out,
                            const Sums& sums) {
    // A bitmap of all columns is quicker to drain where most of its words hold several.
    const bool is_dense = static_cast<size_t>(count) > 4 * words_.size() + 64;
    if (is_dense || count > kMostFlatTerms) return kNotFlat;
    const int most = std::min<int64_t>(kMostTermsPerColumn * count, kMostFlatTerms);
    const auto copy = CopyColumns(flattener.walker.b.indices, ranker_.columns());
    const int terms = sums.Flatten(flattener, row, most, copy);
    if (terms == kNotFlat) return kNotFlat;
    PrefetchAfter(out, count);
    return ranker_.Rank(terms, flattener.walker.columns, count, out) ? terms : kNotFlat;
  }

  template <typename Sums>
  NDSPARSE_HOT_LOOP void ListLongRow(const RowWalker walker, int32_t row, int64_t room,
                                     int32_t* out, const Sums sums) {
    if (static_cast<size_t>(room) >= words_.size()) {
      sums.AddAndSetBits(walker, row, words_.data());
      return Keep(DrainWords(words_.data(), words_.size(), found_.data()) - found_.data(), room,
                  out);
    }
    sums.Add(walker, row);
    const int64_t count = FindColumns(walker, row, marks_.data(), marks_.StartRow(), found_.data());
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
  ColumnRanker ranker_;
  std::vector<int32_t> found_;
  // A bit for each column, and a summary bit for each word of those. Clear between rows.
  std::vector<uint64_t> words_, summary_;
};

}  // namespace ndsparse::cpu
