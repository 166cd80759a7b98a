#pragma once

#include "gpu/spmm/tile.cuh"

namespace ndsparse::gpu::products {

// The row and column of each entry of a tile, in shared memory, for kernels that treat entries
// independently. Only CSR needs the merge path for that; COO is simply cut into equal runs.
struct StagedCoordinates : SharedArrays {
  explicit StagedCoordinates(int tile_size)
      : rows(Take<int>(tile_size)),
        columns(Take<int>(tile_size)),
        ends(Take<short>(tile_size + 1)) {}

  // The column is -1 in the padding, and up to the next multiple of kRun; the row is always in
  // range. The whole block calls, and is in step afterwards.
  __device__ PathTile Fill(const Pattern& pattern, const PathTiling& tiling, int element) const {
    const PathTile tile = WithReader(pattern, element, [&](const auto& reader) {
      return pattern.is_csr
                 ? FillFromCsr(pattern, reader, FindTile(pattern, tiling, reader, element))
                 : FillFromCoo(pattern, reader, TileBetween(pattern, tiling.size, 0, 0));
    });
    __syncthreads();
    return tile;
  }

  static constexpr int kRun = 8;

  SharedArray<int> rows, columns;
  SharedArray<short> ends;

 private:
  template <typename Index>
  __device__ PathTile FillFromCoo(const Pattern& pattern, const Reader<Index>& reader,
                                  PathTile tile) const {
    const Index* first_column = reader.ColumnAddress(tile.first_entry);
#pragma unroll 4
    for (int entry = threadIdx.x; entry < CeilDiv<int>(tile.n_entries, kRun) * kRun;
         entry += blockDim.x) {
      const unsigned inside = min(entry, tile.n_entries - 1);
      const int row = reader.Row(tile.first_entry, inside),
                column = __ldg(first_column + 2 * inside);
      const bool is_entry = entry < tile.n_entries && row < pattern.n_rows;
      rows[entry] = is_entry ? row : 0;
      columns[entry] = is_entry ? column : -1;
    }
    return tile;
  }

  template <typename Index>
  __device__ PathTile FillFromCsr(const Pattern& pattern, const Reader<Index>& reader,
                                  PathTile tile) const {
    const Index* first_column = reader.ColumnAddress(tile.first_entry);
    int first = threadIdx.x;
    do {
      Index loaded[kRun];
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const unsigned entry = first + i * blockDim.x;
        loaded[i] = entry < tile.n_entries ? LoadOnce(first_column + entry) : -1;
      }
      // Placed here, its loads overlap with those above.
      if (first == threadIdx.x) reader.template StageRowEnds<true>(tile, ends);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const int entry = first + i * blockDim.x;
        if (entry < tile.n_entries) columns[entry] = reader.CheckColumn(loaded[i]);
      }
      first += kRun * blockDim.x;
    } while (first < tile.n_entries);
    __syncthreads();

    // Each thread searches for the row of one entry, and walks on from there.
#pragma unroll 1
    for (first = threadIdx.x * kRun; first < tile.n_entries; first += blockDim.x * kRun) {
      int local = 0;
      for (int bit = tile.n_rows ? 1 << (31 - __clz(tile.n_rows)) : 0; bit; bit /= 2) {
        const int probe = min(local + bit, tile.n_rows);
        if (ends[probe - 1] <= first) local = probe;
      }
      Pack<int, kRun> found;
      int end = ends[local];
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const int entry = first + i;
        while (end <= entry && local < tile.n_rows) end = ends[++local];
        const bool is_entry = entry < tile.n_entries && tile.first_row + local < pattern.n_rows;
        found.at[i] = is_entry ? tile.first_row + local : 0;
        if (!is_entry) columns[entry] = -1;
      }
      *reinterpret_cast<Pack<int, kRun>*>(rows + first) = found;
    }
    return tile;
  }
};

}  // namespace ndsparse::gpu::products
