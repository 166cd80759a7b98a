// Fails the running program when a count exceeds its limit.
#include <algorithm>
#include <cstdint>
#include <string_view>

#include "common/handler.h"
#include "common/limit.h"

namespace ndsparse::cpu {
namespace {

template <typename Count>
int64_t CopyAndFindLargest(const ffi::AnyBuffer& counts, ffi::AnyBuffer& checked) {
  const Count* begin = counts.typed_data<Count>();
  const Count* end = begin + counts.element_count();
  std::copy(begin, end, checked.typed_data<Count>());
  return begin == end ? 0 : *std::max_element(begin, end);
}

// counts, checked: (*batch).
void Check(ffi::AnyBuffer counts, ffi::Result<ffi::AnyBuffer> checked, int64_t limit,
           std::string_view message) {
  const int64_t largest = counts.element_type() == ffi::DataType::S32
                              ? CopyAndFindLargest<int32_t>(counts, *checked)
                              : CopyAndFindLargest<int64_t>(counts, *checked);
  RequireWithinLimit(largest, limit, message);
}

NDSPARSE_HANDLER(check, Check,
                 ffi::Ffi::Bind()
                     .Arg<ffi::AnyBuffer>()
                     .Ret<ffi::AnyBuffer>()
                     .Attr<int64_t>("limit")
                     .Attr<std::string_view>("message"));

}  // namespace
}  // namespace ndsparse::cpu
