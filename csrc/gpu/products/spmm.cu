// Sparse times dense. A block stages its tile in shared memory; each group of lanes then takes an
// equal run of the entries, whatever rows they are in, with several dense rows in flight at once.
#include "gpu/products/carry.cuh"

namespace ndsparse::gpu::products {
namespace {

// A lane's share of a dense row: kPacks runs of kSize values, a group's breadth apart.
template <typename T, int kSize, int kPacks>
using Share = Pack<Pack<Sum<T>, kSize>, kPacks>;

template <typename T, typename Sums>
struct Staged : SharedArrays {
  __host__ __device__ Staged(int tile_size, int threads)
      : columns(Take<int>(tile_size)),
        values(Take<Sum<T>>(tile_size)),
        closes(Take<short>(tile_size)),
        ends(Take<short>(tile_size + 1)),
        heads(Take<Sums>(threads)),
        tails(Take<Sums>(threads)) {}

  __device__ int Begin(int row) const { return row ? ends[row - 1] : 0; }

  int* columns;
  Sum<T>* values;
  short* closes;  // The local row that an entry is the last of, or -1.
  short* ends;
  Sums* heads;  // By thread: the sum up to the first row end in its run,
  Sums* tails;  // and from the last one on.
};

template <int kInFlight, typename T, typename Sums, typename Index>
__device__ Tile Stage(const Product<T>& product, const Reader<Index>& reader, int element,
                      const Staged<T, Sums>& staged) {
  constexpr int kPerThread = 4;
  const Tile tile = FindTile(product.pattern, product.tiling, reader, element);
  if (tile.first_row == product.pattern.n_rows) return tile;
  const Index* first_column = reader.ColumnAddress(tile.first_entry);
  const T* first_value =
      Element<T>(product.values, element) + tile.first_entry * product.values.stride;
  const int padded = CeilDiv(tile.n_entries, kInFlight) * kInFlight;
  int first = threadIdx.x;
  do {
    Index columns[kPerThread];
    T values[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const unsigned entry = first + i * blockDim.x;
      columns[i] = -1, values[i] = T{};
      if (entry < tile.n_entries) {
        columns[i] = LoadOnce(first_column + entry * product.pattern.column_stride);
        values[i] = LoadOnce(first_value + entry * product.values.stride);
      }
    }
    // Placed here, its loads overlap with those above.
    if (first == threadIdx.x) {
      product.pattern.is_csr ? reader.template StageRowEnds<true>(tile, staged.ends)
                             : reader.template StageRowEnds<false>(tile, staged.ends);
    }
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if (const int entry = first + i * blockDim.x; entry < padded) {
        const int column = reader.CheckColumn(columns[i]);
        staged.columns[entry] = column;
        staged.values[entry] = column < 0 ? Sum<T>{} : static_cast<Sum<T>>(values[i]);
        staged.closes[entry] = -1;
      }
    }
    first += kPerThread * blockDim.x;
  } while (first < padded);
  __syncthreads();
  for (int row = threadIdx.x; row < tile.n_rows; row += blockDim.x) {
    if (staged.ends[row] > staged.Begin(row)) staged.closes[staged.ends[row] - 1] = row;
  }
  __syncthreads();
  return tile;
}

template <typename T, int kSize, int kPacks, int kInFlight, int kRegisters>
__global__ void __maxnreg__(kRegisters)
    MatrixKernel(const __grid_constant__ Product<T> product, int first_element) {
  using Sums = Share<T, kSize, kPacks>;
  const int element = first_element + blockIdx.z;
  const Staged<T, Sums> staged(product.tiling.size, blockDim.x);
  const Tile tile = WithReader(product.pattern, element, [&](const auto& reader) {
    return Stage<kInFlight>(product, reader, element, staged);
  });
  if (tile.first_row == product.pattern.n_rows) return;

  const unsigned lanes = product.lanes, n_groups = Divide(blockDim.x, lanes);
  const unsigned group = Divide(threadIdx.x, lanes), lane = threadIdx.x - group * lanes;
  const unsigned run = (Divide(max(tile.n_entries - 1, 0), n_groups * kInFlight) + 1) * kInFlight;
  const unsigned width = product.width, row_bytes = width * sizeof(T);
  const unsigned offset = (blockIdx.y * lanes * kPacks + lane) * kSize, spacing = lanes * kSize;
  const bool is_active = group < n_groups && offset < width;
  const auto has_pack = [&](int pack) { return pack == 0 || offset + pack * spacing < width; };

  T* y = product.ResultRow(element, tile.first_row) + offset;
  const auto write = [&](unsigned row, const Sums& sums) {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (has_pack(pack))
        product.writer.Write(RowAt(y + pack * spacing, row, row_bytes), sums.at[pack]);
    }
  };
  const auto emit = [&](int row, const Sums& sums) {
    if (!product.Spans(tile, row)) return write(row, sums);
    Sum<T>* part = product.Part(element, tile, row) + offset;
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (has_pack(pack))
        *reinterpret_cast<Pack<Sum<T>, kSize>*>(part + pack * spacing) = sums.at[pack];
    }
  };

  int head_row = -1;
  if (is_active) {
    const T* x[kPacks] = {Element<T>(product.x, element) + offset};
#pragma unroll
    for (int pack = 1; pack < kPacks; ++pack)
      x[pack] = x[pack - 1] + (has_pack(pack) ? spacing : 0);
    const int stop = min((group + 1) * run, tile.n_entries);
    Sums sums = {};
#pragma unroll 1
    for (int entry = group * run; entry < stop; entry += kInFlight) {
      const auto columns = *reinterpret_cast<Pack<int, kInFlight>*>(staged.columns + entry);
      Bits<Pack<T, kSize>> fetched[kInFlight][kPacks] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
        for (int pack = 0; pack < kPacks; ++pack) {
          const T* address = RowAt(x[pack], columns.at[i], row_bytes);
          if (columns.at[i] >= 0) fetched[i][pack] = LoadBits<kSize>(address);
        }
      }
      const auto values = *reinterpret_cast<Pack<Sum<T>, kInFlight>*>(staged.values + entry);
      const auto closes = *reinterpret_cast<Pack<short, kInFlight>*>(staged.closes + entry);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
        for (int pack = 0; pack < kPacks; ++pack) {
          const auto factors = Widen<T, kSize>(fetched[i][pack]);
#pragma unroll
          for (int j = 0; j < kSize; ++j) sums.at[pack].at[j] += values.at[i] * factors.at[j];
        }
        if (closes.at[i] < 0) continue;
        if (head_row < 0) {
          head_row = closes.at[i];
          staged.heads[threadIdx.x] = sums;
        } else {
          write(closes.at[i], sums);
        }
        sums = {};
      }
    }
    staged.tails[threadIdx.x] = sums;
