// The inner loops of products over entries and of block products, compiled once per instruction
// set. As in kernels.h, nothing here may define a function.
#pragma once

#include <cstdint>

namespace ndsparse::cpu {

constexpr int kTermBlock = 256, kMostWideFactors = 8;
// Prefetches read this many terms past `count`.
constexpr int kTermsAhead = 8;

// Checked terms of a product over entries: a scale times one row of each wide factor.
template <typename T>
struct EntryTerms {
  int count, n_factors;
  int64_t width;
  const T* const* factors;
  const uint32_t (*rows)[kTermBlock + kTermsAhead];
  const uint32_t* targets;
  const T* scales;
};

// A stretch of the results of a block product. Unlike the other loops' indices these are unchecked,
// since a pass to check them would cost as much as multiplying a tiny block.
template <typename T>
struct BlockRows {
  const T *left, *right;
  // As in BlockTerms.
  const int32_t *left_ids, *right_ids, *offsets;
  int64_t n_terms, n_left, n_right, height, depth, width;
  int64_t begin, end;
  T* result;
  // The left blocks are stored as depth x height.
  bool is_transposed;
};

template <typename T>
struct Contractions {
  // result[target] = the term, or with `adds` its sum with what is there.
  void (*write_terms)(const EntryTerms<T>&, bool adds, T* result);
  // result[target] = the sum of the term's channels.
  void (*sum_terms)(const EntryTerms<T>&, T* result);
  void (*multiply_blocks)(const BlockRows<T>&);
};

struct ContractionKernels {
  Contractions<float> f32;
  Contractions<double> f64;
};

// For the instruction set of `SelectedKernels`.
const Contractions<float>& LoopsFor(float);
const Contractions<double>& LoopsFor(double);

}  // namespace ndsparse::cpu
