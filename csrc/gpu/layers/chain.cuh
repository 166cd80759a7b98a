// Launches that overlap. From sm_90 on, a kernel may start before the one in front of it has ended,
// which hides the two microseconds between them.
#pragma once

#include "gpu/layers/launch.cuh"

namespace ndsparse::gpu {
namespace {

// Returns once the kernel in front has ended. Some thread of every kernel in a chain must call it,
// so that the end of one kernel implies the end of all before it.
__device__ void AwaitPrevious() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

// The next kernel starts once every block has called this, or ended.
__device__ void AdmitNext() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

__global__ void Probe() {}

// The kernels of one handler. The first starts after all earlier work, as usual.
class Chain {
 public:
  explicit Chain(Stream stream) : stream_(stream) {
    cudaFuncAttributes built;
    ThrowIfFailed(cudaFuncGetAttributes(&built, Probe));
    cudaStreamCaptureStatus capture;
    ThrowIfFailed(cudaStreamIsCapturing(stream, &capture));
    // XLA copies and updates the graphs that it captures, so those get plain edges.
    can_overlap_ = built.ptxVersion >= 90 && capture == cudaStreamCaptureStatusNone;
  }

  template <typename... Parameters, typename... Arguments>
  void Launch(dim3 grid, size_t shared_bytes, void (*kernel)(Parameters...),
              const Arguments&... arguments) {
    cudaLaunchAttribute overlap = {cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config = {grid,    kLayerThreads, shared_bytes,
                                       stream_, &overlap,      can_overlap_ && has_begun_};
    ThrowIfFailed(cudaLaunchKernelEx(&config, kernel, arguments...));
    has_begun_ = true;
  }

 private:
  Stream stream_;
  bool can_overlap_, has_begun_ = false;
};

}  // namespace
}  // namespace ndsparse::gpu
