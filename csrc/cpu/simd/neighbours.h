// Searches for the neighbours of one point, compiled once per instruction set.
//
// Nothing here may define a function: the linker could keep its AVX copy for every caller.
#pragma once

#include "common/point_tree.h"

namespace ndsparse::cpu {

constexpr int kTreeWidth = 16;

template <typename T>
struct TreeView {
  TreeShape shape;
  const Leaf<T, kTreeWidth>* leaves;
  const Node<T, kTreeWidth>* nodes;
};

template <typename T>
struct NeighbourLoops {
  // Lists the points within a squared distance, in any order, and returns their number. `found`
  // has room for all the lanes of the leaves, and of one more leaf.
  int64_t (*within)(const TreeView<T>&, const Query<T>&, T limit, int32_t* found);
  // Lists at most k, of which the first is the farthest, and returns their number.
  int64_t (*nearest)(const TreeView<T>&, const Query<T>&, int64_t k, Neighbour<T>* found);
};

struct NeighbourKernels {
  NeighbourLoops<float> f32;
  NeighbourLoops<double> f64;
  // Sorts at most `longest_to_rank` distinct numbers. It reads up to kTreeWidth past their end.
  void (*sort_by_rank)(const int32_t* numbers, int count, int32_t* sorted);
  int longest_to_rank;
};

const NeighbourKernels& SelectedNeighbours();

}  // namespace ndsparse::cpu
