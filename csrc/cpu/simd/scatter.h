// The transpose of a block of entries times a dense operand.
#pragma once

#include "cpu/simd/kernels.h"
#include "cpu/simd/lookahead.h"
#include "cpu/simd/number.h"

namespace ndsparse::cpu::NDSPARSE_ISA {

// `position(i)` is the i-th entry to use.
template <typename Number, int L, bool kIsOneVector, typename Position>
void ScatterEntries(const EntryBlock& block, Position position,
                    const typename Number::Stored* values, const typename Number::Stored* x,
                    int64_t scalars, int64_t first_column, typename Number::Sum* sums) {
  using Sum = typename Number::Sum;
  using V = Vec<Sum, L>;
  const int64_t stride = kIsOneVector ? L : scalars, last = stride - L;
  const int64_t row_bytes = stride * sizeof(Sum), count = block.n_picks;
  const int64_t ahead = EntriesAhead(row_bytes);
  const int64_t prefetched = OutgrowsCache(block.column_span, row_bytes) ? count - ahead : 0;
  const uint32_t* columns = block.columns;
  const auto target_of = [&](int64_t entry) {
    return sums + (columns[entry] - first_column) * stride;
  };
  const auto add = [&](int64_t entry, Sum* upcoming) __attribute__((always_inline)) {
    const Factor<Number, L> value(values + entry * Number::kParts);
    const auto* source = x + block.rows[entry] * stride;
    Sum* target = target_of(entry);
    const auto updated = [&](int64_t at) __attribute__((always_inline)) {
      return value.TimesPlus(Number::template Load<L>(source + at), Read<V>(target + at));
    };
    // The last vector may overlap the one before, so it is read first and written last.
    const V tail = updated(last);
    int64_t at = 0;
    for (; at + L < last; at += 2 * L) {
      if (upcoming) Prefetch(upcoming + at, 2 * sizeof(V));
      Write(target + at, updated(at));
      Write(target + at + L, updated(at + L));
    }
    if (at < last) {
      if (upcoming) __builtin_prefetch(upcoming + at);
      Write(target + at, updated(at));
    }
    if (upcoming) __builtin_prefetch(upcoming + stride - 1);
    Write(target + last, tail);
  };
  int64_t i = 0;
  if constexpr (L > 1) {
    for (; i < prefetched; ++i) {
      Sum* upcoming = target_of(position(i + ahead));
      if (!upcoming) __builtin_unreachable();
      add(position(i), upcoming);
    }
  }
  for (; i < count; ++i) add(position(i), nullptr);
}

template <typename Number>
void Scatter(const EntryBlock& block, const void* values, const void* x, int64_t width,
             int64_t first_column, void* sums) {
  using Stored = typename Number::Stored;
  const int64_t scalars = width * Number::kParts;
  const auto run = [&](auto position) {
    WithLanes<Number>(scalars, [&](auto lanes) {
      constexpr int L = lanes;
      const auto scatter = scalars == L ? ScatterEntries<Number, L, true, decltype(position)>
                                        : ScatterEntries<Number, L, L == 1, decltype(position)>;
      scatter(block, position, static_cast<const Stored*>(values), static_cast<const Stored*>(x),
              scalars, first_column, static_cast<typename Number::Sum*>(sums));
    });
  };
  if (block.is_whole) return run([](int64_t i) { return i; });
  run([picks = block.picks](int64_t i) -> int64_t { return picks[i]; });
}

}  // namespace ndsparse::cpu::NDSPARSE_ISA
