// Sparse times dense. A block stages its tile in shared memory, and groups of lanes fetch the dense
// rows. Where the tile's rows are about equally long the groups take them in turn, so that
// neighbouring rows meet in L1. Otherwise each takes an equal run of the entries.
#include "gpu/spmm/carry.cuh"

namespace ndsparse::gpu::products {
namespace {

// A lane's share of a dense row is kPacks runs of kSize values, a group's breadth apart. It has
// kInFlight rows on their way at once.
template <typename T, int kSize, int kPacks, int kInFlight>
class Block {
 public:
  using Sums = Pack<Pack<Sum<T>, kSize>, kPacks>;

  struct Staged : SharedArrays {
    explicit Staged(const Launch& launch)
        : columns(Take<int>(launch.tiling.size)),
          values(Take<Sum<T>>(launch.tiling.size)),
          ends(Take<short>(launch.tiling.size + 1)),
          closes(Take<short>(launch.tiling.size)),
          heads(Take<Sums>(launch.threads)),
          tails(Take<Sums>(launch.threads)) {}

    __device__ int Begin(int row) const { return row ? ends[row - 1] : 0; }

    SharedArray<int> columns;
    SharedArray<Sum<T>> values;
    SharedArray<short> ends;
    SharedArray<short> closes;  // The local row that an entry is the last of, or -1.
    SharedArray<Sums> heads;    // By thread: the sum up to the first row end in its run,
    SharedArray<Sums> tails;    // and from the last one on.
  };

  __device__ Block(const Product<T>& product, const Staged& staged)
      : product_(product), staged_(staged) {}

  __device__ void Multiply(GridOrigin origin) {
    const int element = origin.element();
    PrefetchIfSmall<T>(product_.pattern, product_.tiling, product_.x, origin,
                       product_.pattern.n_columns, product_.width,
                       product_.lanes * kPacks * kSize * sizeof(T));
    WithReader(product_.pattern, element, [&](const auto& reader) { Stage(reader, element); });
    if (tile_.first_row == product_.pattern.n_rows) return;
    if (threadIdx.x == blockDim.x - 1) {
      Bases().x = Element<T>(product_.x, element);
      Bases().y = product_.ResultRow(element, tile_.first_row);
      Bases().carries = product_.Head(element, blockIdx.x);
    }
    __syncthreads();
    const bool is_even = RowsAreEven();
    group_ = threadIdx.x * product_.per_lanes >> 20;
    offset_ = (origin.slice() * product_.lanes * kPacks + LaneInGroup()) * kSize;
    x_ = Bases().x + offset_;
    is_even ? SumWholeRows() : SumEqualRuns();
  }

 private:
  struct Fetched {
    Bits<Pack<T, kSize>> at[kPacks];
  };

  // Kept out of the registers, which limit how many threads run at once.
  struct Addresses {
    const T* x;
    T* y;
    Sum<T>* carries;
  };
  static __device__ volatile Addresses& Bases() {
    __shared__ Addresses addresses;
    return addresses;
  }

  template <typename Index>
  __device__ void Stage(const Reader<Index>& reader, int element) {
    constexpr int kPerThread = 4;
    const Pattern& pattern = product_.pattern;
    tile_ = FindTile(pattern, product_.tiling, reader, element);
    if (tile_.first_row == pattern.n_rows) return;
    const Index* first_column = reader.ColumnAddress(tile_.first_entry);
    const T* first_value =
        Element<T>(product_.values, element) + tile_.first_entry * product_.values.stride;
    const int padded = CeilDiv<int>(tile_.n_entries, kInFlight) * kInFlight;
    int first = threadIdx.x;
    do {
      Index columns[kPerThread];
      T values[kPerThread];
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        const unsigned entry = first + i * blockDim.x;
        columns[i] = -1, values[i] = T{};
        if (entry < tile_.n_entries) {
          columns[i] = LoadOnce(first_column + entry * pattern.column_stride);
          values[i] = LoadOnce(first_value + entry * product_.values.stride);
        }
      }
      // Placed here, its loads overlap with those above.
      if (first == threadIdx.x) {
        pattern.is_csr ? reader.template StageRowEnds<true>(tile_, staged_.ends)
                       : reader.template StageRowEnds<false>(tile_, staged_.ends);
      }
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        if (const int entry = first + i * blockDim.x; entry < padded) {
          const int column = reader.CheckColumn(columns[i]);
          staged_.columns[entry] = column;
          staged_.values[entry] = column < 0 ? Sum<T>{} : static_cast<Sum<T>>(values[i]);
          staged_.closes[entry] = -1;
        }
      }
      first += kPerThread * blockDim.x;
    } while (first < padded);
  }

