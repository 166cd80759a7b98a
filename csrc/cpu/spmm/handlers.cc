// The handlers of the products. ndsparse/_kernels/spmm/primitives.py describes their operands.
#include <cstring>
#include <limits>

#include "cpu/runtime/binding.h"
#include "cpu/runtime/memory.h"
#include "cpu/runtime/parallel.h"
#include "cpu/spmm/product.h"

namespace ndsparse::cpu {
namespace {

using Buffer = ffi::AnyBuffer;
using Shape = ffi::Span<const int64_t>;
using Complex = ffi::Span<const double>;

const Arithmetic& ArithmeticFor(ffi::DataType type) {
  const Kernels& kernels = SelectedKernels();
  switch (type) {
    case ffi::F16:
      return kernels.f16;
    case ffi::BF16:
      return kernels.bf16;
    case ffi::F32:
      return kernels.f32;
    case ffi::F64:
      return kernels.f64;
    case ffi::C64:
      return kernels.c64;
    case ffi::C128:
      return kernels.c128;
    case ffi::S32:
    case ffi::U32:
      return kernels.i32;
    case ffi::S64:
    case ffi::U64:
      return kernels.i64;
    default:
      throw std::invalid_argument("products take floats, or integers of 32 or 64 bits");
  }
}

bool HasShape(const Buffer& buffer, int64_t n_batch, std::initializer_list<int64_t> shape) {
  const auto sizes = buffer.dimensions();
  return sizes.size() == n_batch + shape.size() &&
         std::equal(shape.begin(), shape.end(), sizes.begin() + n_batch);
}

void RequireDense(const Buffer& operand, const Buffer& result, int64_t n_batch,
                  std::initializer_list<int64_t> shape) {
  Require(operand.element_type() == result.element_type(), "operands differ in dtype");
  Require(HasShape(operand, n_batch, shape), "an operand's shape does not fit the matrix");
}

Product Describe(const Buffer& indices, const Buffer& indptr, const Buffer& result, int64_t n_batch,
                 int64_t rows, int64_t columns, int64_t width) {
  Require(static_cast<int64_t>(indices.dimensions().size()) > n_batch, "indices lack an axis");
  const int64_t capacity = indices.dimensions()[n_batch];
  const bool is_coo = HasShape(indices, n_batch, {capacity, 2});
  const bool is_wide = indices.element_type() == ffi::S64;
  Require(is_wide || indices.element_type() == ffi::S32, "indices must be int32 or int64");
  Require(
      is_coo || (HasShape(indices, n_batch, {capacity}) && HasShape(indptr, n_batch, {rows + 1}) &&
                 indptr.element_type() == indices.element_type()),
      "indices and indptr are neither COO nor CSR");
  Require(std::min({rows, columns, capacity, width}) > 0 && result.element_count() > 0,
          "an operand is empty");
  Require(std::max(rows, columns) <= std::numeric_limits<int32_t>::max(), "an axis is too long");
  const Kernels& kernels = SelectedKernels();

  return {is_coo ? (is_wide ? kernels.coo64 : kernels.coo32)
                 : (is_wide ? kernels.csr64 : kernels.csr32),
          ArithmeticFor(result.element_type()),
          {indices, result, n_batch},
          {indptr, result, n_batch},
          {result, result, n_batch},
          BatchSize(result, n_batch),
          rows,
          columns,
          capacity,
          width};
}

void ScaledSpmm(ffi::ThreadPool& pool, const Buffer& values, const Buffer& x, const Buffer& indices,
                const Buffer& indptr, const Buffer& result, int64_t n_batch, Shape shape,
                bool transpose, const Scaling& scaling) {
  const int64_t width = x.dimensions().back();
  const Multiplication product{
      Describe(indices, indptr, result, n_batch, shape[0], shape[1], width),
      {values, result, n_batch},
      {x, result, n_batch},
      scaling};
  RequireDense(values, result, n_batch, {product.capacity});
  RequireDense(x, result, n_batch, {transpose ? shape[0] : shape[1], width});
  RequireDense(result, result, n_batch, {transpose ? shape[1] : shape[0], width});
  (transpose ? MultiplyTransposed : Multiply)(pool, product);
}

void Spmm(ffi::ThreadPool pool, Buffer values, Buffer x, Buffer indices, Buffer indptr,
          ffi::Result<Buffer> result, int64_t n_batch, Shape shape, bool transpose) {
  ScaledSpmm(pool, values, x, indices, indptr, *result, n_batch, shape, transpose,
             {{1, 0}, {0, 0}});
}

void Addmm(ffi::ThreadPool pool, Buffer c, Buffer values, Buffer x, Buffer indices, Buffer indptr,
           ffi::Result<Buffer> result, int64_t n_batch, Shape shape, bool transpose, Complex alpha,
           Complex beta) {
  Require(c.untyped_data() == result->untyped_data(), "addmm works in place");
  ScaledSpmm(pool, values, x, indices, indptr, *result, n_batch, shape, transpose,
             {{alpha[0], alpha[1]}, {beta[0], beta[1]}});
}

void Sddmm(ffi::ThreadPool pool, Buffer x, Buffer y, Buffer indices, Buffer indptr,
           ffi::Result<Buffer> result, int64_t n_batch) {
  const int64_t width = x.dimensions().back();
  const Product product = Describe(indices, indptr, *result, n_batch, x.dimensions()[n_batch],
                                   y.dimensions()[n_batch], width);
  RequireDense(x, *result, n_batch, {product.rows, width});
  RequireDense(y, *result, n_batch, {product.columns, width});
  RequireDense(*result, *result, n_batch, {product.capacity});
  const Batched left(x, *result, n_batch), right(y, *result, n_batch);
  const int64_t value_bytes = product.arithmetic.value_bytes;
  // Clearing the padding counts as work too, at the rate of the bytes written.
  const std::vector<Task> tasks = PlanTasks(product, product.capacity / (8 + width), kManyTasks);
  const auto sample = [&](int64_t i) {
    const Task& task = tasks[i];
    EntryBlock block;
    for (int64_t element = task.elements.begin; element < task.elements.end; ++element) {
      const Matrix matrix = product.matrix(element);
      const int64_t count = product.reader.count(matrix);
      char* samples = product.result[element];
      int64_t row_hint = 0;
      ForEachPiece(PartOf(count, task.part, task.parts), kBlockEntries, [&](Range entries) {
        product.reader.read_entries(matrix, entries, {0, matrix.columns}, row_hint, block);
        product.arithmetic.sample(block, left[element], right[element], width,
                                  samples + entries.begin * value_bytes);
      });
      const Range padding = PartOf(matrix.capacity - count, task.part, task.parts);
      std::memset(samples + (count + padding.begin) * value_bytes, 0,
                  (padding.end - padding.begin) * value_bytes);
    }
  };
  RunPhases(pool, {product.MapResult(pool), {static_cast<int64_t>(tasks.size()), sample}});
}

NDSPARSE_HANDLER(spmm, Spmm, (BindOnPool<4, 1>().Attr<Shape>("shape").Attr<bool>("transpose")));
NDSPARSE_HANDLER(addmm, Addmm,
                 (BindOnPool<5, 1>()
                      .Attr<Shape>("shape")
                      .Attr<bool>("transpose")
                      .Attr<Complex>("alpha")
                      .Attr<Complex>("beta")));
NDSPARSE_HANDLER(sddmm, Sddmm, (BindOnPool<4, 1>()));

}  // namespace
}  // namespace ndsparse::cpu
