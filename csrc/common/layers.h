// The checked operands of the graph and image layers, which every back end takes alike. Python
// describes them in ndsparse/_kernels/layers/{attention,extremum,convolution}.py.
#pragma once

#include "common/binding.h"
#include "common/entry_list.h"

namespace ndsparse {

using AnyResult = ffi::Result<ffi::AnyBuffer>;

// The inputs of attention. `result` is any one that has the full batch shape.
struct AttentionInputs {
  AttentionInputs(const ffi::AnyBuffer& q, const ffi::AnyBuffer& k, const ffi::AnyBuffer& v,
                  const ffi::AnyBuffer& result, int64_t n_batch, float scale)
      : elements(BatchSize(result, n_batch)),
        rows(TrailingDim(q, 3)),
        columns(TrailingDim(k, 3)),
        heads(TrailingDim(q, 2)),
        depth(TrailingDim(q, 1)),
        value_depth(TrailingDim(v, 1)),
        scale(scale),
        q(q, result, n_batch, {rows, heads, depth}),
        k(k, result, n_batch, {columns, heads, depth}),
        v(v, result, n_batch, {columns, heads, value_depth}) {}

  int64_t elements, rows, columns, heads, depth, value_depth;
  float scale;
  PerElement<const float> q, k, v;
};

// `statistics` holds each row and head's largest score, and its sum of exponentials relative to it.
struct AttentionForward : AttentionInputs {
  AttentionForward(const AttentionInputs& inputs, const ffi::AnyBuffer& out,
                   const ffi::AnyBuffer& statistics, int64_t n_batch)
      : AttentionInputs(inputs),
        out(out, out, n_batch, {rows, heads, value_depth}),
        statistics(statistics, out, n_batch, {rows, heads, 2}) {}

  PerElement<float> out, statistics;
};

// `g` is the gradient of `out`.
struct AttentionBackward : AttentionInputs {
  AttentionBackward(const AttentionInputs& inputs, const ffi::AnyBuffer& out,
                    const ffi::AnyBuffer& statistics, const ffi::AnyBuffer& g,
                    const ffi::AnyBuffer& dq, const ffi::AnyBuffer& dk, const ffi::AnyBuffer& dv,
                    int64_t n_batch)
      : AttentionInputs(inputs),
        out(out, dq, n_batch, {rows, heads, value_depth}),
        statistics(statistics, dq, n_batch, {rows, heads, 2}),
        g(g, dq, n_batch, {rows, heads, value_depth}),
        dq(dq, dq, n_batch, {rows, heads, depth}),
        dk(dk, dq, n_batch, {columns, heads, depth}),
        dv(dv, dq, n_batch, {columns, heads, value_depth}) {}

  PerElement<const float> out, statistics, g;
  PerElement<float> dq, dk, dv;
};

// `winner` is the entry that gave `best`, or nse in an empty row.
template <typename T>
struct Extremum {
  Extremum(const ffi::AnyBuffer& data, const ffi::AnyBuffer& x, const ffi::AnyBuffer& row_of,
           const ffi::AnyBuffer& column_of, const ffi::AnyBuffer& best,
           const ffi::AnyBuffer& winner, int64_t n_batch)
      : elements(BatchSize(best, n_batch)),
        rows(TrailingDim(best, 2)),
        width(TrailingDim(x, 1)),
        matrix(row_of, column_of, best, n_batch, rows, TrailingDim(x, 2)),
        data(data, best, n_batch, {matrix.nse()}),
        x(x, best, n_batch, {TrailingDim(x, 2), width}),
        best(best, best, n_batch, {rows, width}),
        winner(winner, best, n_batch, {rows, width}) {}

  int64_t elements, rows, width;
  EntryList matrix;
  PerElement<const T> data, x;
  PerElement<T> best;
  PerElement<int32_t> winner;
};

// What a convolution and the gradient of its weights share.
struct Neighbours {
  Neighbours(const ffi::AnyBuffer& x, const ffi::AnyBuffer& sources, const ffi::AnyBuffer& result,
             int64_t n_batch)
      : elements(BatchSize(result, n_batch)),
        inputs(AsIndex<int32_t>(TrailingDim(x, 2))),
        outputs(AsIndex<int32_t>(TrailingDim(sources, 1))),
        taps(TrailingDim(sources, 2)),
        channels(TrailingDim(x, 1)),
        out_channels(TrailingDim(result, 1)),
        x(x, result, n_batch, {inputs, channels}),
        sources(sources, result, n_batch, {taps, outputs}) {
    AsIndex<int32_t>(channels * out_channels);
  }

  int64_t elements, inputs, outputs, taps, channels, out_channels;
  PerElement<const float> x;
  PerElement<const int32_t> sources;
};

struct Convolution : Neighbours {
  Convolution(const ffi::AnyBuffer& x, const ffi::AnyBuffer& weights, const ffi::AnyBuffer& sources,
              const ffi::AnyBuffer& y, int64_t n_batch)
      : Neighbours(x, sources, y, n_batch),
        weights(weights, y, n_batch, {taps, channels, out_channels}),
        y(y, y, n_batch, {outputs, out_channels}) {}

  PerElement<const float> weights;
  PerElement<float> y;
};

// Each of the `parts` sums an equal share of the outputs, and the caller adds them up.
struct Correlation : Neighbours {
  Correlation(const ffi::AnyBuffer& x, const ffi::AnyBuffer& y, const ffi::AnyBuffer& sources,
              const ffi::AnyBuffer& sums, int64_t n_batch)
      : Neighbours(x, sources, sums, n_batch),
        parts(TrailingDim(sums, 4)),
        y(y, sums, n_batch, {outputs, out_channels}),
        sums(sums, sums, n_batch, {parts, taps, channels, out_channels}) {}

  int64_t parts;
  PerElement<const float> y;
  PerElement<float> sums;
};

}  // namespace ndsparse
