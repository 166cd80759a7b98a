// A warp's search for the neighbours of one point. Each lane tests one child, point or image.
#pragma once

#include "gpu/spatial/tree.cuh"

namespace ndsparse::gpu {

// Never fused with a sum: every back end must round distances alike.
__device__ inline float Square(float x) { return __fmul_rn(x, x); }
__device__ inline double Square(double x) { return __dmul_rn(x, x); }

template <typename T>
__device__ bool Precedes(Neighbour<T> a, Neighbour<T> b) {
  return (a.distance < b.distance) | ((a.distance == b.distance) & (a.index < b.index));
}

template <typename T>
class Walk {
 public:
  // Takes the queries in an order that suits the cache.
  __device__ Walk(const NeighbourJob<T>& job, const Forest<T>& forest, int64_t element, int place)
      : forest_(forest), element_(element), home_(job.is_one_set ? place : -1) {
    Point<T> point;
    if (job.is_one_set) {
      const auto& leaf = forest.LeafAt(element, place / kWarpSize);
      point = {{}, leaf.group[place % kWarpSize], leaf.index[place % kWarpSize]};
      for (int axis = 0; axis < kMostDimensions; ++axis) {
        point.at[axis] = leaf.at[axis][place % kWarpSize];
      }
    } else {
      point = job.queries.At(element, place);
    }
    row_ = point.index;
    query_ = job.QueryFor(element, point);
  }

  __device__ int row() const { return row_; }

  // Calls use(neighbour, is_near) in all lanes, for each leaf that may hold a point which precedes
  // `bound`. If kShrinks, `use` may lower the bound, and the nearest children come first.
  template <bool kShrinks, typename Use>
  __device__ void Run(const Neighbour<T>& bound, Use use) {
    if (query_.point.group == kNoGroup) return;
    const auto& all = forest_.NodeAt(element_, forest_.shape.root + 1, 0);
    for (int first = 0; first < query_.images; first += kWarpSize) {
      const T gap = query_.images == 1 ? 0 : SumOfSquares([&](int axis) {
        return Gap(axis, all.low[axis][0], all.high[axis][0], Shift(axis, first + Lane()));
      });
      unsigned pending = query_.images == 1 ? 1 : kWholeWarp;
      while ((pending &= __ballot_sync(kWholeWarp, gap <= bound.distance))) {
        VisitImage<kShrinks>(first + __ffs(pending) - 1, bound, use);
        pending &= pending - 1;
      }
    }
  }

 private:
  __device__ T Shift(int axis, int image) const {
    return query_.shifts[axis * query_.images + image];
  }

  template <typename Term>
  __device__ T SumOfSquares(Term term) const {
    T sum = Square(term(0));
#pragma unroll
    for (int axis = 1; axis < kMostDimensions; ++axis) {
      if (axis < query_.dimensions) sum += Square(term(axis));
    }
    return sum;
  }

  // Rounds as a distance does, and so is never more than that of a point between the bounds.
  __device__ T Gap(int axis, T low, T high, T shift) const {
    const T at = query_.point.at[axis];
    return fmax(fmax((at - high) + shift, (low - at) - shift), T{0});
  }

  // No point under this lane's child precedes the result.
  __device__ Neighbour<T> BestUnder(int level, int number, const T* shift) const {
    const auto& node = forest_.NodeAt(element_, level, number);
    const int lane = Lane(), group = query_.point.group;
    const T gap = SumOfSquares([&](int axis) {
      return Gap(axis, node.low[axis][lane], node.high[axis][lane], shift[axis]);
    });
    const bool has_group = (node.first_group[lane] <= group) & (node.last_group[lane] >= group);
    return {has_group ? gap : kInfinity<T>, node.least_index[lane]};
  }

  // The nearest of the open lanes, roughly. Boxes overlap, so the point's own comes before all.
  __device__ int NearestLane(bool is_open, T gap, bool is_home) const {
    const unsigned rank = is_home ? 0 : min(__float_as_uint(gap), 1u << 31) / kWarpSize + 1;
    return LeastOfWarp(is_open ? rank * kWarpSize + Lane() : ~0u) % kWarpSize;
  }

  template <bool kShrinks, typename Use>
  __device__ void VisitImage(int image, const Neighbour<T>& bound, Use& use) const {
    T shift[kMostDimensions];
#pragma unroll
    for (int axis = 0; axis < kMostDimensions; ++axis) {
      shift[axis] = axis < query_.dimensions ? Shift(axis, image) : 0;
    }
    int level = forest_.shape.root, number = 0;
    Neighbour<T> above[kMostLevels], best = BestUnder(level, number, shift);
    while (true) {
      const bool is_open = Precedes(best, bound);
      const unsigned open = __ballot_sync(kWholeWarp, is_open);
      if (!open) {
        if (level == forest_.shape.root) return;
        best = above[level++], number /= kWarpSize;
        continue;
      }
      const bool is_home = int64_t{home_} >> 5 * (level + 1) == number * kWarpSize + Lane();
      const int lane = kShrinks ? NearestLane(is_open, best.distance, is_home) : __ffs(open) - 1;
      if (Lane() == lane) best.distance = kInfinity<T>;
      const int child = number * kWarpSize + lane;
      if (level == 0) {
        VisitLeaf(child, image, shift, bound, use);
      } else {
        above[--level] = best, number = child;
        best = BestUnder(level, number, shift);
      }
    }
  }

  template <typename Use>
  __device__ void VisitLeaf(int number, int image, const T* shift, const Neighbour<T>& bound,
                            Use& use) const {
    const auto& leaf = forest_.LeafAt(element_, number);
    const Point<T>& point = query_.point;
    const auto difference = [&](int axis) { return point.at[axis] - leaf.at[axis][Lane()]; };
    const Neighbour<T> own{SumOfSquares([&](int axis) { return difference(axis) + shift[axis]; }),
                           leaf.index[Lane()]};
    bool is_near =
        Precedes(own, bound) & (leaf.group[Lane()] == point.group) & (own.index != point.index);
    // Of images that are equally near, the first counts.
    if (is_near && query_.images > 1 && own.distance >= query_.surely_nearest) {
      for (int other = 0; is_near && other < query_.images; ++other) {
        const T rival =
            SumOfSquares([&](int axis) { return difference(axis) + Shift(axis, other); });
        is_near = !Precedes<T>({rival, other}, {own.distance, image});
      }
    }
    use(own, is_near);
  }

  const Forest<T>& forest_;
  int64_t element_;
  int home_, row_;
  Query<T> query_;
};

}  // namespace ndsparse::gpu
