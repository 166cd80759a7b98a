// The layers' table of one instruction set. The build names its namespace through NDSPARSE_ISA.
#include "cpu/simd/layers.h"

#include "cpu/simd/attention.h"
#include "cpu/simd/convolution.h"

namespace ndsparse::cpu::NDSPARSE_ISA {
namespace {

template <typename T>
void Extremum(const Links& links, const T* data, const T* x, int64_t width, bool is_max,
              int32_t nobody, T* all_best, int32_t* all_winners) {
  const T sign = is_max ? 1 : -1;
  for (int i = 0; i < links.count; ++i) {
    Prefetch(x + links.columns[i + kLinksAhead] * width, width * sizeof(T));
    const int32_t entry = links.entries[i];
    const T value = data[entry], *__restrict features = x + links.columns[i] * width;
    T* __restrict best = all_best + links.rows[i] * width;
    int32_t* __restrict winner = all_winners + links.rows[i] * width;
    if (winner[0] == nobody) {
      for (int64_t at = 0; at < width; ++at) best[at] = value * features[at], winner[at] = entry;
      continue;
    }
    for (int64_t at = 0; at < width; ++at) {
      const T term = value * features[at], held = best[at];
      // The first NaN wins, and nothing displaces it.
      const bool wins = !(sign * term <= sign * held) & (held == held);
      best[at] = wins ? term : held;
      // `wins ? entry : winner[at]`, in a form that compilers vectorise.
      winner[at] ^= (winner[at] ^ entry) & -int32_t{wins};
    }
  }
}

}  // namespace

extern const LayerKernels kLayers = {Attend,           AttendBackward, Extremum<float>,
                                     Extremum<double>, Convolve,       Correlate};

}  // namespace ndsparse::cpu::NDSPARSE_ISA
