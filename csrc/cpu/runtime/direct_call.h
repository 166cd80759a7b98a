// Calling a handler on host memory, with no compiled program around it.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace ndsparse::cpu {

// The address, XLA's number for the element type, and the shape.
using HostArray = std::tuple<uintptr_t, int, std::vector<int64_t>>;
// The name, whether the value is text, and the value: a scalar, a vector or the bytes of the text.
using HostAttribute = std::tuple<std::string, bool, HostArray>;

// Runs on the calling thread, with the work divided as for `threads`, so that sums round as they do
// on a pool of that size. Attributes are sorted by name. Throws if the handler fails.
// XLA's threads flush subnormal numbers to zero; this one does so only until the call returns.
void CallDirectly(const std::string& handler, std::vector<HostArray> operands,
                  std::vector<HostArray> results, std::vector<HostAttribute> attributes,
                  int64_t threads, bool flush_subnormals);

}  // namespace ndsparse::cpu
