// A warp's search for the points nearest to one query. Each lane tests one child, point or image.
#pragma once

#include "gpu/spatial/probe.cuh"

namespace ndsparse::gpu {

template <typename T>
__device__ Neighbour<T> OfLane(Neighbour<T> own, int lane) {
  return {__shfl_sync(kWholeWarp, own.distance, lane), __shfl_sync(kWholeWarp, own.index, lane)};
}

// With a bitonic network.
template <typename T>
__device__ Neighbour<T> SortLanes(Neighbour<T> own) {
#pragma unroll
  for (int half = 1; half < kWarpSize; half *= 2) {
#pragma unroll
    for (int step = half; step > 0; step /= 2) {
      const Neighbour<T> other = OfLane(own, Lane() ^ (step == half ? 2 * half - 1 : step));
      if (Precedes(other, own) == ((Lane() & step) == 0)) own = other;
    }
  }
  return own;
}

// Finds the `wanted` nearest that come after `floor`, which are at most one for each lane.
template <typename T>
class NearestSearch {
 public:
  // `home` is the query's own place among the leaves, or negative.
  __device__ NearestSearch(const Tree<T>& tree, int home, Neighbour<T> floor, int wanted)
      : tree_(tree), home_(home), wanted_(wanted), floor_(floor) {}

  // In order along the lanes. Those that are left over get the index INT32_MAX.
  __device__ Neighbour<T> Run(const Query<T>& query) {
    for (int first = 0; first < query.images; first += kWarpSize) {
      const int own = first + Lane();
      const T gap = own < query.images ? Probe<T>(query, own).GapTo(tree_.Top(), 0) : kInfinity<T>;
      unsigned pending = kWholeWarp;
      while ((pending &= __ballot_sync(kWholeWarp, gap <= bound_.distance))) {
        VisitImage({query, first + __ffs(pending) - 1});
        pending &= pending - 1;
      }
    }
    return Lane() < wanted_ ? list_ : None();
  }

 private:
  __device__ static Neighbour<T> None() { return {std::numeric_limits<T>::max(), INT32_MAX}; }

  // No point under this lane's child precedes the result.
  __device__ Neighbour<T> BestUnder(const Probe<T>& probe, int level, int number) const {
    const auto& node = tree_.NodeAt(level, number);
    return {probe.GapTo(node, Lane()), node.least_index[Lane()]};
  }

  // The nearest of the open lanes, roughly. Boxes overlap, so the query's own comes before all.
  __device__ static int NearestLane(bool is_open, T gap, bool is_home) {
    const unsigned rank = is_home ? 0 : min(__float_as_uint(gap), 1u << 31) / kWarpSize + 1;
    return LeastOfWarp(is_open ? rank * kWarpSize + Lane() : ~0u) % kWarpSize;
  }

  __device__ void VisitImage(const Probe<T>& probe) {
    int level = tree_.shape.root, number = 0;
    Neighbour<T> above[kMostLevels], best = BestUnder(probe, level, number);
    while (true) {
      const bool is_open = Precedes(best, bound_);
      if (!__any_sync(kWholeWarp, is_open)) {
        if (level == tree_.shape.root) return;
        best = above[level++], number /= kWarpSize;
        continue;
      }
      const bool is_home = int64_t{home_} >> 5 * (level + 1) == number * kWarpSize + Lane();
      const int lane = NearestLane(is_open, best.distance, is_home);
      if (Lane() == lane) best.distance = kInfinity<T>;
      const int child = number * kWarpSize + lane;
      if (level == 0) {
        VisitLeaf(probe, child);
      } else {
        above[--level] = best, number = child;
        best = BestUnder(probe, level, number);
      }
    }
  }

  __device__ void VisitLeaf(const Probe<T>& probe, int number) {
    const Point<T> point = tree_.PointAt(number, Lane());
    const Neighbour<T> own{probe.DistanceTo(point.at), point.index};
    const bool is_near =
        Precedes(own, bound_) && Precedes(floor_, own) && probe.Accepts(point, own.distance);
    unsigned near = __ballot_sync(kWholeWarp, is_near);
    if (!near) return;
    if (is_empty_) {
      is_empty_ = false, near = 0;
      list_ = SortLanes(is_near ? own : None());
    }
    for (; near; near &= near - 1) {
      const Neighbour<T> added = OfLane(own, __ffs(near) - 1), before = OfLane(list_, Lane() - 1);
      if (Precedes(added, list_)) list_ = Lane() > 0 && Precedes(added, before) ? before : added;
    }
    bound_ = OfLane(list_, wanted_ - 1);
  }

  const Tree<T> tree_;
  int home_, wanted_;
  Neighbour<T> floor_, list_ = None(), bound_ = None();
  bool is_empty_ = true;
};

}  // namespace ndsparse::gpu
