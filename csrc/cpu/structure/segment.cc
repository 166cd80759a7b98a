// Reducing runs of values with equal ids.
//
// Threads take equal shares of the values, however long the runs. A share writes the segments that
// start inside it; what it adds to an earlier segment is carried over afterwards.
#include <algorithm>
#include <vector>

#include "common/per_element.h"
#include "common/reduction.h"
#include "cpu/runtime/binding.h"
#include "cpu/runtime/team.h"
#include "cpu/simd/cache.h"
#include "cpu/structure/blend.h"

namespace ndsparse::cpu {
namespace {

// The values [begin, end) of one element, and the segments (after, through] that they may write.
struct Stretch {
  int64_t begin, end, after, through;
};

// The totals of rows up to this wide are kept in registers.
constexpr int kNarrow = 8;
// So are those of this many rows, a few columns at a time.
constexpr int kShortRun = 8;

// Reduces narrow rows from `column` on, in passes of halving width.
template <typename Op, int kColumns = kNarrow>
void ReduceNarrowRows(const typename Op::Value* values, int64_t rows, int64_t width,
                      typename Op::Value* out, int64_t column = 0) {
  while (column + kColumns <= width) {
    typename Op::Total totals[kColumns];
    std::fill_n(totals, kColumns, Op::kIdentity);
    for (int64_t row = 0; row < rows; ++row) {
      const auto* own = values + row * width + column;
      // Unrolling first would leave the loop scalar.
#pragma GCC unroll 1
      for (int c = 0; c < kColumns; ++c) totals[c] = Op::Combine(totals[c], own[c]);
    }
    std::copy_n(totals, kColumns, out + column);
    column += kColumns;
  }
  if constexpr (kColumns > 1) ReduceNarrowRows<Op, kColumns / 2>(values, rows, width, out, column);
}

constexpr int kBlock = 64;

// Several totals at once, since a single one waits for each step before the next.
template <typename Op>
typename Op::Total ReduceBlock(const typename Op::Value* values) {
  typename Op::Total totals[kNarrow];
  std::copy_n(values, kNarrow, totals);
  for (int at = kNarrow; at < kBlock; at += kNarrow) {
#pragma GCC unroll 1
    for (int c = 0; c < kNarrow; ++c) totals[c] = Op::Combine(totals[c], values[at + c]);
  }
  for (int c = 1; c < kNarrow; ++c) totals[0] = Op::Combine(totals[0], totals[c]);
  return totals[0];
}

template <typename Op, typename Index>
void ReduceStretch(const void* untyped_values, const Index* ids, int64_t width, Stretch stretch,
                   void* untyped_totals, void* untyped_out) {
  using Total = typename Op::Total;
  const auto* values = static_cast<const typename Op::Value*>(untyped_values);
  auto* out = static_cast<typename Op::Value*>(untyped_out);
  Total *carry = static_cast<Total*>(untyped_totals), *totals = carry + width;
  const auto is_owned = [&](int64_t id) { return id > stretch.after && id <= stretch.through; };
  int64_t i = stretch.begin;
  const auto reduce_run = [&](int64_t id, Total* into) {
    std::fill_n(into, width, Op::kIdentity);
    for (; i < stretch.end && ids[i] == id; ++i) {
      for (int64_t c = 0; c < width; ++c) into[c] = Op::Combine(into[c], values[i * width + c]);
    }
  };
  if (width > 1) {
    reduce_run(stretch.after, carry);
    while (i < stretch.end) {
      const int64_t id = ids[i], begin = i;
      while (i < stretch.end && ids[i] == id) ++i;
      if (!is_owned(id)) continue;
      if (width > kNarrow && i - begin == 1) {
        std::copy_n(values + begin * width, width, out + id * width);
      } else if (width <= kNarrow || i - begin <= kShortRun) {
        ReduceNarrowRows<Op>(values + begin * width, i - begin, width, out + id * width);
      } else {
        i = begin;
        reduce_run(id, totals);
        std::copy_n(totals, width, out + id * width);
      }
    }
    return;
  }
  Total total = Op::kIdentity;
  const auto add_whole_blocks = [&](int64_t id) {
    // In another order, large and small factors could overflow where they should cancel.
    if constexpr (std::is_same_v<Op, Product<typename Op::Value>>) return;
    for (; i + kBlock <= stretch.end && ids[i + kBlock - 1] == id; i += kBlock) {
      total = Op::Combine(total, ReduceBlock<Op>(values + i));
    }
  };
  add_whole_blocks(stretch.after);
  for (; i < stretch.end && ids[i] == stretch.after; ++i) total = Op::Combine(total, values[i]);
  *carry = total;
  for (int64_t previous = stretch.after; i < stretch.end;) {
    for (const int64_t end = std::min(i + kBlock, stretch.end); i < end; previous = ids[i++]) {
      total = Op::Combine(Blend(ids[i] == previous, total, Op::kIdentity), values[i]);
      if (is_owned(ids[i])) out[ids[i]] = total;
    }
    add_whole_blocks(previous);
    if (is_owned(previous)) out[previous] = total;
  }
}

// The typed loops, behind pointers so that the code around them is compiled once per index type.
template <typename Index>
struct Loops {
  template <typename Op>
  explicit Loops(Op) : reduce(ReduceStretch<Op, Index>) {
    using Value = typename Op::Value;
    clear = [](void* out, int64_t count) {
      std::fill_n(static_cast<Value*>(out), count, static_cast<Value>(Op::kIdentity));
    };
    carry_over = [](const void* carry, int64_t width, void* untyped_out) {
      auto* out = static_cast<Value*>(untyped_out);
      const auto* totals = static_cast<const typename Op::Total*>(carry);
      for (int64_t c = 0; c < width; ++c) out[c] = Op::Combine(out[c], totals[c]);
    };
  }

