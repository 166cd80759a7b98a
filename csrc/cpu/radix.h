// A stable radix sort of 64-bit items by a range of their bits.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "cpu/team.h"

namespace ndsparse::cpu {

class RadixSorter {
 public:
  RadixSorter(const Team& team, int64_t capacity)
      : team_(team),
        memory_(Workspace<uint64_t>(2 * capacity)),
        items_(memory_.get()),
        spare_(items_ + capacity) {}

  // Sorting moves the items: ask again afterwards.
  uint64_t* items() const { return items_; }

  // Orders the first `count` items by their bits [low, high). Higher bits are zero.
  void Sort(int64_t count, int low, int high) {
    if (low >= high) return;
    const auto less = [low](uint64_t a, uint64_t b) { return a >> low < b >> low; };
    if (std::is_sorted(items_, items_ + count, less)) return;
    if (count <= kInsertionLimit) return InsertionSort(count, less);
    // A histogram never has many more buckets than items.
    const int widest = std::clamp(BitsFor(count / team_.parts()), 1, kWidestDigit);
    for (int passes = DivideUp(high - low, widest); passes > 0; --passes) {
      const int bits = DivideUp(high - low, passes);
      SortByDigit(count, low, bits);
      low += bits;
    }
  }

 private:
  static constexpr int64_t kInsertionLimit = 24;
  static constexpr int kWidestDigit = 12;

  template <typename Less>
  void InsertionSort(int64_t count, Less less) {
    for (int64_t i = 1; i < count; ++i) {
      const uint64_t item = items_[i];
      int64_t hole = i;
      for (; hole > 0 && less(item, items_[hole - 1]); --hole) items_[hole] = items_[hole - 1];
      items_[hole] = item;
    }
  }

  void SortByDigit(int64_t count, int shift, int bits) {
    const int64_t buckets = int64_t{1} << bits, parts = team_.parts();
    const uint64_t mask = buckets - 1;
    const uint64_t* from = items_;
    uint64_t* to = spare_;
    offsets_.assign(parts * buckets, 0);
    int64_t* offsets = offsets_.data();
    team_.Split(count, [=](Share share) {
      int64_t* own = offsets + share.part * buckets;
      const uint64_t own_mask = mask;
      for (int64_t i = share.begin; i < share.end; ++i) ++own[from[i] >> shift & own_mask];
    });
    int64_t total = 0;
    for (int64_t bucket = 0; bucket < buckets; ++bucket) {
      for (int64_t part = 0; part < parts; ++part) {
        total += std::exchange(offsets[part * buckets + bucket], total);
      }
    }
    team_.Split(count, [=](Share share) {
      int64_t* own = offsets + share.part * buckets;
      const uint64_t own_mask = mask;
      for (int64_t i = share.begin; i < share.end; ++i) {
        const uint64_t item = from[i];
        to[own[item >> shift & own_mask]++] = item;
      }
    });
    std::swap(items_, spare_);
  }

  const Team& team_;
  std::unique_ptr<uint64_t[]> memory_;
  uint64_t *items_, *spare_;
  std::vector<int64_t> offsets_;
};

}  // namespace ndsparse::cpu
