// One tap of a convolution, and of the gradient of its weights: small dense products of rows that
// are read where they lie.
#pragma once

#include "cpu/simd/layers.h"
#include "cpu/simd/vector.h"

namespace ndsparse::cpu::NDSPARSE_ISA {

// sum(r)[at...] += left(r, i) * right(i)[at...] over i < inner, for kRows rows from `first`.
template <int kRows, int kVectors, int L, typename Left, typename Right, typename Sum>
NDSPARSE_INLINE void AddTile(int64_t first, int64_t at, int64_t inner, Left left, Right right,
                             Sum sum) {
  using V = Vec<float, L>;
  V tile[kRows][kVectors] = {};
  for (int64_t i = 0; i < inner; ++i) {
    const float* terms = right(i) + at;
    NDSPARSE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float factor = left(first + r, i);
      NDSPARSE_UNROLL
      for (int v = 0; v < kVectors; ++v) tile[r][v] += factor * Read<V>(terms + v * L);
    }
  }
  NDSPARSE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    float* row = sum(first + r) + at;
    NDSPARSE_UNROLL
    for (int v = 0; v < kVectors; ++v) Write(row + v * L, Read<V>(row + v * L) + tile[r][v]);
  }
}

template <int kRows, typename... Operands>
NDSPARSE_INLINE void AddRows(int64_t first, int64_t width, Operands... operands) {
  constexpr int L = kLanes<float>;
  int64_t at = 0;
  for (; at + 2 * L <= width; at += 2 * L) AddTile<kRows, 2, L>(first, at, operands...);
  if constexpr (L > 4) {
    for (; at + 8 <= width; at += 8) AddTile<kRows, 1, 8>(first, at, operands...);
  }
  for (; at + 4 <= width; at += 4) AddTile<kRows, 1, 4>(first, at, operands...);
  for (; at < width; ++at) AddTile<kRows, 1, 1>(first, at, operands...);
}

template <typename... Operands>
NDSPARSE_INLINE void AddProduct(int64_t rows, int64_t width, Operands... operands) {
  int64_t first = 0;
  for (; first + 4 <= rows; first += 4) AddRows<4>(first, width, operands...);
  for (; first < rows; ++first) AddRows<1>(first, width, operands...);
}

inline void Convolve(const Links& links, const float* x, const float* weights, int64_t channels,
                     int64_t out_channels, float* y) {
  AddProduct(
      links.count, out_channels, channels,
      [=, &links](int64_t link, int64_t i) { return x[links.columns[link] * channels + i]; },
      [=](int64_t i) { return weights + i * out_channels; },
      [=, &links](int64_t link) { return y + links.rows[link] * out_channels; });
}

inline void Correlate(const Links& links, const float* x, const float* y, int64_t channels,
                      int64_t out_channels, float* sums) {
  AddProduct(
      channels, out_channels, int64_t{links.count},
      [=, &links](int64_t i, int64_t link) { return x[links.columns[link] * channels + i]; },
      [=, &links](int64_t link) { return y + links.rows[link] * out_channels; },
      [=](int64_t i) { return sums + i * out_channels; });
}

inline void ConvolveDepthwise(const Links& links, const float* x, const float* __restrict weights,
                              int64_t channels, int64_t, float* y) {
  for (int link = 0; link < links.count; ++link) {
    const float* __restrict input = x + links.columns[link] * channels;
    float* __restrict output = y + links.rows[link] * channels;
    for (int64_t at = 0; at < channels; ++at) output[at] += input[at] * weights[at];
  }
}

inline void CorrelateDepthwise(const Links& links, const float* x, const float* y, int64_t channels,
                               int64_t, float* __restrict sums) {
  for (int link = 0; link < links.count; ++link) {
    const float* __restrict input = x + links.columns[link] * channels;
    const float* __restrict output = y + links.rows[link] * channels;
    for (int64_t at = 0; at < channels; ++at) sums[at] += input[at] * output[at];
  }
}

}  // namespace ndsparse::cpu::NDSPARSE_ISA
