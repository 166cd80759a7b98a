// Products with one real column. There is nothing to vectorise across, so vectors run along the
// entries: first to form every term, then to sum them.
#pragma once

#include "cpu/simd/kernels.h"
#include "cpu/simd/lookahead.h"
#include "cpu/simd/number.h"

namespace ndsparse::cpu::NDSPARSE_ISA {

// Few rows would fill anything longer.
template <typename T>
constexpr int kTermLanes = kLanes<T> < 8 ? kLanes<T> : 8;

// {x[indices[0]], x[indices[1]], ...}
template <typename Number, int L>
NDSPARSE_INLINE auto LoadEach(const typename Number::Stored* x, const uint32_t* indices) {
#ifdef __AVX2__
  // Broadcasts and blends are quick on every processor; gather instructions are not.
  if constexpr (sizeof *x == 4) {
    const auto pair = [&](int lane) {
      const auto both = Read<uint64_t>(indices + lane);
      return _mm256_blend_ps(_mm256_set1_ps(Read<float>(x + uint32_t(both))),
                             _mm256_set1_ps(Read<float>(x + (both >> 32))), 0xaa);
    };
    return BitCast<Vec<typename Number::Sum, L>>(_mm256_blend_ps(
        _mm256_blend_ps(pair(0), pair(2), 0xcc), _mm256_blend_ps(pair(4), pair(6), 0xcc), 0xf0));
  }
#endif
  return Generate<L>([&](int lane) { return Number::template Load<1>(x + indices[lane]); });
}

// The same for rows, which mostly lie so close together that one load and a permutation will do.
template <typename Number, int L>
NDSPARSE_INLINE auto LoadEachNearby(const typename Number::Stored* x, [[maybe_unused]] int64_t size,
                                    const uint32_t* rows) {
#ifdef __AVX2__
  if constexpr (sizeof(typename Number::Sum) == 4) {
    const auto lanes = BitCast<__m256i>(Read<Vec<uint32_t, L>>(rows) - rows[0]);
    if (_mm256_testz_si256(lanes, _mm256_set1_epi32(-L)) && rows[0] + L <= size) {
      const auto nearby = BitCast<__m256>(Number::template Load<L>(x + rows[0]));
      return BitCast<Vec<typename Number::Sum, L>>(_mm256_permutevar8x32_ps(nearby, lanes));
    }
  }
#endif
  return LoadEach<Number, L>(x, rows);
}

// terms[entry] = values[entry] * x[indices[entry]], with `load` to fetch a vector of the latter.
template <typename Number, typename Load>
void FormTerms(const typename Number::Stored* values, const typename Number::Stored* x,
               const uint32_t* indices, int64_t count, Stream upcoming, typename Number::Sum* terms,
               Load load) {
  constexpr int L = kTermLanes<typename Number::Sum>;
  int64_t entry = 0;
  for (; entry + L <= count; entry += L) {
    PrefetchStream(upcoming, entry);
    PrefetchStream({reinterpret_cast<const char*>(values), sizeof *values}, entry);
    Write(terms + entry, Number::template Load<L>(values + entry) * load(indices + entry));
  }
  for (; entry < count; ++entry) {
    terms[entry] =
        Number::template Load<1>(values + entry) * Number::template Load<1>(x + indices[entry]);
  }
}

// Sums each row's terms. The first N vectors are masked rather than counted, so that rows of uneven
// length cost no mispredicted branch.
template <typename T, int L, int N>
void SumRows(const RowBlock& block, const T* terms, T* sums) {
  const auto sum_row = [&](int row) __attribute__((always_inline)) {
    const T* first = terms + block.bounds[row];
    const int64_t length = int64_t{block.bounds[row + 1]} - block.bounds[row];
    // One test finds both a long row and the negative length that corrupt bounds give.
    if (__builtin_expect(uint64_t(length) > N * L, false)) {
      if (length < 0) return Vec<T, L>{};
      auto total = Read<Vec<T, L>>(first);
      int64_t i = L;
      NDSPARSE_UNROLL
      for (; i < N * L; i += L) total += Read<Vec<T, L>>(first + i);
      for (; i + L < length; i += L) total += Read<Vec<T, L>>(first + i);
      return total + KeepFirst<T, L>(Read<Vec<T, L>>(first + i), length - i);
    }
    auto total = KeepFirst<T, L>(Read<Vec<T, L>>(first), length);
    NDSPARSE_UNROLL
    for (int i = L; i < N * L; i += L)
      total += KeepFirst<T, L>(Read<Vec<T, L>>(first + i), length - i);
    return total;
  };
  const int n_rows = block.n_rows;
  int row = 0;
  for (; row + 4 <= n_rows; row += 4) {
    SumLanesOfFour<T, L>({sum_row(row), sum_row(row + 1), sum_row(row + 2), sum_row(row + 3)},
                         sums + row);
  }
  for (; row < n_rows; ++row) sums[row] = SumTo<1>(sum_row(row));
}

template <typename Number>
void GatherVector(const RowBlock& block, const typename Number::Stored* x,
                  typename Number::Sum* sums) {
  using Sum = typename Number::Sum;
  constexpr int L = kTermLanes<Sum>;
  alignas(64) Sum terms[kBlockEntries + kBlockSlack];
  FormTerms<Number>(static_cast<const typename Number::Stored*>(block.values), x, block.columns,
                    block.n_entries, block.indices, terms,
                    [x](const uint32_t* columns) { return LoadEach<Number, L>(x, columns); });
  const bool are_short = block.n_entries < L * block.n_rows;
  (are_short ? SumRows<Sum, L, 1> : SumRows<Sum, L, 3>)(block, terms, sums);
}

// For a whole block.
template <typename Number>
void ScatterVector(const EntryBlock& block, const typename Number::Stored* values,
                   const typename Number::Stored* x, int64_t first_column,
                   typename Number::Sum* sums) {
  const int64_t count = block.n_entries;
  const uint32_t* columns = block.columns;
  alignas(64) typename Number::Sum terms[kBlockEntries];
  FormTerms<Number>(values, x, block.rows, count, block.indices, terms,
                    [x, size = block.matrix_rows](const uint32_t* rows) {
                      return LoadEachNearby<Number, kTermLanes<typename Number::Sum>>(x, size,
                                                                                      rows);
                    });
  int64_t entry = 0;
#pragma GCC unroll 2
  for (; entry + 2 <= count; entry += 2) {
    const auto both = Read<uint64_t>(columns + entry);
    sums[uint32_t(both) - first_column] += terms[entry];
    sums[int64_t(both >> 32) - first_column] += terms[entry + 1];
  }
  if (entry < count) sums[columns[entry] - first_column] += terms[entry];
}

}  // namespace ndsparse::cpu::NDSPARSE_ISA
