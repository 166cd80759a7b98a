// The handlers for products of two sparse matrices. Python has emptied any matrix whose row
// pointers are corrupt; columns are checked here.
#include "gpu/spgemm_pattern.cuh"
#include "gpu/spgemm_values.cuh"

namespace ndsparse::gpu {
namespace {

// counts: (*batch, rows + 1), starting with a zero.
void Count(Stream stream, ffi::ScratchAllocator scratch, ffi::RemainingArgs operands,
           int64_t n_batch, int64_t columns, ffi::Result<ffi::AnyBuffer> counts) {
  const Factors factors = ProductCall{operands, *counts, n_batch}.FactorsAt(0, columns);
  RunPatternJob(stream, scratch, {factors, factors.a.indptr, {*counts, *counts, n_batch}, true});
}

// The last operand is the result's indptr. indices: (*batch, nse).
void Fill(Stream stream, ffi::ScratchAllocator scratch, ffi::RemainingArgs operands,
          int64_t n_batch, int64_t columns, ffi::Result<ffi::AnyBuffer> indices) {
  const ProductCall call{operands, *indices, n_batch};
  const Batched<const int32_t> indptr(call[4], *indices, n_batch);
  const Batched<int32_t> out(*indices, *indices, n_batch);
  RunPatternJob(stream, scratch, {call.FactorsAt(0, columns), indptr, out, false});
}

// The operands are the two known sets of values, then the patterns of a, b and c.
void Values(Stream stream, ffi::RemainingArgs operands, int64_t n_batch, int64_t columns,
            ffi::Result<ffi::AnyBuffer> result, int64_t wanted, int64_t cover, bool deterministic) {
  const ProductCall call{operands, *result, n_batch};
  WithProductType(*result, [&](auto zero) {
    using T = decltype(zero);
    const auto values = ProductValues<T>::From(call[0], call[1], *result, Wanted{wanted}, n_batch);
    const ValuesJob<T> job{call.FactorsAt(2, columns), call.MatrixAt(6), values, Wanted{wanted},
                           Cover{cover} == Cover::kDense};
    RunValuesJob(stream, job, *result, deterministic);
  });
}

NDSPARSE_HANDLER(spgemm_count, Count, BindProduct(BindStreamAndScratch()));
NDSPARSE_HANDLER(spgemm_fill, Fill, BindProduct(BindStreamAndScratch()));
NDSPARSE_HANDLER(spgemm, Values,
                 BindProduct(BindStream())
                     .Attr<int64_t>("wanted")
                     .Attr<int64_t>("cover")
                     .Attr<bool>("deterministic"),
                 kGraphCompatible);

}  // namespace
}  // namespace ndsparse::gpu
