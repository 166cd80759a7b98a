// A warp's search for the points within a radius of 32 queries that lie close together.
//
// First each lane tests one child, or one point, against a box round all the queries. Then every
// lane tests those that passed against its own query.
#pragma once

#include "gpu/spatial/probe.cuh"

namespace ndsparse::gpu {

template <typename T>
class RadiusSearch {
 public:
  // This lane writes at most `room` neighbours to `found`. `staged` is the warp's shared memory.
  __device__ RadiusSearch(const Tree<T>& tree, T limit, int32_t* found, int room, Point<T>* staged)
      : tree_(tree),
        limit_(fmin(limit, std::numeric_limits<T>::max())),
        found_(found),
        room_(room),
        staged_(staged) {}

  // The number of all this lane's neighbours.
  __device__ int Run(const Query<T>& query) {
    for (int image = 0; image < query.images; ++image) {
      const Probe<T> probe(query, image);
      is_active_ = query.point.group != kNoGroup && probe.GapTo(tree_.Top(), 0) <= limit_;
      if (__any_sync(kWholeWarp, is_active_)) VisitImage(probe);
    }
    return min(count_, unsigned{INT32_MAX});
  }

 private:
  // With a margin for the rounding of distances, which take their terms in another order.
  __device__ void Enclose(const Probe<T>& probe) {
    constexpr T kMargin = 16 * std::numeric_limits<T>::epsilon();
    // Smaller differences have no square.
    const T radius = sqrt(limit_ + std::numeric_limits<T>::min());
    const Point<T>& point = probe.query.point;
#pragma unroll
    for (int axis = 0; axis < kMostDimensions; ++axis) {
      const T at = point.at[axis], by = probe.shift[axis];
      const T reach = radius + kMargin * (radius + fabs(at) + fabs(by));
      low_.at[axis] = LeastOfWarp(is_active_ ? at + by - reach : kInfinity<T>);
      high_.at[axis] = -LeastOfWarp(is_active_ ? -(at + by + reach) : kInfinity<T>);
    }
    low_.group = LeastOfWarp(is_active_ ? point.group : kNoGroup);
    high_.group = -LeastOfWarp(is_active_ ? -point.group : 1);
  }

  __device__ unsigned OverlappingChildren(int level, int number) const {
    const auto& node = tree_.NodeAt(level, number);
    const int lane = Lane();
    bool overlaps = (node.first_group[lane] <= high_.group) & (node.last_group[lane] >= low_.group);
#pragma unroll
    for (int axis = 0; axis < kMostDimensions; ++axis) {
      overlaps &=
          (node.low[axis][lane] <= high_.at[axis]) & (node.high[axis][lane] >= low_.at[axis]);
    }
    return __ballot_sync(kWholeWarp, overlaps);
  }

  __device__ void VisitImage(const Probe<T>& probe) {
    Enclose(probe);
    int level = tree_.shape.root, number = 0;
    unsigned above[kMostLevels], open = OverlappingChildren(level, number);
    while (open || level < tree_.shape.root) {
      if (!open) {
        open = above[level++], number /= kWarpSize;
        continue;
      }
      const int lane = __ffs(open) - 1, child = number * kWarpSize + lane;
      open &= open - 1;
      // Where the order jumps, the box round the queries is large and mostly empty.
      const T gap = probe.GapTo(tree_.NodeAt(level, number), lane);
      if (!__any_sync(kWholeWarp, is_active_ & (gap <= limit_))) continue;
      if (level == 0) {
        VisitLeaf(probe, child);
      } else {
        above[--level] = open, number = child;
        open = OverlappingChildren(level, number);
      }
    }
  }

  __device__ void VisitLeaf(const Probe<T>& probe, int number) {
    const Point<T> own = tree_.PointAt(number, Lane());
    bool is_inside = (own.group >= low_.group) & (own.group <= high_.group);
#pragma unroll
    for (int axis = 0; axis < kMostDimensions; ++axis) {
      is_inside &= (own.at[axis] >= low_.at[axis]) & (own.at[axis] <= high_.at[axis]);
    }
    const unsigned inside = __ballot_sync(kWholeWarp, is_inside);
    if (is_inside) staged_[CountEarlierLanes(inside)] = own;
    __syncwarp();
    const T limit = is_active_ ? limit_ : -1;
    for (int i = 0, count = __popc(inside); i < count; ++i) {
      const Point<T> point = staged_[i];
      const T distance = probe.DistanceTo(point.at);
      if (distance <= limit && probe.Accepts(point, distance)) {
        if (count_ < room_) found_[count_] = point.index;
        ++count_;
      }
    }
    __syncwarp();
  }

  const Tree<T> tree_;
  T limit_;
  int32_t* found_;
  unsigned room_, count_ = 0;
  Point<T>*staged_, low_, high_;
  bool is_active_;
};

}  // namespace ndsparse::gpu
