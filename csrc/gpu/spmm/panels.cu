// Sparse times dense, for a matrix so full that a few hundred rows name each column several times.
//
// Row by row, every entry would fetch its dense row from L2. Here a block keeps 128 bytes of each
// of its result rows in registers, and passes the dense operand through shared memory in panels of
// consecutive rows. It loads the next panel while its rows use up their entries in this one.
// A row much longer than its neighbours would hold them all up, so the block shares it afterwards.
#include <cuda_pipeline.h>

#include "gpu/runtime/api.h"
#include "gpu/spmm/tile.cuh"

namespace ndsparse::gpu::products {
namespace {

// A group of lanes shares kRows rows. Together they read every bank of shared memory once.
constexpr int kLanes = 8, kRows = 4;
constexpr int kThreads = 1024, kGroups = kThreads / kLanes;
constexpr int kWarps = kThreads / kWarpSize;
constexpr unsigned kSliceBytes = kLanes * sizeof(uint4);

template <typename T>
struct Job {
  Pattern pattern;
  Values values;
  Operand x;
  Writer<T> writer;
  int width;
  // The dense rows in a panel. Shared memory holds a row of zeros, and then two panels.
  unsigned height;
};

__device__ int LaneInGroup() { return threadIdx.x % kLanes; }

// The lane's 16 bytes of the first row in shared memory.
__device__ uint4* SharedColumn() {
  extern __shared__ uint4 memory[];
  return memory + LaneInGroup();
}

// The same pointer, but one that the compiler cannot choose to work out again in the inner loop.
template <typename T>
__device__ const T* Opaque(const T* pointer) {
  return reinterpret_cast<const T*>(Shuffle(reinterpret_cast<uintptr_t>(pointer), 0, kWarpSize));
}

template <typename T>
using Sums = Pack<Sum<T>, kPerVector<T>>;

template <typename T>
__device__ void Add(Sums<T>& sums, Sum<T> value, uint4 bits) {
  const auto factors = Widen<T, kPerVector<T>>(bits);
#pragma unroll
  for (int i = 0; i < kPerVector<T>; ++i) sums.at[i] += value * factors.at[i];
}

// An entry's value and its row in shared memory. A lane loads one, and then its group shares it.
template <typename T>
class Term {
 public:
  __device__ Term(unsigned row, T value) : word_(row), value_(value) {
    // Shuffles compete with the loads for shared memory, so one word carries both where it can.
    if constexpr (sizeof(T) == 2) word_ |= unsigned{BitCast<uint16_t>(value)} << 16;
  }

  __device__ void AddFrom(int lane, Sums<T>& sums) const {
    const unsigned word = Shuffle(word_, lane, kLanes);
    // One instruction for: the lower half of `word`, times kSliceBytes, plus the address.
    const unsigned address =
        __dp2a_lo(word, kSliceBytes, unsigned(__cvta_generic_to_shared(SharedColumn())));
    const uint4 bits = *static_cast<const uint4*>(__cvta_shared_to_generic(address));
    if constexpr (sizeof(T) == 2) {
      Add<T>(sums, Widen<T, 2>(word).at[1], bits);
    } else {
      Add<T>(sums, Shuffle(value_, lane, kLanes), bits);
    }
  }

 private:
  unsigned word_;
  T value_;
};

// Takes the place of the panels once they are done with.
template <typename T>
struct LongRows {
  Sums<T> sums[kWarps][kLanes];
  unsigned votes[kWarps];
};

template <typename T>
class Block {
 public:
  __device__ Block(const Job<T>& job, GridOrigin origin)
      : job_(job),
        element_(origin.element()),
        offset_((origin.slice() * kLanes + LaneInGroup()) * kPerVector<T>),
        columns_(Opaque(Element<unsigned>(job.pattern.columns, element_))),
        values_(Opaque(Element<T>(job.values, element_))),
        x_(Element<T>(job.x, element_)) {}

