// Index types, ranks and packed keys, as the structure kernels of every back end see them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <type_traits>
#include <vector>

#include "common/batch.h"

namespace ndsparse {

using Integers = ffi::Span<const int64_t>;

// The size of an axis counted from the end: 1 is the last.
inline int64_t TrailingDim(const ffi::AnyBuffer& buffer, size_t from_end) {
  return buffer.dimensions()[buffer.dimensions().size() - from_end];
}

template <typename T>
T* DataOf(const ffi::AnyBuffer& buffer) {
  return static_cast<T*>(buffer.untyped_data());
}

// Whether 0 <= value < limit.
template <typename Index>
NDSPARSE_HOST_DEVICE bool IsBelow(Index value, int64_t limit) {
  return static_cast<uint64_t>(static_cast<int64_t>(value)) < static_cast<uint64_t>(limit);
}

// The first position in [low, high) where `holds` fails, or `high`. Stays in range even if `holds`
// is not monotone.
template <typename Position, typename Predicate>
NDSPARSE_HOST_DEVICE Position PartitionPoint(Position low, Position high, Predicate holds) {
  while (low < high) {
    const Position middle = low + (high - low) / 2;
    if (holds(middle)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// A number of coordinates: known to the compiler, or held in `value` when kStatic is 0.
template <int kStatic>
struct Rank {
  int value = kStatic;
  NDSPARSE_HOST_DEVICE operator int() const { return kStatic ? kStatic : value; }
};

// Calls body(Index{}).
template <typename Body>
void WithIndexType(const ffi::AnyBuffer& indices, Body body) {
  if (indices.element_type() == ffi::DataType::S32) return body(int32_t{});
  Require(indices.element_type() == ffi::DataType::S64, "indices must be int32 or int64");
  body(int64_t{});
}

// Calls body(Rank<N>), unrolled for the common cases.
template <typename Index, typename Body>
void WithRank(int64_t rank, Body body) {
  if constexpr (sizeof(Index) == 4) {
    if (rank == 1) return body(Rank<1>{});
    if (rank == 2) return body(Rank<2>{});
    if (rank == 3) return body(Rank<3>{});
    if (rank == 4) return body(Rank<4>{});
  }
  body(Rank<0>{static_cast<int>(rank)});
}

// Padding is marked by an extent or a capacity, so these must fit the index type too.
template <typename Index>
Index AsIndex(int64_t size) {
  Require(size >= 0 && size <= std::numeric_limits<Index>::max(),
          "an axis or a capacity does not fit the index type");
  return static_cast<Index>(size);
}

template <typename Index>
std::vector<Index> AsIndices(Integers sizes) {
  std::vector<Index> narrowed;
  for (const int64_t size : sizes) narrowed.push_back(AsIndex<Index>(size));
  return narrowed;
}

template <typename Index, typename Extents, int kRank>
NDSPARSE_HOST_DEVICE bool IsEntry(const Index* row, const Extents& extents, Rank<kRank> rank) {
  using Unsigned = std::make_unsigned_t<Index>;
  bool inside = true;
  for (int axis = 0; axis < rank; ++axis) {
    inside &= static_cast<Unsigned>(row[axis]) < static_cast<Unsigned>(extents[axis]);
  }
  return inside;
}

// Row-major order, without branches.
template <typename Index, int kRank>
NDSPARSE_HOST_DEVICE bool Precedes(const Index* left, const Index* right, Rank<kRank> rank) {
  bool less = false;
  for (int axis = rank - 1; axis >= 0; --axis) {
    less = (left[axis] < right[axis]) | ((left[axis] == right[axis]) & less);
  }
  return less;
}

}  // namespace ndsparse
