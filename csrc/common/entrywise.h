// The operands of a product over entries. ndsparse/_kernels/entrywise describes them.
#pragma once

#include "common/per_element.h"

namespace ndsparse {

// In place of an axis: the array has one row for each entry.
constexpr int kPerEntry = -1;
// Python leaves larger products to the portable rule.
constexpr int kMostFactors = 8, kMostEntryAxes = 8;

// A checked call, with the types of its buffers erased. Every extent is below 2^31.
struct EntryProduct {
  struct Array {
    char* data;
    int64_t element_bytes;
    BatchMap map;
    int axis;
    // It has a value for each channel, rather than one for all.
    bool is_wide;

    template <typename T>
    NDSPARSE_HOST_DEVICE T* At(int64_t element) const {
      return reinterpret_cast<T*>(data + map(element) * element_bytes);
    }
  };

  EntryProduct(const ffi::AnyBuffer& all_indices, const ffi::RemainingArgs& operands,
               const ffi::AnyBuffer& all_results, int64_t n_batch, Integers sizes, Integers axes,
               int64_t target)
      : elements(BatchSize(all_results, n_batch)),
        nse(AsIndex<int32_t>(TrailingDim(all_indices, 2))),
        rank(sizes.size()),
        n_factors(operands.size()) {
    Require(rank <= kMostEntryAxes && n_factors > 0 && n_factors <= kMostFactors,
            "too many axes or factors");
    Require(TrailingDim(all_indices, 1) == rank && axes.size() == operands.size(),
            "each coordinate needs an extent, and each factor an axis");
    for (int axis = 0; axis < rank; ++axis) extents[axis] = AsIndex<int32_t>(sizes[axis]);
    const auto describe = [&](const ffi::AnyBuffer& buffer, int64_t axis) -> Array {
      Require(axis >= kPerEntry && axis < rank, "no such axis");
      Require(static_cast<int64_t>(buffer.dimensions().size()) == n_batch + 2 &&
                  TrailingDim(buffer, 2) == (axis == kPerEntry ? nse : extents[axis]),
              "an array needs a row for each index of its axis");
      return {DataOf<char>(buffer),
              static_cast<int64_t>(buffer.size_bytes()) / BatchSize(buffer, n_batch),
              BatchMap(buffer, all_results, n_batch), static_cast<int>(axis),
              TrailingDim(buffer, 1) > 1};
    };
    indices = describe(all_indices, kPerEntry);
    result = describe(all_results, target);
    for (int i = 0; i < n_factors; ++i) {
      const ffi::AnyBuffer factor = operands.get<ffi::AnyBuffer>(i).value();
      if (i == 0) type = factor.element_type();
      Require(factor.element_type() == type, "factors differ in dtype");
      factors[i] = describe(factor, axes[i]);
      if (!factors[i].is_wide) continue;
      Require(width == 1 || width == TrailingDim(factor, 1), "factors differ in width");
      width = AsIndex<int32_t>(TrailingDim(factor, 1));
    }
    Require(result.is_wide ? TrailingDim(all_results, 1) == width : target == kPerEntry,
            "a result has every channel, or one sum for each entry");
  }

  int64_t elements;
  int nse, rank, n_factors, width = 1;
  int extents[kMostEntryAxes] = {};
  ffi::DataType type;
  Array indices, result, factors[kMostFactors];
};

}  // namespace ndsparse
