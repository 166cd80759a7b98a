// The layers' table of one instruction set. The build names its namespace through NDSPARSE_ISA.
#include "cpu/simd/layers.h"

#include "cpu/simd/attention.h"
#include "cpu/simd/convolution.h"
#include "cpu/simd/dense.h"

namespace ndsparse::cpu::NDSPARSE_ISA {
namespace {

// Offers one entry's terms to its row.
template <typename T, typename Combine>
NDSPARSE_INLINE void Challenge(const Leaders<T>& to, int64_t row, int32_t entry,
                               const T* __restrict features, Combine term_of) {
  const int64_t width = to.width;
  const T sign = to.is_max ? 1 : -1;
  T* __restrict best = to.best + (row - to.first_row) * width;
  int32_t* __restrict winner = to.winner + (row - to.first_row) * width;
  if (winner[0] == to.nobody) {
    for (int64_t at = 0; at < width; ++at) best[at] = term_of(features[at]), winner[at] = entry;
    return;
  }
  for (int64_t at = 0; at < width; ++at) {
    const T term = term_of(features[at]), held = best[at];
    // The first NaN wins, and nothing displaces it.
    const bool wins = !(sign * term <= sign * held) & (held == held);
    best[at] = wins ? term : held;
    winner[at] ^= (winner[at] ^ entry) & -int32_t{wins};
  }
}

template <typename Number, typename Stored = typename Number::Stored,
          typename Sum = typename Number::Sum>
void Extremum(const Links& links, const Stored* data, const Stored* x,
              const Leaders<Sum>& leaders) {
  const Leaders<Sum> to = leaders;
  for (int i = 0; i < links.count; ++i) {
    Prefetch(x + links.columns[i + kLinksAhead] * to.width, to.width * sizeof(Stored));
    const int32_t entry = links.entries[i];
    const Sum value = Number::template Load<1>(data + entry);
    const Stored* stored = x + links.columns[i] * to.width;
    const Sum* features = to.widened;
    if constexpr (std::is_same_v<Stored, Sum>) {
      features = stored;
    } else {
      ForEachVector<Number>(to.width, [&](auto lanes, int64_t at) {
        Write(to.widened + at, Number::template Load<lanes>(stored + at));
      });
    }
    if (to.adds) {
      Challenge(to, links.rows[i], entry, features, [=](Sum feature) { return value + feature; });
    } else {
      Challenge(to, links.rows[i], entry, features, [=](Sum feature) { return value * feature; });
    }
  }
}

}  // namespace

extern const LayerKernels kLayers = {kAttentionLoops<Plain<float>>,
                                     kAttentionLoops<Float16>,
                                     kAttentionLoops<BFloat16>,
                                     Extremum<Plain<float>>,
                                     Extremum<Plain<double>>,
                                     Extremum<Float16>,
                                     Extremum<BFloat16>,
                                     Convolve,
                                     ConvolveDepthwise,
                                     Correlate,
                                     CorrelateDepthwise};

}  // namespace ndsparse::cpu::NDSPARSE_ISA