  __device__ void Multiply() const {
    const unsigned n_columns = job_.pattern.n_columns;
    const unsigned first_row = (blockIdx.x * kGroups + threadIdx.x / kLanes) * kRows;
    if (threadIdx.x < kLanes) *SharedColumn() = {};
    StartLoading(0, 0);
    // Lane `r` of a group keeps the place in its row `r`.
    const unsigned own_row = first_row + LaneInGroup() % kRows;
    int next = Start(own_row), end = Start(own_row + 1);
    const bool is_long = end - next > LongestPlainRow();
    if (is_long) end = next;
    Sums<T> sums[kRows] = {};
    for (unsigned begin = 0, panel = 0; begin < n_columns; begin += job_.height, panel ^= 1) {
      __pipeline_wait_prior(0);
      __syncthreads();
      StartLoading(begin + job_.height, panel ^ 1);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const int reached =
            AddFromPanel(Shuffle(next, r, kLanes), Shuffle(end, r, kLanes), begin, panel, sums[r]);
        if (LaneInGroup() == r) next = reached;
      }
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      // Nothing is left, unless the row's columns do not ascend.
      AddFromMemory(Shuffle(next, r, kLanes), Shuffle(end, r, kLanes), 1, sums[r]);
      if (!Shuffle(is_long, r, kLanes)) Write(first_row + r, sums[r]);
    }
    if (__syncthreads_or(is_long)) ShareLongRows(is_long);
  }

 private:
  __device__ int Start(unsigned row) const {
    const Reader<int32_t> reader(job_.pattern, element_);
    return reader.FirstEntry(min(row, unsigned(job_.pattern.n_rows)));
  }

  // One group takes about as long for such a row as the block takes for all the others.
  __device__ int LongestPlainRow() const {
    const unsigned first_row = blockIdx.x * kGroups * kRows;
    return max((Start(first_row + kGroups * kRows) - Start(first_row)) / 48, 256);
  }

  __device__ void Write(unsigned row, const Sums<T>& sums) const {
    if (!IsActive() || row >= job_.pattern.n_rows) return;
    const int64_t place = element_ * int64_t{job_.pattern.n_rows} + row;
    job_.writer.Write(job_.writer.data() + place * job_.width + offset_, sums);
  }

  __device__ bool IsActive() const { return offset_ < job_.width; }
  __device__ T Value(unsigned entry) const { return BitCast<T>(LoadBits<1>(values_ + entry)); }
  __device__ const T* DenseRow(unsigned row) const {
    return RowAt(x_ + offset_, row, job_.width * sizeof(T));
  }
  __device__ int HeightFrom(unsigned begin) const {
    return min(int(job_.height), int(job_.pattern.n_columns - begin));
  }

  __device__ void StartLoading(unsigned begin, int panel) const {
    uint4* to = SharedColumn() + (1 + panel * job_.height) * kLanes;
#pragma unroll 1
    for (int row = threadIdx.x / kLanes; IsActive() && row < HeightFrom(begin); row += kGroups) {
      __pipeline_memcpy_async(to + row * kLanes, DenseRow(begin + row), sizeof(uint4));
    }
    __pipeline_commit();
  }

  // Adds a row's entries from `next` on, up to the first outside this panel, and returns that one.
  __device__ int AddFromPanel(unsigned next, unsigned end, unsigned begin, int panel,
                              Sums<T>& sums) const {
    // In a ballot: the first lane of each group, this group, and its lanes up to this one.
    constexpr unsigned kFirstLanes = 0x01010101;
    const unsigned group = 0xffu << (Lane() & -kLanes), so_far = group & ~(~1u << Lane());
    const unsigned height = HeightFrom(begin);
    unsigned taken;
    do {
      const unsigned entry = next + LaneInGroup();
      const unsigned row = entry < end ? __ldg(columns_ + entry) - begin : height;
      const T value = entry < end ? Value(entry) : T{};
      const bool is_taken = !(__ballot_sync(kWholeWarp, row >= height) & so_far);
      taken = __ballot_sync(kWholeWarp, is_taken);
      next += __popc(taken & group);
      const auto term = is_taken ? Term<T>(1 + panel * job_.height + row, value) : Term<T>(0, T{});
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        if (lane % 2 == 0 && !(taken & kFirstLanes << lane)) break;
        term.AddFrom(lane, sums);
      }
    } while (taken & kFirstLanes << (kLanes - 1));
    return next;
  }

