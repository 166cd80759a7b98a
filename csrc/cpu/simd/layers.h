// The inner loops of the graph and image layers, compiled once per instruction set. As in
// kernels.h, they see only checked coordinates, and nothing here may define a function.
#pragma once

#include <cstdint>

#include "cpu/simd/kernels.h"

namespace ndsparse::cpu {

constexpr int kLinkBlock = 128;
// Loops may read this many links past `count`, which repeat the last.
constexpr int kLinkSlack = 16;

// Entries of a matrix, or the neighbours that one tap joins: an output row and an input column.
struct Links {
  int count;
  int32_t entries[kLinkBlock + kLinkSlack];
  int32_t rows[kLinkBlock + kLinkSlack];
  int32_t columns[kLinkBlock + kLinkSlack];
};

// One batch element's inputs, and room for 2 * heads * kLinkBlock floats, which start as zeros.
struct Heads {
  int64_t heads, depth, value_depth;
  float scale;
  const float *q, *k, *v;
  float* workspace;
};

// `deltas` is g . out for each row and head. Gradients are added to, and must start as zeros.
struct HeadGradients {
  const float *g, *statistics, *deltas;
  float *dq, *dk, *dv;
};

template <typename T>
using ExtremumLoop = void (*)(const Links&, const T* data, const T* x, int64_t width, bool is_max,
                              int32_t nobody, T* best, int32_t* winner);

struct LayerKernels {
  // Adds links to the running statistics and the unnormalised sums of their rows.
  void (*attend)(const Links&, const Heads&, float* statistics, float* sums);
  void (*attend_backward)(const Links&, const Heads&, const HeadGradients&);
  ExtremumLoop<float> extremum_f32;
  ExtremumLoop<double> extremum_f64;
  // y[row] += x[column] @ weights, for distinct rows.
  void (*convolve)(const Links&, const float* x, const float* weights, int64_t channels,
                   int64_t out_channels, float* y);
  // sums += outer(x[column], y[row]).
  void (*correlate)(const Links&, const float* x, const float* y, int64_t channels,
                    int64_t out_channels, float* sums);
};

}  // namespace ndsparse::cpu
