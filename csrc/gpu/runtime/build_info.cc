#include "common/handler.h"
#include "gpu/vendor/sparse.h"

namespace ndsparse {

std::map<std::string, std::string> BuildInfo() {
  std::map<std::string, std::string> info;
#ifdef CUDART_VERSION
  info["CUDA"] =
      std::to_string(CUDART_VERSION / 1000) + "." + std::to_string(CUDART_VERSION % 1000 / 10);
#endif
  try {
    info[gpu::kSparseLibrary] = gpu::SparseLibraryVersion();
  } catch (const std::runtime_error& error) {
    info[gpu::kSparseLibrary] = std::string("not loaded (") + error.what() + ")";
  }
  return info;
}

}  // namespace ndsparse
