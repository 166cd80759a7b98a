// Building the trees of common/point_tree.h, over points in Morton order.
#pragma once

#include <cub/device/device_merge_sort.cuh>

#include "common/neighbours.h"
#include "gpu/structure/tiles.cuh"

namespace ndsparse::gpu {

template <typename T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

// One tree for each batch element.
template <typename T>
struct Forest {
  __device__ Leaf<T, kWarpSize>& LeafAt(int64_t element, int number) const {
    return leaves[element * shape.leaves + number];
  }
  __device__ Node<T, kWarpSize>& NodeAt(int64_t element, int level, int number) const {
    return nodes[element * shape.starts[shape.root + 2] + shape.starts[level] + number];
  }

  TreeShape shape;
  Leaf<T, kWarpSize>* leaves;
  Node<T, kWarpSize>* nodes;
};

template <typename T>
struct alignas(16) MortonKey {
  Point<T> point;
  int32_t element;
};

// How high, as a binary exponent, the first bit lies in which two numbers differ.
__device__ inline int FirstDifference(uint64_t a, uint64_t b, int width, int fraction_bits) {
  if (a == b) return INT32_MIN;
  if ((a ^ b) >> (width - 1)) return INT32_MAX;
  const int exponent = (std::max(a, b) & LowBits(width - 1)) >> fraction_bits;
  if ((a ^ b) >> fraction_bits) return exponent;
  return max(exponent, 1) - fraction_bits + 63 - __clzll(a ^ b);
}
__device__ inline int FirstDifference(float a, float b) {
  return FirstDifference(__float_as_uint(a), __float_as_uint(b), 32, 23);
}
__device__ inline int FirstDifference(double a, double b) {
  return FirstDifference(__double_as_longlong(a), __double_as_longlong(b), 64, 52);
}

// Compares the floats themselves: on a grid, one far point would put all others in one cell.
struct MortonOrder {
  template <typename T>
  __device__ bool operator()(const MortonKey<T>& a, const MortonKey<T>& b) const {
    if (a.element != b.element) return a.element < b.element;
    if (a.point.group != b.point.group) return a.point.group < b.point.group;
    bool precedes = a.point.index < b.point.index;
    int highest = INT32_MIN;
#pragma unroll
    for (int axis = 0; axis < kMostDimensions; ++axis) {
      const int level = FirstDifference(a.point.at[axis], b.point.at[axis]);
      if (level > highest) highest = level, precedes = a.point.at[axis] < b.point.at[axis];
    }
    return precedes;
  }
};

template <typename T>
__global__ void MakeKeysKernel(Tiling tiling, const __grid_constant__ Cloud<T> cloud,
                               MortonKey<T>* keys) {
  if (WarpId() >= tiling.count) return;
  const Tile tile = tiling[WarpId()];
  if (const int64_t index = tile.begin + Lane(); index < cloud.count) {
    keys[tile.element * cloud.count + index] = {cloud.At(tile.element, index),
                                                static_cast<int32_t>(tile.element)};
  }
}

template <typename T>
__device__ T LeastOfWarp(T own) {
  for (int step = kWarpSize / 2; step > 0; step /= 2) {
    own = min(own, __shfl_xor_sync(kWholeWarp, own, step));
  }
  return own;
}

#if __CUDA_ARCH__ >= 800
__device__ inline int LeastOfWarp(int own) { return __reduce_min_sync(kWholeWarp, own); }
__device__ inline unsigned LeastOfWarp(unsigned own) { return __reduce_min_sync(kWholeWarp, own); }
#endif

// A warp fills one lane of a node from the lanes of its child. On level 0 it fills that leaf too.
template <typename T>
__global__ void FillLevelKernel(Tiling tiling, const __grid_constant__ Forest<T> forest, int level,
                                const MortonKey<T>* keys, int64_t count) {
  if (WarpId() >= tiling.count) return;
  const Tile tile = tiling[WarpId()];
  const int lane = Lane(), child = tile.number;
  Point<T> low{{}, kNoGroup, 0}, high = low;
  if (level == 0 && child < forest.shape.leaves) {
    const int64_t place = int64_t{child} * kWarpSize + lane;
    if (place < count) low = high = keys[tile.element * count + place].point;
    auto& leaf = forest.LeafAt(tile.element, child);
    for (int axis = 0; axis < kMostDimensions; ++axis) leaf.at[axis][lane] = low.at[axis];
    leaf.group[lane] = low.group, leaf.index[lane] = low.index;
  } else if (level > 0 && child < forest.shape.starts[level] - forest.shape.starts[level - 1]) {
    const auto& node = forest.NodeAt(tile.element, level - 1, child);
    for (int axis = 0; axis < kMostDimensions; ++axis) {
      low.at[axis] = node.low[axis][lane], high.at[axis] = node.high[axis][lane];
    }
    low.group = node.first_group[lane], high.group = node.last_group[lane];
    low.index = node.least_index[lane];
  }
  const bool is_live = low.group != kNoGroup;
  auto& parent = forest.NodeAt(tile.element, level, child / kWarpSize);
  const int own = child % kWarpSize;
  for (int axis = 0; axis < kMostDimensions; ++axis) {
    parent.low[axis][own] = LeastOfWarp(is_live ? low.at[axis] : kInfinity<T>);
    parent.high[axis][own] = -LeastOfWarp(is_live ? -high.at[axis] : kInfinity<T>);
  }
  parent.first_group[own] = LeastOfWarp(low.group);
  parent.last_group[own] = -LeastOfWarp(is_live ? -high.group : 1);
  parent.least_index[own] = LeastOfWarp(is_live ? low.index : INT32_MAX);
}

template <typename T>
Forest<T> BuildForest(Stream stream, Arena& scratch, const Cloud<T>& cloud, int64_t elements) {
  const int64_t total = AsIndex<int32_t>(elements * cloud.count);
  Forest<T> forest{ShapeOfTree(cloud.count, kWarpSize)};
  const TreeShape& shape = forest.shape;
  forest.leaves = Workspace<Leaf<T, kWarpSize>>(scratch, elements * shape.leaves);
  forest.nodes = Workspace<Node<T, kWarpSize>>(scratch, elements * shape.starts[shape.root + 2]);
  auto* const keys = Workspace<MortonKey<T>>(scratch, total);
  constexpr int kThreads = kWarpsPerBlock * kWarpSize;

  const Tiling points(elements, cloud.count, kWarpSize);
  MakeKeysKernel<<<BlocksForWarps(points.count), kThreads, 0, stream>>>(points, cloud, keys);
  size_t bytes = 0;
  const auto sort = [&](void* memory) {
    ThrowIfFailed(cub::DeviceMergeSort::SortKeys(memory, bytes, keys, static_cast<uint32_t>(total),
                                                 MortonOrder{}, stream));
  };
  sort(nullptr);
  sort(Workspace<char>(scratch, bytes));
  for (int level = 0; level <= shape.root + 1; ++level) {
    const Tiling lanes(elements, (shape.starts[level + 1] - shape.starts[level]) * kWarpSize, 1);
    FillLevelKernel<<<BlocksForWarps(lanes.count), kThreads, 0, stream>>>(lanes, forest, level,
                                                                          keys, cloud.count);
  }
  ThrowIfLaunchFailed();
  return forest;
}

}  // namespace ndsparse::gpu
