// A block of rows times a dense operand.
#pragma once

#include "cpu/simd/kernels.h"
#include "cpu/simd/lookahead.h"
#include "cpu/simd/number.h"

namespace ndsparse::cpu::NDSPARSE_ISA {

constexpr int kTileVectors = 8;

// `scalars` columns of the result, summed in N registers. Where they do not fill the last register,
// it overlaps the one before and computes some columns twice, so no width needs a mask.
template <typename Number, int L, int N>
void GatherTile(const RowBlock& block, const typename Number::Stored* x, int64_t stride,
                int64_t scalars, typename Number::Sum* sums) {
  using Stored = typename Number::Stored;
  constexpr int kTileBytes = N * L * sizeof(Stored), kAhead = EntriesAhead(kTileBytes);
  const auto* values = static_cast<const Stored*>(block.values);
  const uint32_t* columns = block.columns;
  const int64_t last = N == 1 ? 0 : scalars - L;
  const auto offset = [last](int i) { return i == N - 1 ? last : i * L; };
  const bool prefetches = OutgrowsCache(block.column_span, stride * sizeof(Stored));
  const bool straddles = StraddlesLines(stride * sizeof(Stored));
  int64_t entry = 0;
  for (int row = 0, n_rows = block.n_rows; row < n_rows; ++row, sums += stride) {
    Vec<typename Number::Sum, L> totals[N] = {};
    for (const int64_t end = block.bounds[row + 1]; entry < end; ++entry) {
      if (prefetches) {
        const Stored* ahead = x + columns[entry + kAhead] * stride;
        Prefetch(ahead, kTileBytes);
        if (straddles) __builtin_prefetch(ahead + scalars - 1);
      }
      const Stored* source = x + columns[entry] * stride;
      const Factor<Number, L> value(values + entry * Number::kParts);
      NDSPARSE_UNROLL
      for (int i = 0; i < N; ++i) {
        totals[i] = value.TimesPlus(Number::template Load<L>(source + offset(i)), totals[i]);
      }
    }
    NDSPARSE_UNROLL
    for (int i = 0; i < N; ++i) Write(sums + offset(i), totals[i]);
  }
}

template <typename Number, int L, int N, typename... Arguments>
NDSPARSE_INLINE void GatherTileOf(int64_t vectors, const Arguments&... arguments) {
  if constexpr (N > 1) {
    if (vectors < N) return GatherTileOf<Number, L, N - 1>(vectors, arguments...);
  }
  GatherTile<Number, L, N>(arguments...);
}

// Sums each row's terms. The first N vectors are masked rather than counted, so that rows of uneven
// length cost no mispredicted branch.
template <typename T, int L, int N>
void SumRows(const RowBlock& block, const T* terms, T* sums) {
  const auto sum_row = [&](int row) __attribute__((always_inline)) {
    const T* first = terms + block.bounds[row];
    const int64_t length = Max<int64_t>(int64_t{block.bounds[row + 1]} - block.bounds[row], 0);
    const int64_t head = Min<int64_t>(length, N * L);
    auto total = KeepFirst<T, L>(Read<Vec<T, L>>(first), head);
    NDSPARSE_UNROLL
    for (int i = L; i < N * L; i += L)
      total += KeepFirst<T, L>(Read<Vec<T, L>>(first + i), head - i);
    if (__builtin_expect(length > N * L, false)) {
      int64_t i = N * L;
      for (; i + L < length; i += L) total += Read<Vec<T, L>>(first + i);
      total += KeepFirst<T, L>(Read<Vec<T, L>>(first + i), length - i);
    }
    return total;
  };
  const int n_rows = block.n_rows;
  int row = 0;
  for (; row + 4 <= n_rows; row += 4) {
    SumLanesOfFour<T, L>({sum_row(row), sum_row(row + 1), sum_row(row + 2), sum_row(row + 3)},
                         sums + row);
  }
  for (; row < n_rows; ++row) sums[row] = FoldTo<T, 1, L>(sum_row(row));
}

// With one real column there is nothing to vectorise across, so vectors run along the entries.
template <typename Number>
void GatherVector(const RowBlock& block, const typename Number::Stored* x,
                  typename Number::Sum* sums) {
  using Sum = typename Number::Sum;
  constexpr int L = kLanes<Sum> < 8 ? kLanes<Sum> : 8;
  const auto* values = static_cast<const typename Number::Stored*>(block.values);
  const uint32_t* columns = block.columns;
  const auto element = [&](int64_t entry) { return Number::template Load<1>(x + columns[entry]); };
  const int64_t count = block.n_entries;
  alignas(64) Sum terms[kBlockEntries + kBlockSlack];
  int64_t entry = 0;
  for (; entry + L <= count; entry += L) {
    const auto elements = Generate<L>([&](int lane) { return element(entry + lane); });
    Write(terms + entry, Number::template Load<L>(values + entry) * elements);
  }
  for (; entry < count; ++entry)
    terms[entry] = Number::template Load<1>(values + entry) * element(entry);
  if (count < int64_t{L} * block.n_rows) return SumRows<Sum, L, 1>(block, terms, sums);
  SumRows<Sum, L, 3>(block, terms, sums);
}

template <typename Number>
void Gather(const RowBlock& block, const void* dense, int64_t width, void* result) {
  const auto* x = static_cast<const typename Number::Stored*>(dense);
  auto* sums = static_cast<typename Number::Sum*>(result);
  const int64_t stride = width * Number::kParts;
  WithLanes<Number>(stride, [&](auto lanes) {
    constexpr int L = lanes;
    if constexpr (L == 1) {
      GatherVector<Number>(block, x, sums);
    } else {
      constexpr int kMost = L == kLanes<typename Number::Sum> ? kTileVectors : 2;
      // Tiles are of nearly equal size, so the last always has room for its overlap.
      int64_t vectors = (stride + L - 1) / L, done = 0;
      for (int64_t tiles = (vectors + kMost - 1) / kMost; tiles > 0; --tiles) {
        const int64_t taken = vectors / tiles, scalars = Min(taken * L, stride - done);
        GatherTileOf<Number, L, kMost>(taken, block, x + done, stride, scalars, sums + done);
        vectors -= taken;
        done += scalars;
      }
    }
  });
}

}  // namespace ndsparse::cpu::NDSPARSE_ISA
