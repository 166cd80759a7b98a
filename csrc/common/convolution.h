// The checked operands of a convolution and of the gradient of its weights, which every back end
// takes alike. Python describes them in ndsparse/_kernels/layers/convolution.py.
#pragma once

#include "common/binding.h"
#include "common/per_element.h"

namespace ndsparse {

// A depthwise kernel has weights (taps, 1, channels), and keeps the channels apart.
enum class Mixing { kAllChannels, kDepthwise };

template <typename T>
struct Neighbours {
  Neighbours(const ffi::AnyBuffer& x, const ffi::AnyBuffer& sources, const ffi::AnyBuffer& result,
             int64_t n_batch, Mixing mixing)
      : elements(BatchSize(result, n_batch)),
        inputs(AsIndex<int32_t>(TrailingDim(x, 2))),
        outputs(AsIndex<int32_t>(TrailingDim(sources, 1))),
        taps(TrailingDim(sources, 2)),
        channels(TrailingDim(x, 1)),
        out_channels(TrailingDim(result, 1)),
        weight_rows(mixing == Mixing::kDepthwise ? 1 : channels),
        x(x, result, n_batch, {inputs, channels}),
        sources(sources, result, n_batch, {taps, outputs}) {
    AsIndex<int32_t>(weight_rows * out_channels);
    Require(mixing == Mixing::kAllChannels || channels == out_channels,
            "a depthwise kernel keeps the number of channels");
  }

  int64_t elements, inputs, outputs, taps, channels, out_channels, weight_rows;
  PerElement<const T> x;
  PerElement<const int32_t> sources;
};

template <typename T>
struct Convolution : Neighbours<T> {
  Convolution(const ffi::AnyBuffer& x, const ffi::AnyBuffer& weights, const ffi::AnyBuffer& sources,
              const ffi::AnyBuffer& y, int64_t n_batch, Mixing mixing)
      : Neighbours<T>(x, sources, y, n_batch, mixing),
        weights(weights, y, n_batch, {this->taps, this->weight_rows, this->out_channels}),
        y(y, y, n_batch, {this->outputs, this->out_channels}) {}

  PerElement<const T> weights;
  PerElement<T> y;
};

// Each of the `parts` sums a share of the outputs, and the caller adds them up.
template <typename T>
struct Correlation : Neighbours<T> {
  Correlation(const ffi::AnyBuffer& x, const ffi::AnyBuffer& y, const ffi::AnyBuffer& sources,
              const ffi::AnyBuffer& sums, int64_t n_batch, Mixing mixing)
      : Neighbours<T>(x, sources, sums, n_batch, mixing),
        parts(TrailingDim(sums, 4)),
        y(y, sums, n_batch, {this->outputs, this->out_channels}),
        sums(sums, sums, n_batch, {parts, this->taps, this->weight_rows, this->out_channels}) {}

  NDSPARSE_HOST_DEVICE int64_t FirstOutput(int64_t part) const {
    return this->outputs * part / parts;
  }

  int64_t parts;
  PerElement<const T> y;
  PerElement<float> sums;
};

}  // namespace ndsparse
