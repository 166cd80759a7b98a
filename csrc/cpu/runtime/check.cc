// Fails the running program when a count exceeds its limit.
#include <cstdint>
#include <string_view>

#include "common/coordinates.h"
#include "common/limit.h"

namespace ndsparse::cpu {
namespace {

// counts: (len(limits)). The result is the same buffer.
void Check(ffi::AnyBuffer counts, ffi::Result<ffi::AnyBuffer>, Integers limits,
           std::string_view messages) {
  Require(counts.element_count() == limits.size(), "each count needs a limit");
  WithIndexType(counts, [&](auto zero) {
    RequireWithinLimits(DataOf<decltype(zero)>(counts), limits, messages);
  });
}

NDSPARSE_HANDLER(check, Check,
                 ffi::Ffi::Bind()
                     .Arg<ffi::AnyBuffer>()
                     .Ret<ffi::AnyBuffer>()
                     .Attr<Integers>("limits")
                     .Attr<std::string_view>("messages"));

}  // namespace
}  // namespace ndsparse::cpu
