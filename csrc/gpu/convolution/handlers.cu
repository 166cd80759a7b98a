// The convolutions in one translation unit, since nvcc is slow to read XLA's headers.
#include "gpu/convolution/convolve_narrow.cuh"
#include "gpu/convolution/convolve_wide.cuh"
#include "gpu/convolution/correlate_squares.cuh"
#include "gpu/convolution/depthwise.cuh"
#include "gpu/convolution/full_precision.cuh"
#include "gpu/runtime/floats.cuh"

namespace ndsparse::gpu::convolution {
namespace {

using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<Buffer>;

// What counts is the GPU that the code was compiled for, which can be older than this one.
template <typename T>
bool UsesTensorCores(bool allow_tf32) {
  if (std::is_same_v<T, float> && !allow_tf32) return false;
  cudaFuncAttributes attributes;
  ThrowIfFailed(cudaFuncGetAttributes(&attributes, ConvolveNarrow<T>));
  return attributes.ptxVersion >= 80;
}

void Convolve(Stream stream, Buffer x, Buffer weights, Buffer sources, Result y, Result room,
              int64_t n_batch, bool allow_tf32) {
  WithFloatType(x, [&](auto zero) {
    using T = decltype(zero);
    const Convolution<T> job(x, weights, sources, *y, n_batch, Mixing::kAllChannels);
    if (!UsesTensorCores<T>(allow_tf32)) return ConvolveInFloat32(stream, job);
    const PackedWeights<T> packed(job, weights, *room, *y, n_batch);
    if (job.channels * sizeof(T) <= kNarrowBytes) return ConvolveNarrowInputs(stream, job, packed);
    ConvolveWideInputs(stream, job, packed);
  });
}

void Correlate(Stream stream, Buffer x, Buffer y, Buffer sources, Result sums, int64_t n_batch,
               bool allow_tf32) {
  WithFloatType(x, [&](auto zero) {
    using T = decltype(zero);
    const Correlation<T> job(x, y, sources, *sums, n_batch, Mixing::kAllChannels);
    UsesTensorCores<T>(allow_tf32) ? CorrelateInSquares(stream, job)
                                   : CorrelateInFloat32(stream, job);
  });
}

void ConvolveDepthwise(Stream stream, Buffer x, Buffer weights, Buffer sources, Result y,
                       int64_t n_batch) {
  WithFloatType(x, [&](auto zero) {
    ConvolveEachChannel<decltype(zero)>(stream,
                                        {x, weights, sources, *y, n_batch, Mixing::kDepthwise});
  });
}

void CorrelateDepthwise(Stream stream, Buffer x, Buffer y, Buffer sources, Result sums,
                        int64_t n_batch) {
  WithFloatType(x, [&](auto zero) {
    CorrelateEachChannel<decltype(zero)>(stream,
                                         {x, y, sources, *sums, n_batch, Mixing::kDepthwise});
  });
}

template <int kResults>
auto Bind() {
  return WithBuffers<3, kResults>(BindStream());
}

NDSPARSE_HANDLER(convolve, Convolve, Bind<2>().Attr<bool>("allow_tf32"), kGraphCompatible);
NDSPARSE_HANDLER(correlate, Correlate, Bind<1>().Attr<bool>("allow_tf32"), kGraphCompatible);
NDSPARSE_HANDLER(convolve_depthwise, ConvolveDepthwise, Bind<1>(), kGraphCompatible);
NDSPARSE_HANDLER(correlate_depthwise, CorrelateDepthwise, Bind<1>(), kGraphCompatible);

}  // namespace
}  // namespace ndsparse::gpu::convolution
