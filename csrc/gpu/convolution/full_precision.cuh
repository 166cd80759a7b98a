// Sparse convolution and the gradient of its weights, in full float32 and without atomics, which
// also serves half precision before sm_80. A warp
// looks at one tap of 32 outputs, lists the neighbours that exist, and computes only those, with an
// output channel for each lane and 32 input channels at a time.
#pragma once

#include "gpu/convolution/launch.cuh"

namespace ndsparse::gpu::convolution {

constexpr int kTileWarps = 4, kTileThreads = kTileWarps * kWarpSize;

// One warp's shared memory.
struct alignas(16) Stage {
  // Lists the lanes whose `source` exists, and returns their number.
  __device__ int List(int source, int64_t inputs) {
    const bool exists = IsBelow(source, inputs);
    const unsigned votes = __ballot_sync(kWholeWarp, exists);
    const int rank = CountEarlierLanes(votes);
    __syncwarp();
    if (exists) sources[rank] = source, lanes[rank] = Lane();
    __syncwarp();
    return __popc(votes);
  }

  // tile[i][lane] = values[rows[i]][channel], or zero past the last channel.
  template <typename T>
  __device__ static void Fetch(float (*tile)[kWarpSize], const T* values, const int* rows,
                               int count, int channel, int channels) {
    constexpr int kInFlight = 8;
    const T* column = values + min(channel, channels - 1);
    for (int first = 0; first < count; first += kInFlight) {
      float fetched[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        fetched[i] = __ldg(column + int64_t{rows[min(first + i, count - 1)]} * channels);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        tile[first + i][Lane()] = channel < channels ? fetched[i] : 0;
    }
  }

  __device__ float4 Quad(int link, int channel) const {
    return *reinterpret_cast<const float4*>(&x[link][channel]);
  }

  float x[kWarpSize][kWarpSize], y[kWarpSize][kWarpSize];
  int sources[kWarpSize], lanes[kWarpSize];
};

NDSPARSE_HOST_DEVICE inline int64_t WarpsFor(int64_t count) { return CeilDiv(count, kWarpSize); }

template <typename T>
__global__ void __launch_bounds__(kTileThreads)
    ConvolveTiles(const __grid_constant__ Convolution<T> job) {
  __shared__ Stage stages[kTileWarps];
  Stage& stage = stages[Warp()];
  unsigned element = blockIdx.x * kTileWarps + Warp();
  const int64_t out_channel = TakeDigit(element, WarpsFor(job.out_channels)) * kWarpSize + Lane();
  const int64_t first = TakeDigit(element, WarpsFor(job.outputs)) * kWarpSize;
  if (element >= job.elements) return;
  const bool has_channel = out_channel < job.out_channels;
  const int stride = job.out_channels;
  const T *x = job.x[element], *all_weights = job.weights[element] + out_channel;
  const int32_t* sources = job.sources[element] + first + Lane();
  const auto source_of = [&](int64_t tap) {
    return tap < job.taps && first + Lane() < job.outputs ? sources[tap * job.outputs] : -1;
  };
  // A lane touches only its own column of the sums.
  for (int row = 0; row < kWarpSize; ++row) stage.y[row][Lane()] = 0;
  int upcoming = source_of(0);
  for (int64_t tap = 0; tap < job.taps; ++tap) {
    const int source = upcoming;
    upcoming = source_of(tap + 1);
    const int count = stage.List(source, job.inputs);
    for (int64_t channel = 0; count > 0 && channel < job.channels; channel += kWarpSize) {
      const T* own = all_weights + (tap * job.channels + channel) * job.out_channels;
      const int depth = has_channel ? std::min<int64_t>(job.channels - channel, kWarpSize) : 0;
      float weights[kWarpSize];
#pragma unroll
      for (int i = 0; i < kWarpSize; ++i)
        weights[i] = i < depth ? float(__ldg(own + i * stride)) : 0;
      __syncwarp();
      Stage::Fetch(stage.x, x, stage.sources, count, channel + Lane(), job.channels);
      __syncwarp();
      for (int link = 0; link < count; ++link) {
        float4 sums = {};
#pragma unroll
        for (int i = 0; i < kWarpSize; i += 4) {
          const float4 quad = stage.Quad(link, i);
          sums.x += quad.x * weights[i], sums.y += quad.y * weights[i + 1];
          sums.z += quad.z * weights[i + 2], sums.w += quad.w * weights[i + 3];
        }
        stage.y[stage.lanes[link]][Lane()] += (sums.x + sums.y) + (sums.z + sums.w);
      }
    }
  }
  if (!has_channel) return;
  T* y = job.y[element] + first * job.out_channels + out_channel;
  const int rows = std::min<int64_t>(job.outputs - first, kWarpSize);
  for (int row = 0; row < rows; ++row) y[row * job.out_channels] = stage.y[row][Lane()];
}

template <typename T>
void ConvolveInFloat32(Stream stream, const Convolution<T>& job) {
  const int64_t warps = job.elements * WarpsFor(job.outputs) * WarpsFor(job.out_channels);
  Launch(stream, {CeilDiv(AsIndex<int32_t>(warps), kTileWarps), kTileThreads}, ConvolveTiles<T>,
         job);
}

// A block sums 32 x 32 weights of one tap over one part of the outputs.
template <typename T>
__global__ void __launch_bounds__(kTileThreads)
    CorrelateTiles(const __grid_constant__ Correlation<T> job) {
  __shared__ Stage stages[kTileWarps];
  const int warp = Warp();
  Stage& stage = stages[warp];
  unsigned element = blockIdx.x;
  const int64_t out_channel = TakeDigit(element, WarpsFor(job.out_channels)) * kWarpSize + Lane();
  const int64_t channel = TakeDigit(element, WarpsFor(job.channels)) * kWarpSize;
  const int64_t tap = TakeDigit(element, job.taps), part = TakeDigit(element, job.parts);
  const int64_t begin = job.FirstOutput(part), end = job.FirstOutput(part + 1);
  const T *x = job.x[element], *y = job.y[element];
  const int32_t* sources = job.sources[element] + tap * job.outputs;
  const auto source_of = [&](int64_t first) {
    return first + Lane() < end ? sources[first + Lane()] : -1;
  };
  float sums[kWarpSize] = {};
  int upcoming = source_of(begin + warp * kWarpSize);
  for (int64_t first = begin + warp * kWarpSize; first < end; first += kTileThreads) {
    const int source = upcoming;
    upcoming = source_of(first + kTileThreads);
    const int count = stage.List(source, job.inputs);
    Stage::Fetch(stage.x, x, stage.sources, count, channel + Lane(), job.channels);
    Stage::Fetch(stage.y, y + first * job.out_channels, stage.lanes, count, out_channel,
                 job.out_channels);
    __syncwarp();
    for (int link = 0; link < count; ++link) {
      const float factor = stage.y[link][Lane()];
#pragma unroll
      for (int i = 0; i < kWarpSize; i += 4) {
        const float4 quad = stage.Quad(link, i);
        sums[i] += quad.x * factor, sums[i + 1] += quad.y * factor;
        sums[i + 2] += quad.z * factor, sums[i + 3] += quad.w * factor;
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kWarpSize; ++i) stage.y[i][Lane()] = sums[i];
  __syncthreads();
  if (out_channel >= job.out_channels) return;
  float* result = job.sums[element] + (part * job.taps + tap) * job.channels * job.out_channels;
  for (int i = warp; i < kWarpSize && channel + i < job.channels; i += kTileWarps) {
    float total = 0;
    for (const Stage& each : stages) total += each.y[i][Lane()];
    result[(channel + i) * job.out_channels + out_channel] = total;
  }
}

template <typename T>
void CorrelateInFloat32(Stream stream, const Correlation<T>& job) {
  const int64_t tiles = job.taps * WarpsFor(job.channels) * WarpsFor(job.out_channels);
  Launch(stream, {job.elements * job.parts * tiles, kTileThreads}, CorrelateTiles<T>, job);
}

}  // namespace ndsparse::gpu::convolution
