// Sorting entries, and grouping or summing equal ones.
#include <algorithm>
#include <cstring>
#include <vector>

#include "common/keys.h"
#include "cpu/runtime/binding.h"
#include "cpu/runtime/team.h"
#include "cpu/structure/blend.h"
#include "cpu/structure/radix.h"
#include "cpu/structure/rows.h"

namespace ndsparse::cpu {
namespace {

// The fields that pack a round's words, and the bits by which it sorts them.
struct Round {
  std::vector<KeyField> fields;
  int low, high;
};

// What all batch elements have in common.
template <typename Index>
struct SortPlan {
  SortPlan(int64_t capacity, Integers all_extents, Integers kept_axes, int64_t n_keys)
      : nse(AsIndex<Index>(capacity)),
        position_bits(BitsFor(capacity)),
        n_keys(n_keys),
        extents(AsIndices<Index>(all_extents)),
        axes(kept_axes.begin(), kept_axes.end()) {
    const auto [spans, key] = PlanSort(all_extents, kept_axes, n_keys, capacity, 64);
    is_complete = key.is_complete;
    for (int round = 0; round < key.rounds; ++round) {
      rounds.push_back({{}, key.LowBit(), key.HighBit(round)});
      for (const KeySpan span : spans) rounds.back().fields.push_back(key.Field(span, round));
    }
    weights = key.rounds == 1 ? WeightsOf(rounds[0].fields) : std::vector<uint64_t>(spans.size());
    for (const int axis : axes) {
      padding.push_back(extents[axis]);
      kept_fields.push_back(rounds[0].fields[axis]);
    }
  }

  Index nse;
  int position_bits, n_keys;
  bool is_complete;
  std::vector<Index> extents, padding;
  std::vector<int> axes;
  std::vector<Round> rounds;
  std::vector<KeyField> kept_fields;
  // Keys of several rounds cut through coordinates, so their words start without one.
  std::vector<uint64_t> weights;
};

// Sorts one element after another in the same workspace.
template <typename Index>
class Sorter {
 public:
  Sorter(const SortPlan<Index>& plan, const Team& team)
      : plan_(plan), team_(team), radix_(team, plan.nse), counts_(team.parts()) {}

  void Sort(const Index* rows, Index* sorted, Index* source) {
    const int64_t count = Order(rows);
    team_.Split(count, [&](Share share) {
      WriteSources(share, source);
      WriteRows(radix_.words() + share.begin, share.end - share.begin,
                sorted + share.begin * plan_.axes.size());
    });
    Pad(sorted, count, {source}, count);
  }

  void Group(const Index* rows, Index* unique, Index* source, Index* slot) {
    const int64_t count = Order(rows);
    team_.Split(count, [&](Share share) {
      WriteSources(share, source);
      counts_[share.part] = MarkGroupStarts(share, slot);
    });
    const int64_t groups = CountsToOffsets(counts_);
    team_.Split(count, [&](Share share) {
      const int64_t first = counts_[share.part];
      uint64_t* words = radix_.words() + share.begin;
      int64_t found = 0;
      for (int64_t i = share.begin; i < share.end; ++i) {
        words[found] = words[i - share.begin];
        found += slot[i];
        slot[i] = first + found - 1;
      }
      WriteRows(words, found, unique + first * plan_.axes.size());
    });
    Pad(unique, groups, {source, slot}, count);
  }

