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

// The number of bits that hold every value below `count`.
inline int BitsFor(int64_t count) {
  return count <= 1 ? 0 : 64 - __builtin_clzll(static_cast<uint64_t>(count - 1));
}

NDSPARSE_HOST_DEVICE inline uint64_t LowBits(int bits) { return (uint64_t{1} << bits) - 1; }

NDSPARSE_HOST_DEVICE inline int64_t DivideUp(int64_t count, int64_t step) {
  return (count + step - 1) / step;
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

// Where (part of) one coordinate lies in a packed key.
struct KeyField {
  uint64_t mask = 0;
  int dropped = 0, shift = 0;

  NDSPARSE_HOST_DEVICE uint64_t Pack(uint64_t coordinate) const {
    return (coordinate >> dropped & mask) << shift;
  }
  NDSPARSE_HOST_DEVICE uint64_t Unpack(uint64_t key) const { return key >> shift & mask; }
};

// The bits of the first `count` of `axes`, side by side, most significant first. This key may be
// longer than a machine word, so it is read through windows.
class KeyLayout {
 public:
  KeyLayout(Integers extents, Integers axes, int64_t count) : spans_(extents.size()) {
    Require(count >= 0 && count <= static_cast<int64_t>(axes.size()), "more keys than axes");
    for (int64_t i = count - 1; i >= 0; --i) {
      Require(IsBelow(axes[i], extents.size()), "an axis is out of range");
      const bool repeats = std::count(axes.begin(), axes.begin() + i, axes[i]) > 0;
      if (!repeats) Prepend(axes[i], extents[axes[i]]);
    }
  }

  explicit KeyLayout(Integers extents) : spans_(extents.size()) {
    for (int64_t axis = extents.size() - 1; axis >= 0; --axis) Prepend(axis, extents[axis]);
  }

  int bits() const { return bits_; }

  // For each axis, the field that puts the key's bits [low, high) at `shift` and above.
  std::vector<KeyField> Window(int low, int high, int shift) const {
    std::vector<KeyField> fields(spans_.size());
    for (size_t axis = 0; axis < spans_.size(); ++axis) {
      const int from = std::max(low, spans_[axis].low), to = std::min(high, spans_[axis].high);
      if (from < to)
        fields[axis] = {LowBits(to - from), from - spans_[axis].low, from - low + shift};
    }
    return fields;
  }

 private:
  struct Span {
    int low = 0, high = 0;
  };

  void Prepend(int64_t axis, int64_t extent) {
    spans_[axis] = {bits_, bits_ + BitsFor(extent)};
    bits_ = spans_[axis].high;
  }

  std::vector<Span> spans_;
  int bits_ = 0;
};

template <typename Index, typename Fields, int kRank>
NDSPARSE_HOST_DEVICE uint64_t PackKey(const Index* row, const Fields& fields, Rank<kRank> rank) {
  uint64_t key = 0;
  for (int axis = 0; axis < rank; ++axis) key |= fields[axis].Pack(row[axis]);
  return key;
}

}  // namespace ndsparse
