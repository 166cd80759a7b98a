// Dot products of dense rows at a block of entries.
#pragma once

#include "cpu/simd/dense.h"
#include "cpu/simd/kernels.h"
#include "cpu/simd/lookahead.h"
#include "cpu/simd/number.h"

namespace ndsparse::cpu::NDSPARSE_ISA {

struct Coordinates {
  const uint32_t* rows;
  const uint32_t* columns;
  int64_t count;
  Stream indices;
};

// Four real sums at a time: those of four entries, or both parts of two complex ones.
template <typename Number, int L, bool kPrefetches>
void SampleEntries(Coordinates at, const typename Number::Stored* x,
                   const typename Number::Stored* y, int64_t stride, typename Number::Sum* dots) {
  using Stored = typename Number::Stored;
  using Sum = typename Number::Sum;
  using V = Vec<Sum, L>;
  constexpr int kParts = Number::kParts, kGroup = 4 / kParts;
  const int64_t whole = stride / L * L, ahead = EntriesAhead(stride * sizeof(Stored));
  for (int64_t first = 0; first < at.count; first += kGroup) {
    const Stored *left[kGroup], *right[kGroup], *upcoming[kGroup];
    NDSPARSE_UNROLL
    for (int i = 0; i < kGroup; ++i) {
      const int64_t entry = Min(first + i, at.count - 1);
      left[i] = x + at.rows[entry] * stride;
      right[i] = y + at.columns[entry] * stride;
      upcoming[i] = y + at.columns[first + i + ahead] * stride;
    }
    PrefetchStream(at.indices, first);
    V totals[4] = {};
    const auto accumulate = [&](int64_t column, auto keep) __attribute__((always_inline)) {
      NDSPARSE_UNROLL
      for (int i = 0; i < kGroup; ++i) {
        const V a = Number::template Load<L>(left[i] + column);
        const V b = Number::template Load<L>(right[i] + column);
        totals[i * kParts] += keep(a * b);
        if constexpr (kParts == 2)
          totals[2 * i + 1] += keep(a * SwapNeighbours(b, LaneNumbers<L>{}));
      }
    };
    const auto prefetch = [&](int64_t column) __attribute__((always_inline)) {
      NDSPARSE_UNROLL
      for (int i = 0; i < kGroup * kPrefetches; ++i) __builtin_prefetch(upcoming[i] + column);
    };
    for (int64_t column = 0; column < whole; column += L) {
      if (column % (kCacheLine / sizeof(Stored)) == 0) prefetch(column);
      accumulate(column, [](V terms) { return terms; });
    }
    if (whole < stride) {
      // The last vector overlaps the one before: drop the terms that are already counted.
      using Bits = Vec<BitsOf<Sum>, L>;
      const Bits fresh = ~KeepFirst<BitsOf<Sum>, L>(~Bits{}, whole + L - stride);
      prefetch(stride - 1);
      accumulate(stride - L, [=](V terms) { return BitCast<V>(BitCast<Bits>(terms) & fresh); });
    }
    if constexpr (kParts == 2) {
      totals[0] *= -AlternatingSigns<Sum, L>();
      totals[2] *= -AlternatingSigns<Sum, L>();
    }
    SumLanesOfFour<Sum, L>(totals, dots + first * kParts);
  }
}

template <typename Number>
void Sample(const EntryBlock& block, const void* x, const void* y, int64_t width, void* result) {
  using Stored = typename Number::Stored;
  constexpr int kParts = Number::kParts;
  const int64_t stride = width * kParts;
  alignas(64) typename Number::Sum dots[(kBlockEntries + kBlockSlack) * kParts];
  const auto compute = [&](Coordinates at) {
    const bool prefetches = OutgrowsCache(block.column_span, stride * sizeof(Stored));
    WithLanes<Number>(stride, [&](auto lanes) {
      (prefetches ? SampleEntries<Number, lanes, true>
                  : SampleEntries<Number, lanes, false>)(at, static_cast<const Stored*>(x),
                                                         static_cast<const Stored*>(y), stride,
                                                         dots);
    });
  };
  if (block.is_whole) {
    compute({block.rows, block.columns, block.n_entries, block.indices});
    return Round<Number>(dots, block.n_entries, result);
  }
  uint32_t rows[kBlockEntries], columns[kBlockEntries + kBlockSlack] = {};
  for (int i = 0; i < block.n_picks; ++i) {
    rows[i] = block.rows[block.picks[i]];
    columns[i] = block.columns[block.picks[i]];
  }
  compute({rows, columns, block.n_picks, block.indices});
  __builtin_memset(result, 0, block.n_entries * kParts * sizeof(Stored));
  for (int i = 0; i < block.n_picks; ++i) {
    Round<Number>(dots + i * kParts, 1, static_cast<Stored*>(result) + block.picks[i] * kParts);
  }
}

}  // namespace ndsparse::cpu::NDSPARSE_ISA
