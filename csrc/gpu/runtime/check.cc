// Fails the running program when a count exceeds its limit. The host must see the counts, so this
// handler waits for the stream and cannot be part of a CUDA graph.
#include <cstdint>
#include <string_view>

#include "common/coordinates.h"
#include "common/limit.h"
#include "gpu/runtime/fetch.h"

namespace ndsparse::gpu {
namespace {

// counts: (len(limits)). The result is the same buffer.
void Check(Stream stream, ffi::AnyBuffer counts, ffi::Result<ffi::AnyBuffer>, Integers limits,
           std::string_view messages) {
  Require(counts.element_count() == limits.size(), "each count needs a limit");
  WithIndexType(counts, [&](auto zero) {
    const auto* on_host = Fetch(stream, DataOf<decltype(zero)>(counts), limits.size());
    RequireWithinLimits(on_host, limits, messages);
  });
}

NDSPARSE_HANDLER(check, Check,
                 BindStream()
                     .Arg<ffi::AnyBuffer>()
                     .Ret<ffi::AnyBuffer>()
                     .Attr<Integers>("limits")
                     .Attr<std::string_view>("messages"));

}  // namespace
}  // namespace ndsparse::gpu
