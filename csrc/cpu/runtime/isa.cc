// Chooses among the compiled instruction sets.
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "cpu/simd/contractions.h"
#include "cpu/simd/kernels.h"
#include "cpu/simd/layers.h"
#include "cpu/simd/neighbours.h"

namespace ndsparse::cpu {

struct Tables {
  const Kernels& products;
  const LayerKernels& layers;
  const ContractionKernels& contractions;
  const NeighbourKernels& neighbours;
};

#define NDSPARSE_DECLARE_TABLES(isa)                                       \
  namespace isa {                                                          \
  extern const Kernels kKernels;                                           \
  extern const LayerKernels kLayers;                                       \
  extern const ContractionKernels kContractions;                           \
  extern const NeighbourKernels kNeighbours;                               \
  constexpr Tables kTables{kKernels, kLayers, kContractions, kNeighbours}; \
  }

// On 64-bit Arm the baseline is NEON.
NDSPARSE_DECLARE_TABLES(baseline)
#ifdef NDSPARSE_HAS_AVX
NDSPARSE_DECLARE_TABLES(avx2)
NDSPARSE_DECLARE_TABLES(avx512)
#endif

namespace {

const Tables& Select() {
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
  if (has_avx512 && cap == "avx512") return avx512::kTables;
  if (has_avx2 && (cap == "avx512" || cap == "avx2")) return avx2::kTables;
#endif
  return baseline::kTables;
}

const Tables& Selected() {
  static const Tables& selected = Select();
  return selected;
}

}  // namespace

const Kernels& SelectedKernels() { return Selected().products; }
const LayerKernels& SelectedLayers() { return Selected().layers; }
const NeighbourKernels& SelectedNeighbours() { return Selected().neighbours; }
const Contractions<float>& LoopsFor(float) { return Selected().contractions.f32; }
const Contractions<double>& LoopsFor(double) { return Selected().contractions.f64; }

}  // namespace ndsparse::cpu
