// A tree of bounding boxes over points, in which one vector instruction or one warp tests all the
// children of a node. Children follow from a node's number, so there are no pointers.
//
// Nothing here may define a function: the CPU's inner loops include it for each instruction set.
#pragma once

#include <cstdint>

namespace ndsparse {

constexpr int kMostDimensions = 4, kMostLevels = 9;
// That of masked points and of empty lanes, which so come last.
constexpr int32_t kNoGroup = INT32_MAX;

// Unused dimensions are zero.
template <typename T>
struct alignas(8) Point {
  T at[kMostDimensions];
  int32_t group, index;
};

template <typename T, int kWidth>
struct alignas(64) Leaf {
  T at[kMostDimensions][kWidth];
  int32_t group[kWidth], index[kWidth];
};

// Bounds on the points under each child. `least_index` cuts a search short among equal points.
template <typename T, int kWidth>
struct alignas(64) Node {
  T low[kMostDimensions][kWidth], high[kMostDimensions][kWidth];
  int32_t first_group[kWidth], last_group[kWidth], least_index[kWidth];
};

// The nodes of a level begin at starts[level]. Those of level 0 have leaves for children. Above
// the `root` is one more node, whose first lane bounds all the points.
struct TreeShape {
  int64_t leaves, starts[kMostLevels + 1];
  int root;
};

// Neighbours are ordered by their squared distance, and then by their index.
template <typename T>
struct Neighbour {
  T distance;
  int32_t index;
};

// A point in search of neighbours. It is no neighbour of the point with its own index.
template <typename T>
struct Query {
  Point<T> point;
  // (dimensions, images): what each periodic image adds to a difference.
  const T* shifts;
  int dimensions, images;
  // An image that is nearer than this is the nearest.
  T surely_nearest;
};

}  // namespace ndsparse
