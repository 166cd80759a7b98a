// Short rows of a sparse product, as flat lists of terms. Loops over those have no branch that
// depends on the data, whereas a walk mispredicts the end of nearly every row of `b`.
#pragma once

#include <cstring>
#include <type_traits>

#include "cpu/spgemm/rows.h"

namespace ndsparse::cpu {

constexpr int kMostFlatTerms = 2048, kNotFlat = -1;
// Terms are copied in whole steps, and so up to `kLongestCopy` past the end of a list.
constexpr int kCopyStep = 8, kLongestCopy = 32;
constexpr int kFlatCapacity = kMostFlatTerms + kLongestCopy;

// How many terms to copy whatever the length of a row of `b`: enough for most of them.
inline int CopyLength(const CsrBatch& b) {
  const int64_t average = CeilDiv(b.nse(), b.rows());
  if (average <= kCopyStep) return kCopyStep;
  return std::min<int64_t>(CeilDiv(average * 3 / 2, kCopyStep) * kCopyStep, kLongestCopy);
}

struct Flattener {
  Flattener(const Factors& factors, int64_t element)
      : walker(factors, element), nse(factors.b.nse()), copy_length(CopyLength(factors.b)) {}

  // Calls copy(width, position in a, position in b, position in the list) until it has covered the
  // terms of `row`. Returns their number, or kNotFlat if that exceeds `most`.
  template <typename Copy, typename... Values>
  NDSPARSE_WALK int Flatten(int32_t row, int64_t most, const Copy& copy,
                            const Values*... values) const {
    int64_t terms = 0;
    const auto copy_row = [&](int64_t entry, int64_t begin, int64_t end) {
      const int64_t first = std::exchange(terms, terms + end - begin);
      if (terms > most) return;
      if (__builtin_expect(end + kLongestCopy > nse, 0)) {
        for (int64_t i = 0; i < end - begin; ++i) {
          copy(std::integral_constant<int, 1>{}, entry, begin + i, first + i);
        }
        return;
      }
      const int64_t length = std::max(end - begin, copy_length);
      int64_t i = 0;
      do {
        copy(std::integral_constant<int, kCopyStep>{}, entry, begin + i, first + i);
      } while ((i += kCopyStep) < length);
    };
    walker.ForEntries(row, copy_row, values...);
    return terms > most ? kNotFlat : terms;
  }

  const RowWalker walker;
  const int64_t nse, copy_length;
};

// Scattered stores wait for memory one by one, so the next row's stretch is fetched beforehand.
template <typename T>
NDSPARSE_WALK void PrefetchAfter(const T* row, int64_t count) {
  for (int64_t at = 0; at < count; at += 64 / sizeof(T)) __builtin_prefetch(row + count + at, 1);
}

NDSPARSE_WALK auto CopyColumns(const int32_t* indices, uint32_t* columns) {
  return [=](auto width, int64_t, int64_t from, int64_t to) {
    std::memcpy(columns + to, indices + from, width * sizeof(int32_t));
  };
}

// Sorts by counting: the place of a column is the number of bits before its own in a bitmap.
class ColumnRanker {
 public:
  uint32_t* columns() { return columns_; }
  // The place of each term, after `Rank`.
  const uint32_t* places() const { return places_; }

  // Writes the distinct ones of the first `terms` columns to `sorted`. Writes nothing and returns
  // false unless they are `count`, and all below `limit`.
  bool Rank(int terms, uint32_t limit, int64_t count, int32_t* sorted);

 private:
  static constexpr int kFewTerms = 8;
  // Scanning this many words costs about as much as another level.
  static constexpr int kWordsPerTerm = 4, kFreeWords = 32;
  static constexpr int kMostWords = kWordsPerTerm * kMostFlatTerms + kFreeWords;

  bool RankFew(int terms, uint32_t limit, int64_t count, int32_t* sorted);
  bool RankByLevels(int terms, uint32_t limit, int64_t count, int32_t* sorted);
  bool RankWithAvx2(int terms, uint32_t limit, int64_t count, int32_t* sorted);

  uint32_t columns_[kFlatCapacity], places_[kFlatCapacity];
  uint64_t words_[kMostWords];
  uint32_t bits_through_[kMostWords];
};

}  // namespace ndsparse::cpu
