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

// For each entry and head: a term for the score, and whether dropout keeps the weight, which then
// grows by `gain`. Either may be null.
struct ScoreTerms {
  const float* bias;
  const uint8_t* keeps;
  float gain;
};

// One batch element's inputs, and room for 2 * heads * kLinkBlock floats, which start as zeros.
template <typename Stored>
struct Heads {
  int64_t heads, depth, value_depth;
  float scale;
  const Stored *q, *k, *v;
  ScoreTerms terms;
  float* workspace;
};

// `deltas` is g . out for each row and head. Gradients are added to, and must start as zeros.
template <typename Stored>
struct HeadGradients {
  const Stored* g;
  const float *statistics, *deltas;
  float *dq, *dk, *dv, *dbias;
};

template <typename Stored>
struct AttentionLoops {
  // Adds links to the running statistics and the unnormalised sums of their rows.
  void (*forward)(const Links&, const Heads<Stored>&, float* statistics, float* sums);
  void (*backward)(const Links&, const Heads<Stored>&, const HeadGradients<Stored>&);
  void (*deltas)(const Stored* g, const Stored* out, int64_t count, int64_t depth, float* deltas);
};

// Where an extremum stands so far, in the rows from `first_row` on. 16-bit floats are compared as
// float32, and need room to widen one row of features.
template <typename Sum>
struct Leaders {
  bool is_max, adds;
  int32_t nobody;
  int64_t first_row, width;
  Sum *best, *widened;
  int32_t* winner;
};

template <typename Stored, typename Sum = Stored>
using ExtremumLoop = void (*)(const Links&, const Stored* data, const Stored* x,
                              const Leaders<Sum>&);

// y[row] += x[column] @ weights, for distinct rows.
using ConvolveLoop = void (*)(const Links&, const float* x, const float* weights, int64_t channels,
                              int64_t out_channels, float* y);
// sums += outer(x[column], y[row]).
using CorrelateLoop = void (*)(const Links&, const float* x, const float* y, int64_t channels,
                               int64_t out_channels, float* sums);

struct LayerKernels {
  AttentionLoops<float> attention_f32;
  AttentionLoops<uint16_t> attention_f16, attention_bf16;
  ExtremumLoop<float> extremum_f32;
  ExtremumLoop<double> extremum_f64;
  ExtremumLoop<uint16_t, float> extremum_f16, extremum_bf16;
  // The depthwise loops multiply each channel by itself, in place of the matrix products.
  ConvolveLoop convolve, convolve_depthwise;
  CorrelateLoop correlate, correlate_depthwise;
};

// For the instruction set of `SelectedKernels`.
const LayerKernels& SelectedLayers();

}  // namespace ndsparse::cpu
