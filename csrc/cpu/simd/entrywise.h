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

// Adds N vectors of one term to `sums`.
template <int L, int N, typename T>
NDSPARSE_INLINE void AddTerm(const EntryTerms<T>& terms, int term, int64_t channel,
                             Vec<T, L> (&sums)[N]) {
  Vec<T, L> product[N];
  NDSPARSE_UNROLL
  for (int i = 0; i < N; ++i) product[i] = Broadcast<L>(terms.scales[term]);
  for (int factor = 0; factor < terms.n_factors; ++factor) {
    const T* first = terms.factors[factor] + channel;
    Prefetch(first + terms.rows[factor][term + kTermsAhead] * terms.width, N * L * sizeof(T));
    const T* row = first + terms.rows[factor][term] * terms.width;
    NDSPARSE_UNROLL
    for (int i = 0; i < N; ++i) product[i] *= Read<Vec<T, L>>(row + i * L);
  }
  NDSPARSE_UNROLL
  for (int i = 0; i < N; ++i) sums[i] += product[i];
}

// A run of terms with one target is summed in registers.
template <typename T>
void WriteTerms(const EntryTerms<T>& given, bool adds, T* result) {
  const EntryTerms<T> terms = given;
  for (int begin = 0, end; begin < terms.count; begin = end) {
    const uint32_t target = terms.targets[begin];
    for (end = begin + 1; end < terms.count && terms.targets[end] == target;) ++end;
    T* row = result + target * terms.width;
    const T* upcoming = result + terms.targets[begin + kTermsAhead] * terms.width;
    const auto write = [&](auto lanes, auto vectors, int64_t at) __attribute__((always_inline)) {
      constexpr int L = lanes, N = vectors;
      Vec<T, L> sums[N] = {};
      Prefetch(upcoming + at, N * L * sizeof(T));
      for (int term = begin; term < end; ++term) AddTerm<L, N>(terms, term, at, sums);
      NDSPARSE_UNROLL
      for (int i = 0; i < N; ++i) {
        if (adds) sums[i] += Read<Vec<T, L>>(row + at + i * L);
        Write(row + at + i * L, sums[i]);
      }
    };
    ForEachTile<kLanes<T>, 4>(0, terms.width, write);
  }
}

template <typename T>
void SumTerms(const EntryTerms<T>& given, T* result) {
  const EntryTerms<T> terms = given;
  for (int term = 0; term < terms.count; ++term) {
    T total = 0;
    const auto sum = [&](auto lanes, auto vectors, int64_t at) __attribute__((always_inline)) {
      constexpr int L = lanes, N = vectors;
      Vec<T, L> sums[N] = {};
      AddTerm<L, N>(terms, term, at, sums);
      NDSPARSE_UNROLL
      for (int i = 1; i < N; ++i) sums[0] += sums[i];
      total += SumTo<1>(sums[0]);
    };
    ForEachTile<kLanes<T>, 4>(0, terms.width, sum);
    result[terms.targets[term]] = total;
  }
}

}  // namespace ndsparse::cpu::NDSPARSE_ISA
