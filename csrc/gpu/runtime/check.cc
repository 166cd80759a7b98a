// Fails the running program when a count exceeds its limit. The host must see the count, so this
// handler waits for the stream and cannot be part of a CUDA graph.
#include <algorithm>
#include <cstdint>
#include <string_view>
#include <vector>

#include "common/limit.h"
#include "gpu/runtime/api.h"

namespace ndsparse::gpu {
namespace {

template <typename Count>
int64_t FetchLargest(Stream stream, const ffi::AnyBuffer& counts) {
  std::vector<Count> on_host(counts.element_count());
  ThrowIfFailed(NDSPARSE_GPU(MemcpyAsync)(on_host.data(), counts.untyped_data(),
                                          counts.size_bytes(), NDSPARSE_GPU(MemcpyDeviceToHost),
                                          stream));
  ThrowIfFailed(NDSPARSE_GPU(StreamSynchronize)(stream));
  return on_host.empty() ? 0 : *std::max_element(on_host.begin(), on_host.end());
}

// counts, checked: (*batch).
void Check(Stream stream, ffi::AnyBuffer counts, ffi::Result<ffi::AnyBuffer> checked, int64_t limit,
           std::string_view message) {
  ThrowIfFailed(NDSPARSE_GPU(MemcpyAsync)(checked->untyped_data(), counts.untyped_data(),
                                          counts.size_bytes(), NDSPARSE_GPU(MemcpyDeviceToDevice),
                                          stream));
  const int64_t largest = counts.element_type() == ffi::DataType::S32
                              ? FetchLargest<int32_t>(stream, counts)
                              : FetchLargest<int64_t>(stream, counts);
  RequireWithinLimit(largest, limit, message);
}

NDSPARSE_HANDLER(check, Check,
                 BindStream()
                     .Arg<ffi::AnyBuffer>()
                     .Ret<ffi::AnyBuffer>()
                     .Attr<int64_t>("limit")
                     .Attr<std::string_view>("message"));

}  // namespace
}  // namespace ndsparse::gpu
