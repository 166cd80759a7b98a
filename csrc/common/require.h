#pragma once

#include <stdexcept>

namespace ndsparse {

inline void Require(bool holds, const char* requirement) {
  if (!holds) throw std::invalid_argument(requirement);
}

}  // namespace ndsparse
