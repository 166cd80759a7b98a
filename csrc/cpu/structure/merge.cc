// The union or intersection of two canonical patterns.
//
// The merged order is cut into tiles that fit the first-level cache. One pass merges each tile into
// steps, which also gives its size; a second writes the results where they belong.
#include <algorithm>
#include <cstring>
#include <functional>
#include <string_view>
#include <vector>

#include "common/keys.h"
#include "cpu/runtime/binding.h"
#include "cpu/runtime/team.h"
#include "cpu/structure/blend.h"
#include "cpu/structure/merge_steps.h"
#include "cpu/structure/rows.h"

namespace ndsparse::cpu {
namespace {

// A tile has this many rows of one operand, and no more of the other.
constexpr int64_t kTile = 640;

template <typename Index>
struct MergePlan {
  Index nse_a, nse_b, nse;
  bool intersect, keys_fit;
  std::vector<Index> extents;
  std::vector<uint64_t> weights;
};

// Positions in the two operands.
struct Cut {
  int64_t a, b;
};

// The steps that merge [from, to) of one batch element. `at` counts results through the batch.
struct MergedTile {
  int64_t element;
  Cut from, to;
  const MergeStep* steps;
  int64_t count, at;
};

// Writes what goes with the merged coordinates: positions, or values.
struct Payload {
  std::function<void(const MergedTile&)> write;
  std::function<void(int64_t begin, int64_t end)> pad;
};

template <typename Index>
class Merger {
 public:
  Merger(const MergePlan<Index>& plan, const Team& team)
      : plan_(plan),
        team_(team),
        rank_{static_cast<int>(plan.extents.size())},
        steps_(Workspace<MergeStep>(StepsNeeded(int64_t{plan.nse_a} + plan.nse_b))) {}

  void Merge(const Index* a, const Index* b, int64_t element, Index* merged,
             const Payload& payload) {
    const int64_t start = element * plan_.nse;
    a_ = a;
    b_ = b;
    const int64_t tiles = CutIntoTiles();
    offsets_.assign(tiles + 1, 0);
    team_.Split(tiles, [&](Share share) {
      plan_.intersect ? FindSteps<true>(share) : FindSteps<false>(share);
    });
    const int64_t used = CountsToOffsets(offsets_);
    team_.Split(tiles, [&](Share share) {
      for (int64_t i = share.begin; i < share.end; ++i) {
        const MergedTile tile{element,
                              cuts_[i],
                              cuts_[i + 1],
                              StepsOf(i),
                              offsets_[i + 1] - offsets_[i],
                              start + offsets_[i]};
        WithRank<Index>(rank_, [&](auto rank) { WriteRows(tile, rank, merged); });
        payload.write(tile);
      }
    });
    team_.Split(plan_.nse - used, [&](Share share) {
      const int64_t begin = start + used + share.begin, end = start + used + share.end;
      PadRows(merged, begin, end, plan_.extents);
      payload.pad(begin, end);
    });
  }

 private:
  // A cut lies before one row's coordinates in both operands, so it never parts a matching pair.
  // It is sought within a tile of the last one, so even unsorted input gives valid tiles.
  int64_t CutIntoTiles() {
    const int64_t count_a = CountEntries(a_, plan_.nse_a, plan_.extents);
    const int64_t count_b = CountEntries(b_, plan_.nse_b, plan_.extents);
    const auto find = [&](const Index* rows, int64_t low, int64_t high, const Index* row) {
      return PartitionPoint(low, high,
                            [&](int64_t i) { return Precedes(rows + i * rank_, row, rank_); });
    };
    cuts_.assign(1, {0, 0});
    for (Cut last = cuts_[0]; last.a < count_a || last.b < count_b; last = cuts_.back()) {
      Cut cut{std::min(last.a + kTile, count_a), std::min(last.b + kTile, count_b)};
      const Index *next_a = a_ + cut.a * rank_, *next_b = b_ + cut.b * rank_;
      if (cut.a < count_a && (cut.b == count_b || Precedes(next_a, next_b, rank_))) {
        cut.b = find(b_, last.b, cut.b, next_a);
      } else if (cut.b < count_b) {
        cut.a = find(a_, last.a, cut.a, next_b);
      }
      cuts_.push_back(cut);
    }
    return cuts_.size() - 1;
  }

  // One step for each row, and one more for each tile.
  static int64_t StepsNeeded(int64_t rows) { return rows + CeilDiv(rows, kTile); }
  MergeStep* StepsOf(int64_t tile) const {
    return steps_.get() + cuts_[tile].a + cuts_[tile].b + tile;
  }