  template <typename Value>
  void Sum(const Index* rows, const Value* values, Index* unique, Value* sums) {
    const int64_t count = Order(rows);
    const uint64_t* words = radix_.words();
    const uint64_t mask = LowBits(plan_.position_bits);
    // A share may open inside an earlier one's group. That much is summed apart, and added last.
    struct Opening {
      int64_t end = 0;
      double total = 0;
    };
    std::vector<Opening> openings(team_.parts());
    std::fill(counts_.begin(), counts_.end(), 0);
    WithDiffer([&](auto differ) {
      team_.Split(count, [&](Share share) {
        Opening opening{share.begin};
        for (int64_t& i = opening.end; i > 0 && i < share.end && !differ(words[i - 1], words[i]);
             ++i) {
          opening.total += values[words[i] & mask];
        }
        openings[share.part] = opening;
        if (share.end == count) return;
        int64_t found = 0;
        for (int64_t i = opening.end; i < share.end; ++i)
          found += i == 0 || differ(words[i - 1], words[i]);
        counts_[share.part] = found;
      });
    });
    CountsToOffsets(counts_);
    int64_t groups = 0;
    WithDiffer([&](auto differ) {
      team_.Split(count, [&](Share share) {
        const int64_t begin = openings[share.part].end, first = counts_[share.part];
        uint64_t* own = radix_.words() + begin;
        const int64_t found = SumRuns(own, share.end - begin, mask, differ, values, sums + first);
        WriteRows(own, found, unique + first * plan_.axes.size());
        if (share.part + 1 == team_.parts()) groups = first + found;
      });
    });
    for (int64_t part = 1; part < team_.parts(); ++part) {
      if (openings[part].total != 0) sums[counts_[part] - 1] += openings[part].total;
    }
    std::fill(sums + groups, sums + plan_.nse, Value{0});
    Pad(unique, groups, {}, count);
  }

 private:
  // Leaves one word per entry in the radix sorter, in order, and returns their number.
  int64_t Order(const Index* rows) {
    rows_ = rows;
    team_.Split(plan_.nse, [&](Share share) { counts_[share.part] = PackEntries(share); });
    int64_t count = counts_[0];
    for (int64_t part = 1; part < team_.parts(); count += counts_[part++]) {
      const uint64_t* packed = radix_.words() + team_.Boundary(plan_.nse, part);
      uint64_t* target = radix_.words() + count;
      if (target != packed) std::memmove(target, packed, counts_[part] * sizeof(uint64_t));
    }
    if (plan_.rounds.size() > 1 && IsInOrder(count)) return count;
    for (const Round& round : plan_.rounds) {
      if (plan_.rounds.size() > 1) team_.Split(count, [&](Share s) { Repack(s, round); });
      radix_.Sort(count, round.low, round.high);
    }
    return count;
  }

  const Index* RowOf(uint64_t word) const {
    return rows_ + (word & LowBits(plan_.position_bits)) * plan_.extents.size();
  }

  int64_t PackEntries(Share share) const {
    int64_t count = 0;
    WithRank<Index>(plan_.extents.size(), [&](auto rank) {
      const auto extents = PerAxis(plan_.extents, rank);
      const auto weights = PerAxis(plan_.weights, rank);
      uint64_t* const first = radix_.words() + share.begin;
      uint64_t* next = first;
      const Index* row = rows_ + share.begin * rank;
      for (int64_t i = share.begin, end = share.end; i < end; ++i, row += rank) {
        *next = WeightedSum(row, weights, rank) + i;
        next += IsEntry(row, extents, rank);
      }
      count = next - first;
    });
    return count;
  }

  void Repack(Share share, const Round& round) const {
    const Rank<0> rank{static_cast<int>(plan_.extents.size())};
    uint64_t* words = radix_.words();
    for (int64_t i = share.begin; i < share.end; ++i) {
      const uint64_t position = words[i] & LowBits(plan_.position_bits);
      words[i] = PackKey(RowOf(position), round.fields, rank) | position;
    }
  }

  bool IsInOrder(int64_t count) const {
    return std::is_sorted(radix_.words(), radix_.words() + count, [&](uint64_t a, uint64_t b) {
      for (int key = 0; key < plan_.n_keys; ++key) {
        const Index left = RowOf(a)[plan_.axes[key]], right = RowOf(b)[plan_.axes[key]];
        if (left != right) return left < right;
      }
      return false;
    });
  }

