// What Python asks of a device directly, outside any program.
#pragma once

#include <cstdint>
#include <string>

namespace ndsparse::gpu {

// Why this module's kernels cannot run on a device, or an empty string if they can.
std::string ProbeDevice(int device);

// Copies a finished buffer to the host, unless that would change this thread's current device.
bool ReadFromDevice(int device, uintptr_t source, uintptr_t target, size_t bytes);

}  // namespace ndsparse::gpu