  // Whether no group's turns could add up to much more than an equal share. Also fills `closes`.
  __device__ bool RowsAreEven() const {
    constexpr int kSlack = 3;
    const int slots = tile_.n_rows + product_.n_groups;
    bool is_even = true;
#pragma unroll 1
    for (int row = threadIdx.x; row <= tile_.n_rows; row += blockDim.x) {
      const int end = staged_.ends[row], length = end - staged_.Begin(row);
      if (length > 0 && row < tile_.n_rows) staged_.closes[end - 1] = row;
      is_even &= length >= 0 && length * slots <= kSlack * tile_.n_entries;
    }
    return __syncthreads_and(is_even);
  }

  __device__ void SumWholeRows() const {
    if (!IsActive()) return;
#pragma unroll 1
    for (int row = group_; row <= tile_.n_rows; row += product_.n_groups) {
      Sums sums = {};
      const int end = staged_.ends[row];
#pragma unroll 1
      for (int entry = staged_.Begin(row); entry < end; entry += kInFlight) {
        const auto exists = [&](int i) { return i == 0 || entry + i < end; };
        Fetched fetched[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          fetched[i] = Fetch(exists(i) ? staged_.columns[entry + i] : -1);
        }
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          Add(sums, exists(i) ? staged_.values[entry + i] : Sum<T>{}, fetched[i]);
        }
      }
      Emit(row, sums);
    }
  }

  __device__ void SumEqualRuns() const {
    const unsigned run =
        (Divide(max(tile_.n_entries - 1, 0), product_.n_groups * kInFlight) + 1) * kInFlight;
    const int stop = min((group_ + 1) * run, tile_.n_entries);
    const int head_row = IsActive() ? SumRun(group_ * run, stop) : -1;
    __syncthreads();
    if (!IsActive()) return;

#pragma unroll 1
    for (int row = group_; row < tile_.n_rows; row += product_.n_groups) {
      if (staged_.ends[row] <= staged_.Begin(row)) Emit(row, Sums{});
    }
    const auto finish = [&](int row, Sums sums, unsigned stop_group) {
#pragma unroll 1
      for (unsigned earlier = Divide(staged_.Begin(row), run); earlier < stop_group; ++earlier) {
        sums += staged_.tails[earlier * product_.lanes + LaneInGroup()];
      }
      Emit(row, sums);
    };
    if (head_row >= 0) finish(head_row, staged_.heads[threadIdx.x], group_);
    if (group_ == product_.n_groups - 1) finish(tile_.n_rows, Sums{}, product_.n_groups);
  }

  // Writes the rows that lie inside the run, and returns the first one that ends in it, or -1.
  __device__ int SumRun(int entry, int stop) const {
    int head_row = -1;
    Sums sums = {};
#pragma unroll 1
    for (; entry < stop; entry += kInFlight) {
      const auto columns = *reinterpret_cast<Pack<int, kInFlight>*>(staged_.columns + entry);
      Fetched fetched[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) fetched[i] = Fetch(columns.at[i]);
      const auto values = *reinterpret_cast<Pack<Sum<T>, kInFlight>*>(staged_.values + entry);
      const auto closes = *reinterpret_cast<Pack<short, kInFlight>*>(staged_.closes + entry);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        Add(sums, values.at[i], fetched[i]);
        if (closes.at[i] < 0) continue;
        if (head_row < 0) {
          head_row = closes.at[i];
          staged_.heads[threadIdx.x] = sums;
        } else {
          Write(closes.at[i], sums);
        }
        sums = {};
      }
    }
    staged_.tails[threadIdx.x] = sums;
    return head_row;
  }

  __device__ unsigned LaneInGroup() const { return threadIdx.x - group_ * product_.lanes; }
  __device__ bool IsActive() const {
    return group_ < product_.n_groups && offset_ < product_.width;
  }
  __device__ unsigned Spacing(int pack) const { return pack * product_.lanes * kSize; }
  __device__ bool Has(int pack) const {
    return pack == 0 || offset_ + Spacing(pack) < product_.width;
  }

  // Zeros for column -1.
  __device__ Fetched Fetch(int column) const {
    Fetched fetched = {};
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const T* address = RowAt(x_ + (Has(pack) ? Spacing(pack) : 0), column, product_.row_bytes);
      if (column >= 0) fetched.at[pack] = LoadBits<kSize>(address);
    }
    return fetched;
  }

  static __device__ void Add(Sums& sums, Sum<T> value, const Fetched& fetched) {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const auto factors = Widen<T, kSize>(fetched.at[pack]);
#pragma unroll
      for (int i = 0; i < kSize; ++i) sums.at[pack].at[i] += value * factors.at[i];
    }
  }

  __device__ void Write(unsigned row, const Sums& sums) const {
    T* y = RowAt(Bases().y + offset_, row, product_.row_bytes);
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (Has(pack)) product_.writer.Write(y + Spacing(pack), sums.at[pack]);
    }
  }

  // For a row that other tiles may share.
  __device__ void Emit(int row, const Sums& sums) const {
    if (!product_.Spans(tile_, row)) return Write(row, sums);
    Sum<T>* part = Bases().carries + (row == tile_.n_rows ? product_.width : 0) + offset_;
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (Has(pack)) *reinterpret_cast<Pack<Sum<T>, kSize>*>(part + Spacing(pack)) = sums.at[pack];
    }
  }

  const Product<T>& product_;
  const Staged& staged_;
  PathTile tile_;
  unsigned group_, offset_;
  const T* x_;
};

