// The columns of the largest entries in each row of a sparse product, which is never stored.
#include <algorithm>

#include "cpu/spgemm/rows.h"

namespace ndsparse::cpu {
namespace {

// Integers are summed as unsigned `Sum`s, so that they wrap, and compared as `Value`s.
template <typename Sum, typename Value>
class RowRanker {
 public:
  explicit RowRanker(int32_t columns) : cells_(columns), met_(size_t{1} + columns) {}

  // Writes `k` columns in ascending order, the unused ones as `walker.columns`.
  NDSPARSE_HOT_LOOP void Rank(const RowWalker walker, int32_t row, const Sum* a, const Sum* b,
                              size_t k, int32_t* out) {
    const size_t count = Add(walker, row, a, b);
    best_.clear();
    for (size_t i = 0; i < count; ++i) {
      const int32_t column = met_[i];
      const Entry entry{static_cast<Value>(std::exchange(cells_[column], Cell{}).sum), column};
      if (best_.size() == k) {
        if (!Beats(entry, best_.front())) continue;
        std::pop_heap(best_.begin(), best_.end(), Beats);
        best_.pop_back();
      }
      best_.push_back(entry);
      std::push_heap(best_.begin(), best_.end(), Beats);
    }
    int32_t* const end =
        std::transform(best_.begin(), best_.end(), out, [](Entry entry) { return entry.column; });
    std::sort(out, end);
    std::fill(end, out + k, walker.columns);
  }

 private:
  struct Cell {
    Sum sum = 0;
    uint32_t is_met = 0;
  };
  struct Entry {
    Value value;
    int32_t column;
  };

  // NaN counts as largest, and the first of equal entries wins.
  static bool Beats(Entry x, Entry y) {
    if (x.value < y.value) return false;
    if (x.value > y.value) return true;
    const bool x_is_nan = x.value != x.value, y_is_nan = y.value != y.value;
    return x_is_nan == y_is_nan ? x.column < y.column : x_is_nan;
  }

  // Sums the row, and lists its columns without a branch that could be mispredicted.
  NDSPARSE_WALK size_t Add(const RowWalker& walker, int32_t row, const Sum* a, const Sum* b) {
    Cell* const cells = cells_.data();
    int32_t* const met = met_.data();
    size_t count = 0;
    const auto add_terms = [&](int64_t entry, int64_t begin, int64_t end) {
      const Sum factor = a[entry];
      walker.ForColumns(walker.b.indices, begin, end, [&](int64_t at, size_t column) {
        met[count] = column;
        count += 1 - cells[column].is_met;
        cells[column] = {cells[column].sum + factor * b[at], 1};
      });
    };
    walker.ForEntries(row, add_terms, b);
    return count;
  }

  std::vector<Cell> cells_;
  std::vector<int32_t> met_;
  // A heap, with the worst in front.
  std::vector<Entry> best_;
};

template <typename Sum, typename Value>
void RankRows(ffi::ThreadPool& pool, const ProductCall& call, const Factors& factors) {
  using Ranker = RowRanker<Sum, Value>;
  const Batched<const Sum> a(call[0], call.result, call.n_batch);
  const Batched<const Sum> b(call[1], call.result, call.n_batch);
  const Batched<int32_t> out(call.result, call.result, call.n_batch);
  const int64_t k = TrailingDim(call.result, 1);
  ForRows<Ranker>(pool, factors, factors.columns, [&](Rows rows, Ranker& ranker) {
    const RowWalker walker(factors, rows.element);
    for (int32_t row = rows.begin; row < rows.end; ++row) {
      ranker.Rank(walker, row, a[rows.element], b[rows.element], k, out[rows.element] + row * k);
    }
  });
}

// The values of both factors come first. indices: (*batch, rows, k).
void Top(ffi::ThreadPool pool, ffi::RemainingArgs operands, int64_t n_batch, int64_t columns,
         ffi::Result<ffi::AnyBuffer> indices) {
  if (indices->element_count() == 0) return;
  const ProductCall call{operands, *indices, n_batch};
  const Factors factors = CheckedFactors(call, 2, columns);
  const ffi::DataType type = call[0].element_type();
  if (type == ffi::F32) return RankRows<float, float>(pool, call, factors);
  if (type == ffi::F64) return RankRows<double, double>(pool, call, factors);
  if (type == ffi::S32) return RankRows<uint32_t, int32_t>(pool, call, factors);
  if (type == ffi::U32) return RankRows<uint32_t, uint32_t>(pool, call, factors);
  if (type == ffi::S64) return RankRows<uint64_t, int64_t>(pool, call, factors);
  Require(type == ffi::U64, "the entries of a product cannot be ranked in this dtype");
  RankRows<uint64_t, uint64_t>(pool, call, factors);
}

NDSPARSE_HANDLER(spgemm_top, Top, BindProduct(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()));

}  // namespace
}  // namespace ndsparse::cpu
