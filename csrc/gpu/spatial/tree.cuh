// Building the trees of common/point_tree.h, over points in Morton order.
#pragma once

#include <cub/device/device_merge_sort.cuh>

#include "common/neighbours.h"
#include "gpu/structure/tiles.cuh"

namespace ndsparse::gpu {

template <typename T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

template <typename T>
struct Tree {
  __device__ Node<T, kWarpSize>& NodeAt(int level, int number) const {
    return nodes[shape.starts[level] + number];
  }
  // Its first lane bounds all the points.
  __device__ const Node<T, kWarpSize>& Top() const { return NodeAt(shape.root + 1, 0); }

  __device__ Point<T> PointAt(int leaf, int lane) const {
    Point<T> point{{}, leaves[leaf].group[lane], leaves[leaf].index[lane]};
#pragma unroll
    for (int axis = 0; axis < kMostDimensions; ++axis) point.at[axis] = leaves[leaf].at[axis][lane];
    return point;
  }

  const TreeShape& shape;
  Leaf<T, kWarpSize>* leaves;
  Node<T, kWarpSize>* nodes;
};

// One tree for each batch element.
template <typename T>
struct Forest {
  __device__ Tree<T> operator[](int64_t element) const {
    return {shape, leaves + element * shape.leaves, nodes + element * shape.starts[shape.root + 2]};
  }

  TreeShape shape;
  Leaf<T, kWarpSize>* leaves;
  Node<T, kWarpSize>* nodes;
};

struct alignas(16) MortonKey {
  // The batch element, and below it the number of a cell in a fine grid.
  uint64_t cell;
  int32_t group;
  // Among the points of the whole batch.
  uint32_t place;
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

// Within a cell it compares the floats themselves, since one far point can put all others in one.
template <typename T>
struct MortonOrder {
  __device__ bool operator()(const MortonKey& a, const MortonKey& b) const {
    if (a.group != b.group && (a.cell ^ b.cell) >> cell_bits == 0) return a.group < b.group;
    if (a.cell != b.cell) return a.cell < b.cell;
    bool precedes = a.place < b.place;
    if (a.group == kNoGroup || max(a.place, b.place) >= total) return precedes;
    int highest = INT32_MIN;
#pragma unroll 1
    for (int axis = 0; axis < kMostDimensions; ++axis) {
      const T first = points[a.place].at[axis], second = points[b.place].at[axis];
      const int level = FirstDifference(first, second);
      if (level > highest) highest = level, precedes = first < second;
    }
    return precedes;
  }

  Point<T>* points;
  uint32_t total;
  int cell_bits;
};

// The grid covers the range to which the caller scales the points.
template <typename T>
__global__ void MakeKeysKernel(Tiling tiling, const __grid_constant__ Cloud<T> cloud,
                               MortonOrder<T> order, MortonKey* keys) {
  if (WarpId() >= tiling.count) return;
  const Tile tile = tiling[WarpId()];
  const int64_t index = tile.begin + Lane(), place = tile.element * cloud.count + index;
  if (index >= cloud.count) return;
  const Point<T> point = order.points[place] = cloud.At(tile.element, index);
  constexpr int kRangeBits = std::numeric_limits<T>::max_exponent / 2 - 6;
  uint32_t fixed[kMostDimensions];
#pragma unroll
  for (int axis = 0; axis < kMostDimensions; ++axis) {
    fixed[axis] = __double2int_rd(scalbn(point.at[axis], 31 - kRangeBits)) ^ (1u << 31);
  }
  uint64_t cell = tile.element;
  for (int bit = 0; bit < order.cell_bits / cloud.dimensions; ++bit) {
#pragma unroll
    for (int axis = 0; axis < kMostDimensions; ++axis) {
      if (axis < cloud.dimensions) cell = cell << 1 | (fixed[axis] >> (31 - bit) & 1);
    }
  }
  keys[place] = {cell, point.group, static_cast<uint32_t>(place)};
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
                                const MortonKey* keys, const Point<T>* points, int64_t count) {
  if (WarpId() >= tiling.count) return;
  const Tile tile = tiling[WarpId()];
  const int lane = Lane(), child = tile.number;
  Point<T> low{{}, kNoGroup, 0}, high = low;
  if (level == 0 && child < forest.shape.leaves) {
    const int64_t place = int64_t{child} * kWarpSize + lane;
    if (place < count) low = high = points[keys[tile.element * count + place].place];
    auto& leaf = forest[tile.element].leaves[child];
    for (int axis = 0; axis < kMostDimensions; ++axis) leaf.at[axis][lane] = low.at[axis];
    leaf.group[lane] = low.group, leaf.index[lane] = low.index;
  } else if (level > 0 && child < forest.shape.starts[level] - forest.shape.starts[level - 1]) {
    const auto& node = forest[tile.element].NodeAt(level - 1, child);
    for (int axis = 0; axis < kMostDimensions; ++axis) {
      low.at[axis] = node.low[axis][lane], high.at[axis] = node.high[axis][lane];
    }
    low.group = node.first_group[lane], high.group = node.last_group[lane];
    low.index = node.least_index[lane];
  }
  const bool is_live = low.group != kNoGroup;
  auto& parent = forest[tile.element].NodeAt(level, child / kWarpSize);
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
  auto* const keys = Workspace<MortonKey>(scratch, total);
  const int axis_bits = std::min((63 - BitsFor(elements)) / cloud.dimensions, 32);
  const MortonOrder<T> order{Workspace<Point<T>>(scratch, total), static_cast<uint32_t>(total),
                             axis_bits * cloud.dimensions};
  constexpr int kThreads = kWarpsPerBlock * kWarpSize;

  const Tiling points(elements, cloud.count, kWarpSize);
  MakeKeysKernel<<<BlocksForWarps(points.count), kThreads, 0, stream>>>(points, cloud, order, keys);
  size_t bytes = 0;
  const auto sort = [&](void* memory) {
    ThrowIfFailed(cub::DeviceMergeSort::SortKeys(memory, bytes, keys, order.total, order, stream));
  };
  sort(nullptr);
  sort(Workspace<char>(scratch, bytes));
  for (int level = 0; level <= shape.root + 1; ++level) {
    const Tiling lanes(elements, (shape.starts[level + 1] - shape.starts[level]) * kWarpSize, 1);
    FillLevelKernel<<<BlocksForWarps(lanes.count), kThreads, 0, stream>>>(
        lanes, forest, level, keys, order.points, cloud.count);
  }
  ThrowIfLaunchFailed();
  return forest;
}

}  // namespace ndsparse::gpu
