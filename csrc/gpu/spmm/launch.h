// What the handlers hand to the product kernels. ndsparse/_kernels/spmm/launch.py chooses the
// launch shapes, because it must size the workspaces that follow from them.
#pragma once

#include <cuda_runtime_api.h>

#include <complex>
#include <cstddef>
#include <cstdint>

#include "common/batch_map.h"

namespace ndsparse::gpu::products {

enum class ValueType { kF16, kBF16, kF32, kF64, kC64, kC128 };

// An input buffer, as the result's batch elements see it.
struct Operand {
  const char* data = nullptr;
  int64_t element_bytes = 0;      // 0 if one element serves the whole batch
  bool is_partly_shared = false;  // Only then is `map` needed.
  BatchMap map;
};

// Where the entries are. Nothing in these buffers is trusted.
struct Pattern {
  Operand rows;  // CSR: the row pointers. Otherwise the row of each entry.
  Operand columns;
  int64_t nse;
  int n_rows, n_columns;
  int row_stride = 1, column_stride = 1;
  int row_mask = -1;  // Sort keys hold the batch element above the row.
  bool is_csr = false, is_int64 = false;
};

struct Values : Operand {
  int stride = 1;
};

// data = alpha * product + beta * data, where beta == 0 does not read.
struct Output {
  void* data;
  std::complex<double> alpha, beta;
};

// Each batch element's merge path is cut into `count` tiles of `size` items; see tile.cuh.
struct PathTiling {
  int size, count;
  int* first_rows;    // (batch, count + 1)
  bool search_ahead;  // A kernel of its own fills `first_rows`, sparing each block its search.
};

// One block works on one tile, in groups of `lanes` threads that share a dense row.
struct Launch {
  cudaStream_t stream;
  ValueType type;
  int batch, width;
  PathTiling tiling;
  int threads, lanes;
};

// The transposed matrix as sorted coordinates, twice over: sorting moves it back and forth.
struct ColumnOrder {
  int* keys[2];       // (batch, nse): the column, with the batch element from `column_bits` up
  void* payloads[2];  // (batch, nse): the row, then unless `rows_only` the value or its position
  bool rows_only;
  void* scratch;
  size_t scratch_bytes;
  int column_bits;
};

// Goes before each of those below.
void SearchAhead(const Launch&, const Pattern&);
// `carries` is (batch, tiles, 2, width) in the accumulator's type; see carry.cuh.
void MultiplyVector(const Launch&, const Pattern&, const Values&, const Operand& x, const Output&,
                    void* carries);
void MultiplyMatrix(const Launch&, const Pattern&, const Values&, const Operand& x, const Output&,
                    void* carries);
// Needs CSR with int32 indices, and dense rows of a multiple of 16 bytes. It has no use for tiles.
void MultiplyByPanels(const Launch&, const Pattern&, const Values&, const Operand& x,
                      const Output&);
// `sums` is a float buffer of the output's shape for half precision, and otherwise unused.
void MultiplyTransposed(const Launch&, const Pattern&, const Values&, const Operand& x,
                        const Output&, void* sums);
void Sample(const Launch&, const Pattern&, const Operand& x, const Operand& y, void* samples);
// Leaves the result in keys[0] and payloads[0]. Without `values.data`, payloads hold positions.
void OrderByColumn(const Launch&, const Pattern&, const Values&, const ColumnOrder&);

}  // namespace ndsparse::gpu::products
