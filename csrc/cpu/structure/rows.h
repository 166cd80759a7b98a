// Loops over rows of coordinates.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "common/keys.h"

namespace ndsparse::cpu {

// One value per axis. A local copy stays in registers, because no store can alias it.
template <typename T, int kRank>
auto PerAxis(const std::vector<T>& values, Rank<kRank>) {
  if constexpr (kRank == 0) {
    return values.data();
  } else {
    std::array<T, kRank> copy;
    std::copy_n(values.begin(), kRank, copy.begin());
    return copy;
  }
}

// Where fields hold whole coordinates, a key is their weighted sum: far fewer instructions than
// shifts by variable amounts.
inline std::vector<uint64_t> WeightsOf(const std::vector<KeyField>& fields) {
  std::vector<uint64_t> weights;
  for (const KeyField& field : fields) weights.push_back(field.Pack(1));
  return weights;
}

template <typename Index, typename Weights, int kRank>
uint64_t WeightedSum(const Index* row, const Weights& weights, Rank<kRank> rank) {
  uint64_t sum = 0;
  for (int axis = 0; axis < rank; ++axis) {
    sum += static_cast<std::make_unsigned_t<Index>>(row[axis]) * weights[axis];
  }
  return sum;
}

// The number of entries in a canonical pattern, whose padding comes last.
template <typename Index>
int64_t CountEntries(const Index* rows, int64_t nse, const std::vector<Index>& extents) {
  const Rank<0> rank{static_cast<int>(extents.size())};
  const auto is_entry = [&](int64_t i) { return IsEntry(rows + i * rank, extents, rank); };
  return is_entry(nse - 1) ? nse : PartitionPoint<int64_t>(0, nse, is_entry);
}

// Writes `padding` to the rows [begin, end).
template <typename Index>
void PadRows(Index* rows, int64_t begin, int64_t end, const std::vector<Index>& padding) {
  if (begin >= end) return;
  // Doubling a prefix, up to a size that stays in the cache, is fast for every rank.
  constexpr int64_t kLongestCopy = 512;
  const int64_t rank = padding.size();
  Index* first = rows + begin * rank;
  std::copy(padding.begin(), padding.end(), first);
  for (int64_t done = 1, step; done < end - begin; done += step) {
    step = std::min({done, end - begin - done, kLongestCopy});
    std::copy_n(first, step * rank, first + done * rank);
  }
}

}  // namespace ndsparse::cpu
