// A batched product with its types erased, and its division into tasks.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "common/batch.h"
#include "cpu/runtime/memory.h"
#include "cpu/runtime/parallel.h"
#include "cpu/simd/kernels.h"

namespace ndsparse::cpu {

// A buffer, addressed by the batch elements of the result.
class Batched {
 public:
  Batched(const ffi::AnyBuffer& buffer, const ffi::AnyBuffer& result, int64_t n_batch)
      : data_(static_cast<char*>(buffer.untyped_data())),
        bytes_(buffer.size_bytes()),
        element_bytes_(bytes_ / BatchSize(buffer, n_batch)),
        map_(buffer, result, n_batch) {}

  char* operator[](int64_t element) const { return data_ + map_(element) * element_bytes_; }
  int64_t bytes() const { return bytes_; }

 private:
  char* data_;
  int64_t bytes_, element_bytes_;
  BatchMap map_;
};

struct Product {
  const Reader& reader;
  const Arithmetic& arithmetic;
  Batched indices, indptr, result;
  int64_t batch_size, rows, columns, capacity, width;

  Matrix matrix(int64_t element) const {
    return {indices[element], indptr[element], rows, columns, capacity};
  }
  Phase MapResult(ffi::ThreadPool& pool) const { return MapPages(pool, result[0], result.bytes()); }
  // The bytes in a dense row of values, and in one of sums.
  int64_t row_bytes() const { return width * arithmetic.value_bytes; }
  int64_t sum_row_bytes() const { return width * arithmetic.sum_bytes; }
};

// The rest of `alpha * A @ x + beta * result`.
struct Multiplication : Product {
  Batched values, x;
  Scaling scaling;

  // The sums are the result as they stand, and can be built in its buffer.
  bool sums_in_place() const {
    return arithmetic.value_bytes == arithmetic.sum_bytes && scaling.alpha[0] == 1 &&
           scaling.alpha[1] == 0 && scaling.beta[0] == 0 && scaling.beta[1] == 0;
  }
};

void Multiply(ffi::ThreadPool& pool, const Multiplication& product);
void MultiplyTransposed(ffi::ThreadPool& pool, const Multiplication& product);

// Several whole batch elements, or one of the `parts` of a single element.
struct Task {
  Range elements;
  int64_t part, parts;
};

// Enough tasks to even out a large pool. Not following its size keeps sums the same on any pool.
constexpr int64_t kManyTasks = 256;

// Tasks of about equal work, where an element's work is its entries plus `dense_rows`. An element
// is split when it outweighs one of `shares` equal shares of the whole.
std::vector<Task> PlanTasks(const Product& product, int64_t dense_rows, int64_t shares);

inline Range PartOf(int64_t size, int64_t part, int64_t parts) {
  const auto edge = [&](int64_t i) { return size / parts * i + size % parts * i / parts; };
  return {edge(part), edge(part + 1)};
}

// Calls visit(piece) for consecutive pieces of at most `most`.
template <typename Visit>
void ForEachPiece(Range range, int64_t most, const Visit& visit) {
  for (int64_t at = range.begin; at < range.end; at += most) {
    visit(Range{at, std::min(at + most, range.end)});
  }
}

}  // namespace ndsparse::cpu
