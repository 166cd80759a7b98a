#pragma once

#include <string>

namespace ndsparse::gpu {

// Why this module's kernels cannot run on a device, or an empty string if they can.
std::string ProbeDevice(int device);

}  // namespace ndsparse::gpu
