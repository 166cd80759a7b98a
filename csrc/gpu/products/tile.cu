#include "gpu/products/tile.cuh"

namespace ndsparse::gpu::products {
namespace {

constexpr int kThreads = 128;
constexpr int kProbes = 8;

__global__ void SearchKernel(const __grid_constant__ Pattern pattern, Tiling tiling,
                             int first_element) {
  const int element = first_element + blockIdx.z;
  const int tile = blockIdx.x * (kThreads / kProbes) + threadIdx.x / kProbes;
  if (tile > tiling.count) return;
  const int row = WithReader(pattern, element, [&](const auto& reader) {
    return reader.template RowsBefore<kProbes>(int64_t{tile} * tiling.size);
  });
  if (threadIdx.x % kProbes == 0) FirstRows(tiling, element)[tile] = row;
}

}  // namespace

void SearchAhead(const Launch& launch, const Pattern& pattern) {
  if (!launch.tiling.search_ahead) return;
  const int blocks = CeilDiv(launch.tiling.count + 1, kThreads / kProbes);
  ForEachGrid(launch, blocks, 1, [&](dim3 grid, int first_element) {
    SearchKernel<<<grid, kThreads, 0, launch.stream>>>(pattern, launch.tiling, first_element);
  });
}

}  // namespace ndsparse::gpu::products
