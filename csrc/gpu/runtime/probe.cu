// Every kernel is built for the same architectures, so if an empty one loads, they all do.
#include <future>

#include "gpu/runtime/probe.h"

namespace ndsparse::gpu {
namespace {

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

}  // namespace ndsparse::gpu
