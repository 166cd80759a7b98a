#include "gpu/spmm/carry.cuh"

namespace ndsparse::gpu::products {
namespace {

constexpr int kFinishThreads = 128;

// The first tile that holds a part of the row which `tile` inherits.
__device__ int WhereRowStarts(const int* first_rows, int tile) {
  const int row = first_rows[tile];
  int step = 1;
  for (; step < tile && first_rows[tile - step] == row; step *= 2) tile -= step;
  while (step /= 2) {
    if (step < tile && first_rows[tile - step] == row) tile -= step;
  }
  return tile - 1;
}

// One thread for each kSize columns of each tile but the first.
template <typename T, int kSize>
__global__ void FinishKernel(const __grid_constant__ Product<T> product, int64_t count) {
  const int64_t thread = int64_t{blockIdx.x} * kFinishThreads + threadIdx.x;
  if (thread >= count) return;
  const int packs = product.width / kSize, offset = thread % packs * kSize;
  const int element = thread / packs / (product.tiling.count - 1);
  const int tile = thread / packs % (product.tiling.count - 1) + 1;
  const int* first_rows = FirstRows(product.tiling, element);
  if (first_rows[tile] >= first_rows[tile + 1]) return;

  const auto part = [&](int tile, int offset) {
    return *reinterpret_cast<const Pack<Sum<T>, kSize>*>(product.Head(element, tile) + offset);
  };
  auto sums = part(tile, offset);
#pragma unroll 8
  for (int earlier = WhereRowStarts(first_rows, tile); earlier < tile; ++earlier) {
    sums += part(earlier, product.width + offset);
  }
  product.writer.Write(product.ResultRow(element, first_rows[tile]) + offset, sums);
}

template <typename T, int kSize>
void Finish(const Launch& launch, const Product<T>& product) {
  const int64_t count = int64_t{launch.batch} * (launch.tiling.count - 1) * (launch.width / kSize);
  FinishKernel<T, kSize>
      <<<CeilDiv(count, kFinishThreads), kFinishThreads, 0, launch.stream>>>(product, count);
}

}  // namespace

void FinishRows(const Launch& launch, const Pattern& pattern, const Output& output, void* carries) {
  if (launch.tiling.count == 1) return;
  WithValueType(launch.type, [&](auto value) {
    using T = decltype(value);
    const Product<T> product(launch, pattern, {}, {}, output, carries);
    RowsAreAligned<T>(launch.width, output.data, carries)
        ? Finish<T, kPerVector<T>>(launch, product)
        : Finish<T, 1>(launch, product);
  });
}

}  // namespace ndsparse::gpu::products
