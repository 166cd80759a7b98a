// The error that the `check` handlers raise.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace ndsparse {

// "{}" in `message` stands for the count.
inline void RequireWithinLimit(int64_t count, int64_t limit, std::string_view message) {
  if (count <= limit) return;
  std::string text(message);
  if (const size_t at = text.find("{}"); at != std::string::npos) {
    text.replace(at, 2, std::to_string(count));
  }
  throw std::invalid_argument(text);
}

}  // namespace ndsparse
