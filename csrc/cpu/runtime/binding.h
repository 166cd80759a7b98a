#pragma once

#include "common/binding.h"

namespace ndsparse::cpu {

// For a handler that takes XLA's thread pool, its operands, its results and `n_batch`.
template <int kArgs, int kResults>
auto BindOnPool() {
  return WithBuffers<kArgs, kResults>(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>());
}

}  // namespace ndsparse::cpu
