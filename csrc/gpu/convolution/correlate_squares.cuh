// The gradient of a convolution's weights on tensor cores. A block sums a square of one tap's
// weights over one part of the outputs. It lists the links, which are the neighbours that exist,
// and gathers both ends of only those, as the inner dimension of a matrix product.
#pragma once

#include "gpu/convolution/launch.cuh"
#include "gpu/runtime/tensor_cores.cuh"

namespace ndsparse::gpu::convolution {

constexpr int kSquareWarps = 8, kSquareThreads = kSquareWarps * kWarpSize;
constexpr int kListedByThread = 8, kListedOutputs = kListedByThread * kSquareThreads;

// A block's shared memory, for `kSide` x `kSide` weights.
template <typename T, int kSide>
struct Square {
  // A warp takes kRows x 32 weights. Warps that the square leaves over share out the links.
  static constexpr int kRows = kSide == 128 ? 64 : 32, kColumns = 32;
  static constexpr int kLinkWarps = kSquareWarps / (kSide / kRows) / (kSide / kColumns);
  // A staged link is its input, then its output, then padding that spreads links over the banks.
  static constexpr int kEndBytes = kSide * sizeof(T), kLinkBytes = 2 * kEndBytes + 8 * sizeof(T);
  static constexpr int kStageLinks = 8192 / kEndBytes;
  static constexpr int kStages = kSide == 32 ? 3 : 4, kResidentBlocks = kSide == 32 ? 3 : 2;

  // Lists the links of `length` places of a table, in order, and returns their number.
  __device__ int List(const int32_t* table, int length, int64_t inputs) {
    const int first = Warp() * kListedByThread * kWarpSize + Lane();
    int found[kListedByThread], count = 0;
    unsigned votes[kListedByThread];
#pragma unroll
    for (int i = 0; i < kListedByThread; ++i) {
      found[i] = first + i * kWarpSize < length ? __ldg(table + first + i * kWarpSize) : -1;
    }
#pragma unroll
    for (int i = 0; i < kListedByThread; ++i) {
      votes[i] = __ballot_sync(kWholeWarp, unsigned(found[i]) < unsigned(inputs));
      count += __popc(votes[i]);
    }
    if (Lane() == 0) counts[Warp()] = count;
    __syncthreads();
    int earlier = 0, total = 0;
#pragma unroll
    for (int warp = 0; warp < kSquareWarps; ++warp) {
      if (warp == Warp()) earlier = total;
      total += counts[warp];
    }
#pragma unroll
    for (int i = 0; i < kListedByThread; ++i) {
      const int at = earlier + CountEarlierLanes(votes[i]);
      if (votes[i] >> Lane() & 1) sources[at] = found[i], rows[at] = first + i * kWarpSize;
      earlier += __popc(votes[i]);
    }
    __syncthreads();
    return total;
  }

