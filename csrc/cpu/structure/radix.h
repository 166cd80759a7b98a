// A stable radix sort of 64-bit words by a range of their bits.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "cpu/runtime/team.h"

namespace ndsparse::cpu {

// Lists that fit the cache are sorted least significant digit first. Longer ones are first split by
// their top digit, so that only one pass goes through memory.
class RadixSorter {
 public:
  RadixSorter(const Team& team, int64_t capacity)
      : team_(team),
        memory_(Workspace<uint64_t>(2 * capacity)),
        words_(memory_.get()),
        spare_(words_ + capacity) {}

  // Sorting moves the words: ask again afterwards.
  uint64_t* words() const { return words_; }

  // Orders the first `count` words by their bits [low, high). Higher bits are zero.
  void Sort(int64_t count, int low, int high) {
    const auto less = [low](uint64_t a, uint64_t b) { return a >> low < b >> low; };
    if (low >= high || std::is_sorted(words_, words_ + count, less)) return;
    const List list{words_, spare_, count, low, high};
    if (SortList(team_, list, counters_) != words_) std::swap(words_, spare_);
  }

 private:
  static constexpr int64_t kInsertionLimit = 24, kCacheLimit = 32768;
  static constexpr int kWidestCachedDigit = 14, kWidestTopDigit = 9, kBucketBits = 12;

  struct List {
    uint64_t *words, *spare;
    int64_t count;
    int low, high;
  };

  // These return whichever of the list's buffers holds the result.
  static uint64_t* SortList(const Team& team, List list, std::vector<uint16_t>& counters) {
    if (list.low >= list.high) return list.words;
    if (list.count <= kInsertionLimit) return InsertionSort(list);
    return list.count <= kCacheLimit ? SortInCache(list, counters) : SplitAndSort(team, list);
  }

  static uint64_t* InsertionSort(List list) {
    uint64_t* words = list.words;
    for (int64_t i = 1; i < list.count; ++i) {
      const uint64_t word = words[i], last_equal = word | LowBits(list.low);
      int64_t hole = i;
      for (; hole > 0 && words[hole - 1] > last_equal; --hole) words[hole] = words[hole - 1];
      words[hole] = word;
    }
    return words;
  }

  static uint64_t* SortInCache(List list, std::vector<uint16_t>& counters) {
    // A histogram never has many more buckets than there are words.
    const int widest = std::min(BitsFor(list.count), kWidestCachedDigit);
    for (int passes = CeilDiv(list.high - list.low, widest); passes > 0; --passes) {
      const int bits = CeilDiv(list.high - list.low, passes);
      counters.assign(size_t{1} << bits, 0);
      CountDigits(list.words, list.count, list.low, bits, counters.data());
      uint16_t total = 0;
      for (uint16_t& counter : counters) total += std::exchange(counter, total);
      Scatter(list.words, list.count, list.low, bits, counters.data(), list.spare);
      std::swap(list.words, list.spare);
      list.low += bits;
    }
    return list.words;
  }

  static uint64_t* SplitAndSort(const Team& team, List list) {
    const int bits = list.high - list.low <= kWidestTopDigit
                         ? list.high - list.low
                         : std::min(BitsFor(list.count) - kBucketBits, kWidestTopDigit);
    const int shift = list.high - bits;
    const int64_t buckets = int64_t{1} << bits;
    std::vector<int64_t> counters(team.parts() * buckets), starts(buckets + 1);
    team.Split(list.count, [&](Share share) {
      CountDigits(list.words + share.begin, share.end - share.begin, shift, bits,
                  &counters[share.part * buckets]);
    });
    for (int64_t bucket = 0, total = 0; bucket < buckets; starts[++bucket] = total) {
      for (int64_t part = 0; part < team.parts(); ++part) {
        total += std::exchange(counters[part * buckets + bucket], total);
      }
    }
    team.Split(list.count, [&](Share share) {
      Scatter(list.words + share.begin, share.end - share.begin, shift, bits,
              &counters[share.part * buckets], list.spare);
    });

    const auto sort_bucket = [&](const Team& by, int64_t bucket, std::vector<uint16_t>& workspace) {
      const int64_t begin = starts[bucket], count = starts[bucket + 1] - begin;
      uint64_t* home = list.spare + begin;
      const uint64_t* sorted =
          SortList(by, {home, list.words + begin, count, list.low, shift}, workspace);
      if (sorted == home) return;
      by.Split(count, [&](Share share) {
        std::copy(sorted + share.begin, sorted + share.end, home + share.begin);
      });
    };
    // A bucket that would hold up one thread is left for the whole team.
    const auto is_large = [&](int64_t bucket) {
      return starts[bucket + 1] - starts[bucket] >
             std::max(kCacheLimit, list.count / team.parts() / 2);
    };
    team.Split(list.count, [&](Share share) {
      std::vector<uint16_t> workspace;
      for (int64_t bucket = 0; bucket < buckets; ++bucket) {
        const bool is_own = starts[bucket] >= share.begin && starts[bucket] < share.end;
        if (is_own && !is_large(bucket)) sort_bucket(team.AtMost(1), bucket, workspace);
      }
    });
    std::vector<uint16_t> workspace;
    for (int64_t bucket = 0; bucket < buckets; ++bucket) {
      if (is_large(bucket)) sort_bucket(team, bucket, workspace);
    }
    return list.spare;
  }

  template <typename Counter>
  static void CountDigits(const uint64_t* words, int64_t count, int shift, int bits,
                          Counter* counters) {
    const uint64_t mask = LowBits(bits);
    for (int64_t i = 0; i < count; ++i) ++counters[words[i] >> shift & mask];
  }

  template <typename Counter>
  static void Scatter(const uint64_t* words, int64_t count, int shift, int bits, Counter* next,
                      uint64_t* to) {
    const uint64_t mask = LowBits(bits);
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t word = words[i];
      to[next[word >> shift & mask]++] = word;
    }
  }

  const Team& team_;
  std::unique_ptr<uint64_t[]> memory_;
  uint64_t *words_, *spare_;
  std::vector<uint16_t> counters_;
};

}  // namespace ndsparse::cpu
