// The instructions of sm_80 that the tensor-core kernels use. For older GPUs they compile to
// nothing, and the handlers launch other kernels.
//
// One product is (16 x k) times (k x 8), where k values fill 32 bytes: 16 halves or 8 floats. A
// lane holds rows (or, of the right factor, the column) `Lane() / 4`, and words `Lane() % 4` and 4
// further along k.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "gpu/runtime/device.cuh"

#if __CUDA_ARCH__ >= 800
#define NDSPARSE_SM80(...) asm volatile(__VA_ARGS__)
#else
#define NDSPARSE_SM80(...) __trap()
#endif

namespace ndsparse::gpu {

constexpr int kStepBytes = 32;
template <typename T>
constexpr int kPerStep = kStepBytes / sizeof(T);

__device__ inline unsigned SharedAddress(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Starts to copy 16 bytes. Unless `exists`, it writes zeros and reads nothing.
__device__ inline void StartCopy(unsigned to, const void* from, bool exists) {
  NDSPARSE_SM80("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                "r"(exists ? 16 : 0));
}

__device__ inline void CloseStage() { NDSPARSE_SM80("cp.async.commit_group;" :: : "memory"); }

// Waits for this thread's copies into the oldest of `kStages` stages, one of which is in use.
template <int kStages>
__device__ void AwaitStage() {
  NDSPARSE_SM80("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
}

__device__ inline float4 Plus(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// Tensor cores would truncate a float, which biases the sums.
template <typename T>
__device__ uint4 Rounded(uint4 words) {
  if constexpr (std::is_same_v<T, float>) {
    for (unsigned* word : {&words.x, &words.y, &words.z, &words.w}) {
      NDSPARSE_SM80("cvt.rna.tf32.f32 %0, %1;" : "=r"(*word) : "f"(__uint_as_float(*word)));
    }
  }
  return words;
}

// A left factor from 16 rows of one step each. Rows past `count` repeat the last.
template <typename T>
__device__ uint4 LoadRows(const char* first, int stride, int count) {
  const unsigned own =
      SharedAddress(first + min(Lane() % 16, count - 1) * stride + Lane() / 16 * 16);
  uint4 a = {};
  NDSPARSE_SM80("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(a.x),
                "=r"(a.y), "=r"(a.z), "=r"(a.w) : "r"(own) : "memory");
  return Rounded<T>(a);
}

// A left factor from 16 columns of k rows. It is also the two right factors (x, z) and (y, w).
template <typename T>
__device__ uint4 LoadColumns(const char* first, int stride) {
  uint4 a = {};
  if constexpr (std::is_same_v<T, float>) {
    const auto* own = reinterpret_cast<const unsigned*>(first + Lane() % 4 * stride) + Lane() / 4;
    a = {own[0], own[8], own[stride], own[stride + 8]};
  } else {
    const int row = Lane() % 8 + Lane() / 16 * 8;
    const unsigned own = SharedAddress(first + row * stride + Lane() / 8 % 2 * 16);
    NDSPARSE_SM80(
        "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(a.x),
        "=r"(a.y), "=r"(a.z), "=r"(a.w) : "r"(own) : "memory");
  }
  return Rounded<T>(a);
}

// A lane's sums are columns `2 * (Lane() % 4)` and the next: (x, y) of its row, (z, w) 8 below.
template <typename T>
__device__ void MultiplyAdd(float4& sums, uint4 a, unsigned b_low, unsigned b_high) {
#define NDSPARSE_MMA(shape, type)                                                                  \
  NDSPARSE_SM80("mma.sync.aligned." shape ".row.col.f32." type "." type                            \
                ".f32 "                                                                            \
                "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(sums.x),  \
                "+f"(sums.y), "+f"(sums.z), "+f"(sums.w) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), \
                "r"(b_low), "r"(b_high))
  if constexpr (std::is_same_v<T, float>) {
    NDSPARSE_MMA("m16n8k8", "tf32");
  } else if constexpr (std::is_same_v<T, __half>) {
    NDSPARSE_MMA("m16n8k16", "f16");
  } else {
    NDSPARSE_MMA("m16n8k16", "bf16");
  }
#undef NDSPARSE_MMA
}

}  // namespace ndsparse::gpu
