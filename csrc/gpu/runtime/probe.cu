#include <future>

#include "gpu/runtime/probe.h"

namespace ndsparse::gpu {
namespace {

// Every kernel is built for the same architectures, so if an empty one loads, they all do.
__global__ void EmptyKernel() {}

cudaError_t LoadEmptyKernel(int device) {
  const cudaError_t status = cudaSetDevice(device);
  cudaFuncAttributes attributes;
  return status == cudaSuccess ? cudaFuncGetAttributes(&attributes, EmptyKernel) : status;
}

}  // namespace

std::string ProbeDevice(int device) {
  // On a thread of its own, so that the caller keeps its current device and its last error.
  const cudaError_t status = std::async(std::launch::async, LoadEmptyKernel, device).get();
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

bool ReadFromDevice(int device, uintptr_t source, uintptr_t target, size_t bytes) {
  int current;
  const bool is_read =
      cudaGetDevice(&current) == cudaSuccess && current == device &&
      cudaMemcpyAsync(reinterpret_cast<void*>(target), reinterpret_cast<void*>(source), bytes,
                      cudaMemcpyDefault, cudaStreamPerThread) == cudaSuccess &&
      cudaStreamSynchronize(cudaStreamPerThread) == cudaSuccess;
  // The next handler on this thread would take a failure for its own.
  if (!is_read) cudaGetLastError();
  return is_read;
}

}  // namespace ndsparse::gpu
