// The operands of the kernels in ndsparse/_kernels/structure/matches.py.
#pragma once

#include "common/per_element.h"

namespace ndsparse {

constexpr int kMostLists = 8;

// Positions of entries, or places in a list.
struct Interval {
  int64_t begin, end;
};

// indices: (*batch, nse, d). starts, lengths: (*batch, runs). wanted: (*batch, ends.back()).
template <typename Index>
struct MatchJob {
  using Buffer = ffi::AnyBuffer;

  MatchJob(const Buffer& indices, const Buffer& starts, const Buffer& lengths, const Buffer& wanted,
           const Buffer& result, int64_t n_batch, Integers own_columns, Integers own_ends)
      : nse(TrailingDim(indices, 2)),
        rank(TrailingDim(indices, 1)),
        runs(TrailingDim(starts, 1)),
        elements(BatchSize(result, n_batch)),
        lists(own_columns.size()),
        all_indices(indices, result, n_batch, {nse, rank}),
        all_starts(starts, result, n_batch, {runs}),
        all_lengths(lengths, result, n_batch, {runs}),
        all_wanted(wanted, result, n_batch, {TrailingDim(wanted, 1)}) {
    Require(lists > 0 && lists <= kMostLists && own_ends.size() == own_columns.size(),
            "each list needs a column and an end");
    for (int list = 0; list < lists; ++list) {
      columns[list] = own_columns[list], bounds[list + 1] = own_ends[list];
      Require(IsBelow(columns[list], rank) && bounds[list] <= bounds[list + 1] &&
                  bounds[list + 1] <= TrailingDim(wanted, 1),
              "a list lies outside its operands");
    }
  }

  NDSPARSE_HOST_DEVICE Interval Run(int64_t element, int64_t run) const {
    const int64_t begin = std::clamp<int64_t>(all_starts[element][run], 0, nse);
    return {begin, begin + std::clamp<int64_t>(all_lengths[element][run], 0, nse - begin)};
  }

  // The number of matches of an entry. find(list, coordinate) gives its `places` in each list.
  template <typename Find>
  NDSPARSE_HOST_DEVICE int64_t Match(const Index* entry, Find find, Interval* places) const {
    // Sound operands stay far below this, which keeps the sums of others from overflowing.
    constexpr int64_t kMostMatches = (int64_t{1} << 31) - 1;
    int64_t matches = 1;
    for (int list = 0; list < lists && matches > 0; ++list) {
      places[list] = find(list, entry[columns[list]]);
      const int64_t count = std::min(places[list].end - places[list].begin, +kMostMatches);
      matches = std::min(matches * count, +kMostMatches);
    }
    return matches;
  }

  // Writes the first matches of the entry at `position` to `slots`.
  NDSPARSE_HOST_DEVICE void Write(int64_t position, const Interval* places, Interval slots,
                                  Index* positions, Index* all_places) const {
    for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
      positions[slot] = position;
      uint32_t combination = slot - slots.begin;
      for (int list = lists - 1; list >= 0; --list) {
        const uint32_t count = std::min<int64_t>(places[list].end - places[list].begin, 1u << 31);
        all_places[slot * lists + list] = places[list].begin + combination % count;
        combination /= count;
      }
    }
  }

  int64_t nse, rank, runs, elements;
  int lists;
  int64_t columns[kMostLists] = {}, bounds[kMostLists + 1] = {};
  PerElement<const Index> all_indices, all_starts, all_lengths, all_wanted;
};

// offsets: (*batch, runs + 1). positions: (*batch, size). places: (*batch, size, lists).
template <typename Index>
struct MatchSlots {
  using Buffer = ffi::AnyBuffer;

  MatchSlots(const MatchJob<Index>& job, const Buffer& offsets, const Buffer& positions,
             const Buffer& places, int64_t n_batch, int64_t size)
      : size(size),
        all_offsets(offsets, positions, n_batch, {job.runs + 1}),
        all_positions(positions, positions, n_batch, {size}),
        all_places(places, positions, n_batch, {size, job.lists}) {}

  NDSPARSE_HOST_DEVICE Interval Of(int64_t element, int64_t run) const {
    const int64_t begin = std::clamp<int64_t>(all_offsets[element][run], 0, size);
    return {begin, std::clamp<int64_t>(all_offsets[element][run + 1], begin, size)};
  }

  int64_t size;
  PerElement<const Index> all_offsets;
  PerElement<Index> all_positions, all_places;
};

}  // namespace ndsparse
