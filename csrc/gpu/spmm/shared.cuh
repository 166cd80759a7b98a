// A block's shared memory, laid out on the host so that kernels see constant offsets.
#pragma once

namespace ndsparse::gpu::products {

template <typename T>
struct SharedArray {
  int offset;

  __device__ operator T*() const {
    extern __shared__ uint4 memory[];
    return reinterpret_cast<T*>(reinterpret_cast<char*>(memory) + offset);
  }
};

// Hands out consecutive arrays.
class SharedArrays {
 public:
  template <typename T>
  SharedArray<T> Take(int count) {
    const int offset = bytes_;
    bytes_ += (count * sizeof(T) + 15) / 16 * 16;
    return {offset};
  }

  int bytes() const { return bytes_; }

 private:
  int bytes_ = 0;
};

}  // namespace ndsparse::gpu::products