  __device__ void AddFromMemory(unsigned entry, unsigned end, int step, Sums<T>& sums) const {
#pragma unroll 1
    for (; entry < end && IsActive(); entry += step) {
      const unsigned column = __ldg(columns_ + entry);
      if (column >= job_.pattern.n_columns) continue;
      Add<T>(sums, static_cast<Sum<T>>(Value(entry)), LoadBits<kPerVector<T>>(DenseRow(column)));
    }
  }

  __device__ void ShareLongRows(bool is_long) const {
    auto& shared = *reinterpret_cast<LongRows<T>*>(SharedColumn() - LaneInGroup());
    const unsigned votes = __ballot_sync(kWholeWarp, is_long && LaneInGroup() < kRows);
    if (Lane() == 0) shared.votes[threadIdx.x / kWarpSize] = votes;
    __syncthreads();
    for (int warp = 0; warp < kWarps; ++warp) {
      for (unsigned left = shared.votes[warp]; left; left &= left - 1) {
        const int keeper = warp * kWarpSize + __ffs(left) - 1;
        const unsigned row = (blockIdx.x * kGroups + keeper / kLanes) * kRows + keeper % kLanes;
        Sums<T> sums = {};
        AddFromMemory(unsigned(Start(row)) + threadIdx.x / kLanes, Start(row + 1), kGroups, sums);
#pragma unroll
        for (int i = 0; i < kPerVector<T>; ++i) {
          for (int mask = kLanes; mask < kWarpSize; mask *= 2) {
            sums.at[i] += ShuffleXor(sums.at[i], mask);
          }
        }
        if (Lane() < kLanes) shared.sums[threadIdx.x / kWarpSize][Lane()] = sums;
        __syncthreads();
        if (threadIdx.x < kLanes) {
#pragma unroll 4
          for (int other = 1; other < kWarps; ++other) sums += shared.sums[other][Lane()];
          Write(row, sums);
        }
        __syncthreads();
      }
    }
  }

  const Job<T>& job_;
  const int element_, offset_;
  const unsigned* columns_;
  const T *values_, *x_;
};

template <typename T>
__global__ void __launch_bounds__(kThreads)
    PanelKernel(const __grid_constant__ Job<T> job, GridOrigin origin) {
  Block<T>(job, origin).Multiply();
}

}  // namespace

void MultiplyByPanels(const Launch& launch, const Pattern& pattern, const Values& values,
                      const Operand& x, const Output& output) {
  const int most_bytes = MostSharedBytes();
  const int tallest = (most_bytes / kSliceBytes - 1) / 2;
  const unsigned height = CeilDiv(pattern.n_columns, CeilDiv(pattern.n_columns, tallest));
  WithValueType(launch.type, [&](auto value) {
    using T = decltype(value);
    Require(RowsAreAligned<T>(launch.width, x.data, output.data), "panels need aligned dense rows");
    const Job<T> job{pattern, values, x, Writer<T>(output), launch.width, height};
    cudaFuncSetAttribute(PanelKernel<T>, cudaFuncAttributeMaxDynamicSharedMemorySize, most_bytes);
    const size_t bytes = std::max<size_t>((1 + 2 * height) * kSliceBytes, sizeof(LongRows<T>));
    const int blocks = CeilDiv(pattern.n_rows, kGroups * kRows);
    const int slices = CeilDiv(launch.width, kLanes * kPerVector<T>);
    ForEachGrid(launch, blocks, slices, [&](dim3 grid, GridOrigin origin) {
      PanelKernel<<<grid, kThreads, bytes, launch.stream>>>(job, origin);
    });
  });
}

}  // namespace ndsparse::gpu::products
