// Depthwise convolution and the gradient of its weights. There is no matrix product in either, so
// a thread takes one vector of channels, and keeps several gathers in flight.
#pragma once

#include "gpu/convolution/launch.cuh"

namespace ndsparse::gpu::convolution {

constexpr int kDepthwiseThreads = 256;

template <typename T>
using VectorSums = Pack<float, kPerVector<T>>;

template <typename T>
__device__ void AddProducts(VectorSums<T>& sums, uint4 left, uint4 right) {
  const auto a = products::Widen<T, kPerVector<T>>(left);
  const auto b = products::Widen<T, kPerVector<T>>(right);
#pragma unroll
  for (int i = 0; i < kPerVector<T>; ++i) sums.at[i] += a.at[i] * b.at[i];
}

// A block's threads as rows of `lanes` vectors, and the blocks that it takes to span the channels.
struct Span {
  template <typename T>
  explicit Span(const Neighbours<T>& job)
      : lanes(std::min(1 << BitsFor(job.channels / kPerVector<T>), int{kWarpSize})),
        rows(kDepthwiseThreads / lanes),
        blocks(CeilDiv(job.channels / kPerVector<T>, lanes)) {
    RequireWholeVectors(job);
  }

  int lanes, rows, blocks;
};

template <typename T>
__global__ void __launch_bounds__(kDepthwiseThreads, 3)
    ConvolveVectors(const __grid_constant__ Convolution<T> job, const Span span) {
  constexpr int kInFlight = 9;
  unsigned element = blockIdx.x;
  const int vector = TakeDigit(element, span.blocks) * span.lanes + threadIdx.x % span.lanes;
  const unsigned row = TakeDigit(element, CeilDiv<unsigned>(job.outputs, span.rows)) * span.rows +
                       threadIdx.x / span.lanes;
  const int channel = vector * kPerVector<T>, channels = job.channels;
  if (row >= job.outputs || channel >= channels) return;
  const T *x = job.x[element] + channel, *weights = job.weights[element] + channel;
  const int32_t* table = job.sources[element] + row;
  VectorSums<T> sums = {};
  for (int64_t first = 0; first < job.taps; first += kInFlight) {
    unsigned sources[kInFlight];
    uint4 gathered[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      sources[i] = first + i < job.taps ? __ldg(table + (first + i) * job.outputs) : -1;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const bool exists = sources[i] < unsigned(job.inputs);
      gathered[i] = exists ? LoadVector(x + int64_t{sources[i]} * channels) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (sources[i] < unsigned(job.inputs)) {
        AddProducts<T>(sums, gathered[i], LoadVector(weights + (first + i) * channels));
      }
    }
  }
  StoreRounded(job.y[element] + int64_t{row} * channels + channel, sums);
}

// A block sums one tap over one part of the outputs.
template <typename T>
__global__ void __launch_bounds__(kDepthwiseThreads)
    CorrelateVectors(const __grid_constant__ Correlation<T> job, const Span span) {
  constexpr int kInFlight = 4;
  __shared__ VectorSums<T> totals[kDepthwiseThreads];
  unsigned element = blockIdx.x;
  const int vector = TakeDigit(element, span.blocks) * span.lanes + threadIdx.x % span.lanes;
  const int64_t tap = TakeDigit(element, job.taps), part = TakeDigit(element, job.parts);
  const int channel = vector * kPerVector<T>, channels = job.channels;
  const T *x = job.x[element] + channel, *y = job.y[element] + channel;
  const int32_t* table = job.sources[element] + tap * job.outputs;
  const unsigned end = channel < channels ? job.FirstOutput(part + 1) : 0;
  VectorSums<T> sums = {};
  for (unsigned first = job.FirstOutput(part) + threadIdx.x / span.lanes; first < end;
       first += kInFlight * span.rows) {
    unsigned sources[kInFlight];
    uint4 inputs[kInFlight], outputs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      sources[i] = first + i * span.rows < end ? __ldg(table + first + i * span.rows) : -1;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const bool exists = sources[i] < unsigned(job.inputs);
      inputs[i] = exists ? LoadVector(x + int64_t{sources[i]} * channels) : uint4{};
      outputs[i] = exists ? LoadVector(y + int64_t{first + i * span.rows} * channels) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (sources[i] < unsigned(job.inputs)) AddProducts<T>(sums, inputs[i], outputs[i]);
    }
  }
  for (int half = kDepthwiseThreads / 2; half >= span.lanes; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) totals[threadIdx.x] = sums;
    __syncthreads();
    if (threadIdx.x < half) sums += totals[threadIdx.x + half];
  }
  if (threadIdx.x < span.lanes && channel < channels) {
    StoreRounded(job.sums[element] + (part * job.taps + tap) * channels + channel, sums);
  }
}

template <typename T>
void ConvolveEachChannel(Stream stream, const Convolution<T>& job) {
  const Span span(job);
  const int64_t blocks = job.elements * CeilDiv(job.outputs, span.rows) * span.blocks;
  Launch(stream, {blocks, kDepthwiseThreads}, ConvolveVectors<T>, job, span);
}

template <typename T>
void CorrelateEachChannel(Stream stream, const Correlation<T>& job) {
  const Span span(job);
  const int64_t blocks = job.elements * job.parts * job.taps * span.blocks;
  Launch(stream, {blocks, kDepthwiseThreads}, CorrelateVectors<T>, job, span);
}

}  // namespace ndsparse::gpu::convolution
