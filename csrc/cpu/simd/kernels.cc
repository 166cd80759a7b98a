// The table of one instruction set. The build names its namespace through NDSPARSE_ISA.
#include "cpu/simd/kernels.h"

#include "cpu/simd/dense.h"
#include "cpu/simd/gather.h"
#include "cpu/simd/readers.h"
#include "cpu/simd/sample.h"
#include "cpu/simd/scatter.h"

namespace ndsparse::cpu::NDSPARSE_ISA {

template <typename Number>
constexpr Arithmetic kArithmetic = {sizeof(typename Number::Stored) * Number::kParts,
                                    sizeof(typename Number::Sum) * Number::kParts,
                                    Gather<Number>,
                                    Scatter<Number>,
                                    Sample<Number>,
                                    Add<Number>,
                                    Finish<Number>};

#if defined(__AVX512F__)
constexpr char kName[] = "avx512";
#elif defined(__AVX2__)
constexpr char kName[] = "avx2";
#elif defined(__aarch64__)
constexpr char kName[] = "neon";
#else
constexpr char kName[] = "baseline";
#endif

extern const Kernels kKernels = {kName,
                                 kReader<Csr<int32_t>>,
                                 kReader<Csr<int64_t>>,
                                 kReader<Coo<int32_t>>,
                                 kReader<Coo<int64_t>>,
                                 kArithmetic<Float16>,
                                 kArithmetic<BFloat16>,
                                 kArithmetic<Plain<float>>,
                                 kArithmetic<Plain<double>>,
                                 kArithmetic<Plain<float, 2>>,
                                 kArithmetic<Plain<double, 2>>,
                                 kArithmetic<Plain<uint32_t>>,
                                 kArithmetic<Plain<uint64_t>>};

}  // namespace ndsparse::cpu::NDSPARSE_ISA
