// Distances from one periodic image of a query, rounded as on every other back end.
#pragma once

#include "gpu/spatial/tree.cuh"

namespace ndsparse::gpu {

// Never fused with a sum.
__device__ inline float Square(float x) { return __fmul_rn(x, x); }
__device__ inline double Square(double x) { return __dmul_rn(x, x); }

template <typename T>
__device__ bool Precedes(Neighbour<T> a, Neighbour<T> b) {
  return (a.distance < b.distance) | ((a.distance == b.distance) & (a.index < b.index));
}

template <typename T>
struct Probe {
  __device__ Probe(const Query<T>& query, int image) : query(query), image(image) {
#pragma unroll
    for (int axis = 0; axis < kMostDimensions; ++axis) {
      shift[axis] = axis < query.dimensions ? query.shifts[axis * query.images + image] : 0;
    }
  }

  template <typename Term>
  __device__ T SumOfSquares(Term term) const {
    T sum = Square(term(0));
#pragma unroll
    for (int axis = 1; axis < kMostDimensions; ++axis) {
      if (axis < query.dimensions) sum += Square(term(axis));
    }
    return sum;
  }

  __device__ T DistanceTo(const T* at) const {
    return SumOfSquares([&](int axis) { return (query.point.at[axis] - at[axis]) + shift[axis]; });
  }

  // Rounds as a distance does, and so is never more than that of a point under the child.
  __device__ T GapTo(const Node<T, kWarpSize>& node, int child) const {
    const T gap = SumOfSquares([&](int axis) {
      const T at = query.point.at[axis], by = shift[axis];
      return fmax(fmax((at - node.high[axis][child]) + by, (node.low[axis][child] - at) - by),
                  T{0});
    });
    const int group = query.point.group;
    const bool has_group = (node.first_group[child] <= group) & (node.last_group[child] >= group);
    return has_group ? gap : kInfinity<T>;
  }

  // Whether a point that is near enough counts. Of images that are equally near, the first does.
  __device__ bool Accepts(const Point<T>& point, T distance) const {
    bool counts = (point.group == query.point.group) & (point.index != query.point.index);
    if (distance >= query.surely_nearest) {
#pragma unroll 1
      for (int other = 0; counts && other < query.images; ++other) {
        counts = !Precedes<T>({Probe(query, other).DistanceTo(point.at), other}, {distance, image});
      }
    }
    return counts;
  }

  const Query<T>& query;
  int image;
  T shift[kMostDimensions];
};

}  // namespace ndsparse::gpu