  // Calls body(differ), where differ(a, b) says whether two words belong to different groups.
  template <typename Body>
  void WithDiffer(Body body) const {
    if (plan_.is_complete) {
      return body([keys = ~LowBits(plan_.position_bits)](uint64_t a, uint64_t b) {
        return ((a ^ b) & keys) != 0;
      });
    }
    body([this](uint64_t a, uint64_t b) {
      return std::any_of(plan_.axes.begin(), plan_.axes.end(),
                         [&](int axis) { return RowOf(a)[axis] != RowOf(b)[axis]; });
    });
  }

  int64_t MarkGroupStarts(Share share, Index* starts) const {
    const uint64_t* words = radix_.words();
    int64_t count = 0;
    WithDiffer([&](auto differ) {
      int64_t found = 0;
      for (int64_t i = share.begin, end = share.end; i < end; ++i) {
        found += starts[i] = i == 0 || differ(words[i - 1], words[i]);
      }
      count = found;
    });
    return count;
  }

  // Moves one word of each run to the front, and returns the number of runs.
  template <typename Differ, typename Value>
  static int64_t SumRuns(uint64_t* words, int64_t count, uint64_t mask, Differ differ,
                         const Value* values, Value* sums) {
    if (count == 0) return 0;
    int64_t last = 0;
    uint64_t previous = words[0];
    double total = 0;
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t word = words[i];
      const bool starts = differ(std::exchange(previous, word), word);
      last += starts;
      words[last] = word;
      total = Blend(starts, 0.0, total) + values[word & mask];
      sums[last] = total;
    }
    return last + 1;
  }

  void WriteSources(Share share, Index* source) const {
    const uint64_t *words = radix_.words(), mask = LowBits(plan_.position_bits);
    for (int64_t i = share.begin; i < share.end; ++i) source[i] = words[i] & mask;
  }

  void WriteRows(const uint64_t* words, int64_t count, Index* out) const {
    if (!plan_.is_complete) {
      for (int64_t i = 0; i < count; ++i) {
        for (const int axis : plan_.axes) *out++ = RowOf(words[i])[axis];
      }
      return;
    }
    WithRank<Index>(plan_.axes.size(), [&](auto rank) {
      const auto fields = PerAxis(plan_.kept_fields, rank);
      for (int64_t i = 0; i < count; ++i) {
        for (int axis = 0; axis < rank; ++axis)
          out[i * rank + axis] = fields[axis].Unpack(words[i]);
      }
    });
  }

  void Pad(Index* rows, int64_t used_rows, std::initializer_list<Index*> lists,
           int64_t used) const {
    if (used_rows == plan_.nse) return;
    team_.Split(plan_.nse - used_rows, [&](Share share) {
      const int64_t begin = used_rows + share.begin, end = used_rows + share.end;
      PadRows(rows, begin, end, plan_.padding);
      if (used >= end) return;
      for (Index* list : lists) std::fill(list + std::max(begin, used), list + end, plan_.nse);
    });
  }

