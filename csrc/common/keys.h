// Packing coordinates into integers that compare in row-major order.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "common/coordinates.h"

namespace ndsparse {

// Where (part of) one coordinate lies in a machine word.
struct KeyField {
  uint64_t mask = 0;
  int dropped = 0, shift = 0;

  template <typename Word = uint64_t, typename Index>
  NDSPARSE_HOST_DEVICE Word Pack(Index coordinate) const {
    const auto bits = static_cast<std::make_unsigned_t<Index>>(coordinate);
    return (static_cast<Word>(bits >> dropped) & static_cast<Word>(mask)) << shift;
  }
  template <typename Word>
  NDSPARSE_HOST_DEVICE Word Unpack(Word word) const {
    return word >> shift & static_cast<Word>(mask);
  }
};

// The bits of a key that one coordinate takes. A key may be longer than any word.
struct KeySpan {
  int low = 0, high = 0;

  // The field for a word that holds the key's bits [first, last) at `shift` and above.
  NDSPARSE_HOST_DEVICE KeyField InWindow(int first, int last, int shift) const {
    const int from = std::max(first, low), to = std::min(last, high);
    return from < to ? KeyField{LowBits(to - from), from - low, from - first + shift} : KeyField{};
  }
};

// Coordinates side by side, the first in the highest bits.
struct KeyLayout {
  explicit KeyLayout(Integers extents) : spans(extents.size()) {
    for (int64_t axis = extents.size() - 1; axis >= 0; --axis) Prepend(axis, extents[axis]);
  }

  // Only the first `count` of `axes`.
  KeyLayout(Integers extents, Integers axes, int64_t count) : spans(extents.size()) {
    Require(count >= 0 && count <= static_cast<int64_t>(axes.size()), "more keys than axes");
    for (int64_t i = count - 1; i >= 0; --i) {
      Require(IsBelow(axes[i], extents.size()), "an axis is out of range");
      const bool repeats = std::count(axes.begin(), axes.begin() + i, axes[i]) > 0;
      if (!repeats) Prepend(axes[i], extents[axes[i]]);
    }
  }

  // One word holds the whole key, and has larger values to spare for marking the end of a list.
  bool fits_word() const { return bits < 64; }

  std::vector<KeyField> Fields() const {
    std::vector<KeyField> fields;
    for (const KeySpan span : spans) fields.push_back(span.InWindow(0, 63, 0));
    return fields;
  }

  std::vector<KeySpan> spans;
  int bits = 0;

 private:
  void Prepend(int64_t axis, int64_t extent) {
    spans[axis] = {bits, bits + BitsFor(extent)};
    bits = spans[axis].high;
  }
};

// While it is sorted, an entry is one word: its position in the low bits, and its key above.
//
// When all the kept coordinates fit, the word is complete and the input is not read again.
// Otherwise each round sorts by one window of the key, least significant first, and coordinates are
// fetched by position.
struct SortKey {
  int position_bits, window_bits, key_bits, unsorted_bits, rounds;
  bool is_complete;

  NDSPARSE_HOST_DEVICE KeyField Field(KeySpan span, int round) const {
    return span.InWindow(round * window_bits, (round + 1) * window_bits, position_bits);
  }
  // A round sorts by the bits [LowBit, HighBit) of the words.
  NDSPARSE_HOST_DEVICE int LowBit() const { return position_bits + unsorted_bits; }
  NDSPARSE_HOST_DEVICE int HighBit(int round) const {
    return position_bits + std::min(window_bits, key_bits - round * window_bits);
  }
};

inline std::pair<std::vector<KeySpan>, SortKey> PlanSort(Integers extents, Integers axes,
                                                         int64_t n_keys, int64_t nse,
                                                         int word_bits) {
  const KeyLayout kept(extents, axes, axes.size()), key(extents, axes, n_keys);
  const int position_bits = BitsFor(nse), window = word_bits - position_bits;
  // Strictly less, so that no shift is by the full width of a word.
  if (kept.bits < window) {
    return {kept.spans, {position_bits, window, kept.bits, kept.bits - key.bits, 1, true}};
  }
  const int rounds = std::max<int>(1, CeilDiv(key.bits, window));
  return {key.spans, {position_bits, window, key.bits, 0, rounds, false}};
}

template <typename Index, typename Fields, int kRank>
NDSPARSE_HOST_DEVICE uint64_t PackKey(const Index* row, const Fields& fields, Rank<kRank> rank) {
  uint64_t key = 0;
  for (int axis = 0; axis < rank; ++axis) key |= fields[axis].Pack(row[axis]);
  return key;
}

}  // namespace ndsparse
