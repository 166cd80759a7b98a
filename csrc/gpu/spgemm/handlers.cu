// The handlers for products of two sparse matrices.
#include "gpu/spgemm/pattern.cuh"
#include "gpu/spgemm/values.cuh"

namespace ndsparse::gpu {
namespace {

// indptr: (*batch, rows + 1). totals: (*batch); the largest int32 if they overflow.
void Count(Stream stream, ffi::ScratchAllocator scratch, ffi::RemainingArgs operands,
           int64_t n_batch, int64_t columns, ffi::Result<ffi::AnyBuffer> indptr,
           ffi::Result<ffi::AnyBuffer> totals) {
  const Factors factors = ProductCall{operands, *indptr, n_batch}.FactorsAt(0, columns);
  CountColumns(stream, scratch, factors, {*indptr, *indptr, n_batch}, DataOf<int32_t>(*totals));
}

// The last operand is the result's indptr. indices: (*batch, nse).
void Fill(Stream stream, ffi::ScratchAllocator scratch, ffi::RemainingArgs operands,
          int64_t n_batch, int64_t columns, ffi::Result<ffi::AnyBuffer> indices) {
  const ProductCall call{operands, *indices, n_batch};
  ListColumns(stream, scratch, call.FactorsAt(0, columns), {*indices, call[4], *indices, n_batch},
              {*indices, *indices, n_batch});
}

// The operands are the two known sets of values, then the patterns of a, b and c.
// flags: (*batch, 4), a workspace; as a result it lets the handler be part of a CUDA graph.
void Values(Stream stream, ffi::RemainingArgs operands, int64_t n_batch, int64_t columns,
            ffi::Result<ffi::AnyBuffer> result, ffi::Result<ffi::AnyBuffer> flags, int64_t wanted,
            int64_t cover, bool deterministic) {
  const ProductCall call{operands, *result, n_batch};
  const Factors factors = call.FactorsAt(2, columns);
  const CsrBatch c = call.MatrixAt(6);
  ThrowIfFailed(cudaMemsetAsync(flags->untyped_data(), 0, flags->size_bytes(), stream));
  unsigned* const has_long_rows = DataOf<unsigned>(*flags);
  const CorruptRows corrupt = FlagRows(stream, {factors.a, factors.b, c}, has_long_rows + 1);
  WithProductType(*result, [&](auto zero) {
    using T = decltype(zero);
    const auto values = ProductValues<T>::From(call[0], call[1], *result, Wanted{wanted}, n_batch);
    const bool dense = Cover{cover} == Cover::kDense;
    const ValuesJob<T> job{factors, c, values, Wanted{wanted}, dense, corrupt, has_long_rows};
    RunValuesJob(stream, job, *result, deterministic);
  });
}

NDSPARSE_HANDLER(spgemm_count, Count, BindProduct(BindStreamAndScratch()).Ret<ffi::AnyBuffer>());
NDSPARSE_HANDLER(spgemm_fill, Fill, BindProduct(BindStreamAndScratch()));
NDSPARSE_HANDLER(spgemm, Values,
                 BindProduct(BindStream())
                     .Ret<ffi::AnyBuffer>()
                     .Attr<int64_t>("wanted")
                     .Attr<int64_t>("cover")
                     .Attr<bool>("deterministic"),
                 kGraphCompatible);

}  // namespace
}  // namespace ndsparse::gpu
