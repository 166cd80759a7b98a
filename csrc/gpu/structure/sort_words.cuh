// Entries as the words that get sorted (see SortKey): making them, ordering a tile of them, and
// turning them into results.
#pragma once

#include <cub/block/block_radix_rank.cuh>

#include "common/keys.h"
#include "gpu/structure/tiles.cuh"

namespace ndsparse::gpu {

constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;

template <typename Index>
struct SortProblem {
  const Index* indices;
  Index *kept, *source;
  Index* slot;  // Null unless equal entries are grouped.
  int64_t nse;
  int n_keys;
  SortKey key;
  PerAxis<Index> extents;
  PerAxis<int> axes;
  PerAxis<KeySpan> spans;
};

// One batch element of a problem.
template <typename Word, typename Index>
struct SortElement {
  __device__ SortElement(const SortProblem<Index>& problem, int64_t element)
      : problem(problem),
        first(element * problem.nse),
        rows(problem.indices + first * problem.extents.rank) {}

  __device__ Word PositionOf(Word word) const {
    return word & static_cast<Word>(LowBits(problem.key.position_bits));
  }
  __device__ Index Coordinate(Word word, int axis) const {
    return __ldg(rows + PositionOf(word) * problem.extents.rank + axis);
  }

  // Adds the key of `round` to words that hold only a position. Returns a bit for each entry.
  template <int kItems>
  __device__ unsigned AddKeys(Word (&words)[kItems], int round) const {
    using Unsigned = std::make_unsigned_t<Index>;
    unsigned is_entry = ~0u;
    for (int axis = 0; axis < problem.extents.rank; ++axis) {
      const KeyField field = problem.key.Field(problem.spans[axis], round);
      const Unsigned extent = problem.extents[axis];
      Unsigned coordinates[kItems];
#pragma unroll
      for (int k = 0; k < kItems; ++k) coordinates[k] = Coordinate(words[k], axis);
#pragma unroll
      for (int k = 0; k < kItems; ++k) {
        words[k] |= field.Pack<Word>(coordinates[k]);
        is_entry &= ~(unsigned{coordinates[k] >= extent} << k);
      }
    }
    return is_entry;
  }

  // For words of the first round.
  __device__ bool AreOutOfOrder(Word earlier, Word later) const {
    if (problem.key.rounds == 1)
      return later >> problem.key.LowBit() < earlier >> problem.key.LowBit();
    for (int key = 0; key < problem.n_keys; ++key) {
      const Index a = Coordinate(earlier, problem.axes[key]),
                  b = Coordinate(later, problem.axes[key]);
      if (a != b) return b < a;
    }
    return false;
  }

  __device__ bool Differ(Word a, Word b) const {
    if (problem.key.is_complete) return (a ^ b) >> problem.key.position_bits;
    bool differ = false;
    for (int i = 0; i < problem.axes.rank; ++i) {
      differ |= Coordinate(a, problem.axes[i]) != Coordinate(b, problem.axes[i]);
    }
    return differ;
  }

  // Stores the words of the tile's entries at target(count), and returns their count.
  template <int kThreads, int kItems, typename Target>
  __device__ int PackTile(const Tile& tile, Target target) const {
    Word words[kItems];
    unsigned selected = 0;
#pragma unroll
    for (int k = 0; k < kItems; ++k) {
      const int64_t position = tile.begin + Striped<kThreads>(k);
      words[k] = std::min(position, problem.nse - 1);
      selected |= unsigned{position < problem.nse} << k;
    }
    selected &= AddKeys(words, 0);
    int ranks[kItems];
    const int count = RankSelected<kThreads>(selected, ranks);
    Word* list = target(count);
#pragma unroll
    for (int k = 0; k < kItems; ++k) {
      if (selected >> k & 1) list[ranks[k]] = words[k];
    }
    return count;
  }

  // Writes the results for `count` sorted words in shared memory. `before` precedes them, unless
  // this is the first tile.
  template <int kThreads, int kItems>
  __device__ void WriteTile(const Tile& tile, Word* list, int count, Word before,
                            const TileChain& groups) const {
    const int64_t at = first + tile.begin;
    for (int i = threadIdx.x; i < count; i += kThreads)
      problem.source[at + i] = PositionOf(list[i]);
    if (!problem.slot) return WriteKept<kThreads>(at, list, count);

    Word words[kItems];
    unsigned starts = 0;
#pragma unroll
    for (int k = 0; k < kItems; ++k) {
      const int i = Striped<kThreads>(k);
      if (i >= count) continue;
      words[k] = list[i];
      starts |= unsigned{tile.begin + i == 0 || Differ(i > 0 ? list[i - 1] : before, words[k])}
                << k;
    }
    int ranks[kItems];
    const int found = RankSelected<kThreads>(starts, ranks);
#pragma unroll
    for (int k = 0; k < kItems; ++k) {
      if (starts >> k & 1) list[ranks[k]] = words[k];
    }
    const int64_t offset = groups.Offset(tile, found);
#pragma unroll
    for (int k = 0; k < kItems; ++k) {
      const int i = Striped<kThreads>(k);
      if (i < count) problem.slot[at + i] = offset + ranks[k] + (starts >> k & 1) - 1;
    }
    WriteKept<kThreads>(first + offset, list, found);
  }

  template <int kThreads>
  __device__ void WriteKept(int64_t at, const Word* list, int count) const {
    const int rank = problem.axes.rank;
    WriteRows(problem.kept + at * rank, count, rank, threadIdx.x, kThreads, [&](int kept_axis) {
      const int axis = problem.axes[kept_axis];
      return [this, list, axis, field = problem.key.Field(problem.spans[axis], 0)](int i) -> Index {
        return problem.key.is_complete ? field.Unpack(list[i]) : Coordinate(list[i], axis);
      };
    });
  }

  const SortProblem<Index>& problem;
  const int64_t first;
  const Index* const rows;
};

// The bits of a word from `shift` up, as many as a pass sorts by.
struct DigitAt {
  int shift;
  template <typename Word>
  __device__ uint32_t Digit(Word word) const {
    return word >> shift & (kDigits - 1);
  }
};

template <int kThreads>
using DigitRanker = cub::BlockRadixRankMatch<kThreads, kDigitBits, false>;

// The order in which the ranker takes a tile: each warp has a stretch, striped over its lanes.
template <int kItems>
__device__ int WarpStriped(int k) {
  return (threadIdx.x / kWarpSize * kItems + k) * kWarpSize + Lane();
}

}  // namespace ndsparse::gpu