  template <bool kIntersect>
  void FindSteps(Share tiles) {
    if (!plan_.keys_fit) {
      for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) CompareRows<kIntersect>(tile);
      return;
    }
    uint64_t keys[2][2 * kTile + 2];
    for (int64_t tile = tiles.begin; tile < tiles.end; tile += 2) {
      const bool is_pair = tile + 1 < tiles.end;
      auto first = PackTile<kIntersect>(tile, keys[0]);
      auto second = is_pair ? PackTile<kIntersect>(tile + 1, keys[1]) : MergeCursor<kIntersect>{};
      MergeBoth(first, second);
      offsets_[tile] = first.Finish();
      if (is_pair) offsets_[tile + 1] = second.Finish();
    }
  }

  template <bool kIntersect>
  MergeCursor<kIntersect> PackTile(int64_t tile, uint64_t* keys_a) const {
    const Cut from = cuts_[tile], to = cuts_[tile + 1];
    uint64_t* keys_b = keys_a + (to.a - from.a) + 1;
    PackKeys(a_ + from.a * rank_, to.a - from.a, keys_a);
    PackKeys(b_ + from.b * rank_, to.b - from.b, keys_b);
    return {keys_a, keys_b, to.a - from.a, to.b - from.b, StepsOf(tile)};
  }

  void PackKeys(const Index* rows, int64_t count, uint64_t* keys) const {
    WithRank<Index>(rank_, [&](auto rank) {
      const auto weights = PerAxis(plan_.weights, rank);
      for (int64_t i = 0, end = count; i < end; ++i) {
        // Even the keys of corrupt rows must stay below the end mark.
        keys[i] = std::min(WeightedSum(rows + i * rank, weights, rank), kEndOfKeys - 1);
      }
    });
    keys[count] = kEndOfKeys;
  }

  template <bool kIntersect>
  void CompareRows(int64_t tile) {
    const Cut from = cuts_[tile], to = cuts_[tile + 1];
    MergeCursor<kIntersect> cursor{nullptr, nullptr, to.a - from.a, to.b - from.b, StepsOf(tile)};
    while (cursor.SafeSteps()) {
      const Index *a = a_ + (from.a + cursor.a) * rank_, *b = b_ + (from.b + cursor.b) * rank_;
      const bool has_a = cursor.a < cursor.count_a, has_b = cursor.b < cursor.count_b;
      const bool from_a = has_a && (!has_b || !Precedes(b, a, rank_));
      const bool from_b = has_b && (!has_a || !Precedes(a, b, rank_));
      cursor.Advance(from_a, from_b, from_a && from_b);
    }
    offsets_[tile] = cursor.Finish();
  }

  template <int kRank>
  void WriteRows(MergedTile tile, Rank<kRank> rank, Index* merged) const {
    const Index *rows_a = a_ + tile.from.a * rank, *rows_b = b_ + tile.from.b * rank;
    Index* out = merged + tile.at * rank;
    for (int64_t i = 0; i < tile.count; ++i, out += rank) {
      const int64_t in_a = tile.steps[i].a, in_b = tile.steps[i].b;
      const bool only_in_b = in_a < 0;
      const Index* row = Blend(only_in_b, rows_b, rows_a) + Blend(only_in_b, in_b, in_a) * rank;
      std::memcpy(out, row, rank * sizeof(Index));
    }
  }

