// Building the tree of common/point_tree.h, by cutting the points in half along their widest axis.
#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "common/neighbours.h"
#include "cpu/runtime/team.h"
#include "cpu/simd/neighbours.h"

namespace ndsparse::cpu {

template <typename T>
class PointTree {
 public:
  explicit PointTree(int64_t count)
      : shape_(ShapeOfTree(count, kTreeWidth)),
        count_(count),
        points_(Workspace<Point<T>>(count)),
        leaves_(Workspace<Leaf<T, kTreeWidth>>(shape_.leaves)),
        nodes_(shape_.starts[shape_.root + 2]) {}

  void Build(const Team& team, const Cloud<T>& cloud, int64_t element) {
    Point<T>*const begin = points_.get(), *const end = begin + count_;
    for (int32_t i = 0; i < count_; ++i) begin[i] = cloud.At(element, i);
    if (!std::is_sorted(begin, end, HasEarlierGroup)) std::sort(begin, end, HasEarlierGroup);
    Order(team, begin, end);
    team.Split(shape_.starts[1], [&](Share share) {
      for (int64_t number = share.begin; number < share.end; ++number) FillLowestNode(number);
    });
    for (int level = 1; level <= shape_.root + 1; ++level) FillLevel(level);
  }

  TreeView<T> view() const { return {shape_, leaves_.get(), nodes_.data()}; }

  // In the order of the leaves, so that neighbours in space are mostly neighbours here.
  const Point<T>& operator[](int64_t place) const { return points_[place]; }

 private:
  using Bounds = Node<T, kTreeWidth>;

  static bool HasEarlierGroup(const Point<T>& a, const Point<T>& b) { return a.group < b.group; }

  static int WidestAxis(const Point<T>* begin, const Point<T>* end) {
    Point<T> low = *begin, high = *begin;
    for (const Point<T>* point = begin; point < end; ++point) {
      for (int axis = 0; axis < kMostDimensions; ++axis) {
        low.at[axis] = std::min(low.at[axis], point->at[axis]);
        high.at[axis] = std::max(high.at[axis], point->at[axis]);
      }
    }
    for (int axis = 0; axis < kMostDimensions; ++axis) high.at[axis] -= low.at[axis];
    return std::max_element(high.at, high.at + kMostDimensions) - high.at;
  }

  // std::nth_element, but for its first rounds, which here have no branch to mispredict.
  static void Select(Point<T>* begin, Point<T>* middle, Point<T>* end, int axis) {
    const auto precedes = [axis](const Point<T>& a, const Point<T>& b) {
      return (a.at[axis] < b.at[axis]) | ((a.at[axis] == b.at[axis]) & (a.index < b.index));
    };
    for (int rounds = 2 * BitsFor(end - begin); rounds > 0; --rounds) {
      if (begin == middle || end == middle) return;
      Point<T>*low = begin + (end - begin) / 4, *pivot = begin + (end - begin) / 2, *high = end - 1;
      if (precedes(*high, *low)) std::swap(low, high);
      pivot = precedes(*pivot, *low) ? low : precedes(*high, *pivot) ? high : pivot;
      std::swap(*pivot, end[-1]);
      const Point<T> last = end[-1];
      Point<T>* cut = begin;
      for (Point<T>* point = begin; point < end - 1; ++point) {
        const bool is_before = precedes(*point, last);
        std::swap(*point, *cut);
        cut += is_before;
      }
      std::swap(*cut, end[-1]);
      cut < middle ? begin = cut + 1 : end = cut;
    }
    std::nth_element(begin, middle, end, precedes);
  }