#pragma unroll 1
    for (int row = group; row < tile.n_rows; row += n_groups) {
      if (staged.ends[row] <= staged.Begin(row)) emit(row, Sums{});
    }
  }
  __syncthreads();
  if (!is_active) return;

  const auto finish = [&](int row, Sums sums, unsigned stop_group) {
#pragma unroll 1
    for (unsigned earlier = Divide(staged.Begin(row), run); earlier < stop_group; ++earlier) {
      sums += staged.tails[earlier * lanes + lane];
    }
    emit(row, sums);
  };
  if (head_row >= 0) finish(head_row, staged.heads[threadIdx.x], group);
  if (group == n_groups - 1) finish(tile.n_rows, Sums{}, n_groups);
}

template <typename T, int kSize, int kPacks, int kInFlight, int kRegisters>
void Run(const Launch& launch, const Product<T>& product) {
  const auto kernel = MatrixKernel<T, kSize, kPacks, kInFlight, kRegisters>;
  const int slices = CeilDiv(launch.width, launch.lanes * kSize * kPacks);
  const int shared_bytes =
      Staged<T, Share<T, kSize, kPacks>>(launch.tiling.size, launch.threads).bytes();
  ForEachGrid(launch, launch.tiling.count, slices, [&](dim3 grid, int first_element) {
    kernel<<<grid, launch.threads, shared_bytes, launch.stream>>>(product, first_element);
  });
}

}  // namespace

void MultiplyMatrix(const Launch& launch, const Pattern& pattern, const Values& values,
                    const Operand& x, const Output& output, void* carries) {
  WithValueType(launch.type, [&](auto value) {
    using T = decltype(value);
    const Product<T> product(launch, pattern, values, x, output, carries);
    constexpr int kSize = kPerVector<T>, kInFlight = sizeof(T) <= 4 ? 8 : 4;
    if (!RowsAreAligned<T>(launch.width, x.data, output.data)) {
      Run<T, 1, 2, kInFlight, sizeof(T) == 16 ? 96 : 64>(launch, product);
    } else if (launch.packs_per_lane == 1 || sizeof(T) == 2) {
      Run<T, kSize, 1, kInFlight, 64>(launch, product);
    } else if constexpr (sizeof(T) > 2) {
      Run<T, kSize, 2, 4, sizeof(T) == 16 ? 96 : 72>(launch, product);
    }
  });
  FinishRows(launch, pattern, output, carries);
}

}  // namespace ndsparse::gpu::products
