// The GPU runtime under one set of names: NDSPARSE_GPU(Malloc) is cudaMalloc or hipMalloc.
// gpu/vendor/sparse.h does the same for the sparse library.
#pragma once

#include <algorithm>
#include <memory>
#include <new>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "common/handler.h"

#ifdef __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#define NDSPARSE_GPU(name) hip##name
#else
#include <cuda_runtime_api.h>
#define NDSPARSE_GPU(name) cuda##name
#endif

namespace ndsparse::gpu {

using Stream = NDSPARSE_GPU(Stream_t);

inline void ThrowIfFailed(NDSPARSE_GPU(Error_t) status) {
  if (status != NDSPARSE_GPU(Success)) {
    throw std::runtime_error(std::string("GPU error: ") + NDSPARSE_GPU(GetErrorString)(status));
  }
}

// Call after launching kernels. It does not wait for them.
inline void ThrowIfLaunchFailed() { ThrowIfFailed(NDSPARSE_GPU(GetLastError)()); }

#ifndef __HIP_PLATFORM_AMD__
inline int DeviceAttribute(cudaDeviceAttr attribute) {
  int device, value;
  ThrowIfFailed(cudaGetDevice(&device));
  ThrowIfFailed(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

// The most shared memory that a block can ask for.
inline int MostSharedBytes() { return DeviceAttribute(cudaDevAttrMaxSharedMemoryPerBlockOptin); }
#endif

// The start of every GPU binding: the handler's first parameter is XLA's stream.
inline auto BindStream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<Stream>>(); }

inline auto BindStreamAndScratch() { return BindStream().Ctx<ffi::ScratchAllocator>(); }

// Uninitialised memory from XLA, good for the work that this handler puts on its stream.
template <typename T, typename Allocator>
T* Workspace(Allocator& scratch, int64_t count) {
  const auto memory =
      scratch.Allocate(std::max<int64_t>(count, 1) * sizeof(T), std::max<size_t>(alignof(T), 16));
  if (!memory) throw std::bad_alloc();
  return static_cast<T*>(*memory);
}

// A handler's last result, handed out in pieces. Unlike XLA's allocator, it suits a CUDA graph.
// ndsparse/_kernels/structure/workspace.py says how large it is.
class Arena {
 public:
  explicit Arena(ffi::Result<ffi::AnyBuffer>& buffer)
      : next_(buffer->untyped_data()), left_(buffer->size_bytes()) {}

  std::optional<void*> Allocate(size_t bytes, size_t alignment) {
    if (!std::align(alignment, bytes, next_, left_)) return std::nullopt;
    left_ -= bytes;
    return std::exchange(next_, static_cast<char*>(next_) + bytes);
  }

 private:
  void* next_;
  size_t left_;
};

// For handlers that only enqueue work, the same on every call, on their operands and results.
inline constexpr ffi::Traits kGraphCompatible = ffi::Traits::kCmdBufferCompatible;

}  // namespace ndsparse::gpu
