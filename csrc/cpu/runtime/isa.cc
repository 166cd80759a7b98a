// Chooses among the compiled instruction sets.
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "cpu/simd/kernels.h"

namespace ndsparse::cpu {

// On 64-bit Arm the baseline is NEON.
namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

namespace {

const Kernels& Select() {
  const char* setting = std::getenv("NDSPARSE_CPU_ISA");
  const std::string cap = setting && *setting ? setting : "avx512";
  if (cap != "baseline" && cap != "neon" && cap != "avx2" && cap != "avx512") {
    throw std::invalid_argument("NDSPARSE_CPU_ISA is '" + cap +
                                "': choose baseline, neon, avx2 or avx512, or unset it");
  }
#ifdef NDSPARSE_HAS_AVX
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  if (has_avx512 && cap == "avx512") return avx512::kKernels;
  if (has_avx2 && (cap == "avx512" || cap == "avx2")) return avx2::kKernels;
#endif
  return baseline::kKernels;
}

}  // namespace

const Kernels& SelectedKernels() {
  static const Kernels& selected = Select();
  return selected;
}

}  // namespace ndsparse::cpu
