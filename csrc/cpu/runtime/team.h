// Sharing out a batch whose elements may be many and small, or few and large.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "common/coordinates.h"
#include "cpu/runtime/memory.h"

namespace ndsparse::cpu {

// One of the equal shares into which a team cuts a range.
struct Share {
  int64_t part, begin, end;
};

// The threads that work on one batch element.
class Team {
 public:
  Team(ffi::ThreadPool& pool, int64_t parts) : pool_(pool), parts_(parts) {}

  int64_t parts() const { return parts_; }
  Team AtMost(int64_t parts) const { return Team(pool_, std::min(parts, parts_)); }
  // Several parts for each thread, which even out threads that start late.
  Team WithSpareParts() const { return Team(pool_, parts_ == 1 ? 1 : parts_ * kPartsPerThread); }
  int64_t Boundary(int64_t count, int64_t part) const { return count * part / parts_; }

  // Calls body(Share) for each part of [0, count), and waits for all.
  template <typename Body>
  void Split(int64_t count, const Body& body) const {
    if (parts_ == 1) return body(Share{0, 0, count});
    SplitOverThreads(count, std::cref(body));
  }

 private:
  static constexpr int64_t kPartsPerThread = 8;

  void SplitOverThreads(int64_t count, const std::function<void(Share)>& body) const;

  ffi::ThreadPool& pool_;
  int64_t parts_;
};

// Calls body(team, first, last) on runs of elements, which may reuse one workspace. `work` is about
// the number of entries in an element.
void ForElements(ffi::ThreadPool& pool, int64_t elements, int64_t work,
                 const std::function<void(const Team&, int64_t, int64_t)>& body);

// Turns per-part counts into the offsets where the parts start, and returns the total.
inline int64_t CountsToOffsets(std::vector<int64_t>& counts) {
  int64_t total = 0;
  for (int64_t& count : counts) total += std::exchange(count, total);
  return total;
}

// Uninitialised memory.
template <typename T>
std::unique_ptr<T[]> Workspace(int64_t count) {
  std::unique_ptr<T[]> memory(new T[count]);
  PreferHugePages(memory.get(), count * sizeof(T));
  return memory;
}

// Calls body(Value{}) for the values that fused kernels take.
template <typename Body>
void WithFloatType(const ffi::AnyBuffer& values, Body body) {
  if (values.element_type() == ffi::DataType::F32) return body(float{});
  Require(values.element_type() == ffi::DataType::F64, "values must be float32 or float64");
  body(double{});
}

template <typename T>
T* OutputOf(ffi::Result<ffi::AnyBuffer>& result) {
  PreferHugePages(result->untyped_data(), result->size_bytes());
  return DataOf<T>(*result);
}

}  // namespace ndsparse::cpu
