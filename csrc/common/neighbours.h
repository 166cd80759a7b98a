// The operands of the kernels in ndsparse/_kernels/spatial/primitives.py.
#pragma once

#include <cmath>

#include "common/per_element.h"
#include "common/point_tree.h"

namespace ndsparse {

// Periodic images are tested a vector or a warp at a time, so their number is a multiple of this.
constexpr int kImagesAtOnce = 32;

inline TreeShape ShapeOfTree(int64_t points, int width) {
  TreeShape shape{CeilDiv(points, width), {}, 0};
  int64_t nodes = CeilDiv(shape.leaves, width);
  for (; nodes > 1; nodes = CeilDiv(nodes, width), ++shape.root) {
    shape.starts[shape.root + 1] = shape.starts[shape.root] + nodes;
  }
  for (int level = shape.root; level < shape.root + 2; ++level) {
    shape.starts[level + 1] = shape.starts[level] + 1;
  }
  return shape;
}

// positions: (*batch, count, dimensions). groups: (*batch, count).
template <typename T>
struct Cloud {
  Cloud(const ffi::AnyBuffer& positions, const ffi::AnyBuffer& groups, const ffi::AnyBuffer& result,
        int64_t n_batch)
      : count(AsIndex<int32_t>(TrailingDim(positions, 2))),
        dimensions(TrailingDim(positions, 1)),
        all_positions(positions, result, n_batch, {count, dimensions}),
        all_groups(groups, result, n_batch, {count}) {
    Require(dimensions > 0 && dimensions <= kMostDimensions, "points have 1 to 4 dimensions");
  }

  // A point that is not finite counts as masked, since it has no place in any order.
  NDSPARSE_HOST_DEVICE Point<T> At(int64_t element, int32_t index) const {
    Point<T> point{{}, all_groups[element][index], index};
    const T* position = all_positions[element] + int64_t{index} * dimensions;
    bool is_live = point.group >= 0;
    for (int axis = 0; axis < kMostDimensions; ++axis) {
      // The sum turns minus zero into zero.
      point.at[axis] = axis < dimensions ? position[axis] + T{0} : 0;
      is_live &= std::isfinite(point.at[axis]);
    }
    return is_live ? point : Point<T>{{}, kNoGroup, index};
  }

  int32_t count;
  int dimensions;
  PerElement<const T> all_positions;
  PerElement<const int32_t> all_groups;
};

// shifts: (*batch, boxes, dimensions, images). surely_nearest: (*batch, boxes).
struct NeighbourOperands {
  ffi::AnyBuffer queries, query_groups, points, point_groups, shifts, surely_nearest;
};

template <typename T>
struct NeighbourJob {
  NeighbourJob(const NeighbourOperands& in, const ffi::AnyBuffer& result, int64_t n_batch,
               bool is_one_set)
      : queries(in.queries, in.query_groups, result, n_batch),
        points(in.points, in.point_groups, result, n_batch),
        elements(BatchSize(result, n_batch)),
        boxes(TrailingDim(in.shifts, 3)),
        images(AsIndex<int32_t>(TrailingDim(in.shifts, 1))),
        is_one_set(is_one_set),
        all_shifts(in.shifts, result, n_batch, {boxes, points.dimensions, images}),
        all_surely_nearest(in.surely_nearest, result, n_batch, {boxes}) {
    Require(
        queries.dimensions == points.dimensions && (!is_one_set || queries.count == points.count),
        "the two sets of points do not agree");
    Require(boxes > 0 && points.count > 0 && (images == 1 || images % kImagesAtOnce == 0),
            "there must be points, and a box with whole vectors of images");
  }

  NDSPARSE_HOST_DEVICE Query<T> QueryFor(int64_t element, Point<T> point) const {
    const int64_t box = std::min<int64_t>(point.group, boxes - 1);
    if (!is_one_set) point.index = -1;
    return {point, all_shifts[element] + box * points.dimensions * images, points.dimensions,
            images, all_surely_nearest[element][box]};
  }

  Cloud<T> queries, points;
  int64_t elements, boxes;
  int images;
  bool is_one_set;
  PerElement<const T> all_shifts, all_surely_nearest;
};

// Calls body(T{}).
template <typename Body>
void WithPositionType(const ffi::AnyBuffer& positions, Body body) {
  if (positions.element_type() == ffi::DataType::F32) return body(float{});
  Require(positions.element_type() == ffi::DataType::F64, "positions must be float32 or float64");
  body(double{});
}

}  // namespace ndsparse
