#include "gpu/spmm/tile.cuh"

namespace ndsparse::gpu::products {
namespace {

constexpr int kSearchThreads = 128;
constexpr int kProbes = 8;

__global__ void SearchKernel(const __grid_constant__ Pattern pattern, PathTiling tiling,
                             GridOrigin origin) {
  const int element = origin.element();
  const int tile = blockIdx.x * (kSearchThreads / kProbes) + threadIdx.x / kProbes;
  if (tile > tiling.count) return;
  const int row = WithReader(pattern, element, [&](const auto& reader) {
    return reader.template RowsBefore<kProbes>(int64_t{tile} * tiling.size);
  });
  if (threadIdx.x % kProbes == 0) FirstRows(tiling, element)[tile] = row;
}

}  // namespace

void SearchAhead(const Launch& launch, const Pattern& pattern) {
  if (!launch.tiling.search_ahead) return;
  const int blocks = CeilDiv(launch.tiling.count + 1, kSearchThreads / kProbes);
  ForEachGrid(launch, blocks, 1, [&](dim3 grid, GridOrigin origin) {
    SearchKernel<<<grid, kSearchThreads, 0, launch.stream>>>(pattern, launch.tiling, origin);
  });
}

}  // namespace ndsparse::gpu::products
