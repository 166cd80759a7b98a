// The contractions' table of one instruction set. The build names its namespace through
// NDSPARSE_ISA.
#include "cpu/simd/contractions.h"

#include "cpu/simd/blocks.h"
#include "cpu/simd/entrywise.h"

namespace ndsparse::cpu::NDSPARSE_ISA {

template <typename T>
constexpr Contractions<T> kLoops = {WriteTerms<T>, SumTerms<T>, MultiplyBlocks<T>};

extern const ContractionKernels kContractions = {kLoops<float>, kLoops<double>};

}  // namespace ndsparse::cpu::NDSPARSE_ISA
