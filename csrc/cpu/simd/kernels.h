// The inner loops of the products, compiled once per instruction set.
//
// Readers turn any index type and format into small blocks of checked 32-bit coordinates, and
// arithmetic sees only those. So index types and value types do not multiply each other's code, and
// no arithmetic loop tests a bound.
//
// Nothing here may define a function: the linker could keep its AVX copy for every caller.
#pragma once

#include <cstdint>

namespace ndsparse::cpu {

constexpr int kBlockEntries = 1024;
constexpr int kBlockRows = 512;
// A block's arrays can be read this far past their end, by prefetches and by whole vectors.
constexpr int kBlockSlack = 64;
constexpr int kLargestValueBytes = 16;

struct Range {
  int64_t begin, end;
};

// One batch element's structure. Both extents are below 2^31.
struct Matrix {
  const void* indices;
  const void* indptr;
  int64_t rows, columns, capacity;
};

// A point on the walk through a matrix that visits each row's entries and then the row's end.
struct Cut {
  int64_t row, entry;
  bool splits_row;
};

// One of the matrix's own buffers, from some entry on.
struct Stream {
  const char* data;
  int64_t item_bytes;
};

// Consecutive whole rows. Row i has the entries from bounds[i] up to bounds[i + 1].
struct RowBlock {
  int n_rows, n_entries;
  const uint32_t* columns;
  const void* values;
  Stream indices;
  Range column_span;
  // The column where the first row meets the diagonal, or -1 unless the matrix is square.
  int64_t diagonal;
  alignas(64) uint32_t bounds[kBlockRows + kBlockSlack];
  alignas(64) uint32_t column_storage[kBlockEntries + kBlockSlack];
  alignas(64) char value_storage[kBlockEntries * kLargestValueBytes];
};

// Consecutive entries. Unless `is_whole`, only those listed in `picks` may be used.
struct EntryBlock {
  int n_entries, n_picks;
  bool is_whole;
  int64_t matrix_rows;
  const uint32_t* columns;
  Stream indices;
  Range column_span;
  alignas(64) uint32_t rows[kBlockEntries + kBlockSlack];
  alignas(64) uint32_t picks[kBlockEntries + kBlockSlack];
  alignas(64) uint32_t column_storage[kBlockEntries + kBlockSlack];
};

// Whatever the buffers hold, these stay inside them and give coordinates inside the matrix.
struct Reader {
  // The number of entries before the padding.
  int64_t (*count)(const Matrix&);
  // The point `steps` into the walk, or the start of its row if that is less than a block away.
  Cut (*cut)(const Matrix&, int64_t count, int64_t steps);
  // Where `row` ends, within `entries`.
  int64_t (*row_end)(const Matrix&, int64_t row, Range entries);
  // As many of `rows` as fit a block, which is none if the first is too long. Returns the next
  // entry.
  int64_t (*read_rows)(const Matrix&, Stream values, Range rows, Range entries, RowBlock&);
  // At most a block of entries, as a single row.
  void (*read_run)(const Matrix&, Stream values, Range entries, RowBlock&);
  // At most a block of entries, picking those inside `columns`. `row_hint` starts at 0 and follows.
  void (*read_entries)(const Matrix&, Range entries, Range columns, int64_t& row_hint, EntryBlock&);
  int64_t (*column)(const Matrix&, int64_t entry);
};

// result = alpha * sums + beta * result, each factor as (real, imaginary).
struct Scaling {
  double alpha[2], beta[2];
};

// Sums have the values' type, except that they are f32 for 16-bit floats.
struct Arithmetic {
  int64_t value_bytes, sum_bytes;
  // sums[row] = the sum of value * x[column] over the row.
  void (*gather)(const RowBlock&, const void* x, int64_t width, void* sums);
  // sums[column - first_column] += value * x[row].
  void (*scatter)(const EntryBlock&, const void* values, const void* x, int64_t width,
                  int64_t first_column, void* sums);
  // result[entry] = x[row] . y[column], or zero if the entry was not picked.
  void (*sample)(const EntryBlock&, const void* x, const void* y, int64_t width, void* result);
  void (*add)(const void* terms, int64_t count, void* sums);
  void (*finish)(const void* sums, int64_t count, const Scaling&, void* result);
};

struct Kernels {
  const char* isa;
  Reader csr32, csr64, coo32, coo64;
  // Wrapping arithmetic is the same for signed and unsigned integers.
  Arithmetic f16, bf16, f32, f64, c64, c128, i32, i64;
};

// The widest set that this processor runs and NDSPARSE_CPU_ISA allows.
const Kernels& SelectedKernels();

}  // namespace ndsparse::cpu
