// Reducing values by ids in any order, and by row pointers.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "common/per_element.h"
#include "common/reduction.h"
#include "cpu/runtime/binding.h"
#include "cpu/runtime/team.h"
#include "cpu/simd/cache.h"

namespace ndsparse::cpu {
namespace {

using Buffer = ffi::AnyBuffer;

// Combines a row of values into the table's row of each id.
template <typename Op>
void ScatterRows(const typename Op::Value* __restrict values, int64_t step, const int32_t* ids,
                 Share share, int64_t segments, int64_t width,
                 typename Op::Total* __restrict table) {
  constexpr int64_t kRowsAhead = 16, kPerLine = kCacheLine / sizeof *table;
  const int64_t fetched = std::min(width, 8 * kPerLine);
  // A table that fits a typical L2 cache needs no prefetching.
  const int64_t prefetch_end = segments * width * sizeof *table > kTypicalL2Bytes ? share.end : 0;
  for (int64_t i = share.begin; i < share.end; ++i) {
    if (i + kRowsAhead < prefetch_end && IsBelow(ids[i + kRowsAhead], segments)) {
      const auto* later = table + ids[i + kRowsAhead] * width;
      for (int64_t c = 0; c < fetched; c += kPerLine) __builtin_prefetch(later + c);
      __builtin_prefetch(later + fetched - 1);
    }
    if (!IsBelow(ids[i], segments)) continue;
    auto* row = table + ids[i] * width;
    for (int64_t c = 0; c < width; ++c) row[c] = Op::Combine(row[c], values[i * step + c]);
  }
}

// Each part reduces its share of the values into a table of its own.
template <typename Op>
void ScatterElement(const Team& team, const typename Op::Value* values, int64_t step,
                    const int32_t* ids, int64_t n, int64_t segments, int64_t width,
                    typename Op::Total* tables, typename Op::Value* out) {
  const int64_t size = segments * width;
  team.Split(n, [=](Share share) {
    auto* table = tables + share.part * size;
    std::fill_n(table, size, Op::kIdentity);
    if (width == 1) {
      for (int64_t i = share.begin; i < share.end; ++i) {
        if (IsBelow(ids[i], segments)) table[ids[i]] = Op::Combine(table[ids[i]], values[i * step]);
      }
      return;
    }
    ScatterRows<Op>(values, step, ids, share, segments, width, table);
  });
  team.AtMost(1 + size / 16384).Split(size, [=](Share share) {
    for (int64_t i = share.begin; i < share.end; ++i) {
      auto total = tables[i];
      for (int64_t part = 1; part < team.parts(); ++part) {
        total = Op::Combine(total, tables[part * size + i]);
      }
      out[i] = total;
    }
  });
}

// values: (*batch, n or 1, width). ids: (*batch, n). reduced: (*batch, segments, width).
void ScatterReduce(ffi::ThreadPool pool, Buffer values, Buffer ids, ffi::Result<Buffer> reduced,
                   int64_t n_batch, std::string_view op) {
  const int64_t n = TrailingDim(ids, 1), width = TrailingDim(values, 1);
  const int64_t segments = TrailingDim(*reduced, 2), given = TrailingDim(values, 2) == 1 ? 1 : n;
  const PerElement<const int32_t> all_ids(ids, *reduced, n_batch, {n});
  WithReduction(values, op, [&](auto reduction) {
    using Op = decltype(reduction);
    using Value = typename Op::Value;
    const PerElement<const Value> all_values(values, *reduced, n_batch, {given, width});
    const PerElement<Value> out(*reduced, *reduced, n_batch, {segments, width});
    const auto reduce = [&](const Team& whole, int64_t first, int64_t last) {
      const Team team = whole.AtMost(1 + n / (2 * segments));
      const auto tables = Workspace<typename Op::Total>(team.parts() * segments * width);
      for (int64_t element = first; element < last; ++element) {
        ScatterElement<Op>(team, all_values[element], given == 1 ? 0 : width, all_ids[element], n,
                           segments, width, tables.get(), out[element]);
      }
    };
    ForElements(pool, BatchSize(*reduced, n_batch), (n + segments) * CeilDiv(width, 4), reduce);
  });
}

// Sums start from minus zero, which no addition of plus zero or a non-zero value can leave. So one
// table also tells which ids occur. No sum of floats is so small a double as to be flushed.
void SumElementById(const Team& team, const float* values, const int32_t* ids, int64_t used,
                    int64_t segments, double* tables, int32_t* found, float* sums) {
  team.Split(used, [=](Share share) {
    double* table = tables + share.part * segments;
    std::fill_n(table, segments, -0.0);
    for (int64_t i = share.begin; i < share.end; ++i) {
      if (IsBelow(ids[i], segments)) table[ids[i]] += values[i] + 0.0;
    }
  });
  // Each part lists its ids at the start of its own share of the results.
  const Team listers = team.AtMost(1 + segments / 65536);
  std::vector<int64_t> ends(listers.parts());
  listers.Split(segments, [&](Share share) {
    const int64_t parts = team.parts();
    int64_t end = share.begin;
    for (int64_t id = share.begin; id < share.end; ++id) {
      double total = tables[id];
      for (int64_t part = 1; part < parts; ++part) total += tables[part * segments + id];
      found[end] = id, sums[end] = total;
      end += (total != 0) | !std::signbit(total);
    }
    ends[share.part] = end;
  });
  int64_t count = ends[0];
  for (int64_t part = 1; part < listers.parts(); ++part) {
    const int64_t begin = listers.Boundary(segments, part), length = ends[part] - begin;
    std::memmove(found + count, found + begin, length * sizeof *found);
    std::memmove(sums + count, sums + begin, length * sizeof *sums);
    count += length;
  }
  std::fill(found + count, found + segments, segments);
  std::fill(sums + count, sums + segments, 0);
}

// ids, values: (*batch, n). used: (*batch, 1). found, sums: (*batch, segments).
void SumById(ffi::ThreadPool pool, Buffer ids, Buffer used, Buffer values,
             ffi::Result<Buffer> found, ffi::Result<Buffer> sums, int64_t n_batch,
             int64_t segments) {
  const int64_t n = TrailingDim(ids, 1);
  const PerElement<const int32_t> all_ids(ids, *sums, n_batch, {n});
  const PerElement<const int32_t> all_used(used, *sums, n_batch, {1});
  const PerElement<const float> all_values(values, *sums, n_batch, {n});
  const PerElement<int32_t> all_found(*found, *sums, n_batch, {AsIndex<int32_t>(segments)});
  const PerElement<float> out(*sums, *sums, n_batch, {segments});
  const auto reduce = [&](const Team& whole, int64_t first, int64_t last) {
    const Team team = whole.AtMost(1 + n / (2 * segments));
    const auto tables = Workspace<double>(team.parts() * segments);
    for (int64_t i = first; i < last; ++i) {
      SumElementById(team, all_values[i], all_ids[i], std::clamp<int64_t>(*all_used[i], 0, n),
                     segments, tables.get(), all_found[i], out[i]);
    }
  };
  ForElements(pool, BatchSize(*sums, n_batch), n + segments, reduce);
}

// Four totals side by side, as one vector.
template <typename Op>
struct Lanes {
  using Value = typename Op::Value;
  using Total = typename Op::Total;
  typedef Value Values __attribute__((vector_size(4 * sizeof(Value))));
  typedef Total Totals __attribute__((vector_size(4 * sizeof(Total))));

