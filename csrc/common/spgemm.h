// The operands of a product of two sparse matrices, as every back end sees them.
//
// The sum of a[i, k] * b[k, j] * c[i, j] is linear in each matrix. Given the values of two, the
// `spgemm` handlers compute its derivative for the third, on that one's pattern.
#pragma once

#include <cstdint>

#include "common/coordinates.h"

namespace ndsparse {

enum class Wanted : int64_t { kA, kB, kC };
// What the pattern of `c` holds: any cells, at least those of the product, or all of them.
enum class Cover : int64_t { kSome, kProduct, kDense };

// One buffer, by batch element of the result.
template <typename T>
class Batched {
 public:
  Batched(const ffi::AnyBuffer& buffer, const ffi::AnyBuffer& result, int64_t n_batch)
      : data_(DataOf<T>(buffer)),
        map_(buffer, result, n_batch),
        copies_(BatchSize(buffer, n_batch)),
        size_(buffer.element_count() / copies_) {}

  NDSPARSE_HOST_DEVICE T* operator[](int64_t element) const {
    return data_ + map_(element) * size_;
  }
  // The number of values in one element.
  NDSPARSE_HOST_DEVICE int64_t size() const { return size_; }
  // The number of elements that the buffer itself holds.
  int64_t copies() const { return copies_; }
  const BatchMap& map() const { return map_; }

 private:
  T* data_;
  BatchMap map_;
  int64_t copies_, size_;
};

// The row pointers ascend and stay within the indices. The columns can be anything.
struct CsrPattern {
  const int32_t* indices;
  const int32_t* indptr;
};

struct CsrBatch {
  CsrBatch(const ffi::AnyBuffer& indices, const ffi::AnyBuffer& indptr,
           const ffi::AnyBuffer& result, int64_t n_batch)
      : indices(indices, result, n_batch), indptr(indptr, result, n_batch) {
    Require(indices.element_type() == ffi::S32 && indptr.element_type() == ffi::S32,
            "the indices of a sparse product must be int32");
  }

  NDSPARSE_HOST_DEVICE CsrPattern operator[](int64_t element) const {
    return {indices[element], indptr[element]};
  }
  NDSPARSE_HOST_DEVICE int32_t rows() const { return indptr.size() - 1; }
  NDSPARSE_HOST_DEVICE int32_t nse() const { return indices.size(); }

  Batched<const int32_t> indices, indptr;
};

struct Factors {
  CsrBatch a, b;
  int32_t columns;
  int64_t elements;

  // A guess at the number of terms a[i, k] * b[k, j] in one element, from the shapes alone.
  int64_t TypicalTerms() const { return a.nse() * CeilDiv(b.nse(), std::max(b.rows(), 1)); }
  double TermsPerRow() const { return 1.0 * a.nse() / a.rows() * b.nse() / b.rows(); }
};

// The values of all three matrices; the wanted one is the result. A dense `c` has no pattern.
template <typename T>
struct ProductValues {
  Batched<T> a, b, c;

  static ProductValues From(const ffi::AnyBuffer& x, const ffi::AnyBuffer& y,
                            const ffi::AnyBuffer& result, Wanted wanted, int64_t n_batch) {
    const auto batched = [&](const auto& buffer) { return Batched<T>(buffer, result, n_batch); };
    if (wanted == Wanted::kA) return {batched(result), batched(x), batched(y)};
    if (wanted == Wanted::kB) return {batched(x), batched(result), batched(y)};
    return {batched(x), batched(y), batched(result)};
  }
};

// Unlike std::complex, it works on a device and multiplies without a library call.
template <typename T>
struct ComplexPair {
  T real, imag;

  NDSPARSE_HOST_DEVICE ComplexPair operator*(ComplexPair other) const {
    return {real * other.real - imag * other.imag, real * other.imag + imag * other.real};
  }
  NDSPARSE_HOST_DEVICE void operator+=(ComplexPair other) {
    real += other.real;
    imag += other.imag;
  }
};

// Calls body(T{}). Integers are unsigned here, so that they wrap.
template <typename Body>
void WithProductType(const ffi::AnyBuffer& values, Body body) {
  const ffi::DataType type = values.element_type();
  if (type == ffi::F32) return body(float{});
  if (type == ffi::F64) return body(double{});
  if (type == ffi::C64) return body(ComplexPair<float>{});
  if (type == ffi::C128) return body(ComplexPair<double>{});
  if (type == ffi::S32) return body(0u);
  Require(type == ffi::S64, "a sparse product cannot take values of this dtype");
  body(0ull);
}

// What the handlers are called with: after any values, the indices and indptr of each matrix.
struct ProductCall {
  ffi::RemainingArgs operands;
  ffi::AnyBuffer result;
  int64_t n_batch;

  ffi::AnyBuffer operator[](size_t position) const {
    const auto operand = operands.get<ffi::AnyBuffer>(position);
    Require(operand.has_value(), "a sparse product lacks an operand");
    return *operand;
  }
  CsrBatch MatrixAt(size_t first) const {
    return {(*this)[first], (*this)[first + 1], result, n_batch};
  }
  Factors FactorsAt(size_t first, int64_t columns) const {
    return {MatrixAt(first), MatrixAt(first + 2), static_cast<int32_t>(columns),
            BatchSize(result, n_batch)};
  }
};

template <typename Binding>
auto BindProduct(Binding binding) {
  return std::move(binding)
      .RemainingArgs()
      .template Attr<int64_t>("n_batch")
      .template Attr<int64_t>("columns")
      .template Ret<ffi::AnyBuffer>();
}

}  // namespace ndsparse