  const SortPlan<Index>& plan_;
  const Team& team_;
  RadixSorter radix_;
  std::vector<int64_t> counts_;
  const Index* rows_ = nullptr;
};

// indices: (*batch, nse, d). kept: (*batch, nse, len(axes)). source, slot: (*batch, nse).
void SortOrGroup(ffi::ThreadPool& pool, ffi::AnyBuffer indices, ffi::Result<ffi::AnyBuffer>& kept,
                 ffi::Result<ffi::AnyBuffer>& source, ffi::Result<ffi::AnyBuffer>* slot,
                 int64_t n_batch, Integers extents, Integers axes, int64_t n_keys) {
  const int64_t nse = TrailingDim(indices, 2), rank = TrailingDim(indices, 1);
  Require(rank == static_cast<int64_t>(extents.size()), "each coordinate needs an extent");
  WithIndexType(indices, [&](auto zero) {
    using Index = decltype(zero);
    const SortPlan<Index> plan(nse, extents, axes, n_keys);
    Index *all_kept = OutputOf<Index>(kept), *sources = OutputOf<Index>(source);
    Index* slots = slot ? OutputOf<Index>(*slot) : nullptr;
    ForElements(pool, BatchSize(indices, n_batch), nse,
                [&](const Team& team, int64_t first, int64_t last) {
                  Sorter<Index> sorter(plan, team);
                  for (int64_t at = first * nse; at < last * nse; at += nse) {
                    const Index* rows = DataOf<Index>(indices) + at * rank;
                    if (slots) {
                      sorter.Group(rows, all_kept + at * axes.size(), sources + at, slots + at);
                    } else {
                      sorter.Sort(rows, all_kept + at * axes.size(), sources + at);
                    }
                  }
                });
  });
}

void Sort(ffi::ThreadPool pool, ffi::AnyBuffer indices, ffi::Result<ffi::AnyBuffer> sorted,
          ffi::Result<ffi::AnyBuffer> source, int64_t n_batch, Integers extents, Integers axes,
          int64_t n_keys) {
  SortOrGroup(pool, indices, sorted, source, nullptr, n_batch, extents, axes, n_keys);
}

void Group(ffi::ThreadPool pool, ffi::AnyBuffer indices, ffi::Result<ffi::AnyBuffer> unique,
           ffi::Result<ffi::AnyBuffer> source, ffi::Result<ffi::AnyBuffer> slot, int64_t n_batch,
           Integers extents, Integers axes, int64_t n_keys) {
  SortOrGroup(pool, indices, unique, source, &slot, n_batch, extents, axes, n_keys);
}

// data, sums: (*batch, nse).
void SumGroups(ffi::ThreadPool pool, ffi::AnyBuffer indices, ffi::AnyBuffer data,
               ffi::Result<ffi::AnyBuffer> unique, ffi::Result<ffi::AnyBuffer> sums,
               int64_t n_batch, Integers extents, Integers axes, int64_t n_keys) {
  const int64_t nse = TrailingDim(indices, 2), rank = TrailingDim(indices, 1);
  Require(rank == static_cast<int64_t>(extents.size()), "each coordinate needs an extent");
  Require(TrailingDim(data, 1) == nse, "each entry needs a value");
  const BatchMap map_indices(indices, *sums, n_batch), map_data(data, *sums, n_batch);
  WithIndexType(indices, [&](auto zero) {
    using Index = decltype(zero);
    const SortPlan<Index> plan(nse, extents, axes, n_keys);
    Index* all_unique = OutputOf<Index>(unique);
    void* all_sums = OutputOf<void>(sums);
    const auto sum_run = [&](const Team& team, int64_t first, int64_t last) {
      Sorter<Index> sorter(plan, team);
      WithFloatType(data, [&](auto value) {
        using Value = decltype(value);
        for (int64_t element = first; element < last; ++element) {
          sorter.Sum(DataOf<Index>(indices) + map_indices(element) * nse * rank,
                     DataOf<Value>(data) + map_data(element) * nse,
                     all_unique + element * nse * axes.size(),
                     static_cast<Value*>(all_sums) + element * nse);
        }
      });
    };
    ForElements(pool, BatchSize(*sums, n_batch), nse, sum_run);
  });
}

template <int kArgs, int kResults>
auto BindSort() {
  return BindOnPool<kArgs, kResults>()
      .template Attr<Integers>("extents")
      .template Attr<Integers>("axes")
      .template Attr<int64_t>("n_keys");
}

NDSPARSE_HANDLER(sort, Sort, (BindSort<1, 2>()));
NDSPARSE_HANDLER(group, Group, (BindSort<1, 3>()));
NDSPARSE_HANDLER(sum_groups, SumGroups, (BindSort<2, 2>()));

}  // namespace
}  // namespace ndsparse::cpu