  // Each cut falls between two children of the lowest node that holds the whole range.
  static void Order(const Team& team, Point<T>* begin, Point<T>* end) {
    if (end - begin <= kTreeWidth || begin->group == kNoGroup) return;
    int64_t child = kTreeWidth;
    while (child * kTreeWidth < end - begin) child *= kTreeWidth;
    Point<T>* const middle = begin + CeilDiv(end - begin, child) / 2 * child;
    // Groups are in order already, so only the one that lies across the cut has to move.
    const auto [first, last] = begin->group == end[-1].group
                                   ? std::pair(begin, end)
                                   : std::equal_range(begin, end, *middle, HasEarlierGroup);
    Select(first, middle, last, WidestAxis(first, last));
    team.AtMost(2).Split(2, [&](Share share) {
      for (int64_t half = share.begin; half < share.end; ++half) {
        Order(team.AtMost(CeilDiv(team.parts(), 2)), half ? middle : begin, half ? end : middle);
      }
    });
  }

  static void Clear(Bounds& node) {
    for (int axis = 0; axis < kMostDimensions; ++axis) {
      std::fill_n(node.low[axis], kTreeWidth, std::numeric_limits<T>::infinity());
      std::fill_n(node.high[axis], kTreeWidth, -std::numeric_limits<T>::infinity());
    }
    std::fill_n(node.first_group, kTreeWidth, kNoGroup);
    std::fill_n(node.last_group, kTreeWidth, -1);
    std::fill_n(node.least_index, kTreeWidth, INT32_MAX);
  }

  static void Enclose(Bounds& node, int lane, const Point<T>& point) {
    for (int axis = 0; axis < kMostDimensions; ++axis) {
      node.low[axis][lane] = std::min(node.low[axis][lane], point.at[axis]);
      node.high[axis][lane] = std::max(node.high[axis][lane], point.at[axis]);
    }
    node.first_group[lane] = std::min(node.first_group[lane], point.group);
    node.last_group[lane] = std::max(node.last_group[lane], point.group);
    node.least_index[lane] = std::min(node.least_index[lane], point.index);
  }

  void FillLowestNode(int64_t number) {
    constexpr int64_t kPoints = kTreeWidth * kTreeWidth;
    Clear(nodes_[number]);
    const int64_t end = std::min((number + 1) * kPoints, shape_.leaves * kTreeWidth);
    for (int64_t place = number * kPoints; place < end; ++place) {
      const Point<T> point = place < count_ ? points_[place] : Point<T>{{}, kNoGroup, 0};
      auto& leaf = leaves_[place / kTreeWidth];
      const int lane = place % kTreeWidth;
      for (int axis = 0; axis < kMostDimensions; ++axis) leaf.at[axis][lane] = point.at[axis];
      leaf.group[lane] = point.group, leaf.index[lane] = point.index;
      if (point.group != kNoGroup) Enclose(nodes_[number], place / kTreeWidth % kTreeWidth, point);
    }
  }

  void FillLevel(int level) {
    for (int64_t i = 0; i < shape_.starts[level] - shape_.starts[level - 1]; ++i) {
      const Bounds& child = nodes_[shape_.starts[level - 1] + i];
      Bounds& parent = nodes_[shape_.starts[level] + i / kTreeWidth];
      if (i % kTreeWidth == 0) Clear(parent);
      for (int lane = 0; lane < kTreeWidth && child.last_group[lane] >= 0; ++lane) {
        Point<T> low{{}, child.first_group[lane], child.least_index[lane]};
        Point<T> high{{}, child.last_group[lane], child.least_index[lane]};
        for (int axis = 0; axis < kMostDimensions; ++axis) {
          low.at[axis] = child.low[axis][lane], high.at[axis] = child.high[axis][lane];
        }
        Enclose(parent, i % kTreeWidth, low);
        Enclose(parent, i % kTreeWidth, high);
      }
    }
  }

  TreeShape shape_;
  int64_t count_;
  std::unique_ptr<Point<T>[]> points_;
  std::unique_ptr<Leaf<T, kTreeWidth>[]> leaves_;
  std::vector<Bounds> nodes_;
};

}  // namespace ndsparse::cpu