  union alignas(16) {
    char stages[kStages][kStageLinks * kLinkBytes];
    // At the end, the sums that each thread hands to the warps with the first links.
    float4 handed[8][kSquareThreads];
  };
  int counts[kSquareWarps], sources[kListedOutputs];
  uint16_t rows[kListedOutputs];
};

// Later parts are shorter, down to a seventh of the first, so that the last blocks end together.
__device__ inline int64_t TaperedStart(int64_t outputs, unsigned part, unsigned parts) {
  constexpr double kTaper = 0.75;
  const double share = double(part) / parts;
  return part == parts ? outputs : int64_t(outputs * (share + kTaper * share * (1 - share)));
}

template <typename T, int kSide>
__global__ void __launch_bounds__(kSquareThreads, Square<T, kSide>::kResidentBlocks)
    CorrelateOnTensorCores(const __grid_constant__ Correlation<T> job) {
  using S = Square<T, kSide>;
  constexpr int kDown = S::kRows / 16, kAcross = S::kColumns / 8, kVectors = S::kEndBytes / 16;
  constexpr int kStages = S::kStages;
  extern __shared__ uint4 square_memory[];
  S& shared = *reinterpret_cast<S*>(square_memory);
  const int channels = job.channels, out_channels = job.out_channels;
  // Blocks that run together take the same outputs, which then stay in the cache.
  unsigned element = blockIdx.x;
  const int out_channel = TakeDigit(element, CeilDiv<int>(out_channels, kSide)) * kSide;
  const int channel = TakeDigit(element, CeilDiv<int>(channels, kSide)) * kSide;
  const int64_t tap = TakeDigit(element, job.taps), part = TakeDigit(element, job.parts);
  unsigned link_warp = Warp();
  const int column = TakeDigit(link_warp, kSide / S::kColumns) * S::kColumns;
  const int row = TakeDigit(link_warp, kSide / S::kRows) * S::kRows;

  const int vector = threadIdx.x % kVectors, offset = vector * kPerVector<T>;
  const bool has_x = channel + offset < channels, has_y = out_channel + offset < out_channels;
  const T* x = job.x[element] + (has_x ? channel + offset : 0);
  const T* y = job.y[element] + (has_y ? out_channel + offset : 0);
  const int32_t* table = job.sources[element] + tap * job.outputs;

  float4 sums[kDown][kAcross] = {};
  const int64_t end = TaperedStart(job.outputs, part + 1, job.parts);
  for (int64_t first = TaperedStart(job.outputs, part, job.parts); first < end;
       first += kListedOutputs) {
    const int length = std::min<int64_t>(end - first, int{kListedOutputs});
    const int count = shared.List(table + first, length, job.inputs);
    if (const int64_t next = first + length + threadIdx.x * kListedByThread; next < end) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(table + next));
    }
    const T* own_y = y + first * out_channels;
    // Both ends are zeros past the last link, so that those rows add nothing.
    const auto gather = [&](int stage, int first_link) {
      if (first_link < count) {
#pragma unroll
        for (int i = 0; i < S::kStageLinks; i += kSquareThreads / kVectors) {
          const int slot = i + threadIdx.x / kVectors, link = min(first_link + slot, count - 1);
          const bool exists = first_link + slot < count;
          const unsigned to =
              SharedAddress(shared.stages[stage] + slot * S::kLinkBytes) + vector * 16;
          StartCopy(to, RowAt(x, shared.sources[link], channels * sizeof(T)), exists && has_x);
          StartCopy(to + S::kEndBytes, RowAt(own_y, shared.rows[link], out_channels * sizeof(T)),
                    exists && has_y);
        }
      }
      CloseStage();
    };
    for (int stage = 0; stage < kStages - 1; ++stage) gather(stage, stage * S::kStageLinks);
    for (int done = 0, stage = 0; done < count; done += S::kStageLinks) {
      AwaitStage<kStages>();
      __syncthreads();
      gather((stage + kStages - 1) % kStages, done + (kStages - 1) * S::kStageLinks);
#pragma unroll
      for (int i = 0; i < S::kStageLinks; i += S::kLinkWarps * kPerStep<T>) {
        const char* links = shared.stages[stage] + (i + link_warp * kPerStep<T>)*S::kLinkBytes;
        uint4 b[kAcross / 2];
#pragma unroll
        for (int n = 0; n < kAcross / 2; ++n) {
          b[n] =
              LoadColumns<T>(links + S::kEndBytes + (column + 16 * n) * sizeof(T), S::kLinkBytes);
        }
#pragma unroll
        for (int m = 0; m < kDown; ++m) {
          const uint4 a = LoadColumns<T>(links + (row + 16 * m) * sizeof(T), S::kLinkBytes);
#pragma unroll
          for (int n = 0; n < kAcross / 2; ++n) {
            MultiplyAdd<T>(sums[m][2 * n], a, b[n].x, b[n].z);
            MultiplyAdd<T>(sums[m][2 * n + 1], a, b[n].y, b[n].w);
          }
        }
      }
      stage = (stage + 1) % kStages;
    }
  }

  if constexpr (S::kLinkWarps > 1) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kDown * kAcross; ++i) {
      shared.handed[i][threadIdx.x] = sums[i / kAcross][i % kAcross];
    }
    __syncthreads();
    if (link_warp > 0) return;
    for (int other = 1; other < S::kLinkWarps; ++other) {
#pragma unroll
      for (int i = 0; i < kDown * kAcross; ++i) {
        const float4 more = shared.handed[i][threadIdx.x + other * kSquareThreads / S::kLinkWarps];
        float4& sum = sums[i / kAcross][i % kAcross];
        sum = Plus(sum, more);
      }
    }
  }

  float* result = job.sums[element] + (part * job.taps + tap) * channels * out_channels;
  const auto write = [&](int i, int j, float2 pair) {
    if (i < channels && j < out_channels) {
      *reinterpret_cast<float2*>(result + i * out_channels + j) = pair;
    }
  };
#pragma unroll
  for (int m = 0; m < kDown; ++m) {
#pragma unroll
    for (int n = 0; n < kAcross; ++n) {
      const int i = channel + row + 16 * m + Lane() / 4;
      const int j = out_channel + column + 8 * n + Lane() % 4 * 2;
      write(i, j, {sums[m][n].x, sums[m][n].y});
      write(i + 8, j, {sums[m][n].z, sums[m][n].w});
    }
  }
}

// Takes the largest square that the channels fill by more than half.
template <typename T, int kSide = 128>
void CorrelateInSquares(Stream stream, const Correlation<T>& job) {
  if constexpr (kSide > 32) {
    if (std::min(job.channels, job.out_channels) <= kSide / 2) {
      return CorrelateInSquares<T, kSide / 2>(stream, job);
    }
  }
  RequireWholeVectors(job);
  const int64_t squares = CeilDiv(job.channels, kSide) * CeilDiv(job.out_channels, kSide);
  const int64_t blocks = job.elements * job.parts * job.taps * squares;
  Launch(stream, {blocks, kSquareThreads, sizeof(Square<T, kSide>)},
         CorrelateOnTensorCores<T, kSide>, job);
}

}  // namespace ndsparse::gpu::convolution