template <typename T, int kSize, int kPacks, int kInFlight, int kRegisters>
__global__ void __maxnreg__(kRegisters)
    MatrixKernel(const __grid_constant__ Product<T> product,
                 const __grid_constant__ typename Block<T, kSize, kPacks, kInFlight>::Staged staged,
                 GridOrigin origin) {
  Block<T, kSize, kPacks, kInFlight>(product, staged).Multiply(origin);
}

template <typename T, int kSize, int kPacks, int kInFlight, int kRegisters>
void Run(const Launch& launch, const Product<T>& product) {
  const typename Block<T, kSize, kPacks, kInFlight>::Staged staged(launch);
  const auto kernel = MatrixKernel<T, kSize, kPacks, kInFlight, kRegisters>;
  const int slices = CeilDiv(launch.width, launch.lanes * kSize * kPacks);
  ForEachGrid(launch, launch.tiling.count, slices, [&](dim3 grid, GridOrigin origin) {
    kernel<<<grid, launch.threads, staged.bytes(), launch.stream>>>(product, staged, origin);
  });
}

}  // namespace

void MultiplyMatrix(const Launch& launch, const Pattern& pattern, const Values& values,
                    const Operand& x, const Output& output, void* carries) {
  WithValueType(launch.type, [&](auto value) {
    using T = decltype(value);
    const Product<T> product(launch, pattern, values, x, output, carries);
    constexpr int kInFlight = sizeof(T) <= 4 ? 8 : 4, kRegisters = sizeof(T) == 16 ? 96 : 64;
    RowsAreAligned<T>(launch.width, x.data, output.data)
        ? Run<T, kPerVector<T>, 1, kInFlight, 64>(launch, product)
        : Run<T, 1, 2, kInFlight, kRegisters>(launch, product);
  });
  FinishRows(launch, pattern, output, carries);
}

}  // namespace ndsparse::gpu::products
