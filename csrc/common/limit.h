// The errors that the `check` handlers raise.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

#include "common/handler.h"

namespace ndsparse {

// `messages` has a line for each limit, in which "{}" stands for the count.
template <typename Count>
void RequireWithinLimits(const Count* counts, ffi::Span<const int64_t> limits,
                         std::string_view messages) {
  for (const int64_t limit : limits) {
    const size_t end = std::min(messages.find('\n'), messages.size());
    if (const int64_t count = *counts++; count > limit) {
      std::string text(messages.substr(0, end));
      if (const size_t at = text.find("{}"); at != std::string::npos) {
        text.replace(at, 2, std::to_string(count));
      }
      throw std::invalid_argument(text);
    }
    messages.remove_prefix(std::min(end + 1, messages.size()));
  }
}

}  // namespace ndsparse
