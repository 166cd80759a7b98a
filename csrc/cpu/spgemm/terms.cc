#include "cpu/spgemm/terms.h"

namespace ndsparse::cpu {

// Compares all pairs, in one vector.
NDSPARSE_WALK bool ColumnRanker::RankFew(int terms, uint32_t limit, int64_t count,
                                         int32_t* sorted) {
  using Lanes = int32_t __attribute__((vector_size(kFewTerms * sizeof(int32_t))));
  const Lanes lane{0, 1, 2, 3, 4, 5, 6, 7};
  Lanes own, places{}, is_repeated{};
  std::memcpy(&own, columns_, sizeof own);
  for (int i = 0; i < terms; ++i) {
    if (columns_[i] >= limit) return false;
    is_repeated |= (own == static_cast<int32_t>(columns_[i])) & (lane > i);
  }
  // A place is the number of distinct smaller columns. A true comparison is -1 in its lane.
  for (int i = 0; i < terms; ++i) {
    places -= (own > static_cast<int32_t>(columns_[i])) & ~is_repeated[i];
    count -= !is_repeated[i];
  }
  if (count != 0) return false;
  std::memcpy(places_, &places, sizeof places);
  for (int i = 0; i < terms; ++i) sorted[places_[i]] = columns_[i];
  return true;
}

// Columns that lie too far apart for one bitmap are ranked by their leading bits first. Each
// further level then has a word for each place of the level before, and takes six more bits.
NDSPARSE_WALK bool ColumnRanker::RankByLevels(int terms, uint32_t limit, int64_t count,
                                              int32_t* __restrict__ sorted) {
  if (terms <= kFewTerms) return RankFew(terms, limit, count, sorted);
  uint32_t low = ~0u, high = 0;
  for (int i = 0; i < terms; ++i) {
    low = std::min(low, columns_[i]), high = std::max(high, columns_[i]);
  }
  if (high >= limit) return false;
  const uint32_t most_words = kWordsPerTerm * terms + kFreeWords;
  int shift = 0;
  while (((high - low) >> shift) / 64 >= most_words) shift += 6;
  for (int i = 0; i < terms; ++i) places_[i] = (columns_[i] - low) >> shift;

  const auto place_of = [&](size_t bit) __attribute__((always_inline)) {
    return bits_through_[bit / 64] - __builtin_popcountll(words_[bit / 64] >> bit % 64);
  };
  for (size_t words = ((high - low) >> shift) / 64 + 1;;) {
    std::fill_n(words_, words, 0);
#pragma GCC unroll 4
    for (int i = 0; i < terms; ++i) words_[places_[i] / 64] |= uint64_t{1} << places_[i] % 64;
    uint32_t distinct = 0;
#pragma GCC unroll 4
    for (size_t word = 0; word < words; ++word) {
      bits_through_[word] = distinct += __builtin_popcountll(words_[word]);
    }
    if (shift == 0) {
      if (distinct != count) return false;
#pragma GCC unroll 4
      for (int i = 0; i < terms; ++i) sorted[places_[i] = place_of(places_[i])] = columns_[i];
      return true;
    }
    shift -= 6, words = distinct;
    for (int i = 0; i < terms; ++i) {
      places_[i] = place_of(places_[i]) * 64 + ((columns_[i] - low) >> shift) % 64;
    }
  }
}

#ifdef NDSPARSE_HAS_AVX
__attribute__((target("avx2,bmi2,popcnt"))) bool ColumnRanker::RankWithAvx2(int terms,
                                                                            uint32_t limit,
                                                                            int64_t count,
                                                                            int32_t* sorted) {
  return RankByLevels(terms, limit, count, sorted);
}
#endif

bool ColumnRanker::Rank(int terms, uint32_t limit, int64_t count, int32_t* sorted) {
#ifdef NDSPARSE_HAS_AVX
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) {
    return RankWithAvx2(terms, limit, count, sorted);
  }
#endif
  return RankByLevels(terms, limit, count, sorted);
}

}  // namespace ndsparse::cpu
