// The union or intersection of two canonical patterns.
//
// The merged order is cut into tiles that fit the first-level cache. One pass merges each tile into
// steps, which also gives its size; a second writes the results where they belong.
#include <algorithm>
#include <cstring>
#include <vector>

#include "common/keys.h"
#include "cpu/merge_steps.h"
#include "cpu/rows.h"
#include "cpu/team.h"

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

template <typename Index>
class Merger {
 public:
  Merger(const MergePlan<Index>& plan, const Team& team)
      : plan_(plan),
        team_(team),
        rank_{static_cast<int>(plan.extents.size())},
        steps_(Workspace<MergeStep>(StepsNeeded(int64_t{plan.nse_a} + plan.nse_b))) {}

  void Merge(const Index* a, const Index* b, Index* merged, Index* source_a, Index* source_b) {
    a_ = a;
    b_ = b;
    const int64_t tiles = CutIntoTiles();
    offsets_.assign(tiles + 1, 0);
    team_.Split(tiles, [&](Share share) {
      plan_.intersect ? FindSteps<true>(share) : FindSteps<false>(share);
    });
    const int64_t used = CountsToOffsets(offsets_);
    team_.Split(tiles, [&](Share share) {
      WithRank<Index>(rank_, [&](auto rank) {
        for (int64_t tile = share.begin; tile < share.end; ++tile) {
          WriteTile(tile, rank, merged, source_a, source_b);
        }
      });
    });
    team_.Split(plan_.nse - used, [&](Share share) {
      const int64_t begin = used + share.begin, end = used + share.end;
      PadRows(merged, begin, end, plan_.extents);
      std::fill(source_a + begin, source_a + end, plan_.nse_a);
      std::fill(source_b + begin, source_b + end, plan_.nse_b);
    });
  }

 private:
  struct Cut {
    int64_t a, b;
  };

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
  static int64_t StepsNeeded(int64_t rows) { return rows + DivideUp(rows, kTile); }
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
  void WriteTile(int64_t tile, Rank<kRank> rank, Index* merged, Index* source_a,
                 Index* source_b) const {
    const int64_t first = offsets_[tile], count = offsets_[tile + 1] - first;
    const MergeStep* steps = StepsOf(tile);
    const Index from_a = cuts_[tile].a, from_b = cuts_[tile].b;
    const Index absent_a = plan_.nse_a, absent_b = plan_.nse_b;
    for (int64_t i = 0; i < count; ++i) {
      source_a[first + i] = steps[i].a < 0 ? absent_a : from_a + steps[i].a;
      source_b[first + i] = steps[i].b < 0 ? absent_b : from_b + steps[i].b;
    }
    const Index* const rows[2] = {a_ + int64_t{from_a} * rank, b_ + int64_t{from_b} * rank};
    Index* out = merged + first * rank;
    for (int64_t i = 0; i < count; ++i, out += rank) {
      const int a = steps[i].a, b = steps[i].b, only_b = a < 0;
      const Index* row = rows[only_b] + (a & (b | (only_b - 1))) * rank;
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

// a: (*batch, nse_a, d). b: (*batch, nse_b, d). merged: (*batch, nse, d). sources: (*batch, nse).
void Merge(ffi::ThreadPool pool, ffi::AnyBuffer a, ffi::AnyBuffer b,
           ffi::Result<ffi::AnyBuffer> merged, ffi::Result<ffi::AnyBuffer> source_a,
           ffi::Result<ffi::AnyBuffer> source_b, int64_t n_batch, Integers extents,
           bool intersect) {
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
    Index *sources_a = OutputOf<Index>(source_a), *sources_b = OutputOf<Index>(source_b);
    const int64_t work = int64_t{plan.nse_a} + plan.nse_b;
    ForElements(pool, BatchSize(*merged, n_batch), work,
                [&](const Team& team, int64_t first, int64_t last) {
                  Merger<Index> merger(plan, team);
                  for (int64_t element = first; element < last; ++element) {
                    const int64_t at = element * plan.nse;
                    merger.Merge(DataOf<Index>(a) + map_a(element) * plan.nse_a * rank,
                                 DataOf<Index>(b) + map_b(element) * plan.nse_b * rank,
                                 rows + at * rank, sources_a + at, sources_b + at);
                  }
                });
  });
}

NDSPARSE_HANDLER(merge, Merge,
                 ffi::Ffi::Bind()
                     .Ctx<ffi::ThreadPool>()
                     .Arg<ffi::AnyBuffer>()
                     .Arg<ffi::AnyBuffer>()
                     .Ret<ffi::AnyBuffer>()
                     .Ret<ffi::AnyBuffer>()
                     .Ret<ffi::AnyBuffer>()
                     .Attr<int64_t>("n_batch")
                     .Attr<Integers>("extents")
                     .Attr<bool>("intersect"));

}  // namespace
}  // namespace ndsparse::cpu
