#include "common/handler.h"
#include "cpu/simd/kernels.h"

namespace ndsparse {

std::map<std::string, std::string> BuildInfo() {
  return {{"compiler", __VERSION__}, {"simd", cpu::SelectedKernels().isa}};
}

}  // namespace ndsparse
