// Ordering the columns inside each compressed row. A row fits the cache, unlike the whole matrix.
#include <algorithm>
#include <numeric>
#include <vector>

#include "common/keys.h"
#include "common/per_element.h"
#include "cpu/runtime/binding.h"
#include "cpu/runtime/team.h"
#include "cpu/structure/matrices.h"

namespace ndsparse::cpu {
namespace {

// Up to here, comparing all pairs in vectors is quicker than clearing a radix sort's counters.
constexpr int kShortRow = 48;

// Each entry goes to the number of those that precede it. Ties keep their order.
template <typename Value>
void SortShortRow(const int32_t* columns, const Value* values, int count, int32_t* new_columns,
                  Value* new_values) {
  constexpr int kLanes = 4;
  typedef int32_t Lanes __attribute__((vector_size(kLanes * sizeof(int32_t))));
  for (int first = 0; first < count; first += kLanes) {
    Lanes own, ranks{};
    for (int lane = 0; lane < kLanes; ++lane)
      own[lane] = columns[std::min(first + lane, count - 1)];
    const int last = std::min(first + kLanes, count);
    for (int i = 0; i < first; ++i) ranks -= columns[i] <= own;
    for (int i = first; i < last; ++i) {
      ranks -= (columns[i] < own) | ((columns[i] == own) & (i - first < Lanes{0, 1, 2, 3}));
    }
    for (int i = last; i < count; ++i) ranks -= columns[i] < own;
    for (int i = first; i < last; ++i) {
      new_columns[ranks[i - first]] = columns[i], new_values[ranks[i - first]] = values[i];
    }
  }
}

template <typename Value>
class LongRowSorter {
 public:
  explicit LongRowSorter(int64_t width) : bits_(std::max(BitsFor(width), 1)) {}

  void Sort(const int32_t* columns, const Value* values, int64_t count, int32_t* new_columns,
            Value* new_values) {
    const int passes = CeilDiv(bits_, count < 1024 ? 8 : 11), bits = CeilDiv(bits_, passes);
    if (int64_t(spare_columns_.size()) < count) {
      spare_columns_.resize(count), spare_values_.resize(count);
    }
    for (int pass = 0; pass < passes; ++pass) {
      // The passes take turns between two buffers, so that the last one fills the result.
      const bool is_final = (passes - pass) % 2;
      int32_t* to_columns = is_final ? new_columns : spare_columns_.data();
      Value* to_values = is_final ? new_values : spare_values_.data();
      const auto digit = [=](uint32_t column) { return column >> pass * bits & ((1 << bits) - 1); };
      std::fill_n(next_, 1 << bits, 0);
      for (int64_t i = 0; i < count; ++i) ++next_[digit(columns[i])];
      std::exclusive_scan(next_, next_ + (1 << bits), next_, 0);
      for (int64_t i = 0; i < count; ++i) {
        const int32_t at = next_[digit(columns[i])]++;
        to_columns[at] = columns[i], to_values[at] = values[i];
      }
      columns = to_columns, values = to_values;
    }
  }

 private:
  int bits_;
  int32_t next_[1 << 11];
  std::vector<int32_t> spare_columns_;
  std::vector<Value> spare_values_;
};

template <typename Value>
void SortElement(const Team& team, Rows<int32_t> matrix, const Value* values, int32_t width,
                 int32_t* new_columns, Value* new_values) {
  // Parts meet where rows start. Whatever indptr holds, they cover the entries once.
  const int64_t used = matrix.used(), parts = team.parts();
  std::vector<int64_t> rows(parts + 1, matrix.rows), starts(parts + 1, used);
  rows[0] = starts[0] = 0;
  for (int64_t part = 1; part < parts; ++part) {
    const int64_t begin = team.Boundary(used, part);
    rows[part] = PartitionPoint(rows[part - 1], matrix.rows,
                                [&](int64_t row) { return matrix.indptr[row] < begin; });
    starts[part] = matrix.Start(rows[part], starts[part - 1], used);
  }
  team.Split(parts, [&](Share share) {
    LongRowSorter<Value> sorter(width);
    const int64_t end = starts[share.part + 1];
    for (int64_t row = rows[share.part], at = starts[share.part]; at < end; ++row) {
      const int64_t count = (row < matrix.rows ? matrix.Start(row + 1, at, end) : end) - at;
      if (count <= kShortRow) {
        SortShortRow(matrix.columns + at, values + at, count, new_columns + at, new_values + at);
      } else {
        sorter.Sort(matrix.columns + at, values + at, count, new_columns + at, new_values + at);
      }
      at += count;
    }
  });
  std::fill(new_columns + used, new_columns + matrix.nse, width);
  std::fill(new_values + used, new_values + matrix.nse, 0);
}

// indices, data and their results: (*batch, nse). indptr: (*batch, rows + 1).
void SortRows(ffi::ThreadPool pool, ffi::AnyBuffer indices, ffi::AnyBuffer indptr,
              ffi::AnyBuffer data, ffi::Result<ffi::AnyBuffer> new_indices,
              ffi::Result<ffi::AnyBuffer> new_data, int64_t n_batch, int64_t columns) {
  Require(indices.element_type() == ffi::S32, "indices must be int32");
  const int64_t nse = TrailingDim(indices, 1);
  const Matrices<int32_t> matrices(indices, indptr, *new_indices, n_batch);
  WithFloatType(data, [&](auto zero) {
    using Value = decltype(zero);
    const PerElement<const Value> values(data, *new_data, n_batch, {nse});
    int32_t* all_indices = OutputOf<int32_t>(new_indices);
    Value* all_values = OutputOf<Value>(new_data);
    const auto sort_run = [&](const Team& threads, int64_t first, int64_t last) {
      for (int64_t i = first; i < last; ++i) {
        SortElement(threads.WithSpareParts(), matrices[i], values[i], AsIndex<int32_t>(columns),
                    all_indices + i * nse, all_values + i * nse);
      }
    };
    ForElements(pool, BatchSize(*new_data, n_batch), nse, sort_run);
  });
}

NDSPARSE_HANDLER(sort_rows, SortRows, (BindOnPool<3, 2>().Attr<int64_t>("columns")));

}  // namespace
}  // namespace ndsparse::cpu