  const MergePlan<Index>& plan_;
  const Team& team_;
  const Rank<0> rank_;
  std::unique_ptr<MergeStep[]> steps_;
  std::vector<Cut> cuts_;
  std::vector<int64_t> offsets_;
  const Index *a_ = nullptr, *b_ = nullptr;
};

// a: (*batch, nse_a, d). b: (*batch, nse_b, d). merged: (*batch, nse, d).
void MergeBatch(ffi::ThreadPool& pool, ffi::AnyBuffer a, ffi::AnyBuffer b,
                ffi::Result<ffi::AnyBuffer>& merged, int64_t n_batch, Integers extents,
                bool intersect, const Payload& payload) {
  const int64_t rank = extents.size();
  Require(TrailingDim(a, 1) == rank && TrailingDim(b, 1) == rank,
          "each coordinate needs an extent");
  Require(a.element_type() == b.element_type(), "merged indices need one type");
  const BatchMap map_a(a, *merged, n_batch), map_b(b, *merged, n_batch);
  const KeyLayout layout(extents);
  WithIndexType(a, [&](auto zero) {
    using Index = decltype(zero);
    const MergePlan<Index> plan{AsIndex<Index>(TrailingDim(a, 2)),
                                AsIndex<Index>(TrailingDim(b, 2)),
                                AsIndex<Index>(TrailingDim(*merged, 2)),
                                intersect,
                                layout.fits_word(),
                                AsIndices<Index>(extents),
                                WeightsOf(layout.Fields())};
    Index* rows = OutputOf<Index>(merged);
    const int64_t work = int64_t{plan.nse_a} + plan.nse_b;
    ForElements(pool, BatchSize(*merged, n_batch), work,
                [&](const Team& team, int64_t first, int64_t last) {
                  Merger<Index> merger(plan, team);
                  for (int64_t element = first; element < last; ++element) {
                    merger.Merge(DataOf<Index>(a) + map_a(element) * plan.nse_a * rank,
                                 DataOf<Index>(b) + map_b(element) * plan.nse_b * rank, element,
                                 rows, payload);
                  }
                });
  });
}

// source_a, source_b: (*batch, nse).
void Merge(ffi::ThreadPool pool, ffi::AnyBuffer a, ffi::AnyBuffer b,
           ffi::Result<ffi::AnyBuffer> merged, ffi::Result<ffi::AnyBuffer> source_a,
           ffi::Result<ffi::AnyBuffer> source_b, int64_t n_batch, Integers extents,
           bool intersect) {
  WithIndexType(a, [&](auto zero) {
    using Index = decltype(zero);
    Index *in_a = OutputOf<Index>(source_a), *in_b = OutputOf<Index>(source_b);
    const Index nse_a = AsIndex<Index>(TrailingDim(a, 2)),
                nse_b = AsIndex<Index>(TrailingDim(b, 2));
    const auto write = [&](MergedTile tile) {
      const Index from_a = tile.from.a, from_b = tile.from.b, absent_a = nse_a, absent_b = nse_b;
      for (int64_t i = 0; i < tile.count; ++i) {
        in_a[tile.at + i] = tile.steps[i].a < 0 ? absent_a : from_a + tile.steps[i].a;
        in_b[tile.at + i] = tile.steps[i].b < 0 ? absent_b : from_b + tile.steps[i].b;
      }
    };
    const auto pad = [&](int64_t begin, int64_t end) {
      std::fill(in_a + begin, in_a + end, nse_a);
      std::fill(in_b + begin, in_b + end, nse_b);
    };
    MergeBatch(pool, a, b, merged, n_batch, extents, intersect, {write, pad});
  });
}

// The operands are copied behind a zero, which is what the position -1 of an absent entry reads.
template <typename Value, typename Op>
void CombineUnion(MergedTile tile, const Value* a, const Value* b, Op op, Value* out) {
  Value own_a[1 + kTile], own_b[1 + kTile];
  own_a[0] = own_b[0] = 0;
  std::copy_n(a, tile.to.a - tile.from.a, own_a + 1);
  std::copy_n(b, tile.to.b - tile.from.b, own_b + 1);
  for (int64_t i = 0; i < tile.count; ++i)
    out[i] = op(own_a[1 + tile.steps[i].a], own_b[1 + tile.steps[i].b]);
}

// data_a: (*batch, nse_a). data_b: (*batch, nse_b). data: (*batch, nse).
void Combine(ffi::ThreadPool pool, ffi::AnyBuffer a, ffi::AnyBuffer b, ffi::AnyBuffer data_a,
             ffi::AnyBuffer data_b, ffi::Result<ffi::AnyBuffer> merged,
             ffi::Result<ffi::AnyBuffer> data, int64_t n_batch, Integers extents,
             std::string_view op) {
  const int64_t nse_a = TrailingDim(a, 2), nse_b = TrailingDim(b, 2);
  Require(TrailingDim(data_a, 1) == nse_a && TrailingDim(data_b, 1) == nse_b,
          "each entry needs a value");
  Require(data_a.element_type() == data_b.element_type(), "combined values need one type");
  const bool multiplies = op == "multiply", adds = op == "add";
  Require(multiplies || adds || op == "subtract", "unknown operation");
  const BatchMap map_a(data_a, *data, n_batch), map_b(data_b, *data, n_batch);
  WithFloatType(data_a, [&](auto zero) {
    using Value = decltype(zero);
    Value* all = OutputOf<Value>(data);
    const auto write = [&](MergedTile tile) {
      const Value* x = DataOf<Value>(data_a) + map_a(tile.element) * nse_a + tile.from.a;
      const Value* y = DataOf<Value>(data_b) + map_b(tile.element) * nse_b + tile.from.b;
      Value* out = all + tile.at;
      if (adds) return CombineUnion(tile, x, y, std::plus<>(), out);
      if (!multiplies) return CombineUnion(tile, x, y, std::minus<>(), out);
      for (int64_t i = 0; i < tile.count; ++i) out[i] = x[tile.steps[i].a] * y[tile.steps[i].b];
    };
    const auto pad = [&](int64_t begin, int64_t end) {
      std::fill(all + begin, all + end, Value{0});
    };
    MergeBatch(pool, a, b, merged, n_batch, extents, multiplies, {write, pad});
  });
}

NDSPARSE_HANDLER(combine_entries, Combine,
                 (BindOnPool<4, 2>().Attr<Integers>("extents").Attr<std::string_view>("op")));
NDSPARSE_HANDLER(merge, Merge,
                 (BindOnPool<2, 3>().Attr<Integers>("extents").Attr<bool>("intersect")));

}  // namespace
}  // namespace ndsparse::cpu
