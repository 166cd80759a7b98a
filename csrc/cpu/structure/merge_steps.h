// Merging two short ascending lists into a record of where each result comes from.
#pragma once

#include <algorithm>
#include <cstdint>

namespace ndsparse::cpu {

// Positions in the two lists, or -1 where one lacks the item.
struct MergeStep {
  int16_t a, b;
};

// Ends each list of keys. Real keys are smaller.
constexpr uint64_t kEndOfKeys = ~uint64_t{0};

// One merge in progress. It writes one step past those that it counts.
template <bool kIntersect>
struct MergeCursor {
  const uint64_t *keys_a, *keys_b;
  int64_t count_a, count_b;
  MergeStep *first, *next = first;
  int64_t a = 0, b = 0;

  // So many steps can follow without a look at the ends of the lists.
  int64_t SafeSteps() const {
    return kIntersect && (a == count_a || b == count_b) ? 0 : std::max(count_a - a, count_b - b);
  }

  void Advance() {
    const uint64_t key_a = keys_a[a], key_b = keys_b[b];
    Advance(key_a <= key_b, key_b <= key_a, key_a == key_b);
  }

  // Which list goes next is unpredictable, so nothing here branches.
  void Advance(bool from_a, bool from_b, bool from_both) {
    next->a = a;
    next->b = b;
    next += !kIntersect || from_both;
    a += from_a;
    b += from_b;
  }

  // Returns the number of steps. A list that did not advance lacked the item.
  int64_t Finish() {
    const int64_t count = next - first;
    next->a = a;
    next->b = b;
    for (int64_t i = 0; !kIntersect && i < count; ++i) {
      // ORing with all ones gives -1 without a branch.
      first[i].a |= -(first[i].a == first[i + 1].a);
      first[i].b |= -(first[i].b == first[i + 1].b);
    }
    return count;
  }
};

// Each step waits for the loads of the one before, so two merges take little longer than one.
template <bool kIntersect>
[[gnu::noinline]] void MergeBoth(MergeCursor<kIntersect>& first, MergeCursor<kIntersect>& second) {
  MergeCursor<kIntersect> x = first, y = second;
  while (int64_t steps = std::min(x.SafeSteps(), y.SafeSteps())) {
    for (; steps > 0; --steps) {
      x.Advance();
      y.Advance();
    }
  }
  while (x.SafeSteps()) x.Advance();
  while (y.SafeSteps()) y.Advance();
  first = x;
  second = y;
}

}  // namespace ndsparse::cpu
