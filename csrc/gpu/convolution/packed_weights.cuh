// A convolution's weights, reordered so that a warp reads its factors in whole cache lines. They
// become (taps, columns / 32, steps, 2, lanes) vectors, padded with zeros.
#pragma once

#include "gpu/convolution/launch.cuh"
#include "gpu/runtime/tensor_cores.cuh"

namespace ndsparse::gpu::convolution {

// A warp takes this many output channels.
constexpr int kWarpColumns = 32;
// The weights' rows are padded to a multiple of this, as convolution_native.py knows.
constexpr int kPackedRows = 128;
constexpr int kStepVectors = 2 * kWarpSize;

// Which side of the tensor cores' product the weights take.
enum class Factor { kLeft, kRight };

// A block packs one step of 32 columns, ordered so that each lane's sums are runs of four columns.
// For left factors, the rows of two steps are ordered so that a lane's inputs are one vector.
template <typename T, Factor kFactor>
__global__ void PackWeights(const T* weights, int channels, int out_channels, int steps,
                            int column_warps, uint4* packed) {
  constexpr int kPerWord = 4 / sizeof(T);
  unsigned tap = blockIdx.x;
  const int step = TakeDigit(tap, steps), column_warp = TakeDigit(tap, column_warps);
  const int half = Warp(), group = Lane() / 4, member = Lane() % 4;
  Pack<T, kPerVector<T>> own;
#pragma unroll
  for (int i = 0; i < kPerVector<T>; ++i) {
    const int low = i / kPerWord % 2, high = i / kPerWord / 2;
    int word = 8 * step + member + 4 * low;
    int column = 16 * half + group / 2 * 4 + 2 * high + group % 2;
    if constexpr (kFactor == Factor::kLeft) {
      word = step / 2 * 16 + 4 * member + step % 2 * 2 + high;
      column = 4 * group + 2 * half + low;
    }
    const int row = word * kPerWord + i % kPerWord;
    column += column_warp * kWarpColumns;
    const bool inside = row < channels && column < out_channels;
    own.at[i] = inside ? weights[(int64_t{tap} * channels + row) * out_channels + column] : T{};
  }
  packed[int64_t{blockIdx.x} * kStepVectors + threadIdx.x] = Rounded<T>(BitCast<uint4>(own));
}

template <typename T>
struct PackedWeights {
  PackedWeights(const Convolution<T>& job, const ffi::AnyBuffer& weights,
                const ffi::AnyBuffer& room, const ffi::AnyBuffer& y, int64_t n_batch)
      : sets(BatchSize(weights, n_batch)),
        steps(CeilDiv(job.channels, kPackedRows) * kPackedRows / kPerStep<T>),
        column_warps(CeilDiv(job.out_channels, kWarpColumns)),
        values(room, y, n_batch,
               {job.taps, int64_t{steps} * kPerStep<T>, int64_t{column_warps} * kWarpColumns}) {
    RequireWholeVectors(job);
    Require(BatchSize(room, n_batch) == sets, "the weights need room to be packed");
  }

  template <Factor kFactor>
  void Fill(Stream stream, const Convolution<T>& job) const {
    Launch(stream, {sets * job.taps * column_warps * steps, kStepVectors}, PackWeights<T, kFactor>,
           job.weights[0], int(job.channels), int(job.out_channels), steps, column_warps,
           reinterpret_cast<uint4*>(values[0]));
  }

  __device__ int64_t tap_vectors() const { return int64_t{column_warps} * steps * kStepVectors; }
  // The calling lane's first vector of the first tap.
  __device__ const uint4* VectorsOf(int64_t element, int column_warp) const {
    const auto* vectors = reinterpret_cast<const uint4*>(values[element]);
    return vectors + int64_t{column_warp} * steps * kStepVectors + Lane();
  }

  int64_t sets;
  int steps, column_warps;
  PerElement<T> values;
};

}  // namespace ndsparse::gpu::convolution