  Totals totals = Totals{} + Op::kIdentity;

  // Reads four values, and takes in the first `count` of them.
  void Add(const Value* values, int count) {
    Values read;
    std::memcpy(&read, values, sizeof read);
    read = Values{0, 1, 2, 3} < Value(count) ? read : Values{} + Value(Op::kIdentity);
    const Totals next = __builtin_convertvector(read, Totals);
    if constexpr (std::is_same_v<Op, Sum<Value>>) {
      totals += next;
    } else if constexpr (std::is_same_v<Op, Product<Value>>) {
      totals *= next;
    } else if constexpr (std::is_same_v<Op, Maximum<Value>>) {
      totals = (next != next) | (next > totals) ? next : totals;
    } else {
      totals = (next != next) | (next < totals) ? next : totals;
    }
  }
};

// Whole blocks are read and then masked, since the length of a row is hard to predict.
template <typename Op>
void ReduceRows(const typename Op::Value* values, const int32_t* indptr, int64_t n, int64_t first,
                int64_t last, typename Op::Value* out) {
  constexpr int kBlock = 8;
  typename Op::Value at_end[kBlock] = {};
  for (int64_t row = first; row < last; ++row) {
    Lanes<Op> low, high;
    int64_t i = std::clamp<int64_t>(indptr[row], 0, n);
    const int64_t end = std::clamp<int64_t>(indptr[row + 1], i, n);
    for (; i + kBlock < end; i += kBlock) low.Add(values + i, 4), high.Add(values + i + 4, 4);
    const auto* rest = values + i;
    if (i + kBlock > n) std::copy(rest, values + end, at_end), rest = at_end;
    low.Add(rest, end - i), high.Add(rest + 4, end - i - 4);
    const auto pair = [&](int lane) { return Op::Combine(low.totals[lane], high.totals[lane]); };
    out[row] = Op::Combine(Op::Combine(pair(0), pair(2)), Op::Combine(pair(1), pair(3)));
  }
}

// values: (*batch, n). indptr: (*batch, rows + 1). reduced: (*batch, rows).
void RowReduce(ffi::ThreadPool pool, Buffer values, Buffer indptr, ffi::Result<Buffer> reduced,
               int64_t n_batch, std::string_view op) {
  const int64_t n = TrailingDim(values, 1), rows = TrailingDim(*reduced, 1);
  const PerElement<const int32_t> pointers(indptr, *reduced, n_batch, {rows + 1});
  WithReduction(values, op, [&](auto reduction) {
    using Op = decltype(reduction);
    const PerElement<const typename Op::Value> all_values(values, *reduced, n_batch, {n});
    const PerElement<typename Op::Value> out(*reduced, *reduced, n_batch, {rows});
    const auto reduce = [&](const Team& team, int64_t first, int64_t last) {
      std::vector<int64_t> cuts(team.parts() + 1, 0);
      cuts.back() = rows;
      for (int64_t element = first; element < last; ++element) {
        const int32_t* starts = pointers[element];
        for (int64_t part = 1; part < team.parts(); ++part) {
          const int64_t work = team.Boundary(starts[rows] + rows, part);
          cuts[part] = PartitionPoint(cuts[part - 1], rows,
                                      [&](int64_t row) { return starts[row] + row < work; });
        }
        team.Split(team.parts(), [&](Share share) {
          ReduceRows<Op>(all_values[element], starts, n, cuts[share.part], cuts[share.part + 1],
                         out[element]);
        });
      }
    };
    ForElements(pool, BatchSize(*reduced, n_batch), n / 2 + rows, reduce);
  });
}

NDSPARSE_HANDLER(scatter_reduce, ScatterReduce, (BindOnPool<2, 1>().Attr<std::string_view>("op")));
NDSPARSE_HANDLER(sum_by_id, SumById, (BindOnPool<3, 2>().Attr<int64_t>("segments")));
NDSPARSE_HANDLER(row_reduce, RowReduce, (BindOnPool<2, 1>().Attr<std::string_view>("op")));

}  // namespace
}  // namespace ndsparse::cpu
