// Rows that span tiles. Each tile leaves its part of its first and of its open row in a workspace,
// and a second kernel adds the parts up in a fixed order: no atomics, and one rounding.
#pragma once

#include "gpu/spmm/tile.cuh"

namespace ndsparse::gpu::products {

// Everything that the kernels of an untransposed product need.
template <typename T>
struct Product {
  Pattern pattern;
  Values values;
  Operand x;
  Writer<T> writer;
  PathTiling tiling;
  Sum<T>* carries;
  int width, lanes, n_groups;
  unsigned row_bytes;
  unsigned per_lanes;  // thread * per_lanes >> 20 equals thread / lanes, without the division.

  Product(const Launch& launch, const Pattern& pattern, const Values& values, const Operand& x,
          const Output& output, void* carries)
      : pattern(pattern),
        values(values),
        x(x),
        writer(output),
        tiling(launch.tiling),
        carries(static_cast<Sum<T>*>(carries)),
        width(launch.width),
        lanes(launch.lanes),
        n_groups(launch.threads / launch.lanes),
        row_bytes(launch.width * sizeof(T)),
        per_lanes((1 << 20) / launch.lanes + 1) {}

  // A tile's part of the row that it inherits; its part of the row that it leaves open follows.
  __device__ Sum<T>* Head(int element, int tile) const {
    return carries + (int64_t{element} * tiling.count + tile) * 2 * width;
  }

  __device__ T* ResultRow(int element, int row) const {
    return writer.data() + (int64_t{element} * pattern.n_rows + row) * width;
  }

  // Whether other tiles may hold a part of this local row,
  __device__ bool Spans(const PathTile& tile, int row) const {
    return row == tile.n_rows || (row == 0 && blockIdx.x > 0);
  }

  // and if so, where this tile's part goes.
  __device__ Sum<T>* Part(int element, const PathTile& tile, int row) const {
    return Head(element, blockIdx.x) + (row == tile.n_rows ? width : 0);
  }
};

// Writes the rows that span tiles.
void FinishRows(const Launch& launch, const Pattern& pattern, const Output& output, void* carries);

}  // namespace ndsparse::gpu::products
