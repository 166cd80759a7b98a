// Checking the row pointers of a sparse product. Rows that overlap would multiply the work, and
// those past the end would be read out of bounds, so the kernels leave such batch elements empty.
#pragma once

#include <initializer_list>

#include "gpu/spgemm/lanes.cuh"

namespace ndsparse::gpu {

// A flag for each indptr of up to three matrices.
struct CorruptRows {
  static constexpr int kMostMatrices = 3;

  struct Matrix {
    const int32_t* indptr = nullptr;
    int64_t size = 0, length = 0, nse = 0;
    BatchMap map;
    unsigned* flags = nullptr;
  };

  __device__ bool In(int64_t element) const {
    unsigned found = 0;
#pragma unroll
    for (const Matrix& matrix : matrices) {
      if (matrix.flags) found |= matrix.flags[matrix.map(element)];
    }
    return found;
  }

  Matrix matrices[kMostMatrices];
};

constexpr int kCheckThreads = 256;

__global__ void FlagRowsKernel(const __grid_constant__ CorruptRows corrupt) {
  const CorruptRows::Matrix& matrix = corrupt.matrices[blockIdx.y];
  const int64_t at = int64_t{blockIdx.x} * kCheckThreads + threadIdx.x;
  if (at >= matrix.size) return;
  const int64_t copy = matrix.size == matrix.length ? 0 : at / matrix.length;
  const int32_t start = matrix.indptr[at];
  if (at == copy * matrix.length ? start != 0
                                 : start < matrix.indptr[at - 1] || start > matrix.nse) {
    matrix.flags[copy] = 1;
  }
}

// `flags` holds a zero for each matrix and batch element.
inline CorruptRows FlagRows(Stream stream, std::initializer_list<CsrBatch> matrices,
                            unsigned* flags) {
  CorruptRows corrupt;
  unsigned count = 0;
  int64_t largest = 0;
  for (const CsrBatch& matrix : matrices) {
    const Batched<const int32_t>& indptr = matrix.indptr;
    const int64_t size = indptr.copies() * indptr.size();
    corrupt.matrices[count++] = {indptr[0], size, indptr.size(), matrix.nse(), indptr.map(), flags};
    flags += indptr.copies();
    largest = std::max(largest, size);
  }
  const dim3 blocks(CeilDiv(largest, kCheckThreads), count);
  FlagRowsKernel<<<blocks, kCheckThreads, 0, stream>>>(corrupt);
  return corrupt;
}

}  // namespace ndsparse::gpu
