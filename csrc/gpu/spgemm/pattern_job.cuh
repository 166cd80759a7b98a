// What the kernels that find the pattern of a sparse product have in common.
#pragma once

#include "gpu/spgemm/corrupt_rows.cuh"

namespace ndsparse::gpu {

// Rows are numbered through the whole batch. A queue without storage stands for all of them.
struct RowQueue {
  __device__ void Push(unsigned number) const { rows[atomicAdd(length, 1u)] = number; }

  unsigned* rows = nullptr;
  unsigned* length = nullptr;
};

// Counts into `out` (*batch, rows + 1), or lists the columns into `out` (*batch, nse).
struct PatternJob {
  Factors factors;
  Batched<const int32_t> indptr;
  Batched<int32_t> out;
  bool counts;
  CorruptRows corrupt;
};

// One row of a job.
struct PatternRow {
  __device__ PatternRow(const PatternJob& job, unsigned number)
      : element(number / job.factors.a.rows()),
        row(number % job.factors.a.rows()),
        inner(job.factors.b.rows()),
        a(job.factors.a[element]),
        b(job.factors.b[element]),
        entries(RowOf(a, row + 1, row)) {}

  __device__ Span TermsOf(unsigned entry) const { return RowOf(b, inner, a.indices[entry]); }

  __device__ void SetCount(const PatternJob& job, int count) const {
    job.out[element][row + 1] = count;
  }

  // Where the columns go.
  __device__ Span Room(const PatternJob& job) const {
    return RowOf({nullptr, job.indptr[element]}, row + 1, row);
  }

  const unsigned element, row, inner;
  const CsrPattern a, b;
  const Span entries;
};

}  // namespace ndsparse::gpu
