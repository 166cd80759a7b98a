// Multiplying the gathered rows of a block of terms, channel by channel.
#pragma once

#include "cpu/simd/contractions.h"
#include "cpu/simd/vector.h"

namespace ndsparse::cpu::NDSPARSE_ISA {

// Calls tile(lanes, vectors, channel) on tiles that cover `width` once, from `channel` on.
template <int L, int N, typename Tile>
NDSPARSE_INLINE void ForEachTile(int64_t channel, int64_t width, Tile tile) {
  for (; channel + N * L <= width; channel += N * L) tile(Constant<L>{}, Constant<N>{}, channel);
  if (channel == width) return;
  if constexpr (N > 1) {
    ForEachTile<L, N / 2>(channel, width, tile);
  } else if constexpr (L > 1) {
    ForEachTile<L / 2, 1>(channel, width, tile);
  }
}

// Calls visit(term, product) with N vectors of each term, from `channel` on. The compiler knows the
// number of factors, unless kFactors is 0.
template <int L, int N, int kFactors, typename T, typename Visit>
NDSPARSE_INLINE void ForEachProduct(const EntryTerms<T>& terms, int64_t channel, Visit visit) {
  const int n_factors = kFactors ? kFactors : terms.n_factors;
  const T* firsts[kFactors ? kFactors : kMostWideFactors];
  for (int factor = 0; factor < n_factors; ++factor)
    firsts[factor] = terms.factors[factor] + channel;
  for (int term = 0; term < terms.count; ++term) {
    Vec<T, L> product[N];
    NDSPARSE_UNROLL
    for (int i = 0; i < N; ++i) product[i] = Broadcast<L>(terms.scales[term]);
    for (int factor = 0; factor < n_factors; ++factor) {
      const uint32_t* rows = terms.rows[factor] + term;
      Prefetch(firsts[factor] + rows[kTermsAhead] * terms.width, N * L * sizeof(T));
      const T* row = firsts[factor] + *rows * terms.width;
      NDSPARSE_UNROLL
      for (int i = 0; i < N; ++i) product[i] *= Read<Vec<T, L>>(row + i * L);
    }
    visit(term, product);
  }
}

// A run of terms with one target is summed in registers.
template <typename T, int kFactors>
void WriteTiles(const EntryTerms<T>& given, bool adds, T* result) {
  const EntryTerms<T> terms = given;
  ForEachTile<kLanes<T>, 4>(0, terms.width, [&](auto lanes, auto vectors, int64_t at) {
    constexpr int L = lanes, N = vectors;
    Vec<T, L> sums[N] = {};
    const auto add = [&](int term, const Vec<T, L>* product) __attribute__((always_inline)) {
      const uint32_t* targets = terms.targets + term;
      NDSPARSE_UNROLL
      for (int i = 0; i < N; ++i) sums[i] += product[i];
      if (targets[1] == targets[0] && term + 1 < terms.count) return;
      Prefetch(result + targets[kTermsAhead] * terms.width + at, N * L * sizeof(T));
      T* row = result + *targets * terms.width + at;
      NDSPARSE_UNROLL
      for (int i = 0; i < N; ++i) {
        if (adds) sums[i] += Read<Vec<T, L>>(row + i * L);
        Write(row + i * L, sums[i]);
        sums[i] = Vec<T, L>{};
      }
    };
    ForEachProduct<L, N, kFactors>(terms, at, add);
  });
}

template <typename T, int kFactors>
void SumTiles(const EntryTerms<T>& given, T* result) {
  const EntryTerms<T> terms = given;
  T totals[kTermBlock] = {};
  ForEachTile<kLanes<T>, 4>(0, terms.width, [&](auto lanes, auto vectors, int64_t at) {
    constexpr int L = lanes, N = vectors;
    const auto add = [&](int term, Vec<T, L>* product) __attribute__((always_inline)) {
      NDSPARSE_UNROLL
      for (int i = 1; i < N; ++i) product[0] += product[i];
      totals[term] += SumTo<1>(product[0]);
    };
    ForEachProduct<L, N, kFactors>(terms, at, add);
  });
  for (int term = 0; term < terms.count; ++term) result[terms.targets[term]] = totals[term];
}

template <typename T>
void WriteTerms(const EntryTerms<T>& terms, bool adds, T* result) {
  (terms.n_factors == 2 ? WriteTiles<T, 2> : WriteTiles<T, 0>)(terms, adds, result);
}

template <typename T>
void SumTerms(const EntryTerms<T>& terms, T* result) {
  (terms.n_factors == 3 ? SumTiles<T, 3> : SumTiles<T, 0>)(terms, result);
}

}  // namespace ndsparse::cpu::NDSPARSE_ISA
