// Reading a few numbers from the device, in the middle of a program.
#pragma once

#include <memory>

#include "gpu/runtime/api.h"

namespace ndsparse::gpu {

constexpr size_t kMostFetchedBytes = 256;

// The driver would stage a copy to pageable memory, and wait twice.
inline void* PinnedBuffer() {
#ifdef __HIP_PLATFORM_AMD__
  const auto allocate = [](void** memory) {
    return hipHostMalloc(memory, kMostFetchedBytes, hipHostMallocPortable);
  };
  const auto release = [](void* memory) { (void)hipHostFree(memory); };
#else
  const auto allocate = [](void** memory) {
    return cudaHostAlloc(memory, kMostFetchedBytes, cudaHostAllocPortable);
  };
  const auto release = [](void* memory) { cudaFreeHost(memory); };
#endif
  thread_local std::unique_ptr<void, void (*)(void*)> buffer(nullptr, release);
  if (void* memory; !buffer) {
    ThrowIfFailed(allocate(&memory));
    buffer.reset(memory);
  }
  return buffer.get();
}

// Waits for the stream. The values last until this thread's next call.
template <typename T>
const T* Fetch(Stream stream, const T* on_device, size_t count) {
  Require(count * sizeof(T) <= kMostFetchedBytes, "too many numbers to fetch");
  void* const on_host = PinnedBuffer();
  ThrowIfFailed(NDSPARSE_GPU(MemcpyAsync)(on_host, on_device, count * sizeof(T),
                                          NDSPARSE_GPU(MemcpyDeviceToHost), stream));
  ThrowIfFailed(NDSPARSE_GPU(StreamSynchronize)(stream));
  return static_cast<const T*>(on_host);
}

}  // namespace ndsparse::gpu