  void (*reduce)(const void*, const Index*, int64_t, Stretch, void*, void*);
  void (*clear)(void*, int64_t);
  void (*carry_over)(const void*, int64_t, void*);
};

// values: (*batch, n, width). ids: (*batch, n). reduced: (*batch, segments, width).
template <typename Index>
void ReduceBatch(ffi::ThreadPool& pool, const Loops<Index>& loops, ffi::AnyBuffer values,
                 ffi::AnyBuffer all_ids, ffi::Result<ffi::AnyBuffer>& reduced, int64_t n_batch) {
  const int64_t n = TrailingDim(values, 2), width = TrailingDim(values, 1);
  const int64_t segments = TrailingDim(*reduced, 2);
  const int64_t row_bytes = width * ffi::ByteWidth(values.element_type());
  // Two rows of totals for each part, and a cache line between parts.
  const int64_t totals_bytes = 2 * width * sizeof(double) + 64;
  Require(TrailingDim(all_ids, 1) == n, "each value needs an id");
  const BatchMap map_values(values, *reduced, n_batch), map_ids(all_ids, *reduced, n_batch);
  char* all_out = OutputOf<char>(reduced);
  ForElements(
      pool, BatchSize(*reduced, n_batch), (n + segments / 4) * CeilDiv(width, 4),
      [&](const Team& team, int64_t first, int64_t last) {
        const auto totals = Workspace<char>(team.parts() * totals_bytes);
        std::vector<int64_t> limits(team.parts() + 1, -1);
        limits.back() = segments - 1;
        for (int64_t element = first; element < last; ++element) {
          const Index* ids = DataOf<Index>(all_ids) + map_ids(element) * n;
          char* out = all_out + element * segments * row_bytes;
          const int64_t used =
              PartitionPoint<int64_t>(0, n, [&](int64_t i) { return IsBelow(ids[i], segments); });
          for (int64_t part = 1; part < team.parts(); ++part) {
            const int64_t begin = team.Boundary(used, part);
            limits[part] =
                std::clamp<int64_t>(begin ? ids[begin - 1] : -1, limits[part - 1], segments - 1);
          }
          team.Split(segments, [&](Share share) {
            loops.clear(out + share.begin * row_bytes, (share.end - share.begin) * width);
          });
          team.Split(used, [&](Share share) {
            loops.reduce(DataOf<char>(values) + map_values(element) * n * row_bytes, ids, width,
                         {share.begin, share.end, limits[share.part], limits[share.part + 1]},
                         &totals[share.part * totals_bytes], out);
          });
          for (int64_t part = 1; part < team.parts(); ++part) {
            if (limits[part] < 0) continue;
            loops.carry_over(&totals[part * totals_bytes], width, out + limits[part] * row_bytes);
          }
        }
      });
}

void SegmentReduce(ffi::ThreadPool pool, ffi::AnyBuffer values, ffi::AnyBuffer ids,
                   ffi::Result<ffi::AnyBuffer> reduced, int64_t n_batch, std::string_view op) {
  WithIndexType(ids, [&](auto zero) {
    WithReduction(values, op, [&](auto reduction) {
      ReduceBatch(pool, Loops<decltype(zero)>(reduction), values, ids, reduced, n_batch);
    });
  });
}

// Writes each of the `segments` once, with the sum of the rows that `source` lists for it.
template <typename T, typename Index>
void SumSortedShare(const T* values, int64_t rows, int64_t width, const Index* source,
                    const Index* ids, int64_t n, Share segments, T* out) {
  constexpr int64_t kRowsAhead = 8;
  const auto row = [&](int64_t i) {
    return values + std::clamp<int64_t>(source[i], 0, rows - 1) * width;
  };
  const int64_t fetched = std::min<int64_t>(width, 8 * kCacheLine / sizeof(T));
  std::vector<double> totals(width);
  int64_t i =
      PartitionPoint<int64_t>(0, n, [&](int64_t at) { return IsBelow(ids[at], segments.begin); });
  for (int64_t id = segments.begin; id < segments.end; ++id) {
    const int64_t begin = i;
    for (; i < n && ids[i] == id; ++i) {
      const T* later = row(std::min(i + kRowsAhead, n - 1));
      for (int64_t c = 0; c < fetched; c += kCacheLine / sizeof(T)) __builtin_prefetch(later + c);
    }
    T* sums = out + id * width;
    if (i - begin <= 1) {
      i == begin ? std::fill_n(sums, width, 0) : std::copy_n(row(begin), width, sums);
      continue;
    }
    std::fill(totals.begin(), totals.end(), 0);
    for (int64_t at = begin; at < i; ++at) {
      std::transform(totals.begin(), totals.end(), row(at), totals.begin(), std::plus<>());
    }
    std::copy(totals.begin(), totals.end(), sums);
  }
}

// values: (*batch, rows, width). source, ids: (*batch, n). sums: (*batch, segments, width).
void SumSorted(ffi::ThreadPool pool, ffi::AnyBuffer values, ffi::AnyBuffer source,
               ffi::AnyBuffer ids, ffi::Result<ffi::AnyBuffer> sums, int64_t n_batch) {
  const int64_t rows = TrailingDim(values, 2), width = TrailingDim(values, 1);
  const int64_t n = TrailingDim(ids, 1), segments = TrailingDim(*sums, 2);
  PreferHugePages(sums->untyped_data(), sums->size_bytes());
  WithIndexType(ids, [&](auto index) {
    WithFloatType(values, [&](auto zero) {
      using T = decltype(zero);
      using Indices = PerElement<const decltype(index)>;
      const Indices all_source(source, *sums, n_batch, {n}), all_ids(ids, *sums, n_batch, {n});
      const PerElement<const T> all_values(values, *sums, n_batch, {rows, width});
      const PerElement<T> out(*sums, *sums, n_batch, {segments, width});
      const auto sum = [&](const Team& team, int64_t first, int64_t last) {
        for (int64_t i = first; i < last; ++i) {
          team.WithSpareParts().Split(segments, [&](Share share) {
            SumSortedShare(all_values[i], rows, width, all_source[i], all_ids[i], n, share, out[i]);
          });
        }
      };
      ForElements(pool, BatchSize(*sums, n_batch), (n + segments) * CeilDiv(width, 8), sum);
    });
  });
}

NDSPARSE_HANDLER(sum_sorted, SumSorted, (BindOnPool<3, 1>()));
NDSPARSE_HANDLER(segment_reduce, SegmentReduce, (BindOnPool<2, 1>().Attr<std::string_view>("op")));

}  // namespace
}  // namespace ndsparse::cpu
