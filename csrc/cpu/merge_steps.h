// Merging two short ascending lists into a record of where each result comes from.
#pragma once

#include <cstdint>

namespace ndsparse::cpu {

// Positions in the two lists, or -1 where one lacks the item.
struct MergeStep {
  int16_t a, b;
};

// Ends each list of keys. Real keys are smaller.
constexpr uint64_t kEndOfKeys = ~uint64_t{0};

// One merge in progress. It may write one step past those that it counts.
template <bool kIntersect>
struct MergeCursor {
  const uint64_t *keys_a, *keys_b;
  MergeStep* next;
  int64_t a = 0, b = 0;

  bool IsDone() const {
    return kIntersect ? (keys_a[a] | keys_b[b]) >> 63 : (keys_a[a] & keys_b[b]) >> 63;
  }

  void Advance() { Advance(keys_a[a] <= keys_b[b], keys_b[b] <= keys_a[a]); }

  // Which list goes next is unpredictable, so nothing here branches.
  void Advance(int64_t from_a, int64_t from_b) {
    if constexpr (kIntersect) {
      *next = {static_cast<int16_t>(a), static_cast<int16_t>(b)};
      next += from_a & from_b;
    } else {
      *next++ = {static_cast<int16_t>(a | (from_a - 1)), static_cast<int16_t>(b | (from_b - 1))};
    }
    a += from_a;
    b += from_b;
  }
};

// Each step waits for the loads of the one before, so two merges take little longer than one.
template <bool kIntersect>
void MergeBoth(MergeCursor<kIntersect>& first, MergeCursor<kIntersect>& second) {
  MergeCursor<kIntersect> x = first, y = second;
  while (!x.IsDone() && !y.IsDone()) {
    x.Advance();
    y.Advance();
  }
  while (!x.IsDone()) x.Advance();
  while (!y.IsDone()) y.Advance();
  first = x;
  second = y;
}

}  // namespace ndsparse::cpu
