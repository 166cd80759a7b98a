// The transpose of a block of entries times a dense operand.
#pragma once

#include "cpu/simd/kernels.h"
#include "cpu/simd/lookahead.h"
#include "cpu/simd/number.h"
#include "cpu/simd/spmv.h"

namespace ndsparse::cpu::NDSPARSE_ISA {

// target += value * source, fetching the row `upcoming` along the way.
template <typename Number, int L, bool kPrefetches>
NDSPARSE_INLINE void AddScaledRow(const typename Number::Stored* value,
                                  const typename Number::Stored* source, int64_t scalars,
                                  typename Number::Sum* target,
                                  const typename Number::Sum* upcoming) {
  using V = Vec<typename Number::Sum, L>;
  const Factor<Number, L> factor(value);
  const auto updated = [&](int64_t at) __attribute__((always_inline)) {
    return factor.TimesPlus(Number::template Load<L>(source + at), Read<V>(target + at));
  };
  // The last vector may overlap the one before, so it is read first and written last.
  const int64_t last = scalars - L;
  const V tail = updated(last);
  int64_t at = 0;
  if constexpr (L == kLanes<typename Number::Sum>) {
    for (; at + L < last; at += 2 * L) {
      if (kPrefetches) Prefetch(upcoming + at, 2 * sizeof(V));
      Write(target + at, updated(at));
      Write(target + at + L, updated(at + L));
    }
  }
  if (at < last) {
    if (kPrefetches) __builtin_prefetch(upcoming + at);
    Write(target + at, updated(at));
  }
  if (kPrefetches) __builtin_prefetch(upcoming + scalars - 1);
  Write(target + last, tail);
}

// `position(i)` is the i-th entry to use. Rows of one vector are so little work that they unroll.
template <typename Number, int L, bool kIsOneVector, typename Position>
void ScatterEntries(const EntryBlock& block, Position position,
                    const typename Number::Stored* values, const typename Number::Stored* x,
                    int64_t scalars, int64_t first_column, typename Number::Sum* sums) {
  constexpr int kGroup = kIsOneVector ? 4 : 1;
  if constexpr (kIsOneVector) scalars = L;
  const int64_t row_bytes = scalars * sizeof *sums, ahead = EntriesAhead(row_bytes),
                count = block.n_picks;
  const uint32_t* columns = block.columns;
  const Stream indices = block.indices;
  const auto target = [&](int64_t i) {
    return sums + (columns[position(i)] - first_column) * scalars;
  };
  // The hardware follows the rows of x unless a narrow band of columns leaves gaps between them.
  const bool skips_rows = count < block.n_entries / 3;
  int64_t i = 0;
  const auto add_up_to = [&](int64_t end, auto group,
                             auto prefetches) __attribute__((always_inline)) {
    for (; i + group <= end; i += group) {
      PrefetchStream(indices, position(i));
      NDSPARSE_UNROLL
      for (int j = 0; j < group.value; ++j) {
        const int64_t entry = position(i + j);
        if (prefetches && skips_rows)
          Prefetch(x + block.rows[position(i + j + ahead)] * scalars, scalars * sizeof *x);
        AddScaledRow<Number, L, prefetches>(values + entry * Number::kParts,
                                            x + block.rows[entry] * scalars, scalars, target(i + j),
                                            prefetches ? target(i + j + ahead) : nullptr);
      }
    }
  };
  if (L > 1 && (skips_rows || OutgrowsCache(block.column_span, row_bytes)))
    add_up_to(count - ahead, Constant<kGroup>{}, std::true_type{});
  if constexpr (kGroup > 1) add_up_to(count, Constant<kGroup>{}, std::false_type{});
  add_up_to(count, Constant<1>{}, std::false_type{});
}

template <typename Number>
void Scatter(const EntryBlock& block, const void* entries, const void* dense, int64_t width,
             int64_t first_column, void* result) {
  const auto* values = static_cast<const typename Number::Stored*>(entries);
  const auto* x = static_cast<const typename Number::Stored*>(dense);
  auto* sums = static_cast<typename Number::Sum*>(result);
  const int64_t scalars = width * Number::kParts;
  WithLanes<Number>(scalars, [&](auto lanes) {
    constexpr int L = lanes;
    const auto scatter = [&](auto position) {
      using Position = decltype(position);
      (scalars == L ? ScatterEntries<Number, L, true, Position>
                    : ScatterEntries<Number, L, L == 1, Position>)(block, position, values, x,
                                                                   scalars, first_column, sums);
    };
    if (!block.is_whole) {
      scatter([picks = block.picks](int64_t i) -> int64_t { return picks[i]; });
    } else if constexpr (L == 1) {
      ScatterVector<Number>(block, values, x, first_column, sums);
    } else {
      scatter([](int64_t i) { return i; });
    }
  });
}

}  // namespace ndsparse::cpu::NDSPARSE_ISA
