// The graph and image layers in one translation unit, since nvcc is slow to read XLA's headers.
#include "gpu/layers/attention.cuh"
#include "gpu/layers/convolution.cuh"
#include "gpu/layers/extremum.cuh"

namespace ndsparse::gpu {
namespace {

template <int kArgs, int kResults>
auto Bind() {
  return WithBuffers<kArgs, kResults>(BindStream());
}

NDSPARSE_HANDLER(attention, Attention, (Bind<5, 4>().Attr<float>("scale").Attr<int64_t>("tile")),
                 kGraphCompatible);
NDSPARSE_HANDLER(
    attention_backward, AttentionGradients,
    (Bind<10, 4>().Attr<float>("scale").Attr<int64_t>("tile").Attr<bool>("is_prepared")),
    kGraphCompatible);
NDSPARSE_HANDLER(extremum, RowExtremum, (Bind<4, 3>().Attr<bool>("is_max")), kGraphCompatible);
NDSPARSE_HANDLER(convolve, Convolve, (Bind<3, 1>()), kGraphCompatible);
NDSPARSE_HANDLER(correlate, Correlate, (Bind<3, 1>()), kGraphCompatible);

}  // namespace
}  // namespace ndsparse::gpu
