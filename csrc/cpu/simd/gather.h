// A block of rows times a dense operand.
#pragma once

#include "cpu/simd/kernels.h"
#include "cpu/simd/lookahead.h"
#include "cpu/simd/number.h"
#include "cpu/simd/spmv.h"

namespace ndsparse::cpu::NDSPARSE_ISA {

constexpr int kTileVectors = 8;

// Calls body(vectors) with a compile-time constant. A row that WithLanes gave short vectors needs
// two at most.
template <typename Number, int L,
          int N = L == kLanes<typename Number::Sum> ? kTileVectors
                  : L == Number::kParts             ? 1
                                                    : 2,
          typename Body>
NDSPARSE_INLINE void WithVectors(int64_t vectors, Body body) {
  if constexpr (N > 1) {
    if (vectors < N) return WithVectors<Number, L, N - 1>(vectors, body);
  }
  body(Constant<N>{});
}

// Sums each row in tiles of N registers. Where the width does not fill the last tile, or a single
// tile's last register, it overlaps the one before and computes some columns twice: no masks.
template <typename Number, int L, int N, bool kPrefetches>
void GatherTiles(const RowBlock& block, const typename Number::Stored* x, int64_t stride,
                 typename Number::Sum* sums) {
  using Stored = typename Number::Stored;
  constexpr int kTileBytes = N * L * sizeof(Stored), kAhead = EntriesAhead(kTileBytes);
  // Narrower tiles are only ever chosen to cover a row alone.
  constexpr bool kRepeats = N > kTileVectors / 2;
  if constexpr (N == 1) stride = L;
  const auto* values = static_cast<const Stored*>(block.values);
  const uint32_t* columns = block.columns;
  const Stream indices = block.indices;
  const int64_t scalars = Min<int64_t>(stride, N * L), last_tile = stride - scalars;
  const auto offset = [scalars](int i) { return i == N - 1 ? scalars - L : i * L; };
  const bool straddles = StraddlesLines(stride * sizeof(Stored));
  // Near the diagonal, or in a batch of small matrices, these rows of x are needed next.
  const bool streams_x = !kPrefetches && block.diagonal >= 0;
  const Stored* upcoming =
      x + (block.diagonal + block.column_span.end - block.column_span.begin) * stride;

  const auto sum_tile = [&](Range entries, const Stored* tile,
                            auto* totals_out) __attribute__((always_inline)) {
    Vec<typename Number::Sum, L> totals[N] = {};
    for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
      if constexpr (kPrefetches) {
        const Stored* ahead = tile + columns[entry + kAhead] * stride;
        Prefetch(ahead, kTileBytes);
        if (N > 1 && straddles) __builtin_prefetch(ahead + scalars - 1);
      }
      const Stored* source = tile + columns[entry] * stride;
      const Factor<Number, L> value(values + entry * Number::kParts);
      NDSPARSE_UNROLL
      for (int i = 0; i < N; ++i) {
        totals[i] = value.TimesPlus(Number::template Load<L>(source + offset(i)), totals[i]);
      }
    }
    NDSPARSE_UNROLL
    for (int i = 0; i < N; ++i) Write(totals_out + offset(i), totals[i]);
  };

  for (int64_t row = 0, n_rows = block.n_rows; row < n_rows; ++row, sums += stride) {
    const Range entries{block.bounds[row], block.bounds[row + 1]};
    PrefetchStream(indices, entries.begin);
    PrefetchStream(indices, entries.begin + 8);
    for (int64_t next = 0;; next += N * L) {
      const int64_t tile = kRepeats ? Min(next, last_tile) : 0;
      if (streams_x) Prefetch<2>(upcoming + row * stride + tile, kTileBytes);
      sum_tile(entries, x + tile, sums + tile);
      if (!kRepeats || tile == last_tile) break;
    }
  }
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
      const int64_t vectors = (stride + L - 1) / L,
                    tiles = (vectors + kTileVectors - 1) / kTileVectors;
      const bool prefetches = OutgrowsCache(block.column_span, stride * sizeof *x);
      WithVectors<Number, L>((vectors + tiles - 1) / tiles, [&](auto tile) {
        (prefetches ? GatherTiles<Number, L, tile, true>
                    : GatherTiles<Number, L, tile, false>)(block, x, stride, sums);
      });
    }
  });
}

}  // namespace ndsparse::cpu::NDSPARSE_ISA
